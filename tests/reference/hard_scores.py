"""How far a fit's summary is from a reference, and what many such scores add up to."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .hard_marginals import Marginals

MAX_MEAN_ERROR, MAX_WIDTH_ERROR, MAX_EXACT_ERROR = 0.2, 0.12, 0.1
STANDARD_ERRORS = 2


class Score(NamedTuple):
    """The worst parameter by one measure.

    Attributes:
        raw: The worst error, or the ratio that is furthest from 1.
        excess: The most by which any error, or any ratio's distance from 1, passes two of the
            reference's standard errors.
        worst: The parameter with that excess, or with the worst raw error if none has any.
    """

    raw: float = np.nan
    excess: float = np.nan
    worst: str = ""


class Scores(NamedTuple):
    """A mean's error in sds, ratios of 95% widths and of sds, and a limit's error in widths."""

    mean: Score = Score()
    width: Score = Score()
    sd: Score = Score()
    limit: Score = Score()

    @property
    def are_right(self) -> bool:
        return self.mean.excess <= MAX_MEAN_ERROR and self.width.excess <= MAX_WIDTH_ERROR

    @property
    def are_exact(self) -> bool:
        return all(each.excess <= MAX_EXACT_ERROR for each in (self.width, self.sd, self.limit))

    def flat(self) -> dict[str, Any]:
        return {
            f"{measure}_{field}": round(value, 4) if isinstance(value, float) else value
            for measure, score in self._asdict().items()
            for field, value in score._asdict().items()
        }


def _worst(names: list[str], errors: np.ndarray, noise: np.ndarray, *, ratio: bool) -> Score:
    """A number that the fit lacks is as wrong as can be."""
    sizes = np.where(np.isnan(errors), np.inf, np.abs(errors))
    excess = np.maximum(sizes - STANDARD_ERRORS * noise, 0)
    raw = 1 + errors[sizes.argmax()] if ratio else sizes.max()
    return Score(float(raw), float(excess.max()), names[np.lexsort([sizes, excess])[-1]])


def compare(parameters: Mapping[str, tuple], known: Marginals) -> Scores:
    """Score each parameter's estimate, sd and limits, which come in the reference's order."""
    names, (mean, sd, lower, upper) = (
        list(parameters),
        np.array([*parameters.values()], float).T[:4],
    )
    width = known.upper - known.lower
    limits = np.r_[lower - known.lower, upper - known.upper] / np.tile(width, 2)
    limit_noise = np.r_[known.lower_error, known.upper_error] / np.tile(width, 2)
    return Scores(
        mean=_worst(
            names, (mean - known.mean) / known.sd, known.mean_error / known.sd, ratio=False
        ),
        width=_worst(names, (upper - lower) / width - 1, known.width_error / width, ratio=True),
        sd=_worst(names, sd / known.sd - 1, known.sd_error / known.sd, ratio=True),
        limit=_worst(names * 2, limits, limit_noise, ratio=False),
    )


def tally(outcomes: pd.DataFrame) -> pd.Series:
    """Count the outcomes, and give the worst scores of those that are `ok`. A + marks an excess."""
    ok = outcomes[outcomes.verdict == "ok"]
    found = {"problems": len(outcomes), "ok": len(ok), "wrong ok": ok.is_wrong.sum()}
    found["weak references"] = (~outcomes.reference_passed).sum()
    for measure in Scores._fields:
        raw = ok[f"{measure}_raw"]
        is_ratio = measure in ("width", "sd")
        found |= (
            {f"{measure} from": raw.min(), f"{measure} to": raw.max()}
            if is_ratio
            else {measure: raw.max()}
        )
        found[f"{measure}+"] = ok[f"{measure}_excess"].max()
    return pd.Series(found | {"s": outcomes.seconds.median()})
