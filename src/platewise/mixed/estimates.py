"""The reported parameters of a mixed model: their names, values and uncertainty."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from platewise.errors import listed
from platewise.fitting.result import Result
from platewise.fitting.verdict import Problem
from platewise.mixed.families.links import LINKS
from platewise.mixed.model import MixedModel, Rows
from platewise.mixed.parameters import Natural, Parameters, pairs
from platewise.report.summary import Parameter
lazy from platewise.fitting.profile import limits

_Z = 1.959963984540054
# In standard errors. The search stops far closer to its maximum than this.
_AT_BOUNDARY = 0.05
# On the link scale: odds or a rate that are uncertain by a factor of 20,000.
_UNBOUNDED = 10.0


def names(model: MixedModel) -> list[str]:
    """Name the reported parameters. An ordered response has thresholds, and no intercept."""
    every, levels = model.names.every, model.family.levels
    if not levels:
        return every
    thresholds = [f"threshold({low}|{high})" for low, high in itertools.pairwise(levels)]
    return every[1 : len(every) - len(model.parts)] + thresholds


def kinds(model: MixedModel) -> list[str]:
    """Return the link on whose scale each reported parameter's interval is symmetric."""
    sizes = map(len, model.parameters.split(model.starts[0])[:3])
    found = np.repeat(["identity", "log", "correlation"], list(sizes)).tolist()
    if model.family.levels:
        return found[1:] + ["identity"] * (len(model.parts) + 1)
    return found + [link for part in model.parts for link in part.links]


def reported(model: MixedModel, natural: Natural) -> np.ndarray:
    """Stack coefficients, standard deviations, correlations and extras, a row for each draw."""
    (coefficients, loadings, extras), (rows, columns) = natural, pairs(model.parameters.blocks)
    sd = np.sqrt(np.sum(loadings**2, axis=-1) + 1e-300)
    unit = loadings / sd[..., None]
    correlations = np.sum(unit[:, rows] * unit[:, columns], axis=-1)
    links = [link for part in model.parts for link in part.links]
    own = [LINKS[link].inverse(column) for link, column in zip(links, extras.T, strict=True)]
    if model.family.levels:
        own = list(itertools.accumulate(own, initial=-coefficients[:, 0]))
        coefficients = coefficients[:, 1:]
    return np.column_stack([coefficients, sd, correlations, *own])


def with_slopes(model: MixedModel, vector: np.ndarray, axes: np.ndarray) -> tuple[Any, Any]:
    """Return the reported parameters, and their derivatives along each of the axes."""
    # An imaginary step gives a derivative with no loss of digits.
    with np.errstate(all="ignore"):
        values = reported(model, model.parameters.natural(vector + 1e-30j * axes))
    return values[0].real, np.imag(values) * 1e30


def wald(model: MixedModel, result: Result) -> list[Parameter]:
    """Return the maximum, with standard errors by the delta method."""
    estimates, slopes = with_slopes(model, result.centre, result.shape.root.T)
    triples = kinds(model), estimates.tolist(), np.linalg.norm(slopes, axis=0).tolist()
    return [
        _INTERVALS[kind](estimate, error) for kind, estimate, error in zip(*triples, strict=True)
    ]


def profile(model: MixedModel, result: Result) -> dict[str, Parameter]:
    """Return the parameters that are positive, with limits from the profile likelihood."""

    def square(index: int, vector: np.ndarray) -> tuple[float, np.ndarray]:
        """A standard deviation has a corner at zero, and its square has none."""
        values, slopes = with_slopes(model, vector, np.eye(len(vector)))
        return values[index] ** 2, 2 * values[index] * slopes[:, index]

    found = {}
    for j, (name, kind, own) in enumerate(
        zip(names(model), kinds(model), wald(model, result), strict=True)
    ):
        if kind == "log":
            ends = limits(result, functools.partial(square, j), _Z)
            found[name] = Parameter(own.estimate, own.sd, *map(math.sqrt, ends))
    return found


def _coefficient(estimate: float, error: float) -> Parameter:
    return Parameter(estimate, error, estimate - _Z * error, estimate + _Z * error)


