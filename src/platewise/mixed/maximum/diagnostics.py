"""The problems of a maximum that only a mixed model's terms can name."""

import numpy as np

from platewise.errors import listed
from platewise.inference.result import Result
from platewise.inference.verdict import Problem
from platewise.mixed.build.likelihood import ModelRows
from platewise.mixed.build.model import MixedModel
from platewise.mixed.maximum.intervals import UNBOUNDED
from platewise.mixed.maximum.sampling_distribution import AT_BOUNDARY, SamplingDistribution


def examined(
    model: MixedModel, result: Result, sampling: SamplingDistribution, draws: np.ndarray
) -> Result:
    """Add those problems, and take on the `draws`."""
    draws = draws.copy()
    # The first draw is the maximum itself, and so are the three that mirror it.
    draws[:4] = result.centre
    infinite = _separation(model, result) if model.family.is_discrete else []
    singular = _boundary(model, result)
    extras = model.parameters.split(np.arange(len(result.centre)))[-1]
    if unbounded := [j for j in extras if result.curvature.sd[j] > UNBOUNDED / 2]:
        draws[:, unbounded] = result.centre[unbounded]
        which = listed(model.names[j] for j in unbounded)
        cause = f"The data put no bound on {which}, whose maximum may be at an end of its range."
        step = "Fit the posterior instead, or use a family or a formula without it."
        singular.append(Problem("caution", cause, step))
    problems = infinite + singular + result.problems + sampling.problems
    return result._replace(draws=draws, problems=list(dict.fromkeys(problems)))


def _boundary(model: MixedModel, result: Result) -> list[Problem]:
    """Report group effects that the maximum gives no variance of their own."""
    parameters, effects = model.parameters, model.effects
    diagonal, error = parameters.split(result.centre)[1], parameters.split(result.curvature.sd)[1]
    zero = np.abs(diagonal) < AT_BOUNDARY * np.minimum(error, 1)
    if not zero.any():
        return []
    labels = [name + f"|{x}" * (len(effects) > 1) for x, each in effects.items() for name in each]
    which = listed(labels[j] for j in np.flatnonzero(zero))
    correlated = " or is perfectly correlated with the others" * (max(parameters.blocks) > 1)
    cause = (
        f"The maximum is on the boundary: the group effect {which} has zero variance"
        f"{correlated}, so intervals for it are not valid."
    )
    return [Problem("caution", cause, "Fit the posterior instead, or simplify the group term.")]


def _separation(model: MixedModel, result: Result) -> list[Problem]:
    """Name the coefficients that run to infinity because they predict some rows perfectly."""
    fixed = model.fixed.names
    root = result.curvature.root[: len(fixed)]

    def is_unbounded(rows: ModelRows) -> bool:
        x = rows.x
        most = np.linalg.norm(root) * max(x.max(initial=0), -x.min(initial=0)) * len(fixed) ** 0.5
        return bool(most >= UNBOUNDED and np.linalg.norm(x @ root, axis=1).max() >= UNBOUNDED)

    if not any(model.rows.over(is_unbounded)):
        return []
    reach = np.linalg.norm(model.parameters.to_coefficients @ root, axis=1)
    reach *= np.hypot(model.fixed.sd, model.fixed.mean)
    which = listed(name for name, size in zip(fixed, reach, strict=True) if size > reach.max() / 10)
    cause = (
        f"The data put no bound on the effect of {which}, which may predict some rows perfectly."
    )
    return [Problem("unreliable", cause, "Fit the posterior instead: its priors keep it finite.")]
