"""The reported parameters of a mixed model: their names, values and uncertainty."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from platewise.errors import listed
from platewise.inference.result import Result
from platewise.inference.verdict import Problem
from platewise.mixed.build.model import MixedModel, Rows
from platewise.mixed.build.parameters import Natural, Parameters, pairs
from platewise.mixed.coefficients import Coefficients, t_quantile
from platewise.mixed.families.links import LINKS
from platewise.mixed.maximum import sampling_distribution
from platewise.mixed.maximum.sampling_distribution import Sampling
from platewise.report.summary import INTERVAL, Parameter
lazy from platewise.inference.optimise.profile import limits

# On the link scale: odds or a rate that are uncertain by a factor of 20,000.
_UNBOUNDED = 10.0

Limits = tuple[Any, Any] | np.ndarray


def names(model: MixedModel) -> list[str]:
    """Name the reported parameters. An ordered response has thresholds, and no intercept."""
    every, levels = model.names.every, model.family.levels
    if not levels:
        return every
    thresholds = [f"threshold({low}|{high})" for low, high in itertools.pairwise(levels)]
    return every[1 : len(every) - len(model.parts)] + thresholds


def kinds(model: MixedModel) -> list[str]:
    """Return what each reported parameter is, or its link. That decides the form of its limits."""
    sizes = map(len, model.parameters.split(model.starts[0])[:3])
    found = np.repeat(["identity", "sd", "correlation"], list(sizes)).tolist()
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


def coefficients(model: MixedModel, spread: Sampling) -> Coefficients:
    """Return the coefficients of the user's own columns."""
    parameters, (estimate, root, slopes) = model.parameters, spread.coefficients
    matrix = parameters.to_coefficients
    return Coefficients(parameters.origin + matrix @ estimate, matrix @ root, slopes)


def intervals(model: MixedModel, maximum: np.ndarray, spread: Sampling) -> list[Parameter]:
    """Return the maximum, with standard errors by the delta method, and limits."""
    estimates = with_slopes(model, maximum, np.zeros((1, len(maximum))))[0].tolist()
    centres, slopes = with_slopes(model, spread.centre, spread.root.T)
    record, size = coefficients(model, spread), len(model.parameters.origin)
    df = record.degrees_of_freedom(np.eye(size)).tolist()
    correlated = zip(*pairs(model.parameters.blocks), strict=True)
    middle = [
        *spread.effects,
        *(min(spread.effects[i], spread.effects[j], key=lambda x: x.df) for i, j in correlated),
    ]
    strata = [*((x, x) for x in df), *(x[:2] for x in middle)]
    if model.family.levels:
        # The thresholds move with the intercept, which is not reported.
        strata = strata[1:] + strata[:1] * (len(model.parts) + 1)
    strata += [(spread.residual_df,) * 2] * (len(estimates) - len(strata))
    errors, every = np.linalg.norm(slopes, axis=0).tolist(), kinds(model)
    if sampling_distribution.has_one_sigma(model):
        every[-1], strata[-1] = "sd", (max((centres[-1] / errors[-1]) ** 2 / 2, 1),) * 2
    found = []
    for j, (kind, estimate, error) in enumerate(zip(every, estimates, errors, strict=True)):
        lower, upper = map(float, _LIMITS[kind](float(centres[j]), error, *strata[j]))
        # Limits are around REML's estimate, from which that of `ml` can be far.
        found.append(Parameter(estimate, error, min(lower, estimate), max(upper, estimate)))
    return found


def profile(
    model: MixedModel, result: Result, parameters: dict[str, Parameter]
) -> dict[str, Parameter]:
    """Return the parameters that are positive, with limits from the profile likelihood."""

    def square(index: int, vector: np.ndarray) -> tuple[float, np.ndarray]:
        """A standard deviation has a corner at zero, and its square has none."""
        values, slopes = with_slopes(model, vector, np.eye(len(vector)))
        return values[index] ** 2, 2 * values[index] * slopes[:, index]

    found = {}
    for j, ((name, own), kind) in enumerate(zip(parameters.items(), kinds(model), strict=True)):
        if kind in ("sd", "log"):
            ends = limits(result, functools.partial(square, j), float(t_quantile(math.inf)))
            found[name] = Parameter(own.estimate, own.sd, *map(math.sqrt, ends))
    return found


def _coefficient(estimate: float, error: float, df: float, _: float) -> Limits:
    return estimate - t_quantile(df) * error, estimate + t_quantile(df) * error


def _sd(estimate: float, error: float, df: float, size: float) -> Limits:
    return np.sqrt(
        sampling_distribution.variance_quantiles(estimate, error, df, size, np.array(INTERVAL))
    )


def _positive(estimate: float, error: float, df: float, _: float) -> Limits:
    if _UNBOUNDED * estimate <= (reach := t_quantile(df) * error):
        return 0, estimate + reach
    return estimate * np.exp([-reach / estimate, reach / estimate])


def _correlation(estimate: float, error: float, df: float, size: float) -> Limits:
    """With Student's quantile, Fisher's transform has very nearly its small-sample width."""
    if abs(estimate) > 1 - 1e-9:
        return -1, 1
    reach = t_quantile(df) * error / (1 - estimate**2) * math.sqrt(size / df if size > df else 1)
    return np.tanh(math.atanh(estimate) + np.array([-reach, reach]))


def _chance(estimate: float, error: float, df: float, size: float) -> Limits:
    return (np.array(_correlation(2 * estimate - 1, 2 * error, df, size)) + 1) / 2


_LIMITS = {
    "identity": _coefficient,
    "sd": _sd,
    "log": _positive,
    "correlation": _correlation,
    "logit": _chance,
}


def examine_maximum(
    model: MixedModel, result: Result, spread: Sampling, draws: np.ndarray
) -> Result:
    """Add the problems that only a mixed model's own terms can name, and take on the `draws`."""
    size, draws = len(model.fixed.mean), draws.copy()
    # The first draw is the maximum itself, and so are the three that mirror it.
    draws[:4] = result.centre
    infinite = (
        _separation(model, result, model.names.every[:size]) if model.family.is_discrete else []
    )
    effects = model.names.effects
    labels = [name + f"|{x}" * (len(effects) > 1) for x, own in effects.items() for name in own]
    singular = _boundary(model.parameters, result, labels)
    if unbounded := _unbounded_extras(model, result):
        draws[:, unbounded] = result.centre[unbounded]
        which = listed(model.names.every[j] for j in unbounded)
        cause = f"The data put no bound on {which}, whose maximum may be at an end of its range."
        step = "Fit the posterior instead, or use a family or a formula without it."
        singular.append(Problem("caution", cause, step))
    problems = infinite + singular + result.problems + spread.problems
    return result._replace(draws=draws, problems=list(dict.fromkeys(problems)))


def _unbounded_extras(model: MixedModel, result: Result) -> list[int]:
    first = len(result.centre) - len(model.parameters.extra_origin)
    return [j for j in range(first, len(result.centre)) if result.shape.sd[j] > _UNBOUNDED / 2]


def _boundary(parameters: Parameters, result: Result, effects: list[str]) -> list[Problem]:
    """Report group effects that the maximum gives no variance of their own."""
    diagonal, error = parameters.split(result.centre)[1], parameters.split(result.shape.sd)[1]
    zero = np.abs(diagonal) < sampling_distribution.AT_BOUNDARY * np.minimum(error, 1)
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
