"""The standard errors and limits of the parameters that a maximum reports."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from platewise.inference.result import Result
from platewise.mixed.build.model import MixedModel
from platewise.mixed.build.parameters import pairs
from platewise.mixed.coefficients import Coefficients
from platewise.mixed.maximum.sampling_distribution import SamplingDistribution, variance_quantiles
from platewise.report.summary import INTERVAL, Parameter, t_quantile
lazy from platewise.inference.optimise.profile import limits

# On the link scale: odds or a rate that are uncertain by a factor of 20,000.
UNBOUNDED = 10.0


def _kinds(model: MixedModel) -> list[str]:
    """Return what each reported parameter is, or its link. That decides the form of its limits."""
    sizes = map(len, model.parameters.split(model.starts[0])[:3])
    found = np.repeat(["identity", "sd", "correlation"], list(sizes)).tolist()
    if model.family.levels:
        return found[1:] + ["identity"] * (len(model.extras) + 1)
    return found + (["sd"] if model.has_one_sigma else model.extra_links)


def _with_slopes(
    model: MixedModel, vector: np.ndarray, axes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the reported parameters, and their derivatives along each of the axes."""
    # An imaginary step gives a derivative with no loss of digits.
    with np.errstate(all="ignore"):
        values = model.reported(vector + 1e-30j * axes)
    return values[0].real, np.imag(values) * 1e30


def coefficients(model: MixedModel, sampling: SamplingDistribution) -> Coefficients:
    """Return the coefficients of the user's columns."""
    parameters, (estimate, root, slopes) = model.parameters, sampling.coefficients
    matrix = parameters.to_coefficients
    return Coefficients(
        estimate=parameters.origin + matrix @ estimate, root=matrix @ root, slopes=slopes
    )


def wald(model: MixedModel, maximum: np.ndarray, sampling: SamplingDistribution) -> list[Parameter]:
    """Return the maximum, with standard errors by the delta method, and limits."""
    estimates = _with_slopes(model, maximum, np.zeros((1, len(maximum))))[0].tolist()
    centres, slopes = _with_slopes(model, sampling.centre, sampling.root.T)
    record, size = coefficients(model, sampling), len(model.parameters.origin)
    df = record.degrees_of_freedom(np.eye(size)).tolist()
    correlated = zip(*pairs(model.parameters.blocks), strict=True)
    middle = [
        *sampling.effects,
        *(min(sampling.effects[i], sampling.effects[j], key=lambda x: x.df) for i, j in correlated),
    ]
    strata = [*((x, x) for x in df), *(x[:2] for x in middle)]
    if model.family.levels:
        # The thresholds move with the intercept, which is not reported.
        strata = strata[1:] + strata[:1] * (len(model.extras) + 1)
    strata += [(sampling.residual_df,) * 2] * (len(estimates) - len(strata))
    errors, every = np.linalg.norm(slopes, axis=0).tolist(), _kinds(model)
    found, quantiles = [], t_quantile(np.array([df for df, _ in strata]))
    for j, (kind, estimate, error) in enumerate(zip(every, estimates, errors, strict=True)):
        ends = _limits(kind, float(centres[j]), error, quantiles[j] * error, *strata[j])
        lower, upper = np.array(ends, float).tolist()
        # Limits are around REML's estimate, from which that of `ml` can be far.
        lower, upper = min(lower, estimate), max(upper, estimate)
        found.append(Parameter(estimate=estimate, sd=error, lower=lower, upper=upper))
    return found


def profile(model: MixedModel, result: Result, parameters: list[Parameter]) -> dict[str, Parameter]:
    """Return the parameters that are positive, with limits from the profile likelihood."""

    def square(index: int, vector: np.ndarray) -> tuple[float, np.ndarray]:
        """A standard deviation has a corner at zero, and its square has none."""
        values, slopes = _with_slopes(model, vector, np.eye(len(vector)))
        return values[index] ** 2, 2 * values[index] * slopes[:, index]

    assert result.density is not None
    found, names, reach = {}, model.reported_names, float(t_quantile(math.inf))
    for j, (parameter, kind) in enumerate(zip(parameters, _kinds(model), strict=True)):
        if kind in ("sd", "log"):
            quantity = functools.partial(square, j)
            ends = limits(result.density, result.centre, result.curvature, quantity, reach)
            found[names[j]] = parameter._replace(lower=math.sqrt(ends[0]), upper=math.sqrt(ends[1]))
    return found


def _limits(
    kind: str, estimate: float, error: float, reach: float, df: float, size: float
) -> Sequence[ArrayLike] | np.ndarray:
    """`df` and `size` are those of the parameter's stratum, and `reach` is Student's for them."""
    match kind:
        case "identity":
            return estimate - reach, estimate + reach
        case "sd":
            return np.sqrt(variance_quantiles(estimate, error, df, size, np.array(INTERVAL)))
        case "log" if UNBOUNDED * estimate <= reach:
            return 0, estimate + reach
        case "log":
            return estimate * np.exp([-reach / estimate, reach / estimate])
        case "logit":
            ends = _limits("correlation", 2 * estimate - 1, 2 * error, 2 * reach, df, size)
            return (np.array(ends) + 1) / 2
        case "correlation" if abs(estimate) > 1 - 1e-9:
            return -1, 1
    # With Student's quantile, Fisher's transform has very nearly its small-sample width.
    reach = reach / (1 - estimate**2) * math.sqrt(size / df if size > df else 1)
    return np.tanh(math.atanh(estimate) + np.array([-reach, reach]))
