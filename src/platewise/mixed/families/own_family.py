"""The probes by which a saved fit knows a user's own `Family` again."""

import functools
from typing import Any

import numpy as np

from platewise.io.archive import probes
from platewise.io.archive.container import Arrays
from platewise.io.archive.probes import COUNT, Probe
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


def probed(family: Family) -> Arrays:
    """Run the family's functions at points that owe nothing to the data."""
    rng, y = np.random.default_rng(0), np.resize(_RESPONSES[family.support], COUNT).astype(float)
    inputs: Arrays = {"y": y, "trials": y + np.arange(COUNT) % 3 + (y == 0)}
    inputs["eta"] = 1.5 * rng.standard_normal(COUNT)
    inputs["extras"] = 0.7 * rng.standard_normal((COUNT, len(family.extras)))
    arrays = {}
    for name, code in _EXACT.items():
        arrays |= Probe.of(functools.partial(code, family), inputs).arrays(name)
    if drawn := Probe.of(functools.partial(_draws, family), inputs).outputs:
        cuts = np.quantile(np.nan_to_num(drawn["draw"]), _QUANTILES, axis=1, method="lower").T
        # A cut must not lie on a value that many draws share, where rounding would decide.
        inputs = inputs | {"cuts": cuts + 1e-6 * (np.abs(cuts) + 1e-6)}
        arrays |= Probe.of(functools.partial(_shares, family), inputs).arrays("draw")
    return arrays


def check(family: Family, arrays: Arrays) -> None:
    """Refuse a family that does not give what `probed` found."""
    what = f"The family {family.name!r}"
    for name, code in _EXACT.items():
        Probe.read(name, arrays).check(functools.partial(code, family), what)
    Probe.read("draw", arrays).check(functools.partial(_shares, family), what, _DRAW_TOLERANCE)


def _log_likelihood(family: Family, inputs: Arrays) -> Arrays:
    def of_row(row: dict[str, Any]) -> Any:
        return family.log_likelihood(row["y"], row["eta"], *row["extras"])

    trials = inputs["trials"] if family.response_type.has_trials else None
    y, constant = family.columns(Response(inputs["y"], trials))
    return {"log_likelihood": probes.at_each(of_row)(inputs | {"y": y}) + constant}


def _mean(family: Family, inputs: Arrays) -> Arrays:
    return {"mean": family.expected(inputs["eta"][None], *inputs["extras"].T[:, None])}


def _draws(family: Family, inputs: Arrays) -> Arrays:
    given = [inputs["eta"], *inputs["extras"].T] + [inputs["trials"]] * (
        family.response_type.has_trials
    )
    repeated = (np.repeat(each[:_DRAWN_POINTS, None], _DRAWS, axis=1) for each in given)
    return {"draw": family.draw(np.random.default_rng(0), *repeated)}


def _shares(family: Family, inputs: Arrays) -> Arrays:
    draws = np.asarray(_draws(family, inputs)["draw"])
    return {"draw": 1 + np.mean(draws[:, None] <= inputs["cuts"][:, :, None], axis=2)}


_EXACT = {"log_likelihood": _log_likelihood, "mean": _mean}
