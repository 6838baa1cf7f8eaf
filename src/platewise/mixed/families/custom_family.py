"""The probes by which a saved fit knows a user's custom `Family` again."""

import contextlib
from functools import partial
from typing import Any

import numpy as np

from platewise.io.archive import probes
from platewise.io.archive.container import Arrays
from platewise.io.archive.probes import COUNT
from platewise.mixed.families import Family, Response

# NumPy does not promise the same draws in every version, so only their distribution is compared:
# one plus the share below each of some cuts. The tolerance is at least five standard errors.
_DRAWN_POINTS, _DRAWS, _DRAW_TOLERANCE = 4, 8192, 0.016
_QUANTILES = 0.1, 0.5, 0.9

_RESPONSES = {
    "real": [-30, -2.3, -0.4, 0, 0.7, 1.6, 4, 150],
    "positive": [0.01, 0.2, 0.6, 1, 1.7, 3, 9, 150],
    "unit": [0.01, 0.1, 0.3, 0.45, 0.5, 0.7, 0.9, 0.99],
    "binary": [0, 1],
    "trials": [0, 1, 2, 3, 7],
    "count": [0, 1, 2, 3, 0, 6, 15, 150],
}


def record(family: Family) -> Arrays:
    """Run the family's functions at points that owe nothing to the data."""
    rng, y = np.random.default_rng(0), np.resize(_RESPONSES[family.support], COUNT).astype(float)
    inputs: Arrays = {"y": y, "trials": y + np.arange(COUNT) % 3 + (y == 0)}
    inputs["eta"] = 1.5 * rng.standard_normal(COUNT)
    inputs["extras"] = 0.7 * rng.standard_normal((COUNT, len(family.extras)))
    arrays = probes.record("log_likelihood", partial(_log_likelihood, family), inputs)
    arrays |= probes.record("mean", partial(_mean, family), inputs)
    # If the family cannot draw, the probe below says so.
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        cuts = np.quantile(np.nan_to_num(_draws(family, inputs)), _QUANTILES, 1, method="lower").T
        # A cut must not lie on a value that many draws share, where rounding would decide.
        inputs["cuts"] = cuts + 1e-6 * (np.abs(cuts) + 1e-6)
    return arrays | probes.record("draw", partial(_shares, family), inputs)


def check(family: Family, arrays: Arrays) -> None:
    """Refuse a family that does not give what `record` found."""
    what = f"The family {family.name!r}"
    probes.check("log_likelihood", partial(_log_likelihood, family), arrays, what)
    probes.check("mean", partial(_mean, family), arrays, what)
    probes.check("draw", partial(_shares, family), arrays, what, _DRAW_TOLERANCE)


def _log_likelihood(family: Family, inputs: Arrays) -> Arrays:
    def of_row(row: dict[str, Any]) -> Any:
        return family.log_likelihood(row["y"], row["eta"], *row["extras"])

    trials = inputs["trials"] if family.response_type.has_trials else None
    y, constant = family.columns(Response(inputs["y"], trials))
    return {"log_likelihood": probes.at_each(of_row)(inputs | {"y": y}) + constant}


def _mean(family: Family, inputs: Arrays) -> Arrays:
    return {"mean": family.expected(inputs["eta"][None], *inputs["extras"].T[:, None])}


def _draws(family: Family, inputs: Arrays) -> np.ndarray:
    given = [inputs["eta"], *inputs["extras"].T] + [inputs["trials"]] * (family.support == "trials")
    repeated = (np.repeat(each[:_DRAWN_POINTS, None], _DRAWS, axis=1) for each in given)
    return np.asarray(family.draw(np.random.default_rng(0), *repeated), float)


def _shares(family: Family, inputs: Arrays) -> Arrays:
    below = _draws(family, inputs)[:, None] <= inputs["cuts"][:, :, None]
    return {"draw": 1 + below.mean(axis=2)}