def _scale(estimate: float, error: float) -> Parameter:
    if estimate <= _Z * error:
        return Parameter(estimate, error, 0.0, estimate + _Z * error)
    ratio = math.exp(_Z * error / estimate)
    return Parameter(estimate, error, estimate / ratio, estimate * ratio)


def _correlation(estimate: float, error: float) -> Parameter:
    if abs(estimate) > 1 - 1e-9:
        return Parameter(math.copysign(1, estimate), error, -1.0, 1.0)
    centre, reach = math.atanh(estimate), _Z * error / (1 - estimate**2)
    return Parameter(estimate, error, math.tanh(centre - reach), math.tanh(centre + reach))


def _chance(estimate: float, error: float) -> Parameter:
    doubled = _correlation(2 * estimate - 1, 2 * error)
    return Parameter(estimate, error, (doubled.lower + 1) / 2, (doubled.upper + 1) / 2)


_INTERVALS = {
    "identity": _coefficient,
    "log": _scale,
    "correlation": _correlation,
    "logit": _chance,
}


def examine_maximum(model: MixedModel, result: Result) -> Result:
    """Add the problems that only a mixed model's own terms can name."""
    size, draws = len(model.fixed.mean), result.draws.copy()
    infinite = (
        _separation(model, result, model.names.every[:size]) if model.family.is_discrete else []
    )
    effects = model.names.effects
    labels = [name + f"|{x}" * (len(effects) > 1) for x, own in effects.items() for name in own]
    if singular := _boundary(model.parameters, result, labels):
        # A Gaussian says nothing true of a variance on its boundary.
        held = slice(size, len(result.centre) - len(model.parameters.extra_origin))
        draws[:, held] = result.centre[held]
    if unbounded := _unbounded_extras(model, result):
        draws[:, unbounded] = result.centre[unbounded]
        which = listed(model.names.every[j] for j in unbounded)
        cause = f"The data put no bound on {which}, whose maximum may be at an end of its range."
        step = "Fit the posterior instead, or use a family or a formula without it."
        singular.append(Problem("caution", cause, step))
    return result._replace(draws=draws, problems=infinite + singular + result.problems)


def _unbounded_extras(model: MixedModel, result: Result) -> list[int]:
    first = len(result.centre) - len(model.parameters.extra_origin)
    return [j for j in range(first, len(result.centre)) if result.shape.sd[j] > _UNBOUNDED / 2]


def _boundary(parameters: Parameters, result: Result, effects: list[str]) -> list[Problem]:
    """Report group effects that the maximum gives no variance of their own."""
    diagonal, error = parameters.split(result.centre)[1], parameters.split(result.shape.sd)[1]
    zero = np.abs(diagonal) < _AT_BOUNDARY * np.minimum(error, 1)
    if not zero.any():
        return []
    which = listed(name for name, flag in zip(effects, zero, strict=True) if flag)
    cause = (
        f"The maximum is on the boundary: the group effect {which} has zero variance or is "
        "perfectly correlated with the others, so intervals for it are not valid."
    )
    return [Problem("caution", cause, "Fit the posterior instead, or simplify the group term.")]


def _separation(model: MixedModel, result: Result, fixed: list[str]) -> list[Problem]:
    """Name the coefficients that run to infinity because they predict some rows perfectly."""
    root = result.shape.root[: len(fixed)]

    def is_unbounded(rows: Rows) -> bool:
        x = rows.columns["fixed"]
        most = np.linalg.norm(root) * max(x.max(initial=0), -x.min(initial=0)) * len(fixed) ** 0.5
        return bool(most >= _UNBOUNDED and np.linalg.norm(x @ root, axis=1).max() >= _UNBOUNDED)

    if not any(model.rows.over(is_unbounded)):
        return []
    reach = np.linalg.norm(model.parameters.to_coefficients @ root, axis=1)
    reach *= np.hypot(model.fixed.sd, model.fixed.mean)
    which = listed(name for name, size in zip(fixed, reach, strict=True) if size > reach.max() / 10)
    cause = (
        f"The data put no bound on the effect of {which}, which may predict some rows perfectly."
    )
    return [Problem("unreliable", cause, "Fit the posterior instead: its priors keep it finite.")]
