"""Cross-validation from one fit, by Pareto-smoothed importance sampling (Vehtari et al., 2017)."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from platewise.inference.verdict import LIMITS
from platewise.mixed.fitted import Fitted
from platewise.mixed.predictor import Design, index_of
from platewise.montecarlo import weights
from platewise.report.frames import Frame
from platewise.report.summary import json_ready
from platewise.report.text import printable
lazy from platewise.mixed.postfit import pointwise

# A draw of the groups' likelihoods costs a fit of all their effects.
_ROW_DRAWS_FOR_GROUPS = 2e6
_DRAWS_FOR_GROUPS = 128, 500
# Weights whose logarithms span less than this have no tail to smooth.
_EVEN = 2.0


class LeaveOut(NamedTuple):
    """How well each row, or each group, is predicted by the others.

    Attributes:
        unit: `rows`, or the grouping factor.
        values: Each one's log predictive density.
        pareto_k: Above `threshold`, that value is likely to be too high. It is 0 for even weights.
        threshold: For S draws, 1 - 1 / log10(S), and at most 0.7.
        labels: The table's index at those rows, or the groups' labels.
    """

    unit: str
    values: np.ndarray
    pareto_k: np.ndarray
    threshold: float
    labels: pd.Index

    @staticmethod
    def of(
        unit: str, labels: pd.Index, num_draws: int, log_likelihoods: Iterable[np.ndarray]
    ) -> LeaveOut:
        values, shapes = np.hstack([_smoothed(batch) for batch in log_likelihoods])
        threshold = min(1 - 1 / math.log10(num_draws), LIMITS["pareto_k"])
        return LeaveOut(
            unit=unit, values=values, pareto_k=shapes, threshold=threshold, labels=labels
        )

    @property
    def elpd(self) -> float:
        """The expected log predictive density of as many new ones."""
        return float(self.values.sum())

    @property
    def standard_error(self) -> float:
        return math.sqrt(len(self.values) * self.values.var(ddof=1))

    @property
    def doubtful(self) -> int:
        return int(np.sum(~(self.pareto_k <= self.threshold)))

    def to_frame(self) -> pd.DataFrame:
        """Return `elpd` and `pareto_k` for each row that was fitted, or for each group."""
        return Frame({"elpd": self.values, "pareto_k": self.pareto_k}, self.labels)

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        names = "elpd", "standard_error", "doubtful", "threshold"
        totals = {name: getattr(self, name) for name in names}
        each = {"values": self.values.tolist(), "pareto_k": self.pareto_k.tolist()}
        return json_ready({"unit": self.unit} | totals | each)

    def __repr__(self) -> str:
        return printable(
            f"Leaving out {self.unit}: elpd {self.elpd:.1f} (standard error "
            f"{self.standard_error:.1f}). {self.doubtful:,} of {len(self.values):,} have a Pareto "
            f"k above {self.threshold:.2g}."
        )


def score(fitted: Fitted, new: Design, unit: str, seed: int) -> LeaveOut:
    """Leave out each of the training `rows`, or each group of a factor."""
    predictor, count = fitted.predictor, fitted.predictor.num_draws
    factor, labels = None, index_of(new.table)[new.table.rows]
    if unit != "rows":
        count = min(count, int(np.clip(_ROW_DRAWS_FOR_GROUPS / len(new.z), *_DRAWS_FOR_GROUPS)))
        factor = pointwise.independent_factor(predictor, new, unit)
        unit = predictor.groupings[factor].name
        labels = pd.Index(predictor.group_labels(factor), name=unit)
    return LeaveOut.of(unit, labels, count, pointwise.batches(fitted, new, factor, count, seed))


@np.errstate(all="ignore")
def _smoothed(log_likelihoods: np.ndarray) -> np.ndarray:
    least = log_likelihoods.min(axis=1)
    values = least - np.log(np.exp(least[:, None] - log_likelihoods).mean(axis=1))
    shapes = np.where(np.isfinite(least), 0, np.inf)
    for index in np.flatnonzero((np.ptp(log_likelihoods, axis=1) > _EVEN) & np.isfinite(least)):
        smooth, shapes[index] = weights.pareto_smooth(-log_likelihoods[index])
        values[index] = np.logaddexp.reduce(log_likelihoods[index] + np.log(smooth))
    return np.array([values, shapes])
