"""The reported parameters of a mixed model: their names, values and uncertainty."""

import math
from typing import NamedTuple

import numpy as np

from platewise.errors import listed
from platewise.fitting.result import Result
from platewise.fitting.verdict import Problem
from platewise.mixed.design import Matrices
from platewise.mixed.model import MixedModel
from platewise.mixed.parameters import Natural, Parameters, pairs
from platewise.report.summary import Parameter

_Z = 1.959963984540054
# In standard errors. The search stops far closer to its maximum than this.
_AT_BOUNDARY = 0.05
# On the link scale: odds or a rate that are uncertain by a factor of 20,000.
_UNBOUNDED = 10.0


class Names(NamedTuple):
    """The fixed columns with and without a coefficient, the group effects, and all parameters."""

    fixed: list[str]
    left_out: list[str]
    effects: list[str]
    every: list[str]


def names(design: Matrices, model: MixedModel, group: str, *, has_sigma: bool) -> Names:
    """Name the parameters, in the order of `reported`."""
    columns, kept = np.array(design.fixed.names, object), model.fixed.kept
    effects = [name for block in design.blocks for name in block.names]
    correlated = zip(*pairs(model.parameters.blocks), strict=True)
    every = [
        *columns[kept],
        *(f"sd({name}|{group})" for name in effects),
        *(f"cor({effects[j]},{effects[i]}|{group})" for i, j in correlated),
        *["sigma"] * has_sigma,
    ]
    return Names(list(columns[kept]), list(columns[~kept]), effects, every)


def reported(natural: Natural, blocks: tuple[int, ...]) -> np.ndarray:
    """Stack coefficients, standard deviations, correlations and sigma, a row for each draw."""
    rows, columns = pairs(blocks)
    sd = np.sqrt(np.sum(natural.loadings**2, axis=-1) + 1e-300)
    unit = natural.loadings / sd[..., None]
    correlations = np.sum(unit[:, rows] * unit[:, columns], axis=-1)
    return np.concatenate([natural.coefficients, sd, correlations, natural.sigma], axis=1)


def wald(parameters: Parameters, result: Result) -> list[Parameter]:
    """Return the maximum, with standard errors by the delta method.

    Intervals are symmetric in the log of a scale and the inverse tanh of a correlation.
    """
    # An imaginary step gives the derivative along each axis with no loss of digits.
    values = reported(
        parameters.natural(result.centre + 1e-30j * result.shape.root.T), parameters.blocks
    )
    estimates, errors = values[0].real, np.linalg.norm(np.imag(values) * 1e30, axis=0)
    kinds = (_coefficient, _scale, _correlation, _scale)
    intervals = [
        kind for kind, part in zip(kinds, parameters.split(estimates), strict=True) for _ in part
    ]
    triples = zip(intervals, estimates.tolist(), errors.tolist(), strict=True)
    return [interval(estimate, error) for interval, estimate, error in triples]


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


def examine_maximum(model: MixedModel, result: Result, names: Names, *, has_sigma: bool) -> Result:
    """Add the problems that only a mixed model's own terms can name."""
    infinite = [] if has_sigma else _separation(model, result, names.fixed)
    singular, draws = _boundary(model.parameters, result, names.effects), result.draws.copy()
    if singular:
        # A Gaussian says nothing true of a variance on its boundary.
        held = slice(len(names.fixed), len(names.every) - has_sigma)
        draws[:, held] = result.centre[held]
    return result._replace(draws=draws, problems=infinite + singular + result.problems)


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
    x, root = model.rows["fixed"], result.shape.root[: len(fixed)]
    if (
        np.linalg.norm(root) * max(x.max(initial=0), -x.min(initial=0)) * math.sqrt(len(fixed))
        < _UNBOUNDED
    ):
        return []
    if np.linalg.norm(x @ root, axis=1).max() < _UNBOUNDED:
        return []
    reach = np.linalg.norm(model.parameters.to_coefficients @ root, axis=1)
    reach *= np.hypot(model.fixed.sd, model.fixed.mean)
    which = listed(name for name, size in zip(fixed, reach, strict=True) if size > reach.max() / 10)
    cause = (
        f"The data put no bound on the effect of {which}, which may predict some rows perfectly."
    )
    return [Problem("unreliable", cause, "Fit the posterior instead: its priors keep it finite.")]
