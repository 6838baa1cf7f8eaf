"""How a maximum would vary from sample to sample, allowing for few groups.

A Gaussian response has REML's covariance, even under `ml`, and Satterthwaite's degrees of freedom.
Another has the maximum's covariance, and between-within degrees of freedom.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
lazy from jaxtyping import Float

from platewise.inference.optimise import bfgs
from platewise.inference.optimise.hessian import Curvature, upper_root
from platewise.inference.policy import Policy
from platewise.inference.result import NUM_DRAWS, Result
from platewise.inference.verdict import Problem
from platewise.integrate.marginal_density import Positions, Vector
from platewise.mixed.build.likelihood import ModelRows
from platewise.mixed.build.model import MixedModel
from platewise.mixed.build.parameters import block_diagonal, entries
from platewise.mixed.coefficients import Coefficients
from platewise.mixed.formula.design import spans
from platewise.mixed.maximum import strata
from platewise.mixed.maximum.strata import Stratum
from platewise.montecarlo import lattice
from platewise.montecarlo.quantiles import chdtri, ndtr
from platewise.report.summary import INTERVAL, t_coverage, t_quantile
from platewise.runtime.settings import one_blas_thread
lazy from platewise.mixed.maximum.reml import RestrictedLikelihood

# With this many groups, in all and for each column, REML moves no limit by more than 0.5%.
_MANY_GROUPS, _MANY_FOR_A_COLUMN = 1000, 100
# Beyond this many rows, a dispersion formula that is well known everywhere is held fixed.
_MANY_ROWS = 50_000
_MIN_COVERAGE = 0.9
# In standard errors. The search stops far closer to its maximum than this.
AT_BOUNDARY = 0.05
_SCORES = np.linspace(-4, 4, 81)


class SamplingDistribution(NamedTuple):
    """The spread of the fit's vector, whose entries after the coefficients are its variance part.

    Attributes:
        centre: The maximum, with REML's variance part if the covariance is REML's.
        root: A root of its covariance. It is upper triangular by blocks, so its last axes are the
            errors of the variance part.
        coefficients: Those of the orthonormal design.
        errors: Each of the errors in `coefficients`, as a unit combination of those axes.
        effects: The stratum of each group effect.
        residual_df: The degrees of freedom of the family's extras.
        method: What the summary says of the intervals.
    """

    centre: Vector
    root: Float[np.ndarray, "vector vector"]
    coefficients: Coefficients
    errors: Float[np.ndarray, "errors variance_part"]
    effects: list[Stratum]
    residual_df: float
    method: str
    problems: list[Problem]


@one_blas_thread()
def of(
    model: MixedModel, result: Result, known: list[Stratum] | None = None
) -> SamplingDistribution:
    """The design's strata may be `known` from another response."""
    size, is_reml = len(model.parameters.origin), result.measure.startswith("restricted")
    many = max(_MANY_GROUPS, _MANY_FOR_A_COLUMN * size)
    # An effect whose column is zero in most groups rests on few, and its error then shows it.
    diagonal, error = (model.parameters.split(x)[1] for x in (result.centre, result.curvature.sd))
    reads = min(model.counts, default=0) < many or np.any(diagonal**2 < 2 * many * error**2)
    effects = (known or strata.of(model)) if reads else strata.without_reading(model)
    has_few = min((each.size for each in effects), default=0) < many
    factors = spans(model.widths)
    df = max(_frequency(model) - size - sum(effects[x.start].df for x in factors), 1)
    has_scale = any(extra.role == "dispersion" for extra in model.family.extras)
    within = Stratum(df=df, size=df + size, directions=np.eye(size)) if has_scale else None
    found = _between_within(model, result, effects, within)
    fewest = _fewest_rows_for_a_dispersion(model) if has_scale else math.inf
    holds = model.num_rows > _MANY_ROWS and fewest > _MANY_GROUPS and not model.has_one_sigma
    has_few |= fewest <= _MANY_GROUPS
    if not model.family.is_gaussian:
        found = found._replace(problems=found.problems + _doubt_of_dispersion(fewest))
    elif (has_few or is_reml) and (model.groups or not holds):
        found = _satterthwaite(model, found, holds_dispersion=holds, is_reml=is_reml)
    if model.has_one_sigma:
        # The log of the root of a chi-square variable has a variance of 1 / (2 df).
        df = 1 / max(2 * float(found.root[-1] @ found.root[-1]), 1e-9)
        found = found._replace(residual_df=max(df, 1))
    return found._replace(effects=_effective(model, found))


def _effective(model: MixedModel, sampling: SamplingDistribution) -> list[Stratum]:
    """Return the strata for the limits of their variances."""
    size, to_user = len(model.parameters.origin), np.linalg.inv(model.parameters.group_triangle)
    loadings = to_user @ model.parameters.inner_loadings(sampling.centre)
    changes = to_user @ model.parameters.inner_loadings(sampling.root.T[size:])
    found = []
    for j, (stratum, row) in enumerate(zip(sampling.effects, loadings, strict=True)):
        sd, error = np.linalg.norm(row), np.linalg.norm(changes[:, j] @ _unit(row))
        found.append(strata.effective(stratum, float(sd), float(error)))
    return found


def _frequency(model: MixedModel) -> float:
    """Count each row as often as its weight says."""
    if model.rows.first.observed.weight is None:
        return model.num_rows
    return float(model.rows.total(lambda rows: rows.weights.sum()))


def _fewest_rows_for_a_dispersion(model: MixedModel) -> float:
    """Return how many rows in effect inform the least known one: the inverse of its leverage."""
    roles = [extra.role for extra in model.family.extras]
    if model.extras[at := roles.index("dispersion")].is_one_number:
        return math.inf

    def leverage(rows: ModelRows) -> float:
        side = rows.observed.sides[at]
        assert side is not None
        return np.sum(side[0] ** 2, axis=1).max() / model.num_rows

    return 1 / max(*model.rows.over(leverage), 1e-300)


def _doubt_of_dispersion(count: float) -> list[Problem]:
    """Pooled degrees of freedom make no allowance for a dispersion that a few rows decide."""
    df = max(count - 1, 1e-3)
    if count == math.inf or t_coverage(math.inf, df, count) >= _MIN_COVERAGE:
        return []
    cause = (
        f"The dispersion of some rows rests on about {count:.0f} of them, too few for intervals."
    )
    return [Problem("caution", cause, "Fit the posterior instead, or simplify its formula.")]


def _between_within(
    model: MixedModel, result: Result, effects: list[Stratum], within: Stratum | None
) -> SamplingDistribution:
    """Give each stratum's part of the covariance the error of a chi-square variable."""
    size, root = len(model.parameters.origin), upper_root(result.curvature.root)
    of_fixed = upper_root(root[:size])
    variances = strata.conditional_variances(model, result.centre)
    weighed = [strata.weighed(x, of_fixed, v) for x, v in zip(effects, variances, strict=True)]
    # Correlated effects are estimated from the same groups, so they share one error.
    blocks = [(weighed[span], span.start) for span in spans(model.parameters.blocks)]
    blocks.sort(key=lambda block: min(each.df for each, _ in block[0]))
    if within is not None and model.extras[0].names:
        at = len(root) - size - len(model.parameters.extra_origin)
        blocks.append(([strata.weighed(within, of_fixed, 0.0)], at))
    roots, taken, slopes, errors, problems = [], 0, [], [], []
    for members, at in blocks:
        stratum = min((each for each, _ in members), key=lambda each: each.df)
        # Odds add up, so each block takes its share of what those with fewer groups have left.
        roots += [odds for _, odds in members]
        axes, lengths, _ = np.linalg.svd(np.hstack(roots), full_matrices=False)
        before, taken = taken, axes * (lengths**2 / (1 + lengths**2)) @ axes.T
        slopes.append(math.sqrt(2 / stratum.df) * (taken - before))
        errors.append(_unit(root[size + at, size:]) * np.sign(result.centre[size + at] or 1))
        problems += _undercoverage(stratum)
    slopes = np.reshape(slopes, (len(blocks), size, size))
    return SamplingDistribution(
        centre=result.centre,
        root=root,
        coefficients=Coefficients(estimate=result.centre[:size], root=of_fixed, slopes=slopes),
        errors=np.reshape(errors, (len(blocks), len(root) - size)),
        effects=[each for each, _ in weighed],
        residual_df=math.inf if within is None else within.df,
        method="t, with between-within degrees of freedom" if blocks else "normal",
        problems=problems[:1],
    )


def _undercoverage(stratum: Stratum) -> list[Problem]:
    """Maximum likelihood shrinks a variance by df / size, which Student's t does not undo."""
    if (coverage := t_coverage(stratum.df, stratum.df, stratum.size)) >= _MIN_COVERAGE:
        return []
    cause = (
        f"The fixed effects use up {stratum.size - stratum.df:.0f} of the {stratum.size:.0f} "
        "degrees of freedom of a variance, so its maximum is too small, and their 95% intervals "
        f"would cover about {math.floor(100 * coverage)}% of the time."
    )
    return [Problem("caution", cause, "Fit the posterior instead, or use fewer predictors.")]


def _satterthwaite(
    model: MixedModel, plain: SamplingDistribution, *, holds_dispersion: bool, is_reml: bool
) -> SamplingDistribution:
    """Search for the restricted maximum from the fit's, and take the covariance there."""
    size = len(model.parameters.origin)
    end = len(plain.centre) - holds_dispersion * len(model.parameters.extra_origin)
    if end == size:
        return plain
    density = RestrictedLikelihood.of(model, plain.centre, holds_dispersion)
    if (here := density.sweep(plain.centre[size:end])).value == -np.inf:
        cause = "The restricted likelihood overflows at the maximum, so its intervals mean little."
        problem = Problem("unreliable", cause, "Fit the posterior instead, or simplify the model.")
        return plain._replace(problems=[problem])
    curvature = Curvature(upper_root(plain.root[size:end]))
    if Policy(density).polishes_reml or not is_reml:
        here, curvature = bfgs.maximise(density, here, curvature)
    root, slopes = density.covariance(here.position)
    slopes = np.tensordot(curvature.root.T, slopes, 1)
    return plain._replace(
        centre=np.r_[plain.centre[:size], here.position, plain.centre[end:]],
        root=block_diagonal([root, curvature.root, plain.root[end:, end:]]),
        coefficients=plain.coefficients._replace(root=root, slopes=slopes),
        errors=np.eye(end - size, len(plain.centre) - size),
        effects=[each._replace(size=each.df) for each in plain.effects],
        method="t, with Satterthwaite's degrees of freedom on REML's covariance",
        problems=bfgs.convergence_problems(here, curvature),
    )


def variance_quantiles(
    sd: float, error: float, df: float, size: float, chances: np.ndarray
) -> np.ndarray:
    """Return quantiles of the confidence distribution of a variance, given its root's error.

    The estimate plus a constant, which is the noise in one group's estimate, is taken to be a
    mean square: a chi-square variable over `size`. That is exact if the groups are balanced and the
    noise is known (Williams, 1962). The error of the estimate gives that mean square's scale.
    """
    mean_square = sd * error * math.sqrt(2 * size)
    if sd < AT_BOUNDARY * error:
        # There the variance's error vanishes. That of its root still gives an upper limit.
        mean_square = (t_quantile(df) * error) ** 2 / (size / chdtri(df, INTERVAL[1]) - 1)
    return np.maximum(sd**2 + mean_square * (size / chdtri(df, chances) - 1), 0)


def draws(rng: np.random.Generator, model: MixedModel, sampling: SamplingDistribution) -> Positions:
    """Draw the variance part, and then Gaussian coefficients with the covariance that it implies.

    So variances have the limits of `variance_quantiles`, and coefficients those of Student's t.
    Each four draws mirror one another, which keeps the coefficients' mean at their estimate.
    """
    size, (centre, root, coefficients, errors, effects, *_) = len(model.parameters.origin), sampling
    signs = np.repeat([[1, 1], [-1, 1]], [size, len(centre) - size], axis=1)
    normal = lattice.normal_points(rng, NUM_DRAWS // 2, len(centre))[:, None] * signs[None]
    given, axes = np.split(normal.reshape(NUM_DRAWS, -1), [size], axis=1)
    found = centre + axes @ root[:, size:].T

    # Along these directions the covariance's errors are nearly those of separate variances.
    directions = np.linalg.eigh(np.sum(coefficients.slopes @ coefficients.slopes, axis=0))[1]
    changes = np.sum(coefficients.slopes @ directions * directions, axis=1).T
    basis = coefficients.root @ directions
    standard = np.linalg.solve(basis, root[:size, :size] @ given.T)
    for row, change in zip(standard, changes, strict=True):
        df = 2 / np.clip(change @ change, 1e-9, 2)
        row *= _inflation(df, axes @ _unit(change @ errors))
    found[:, :size] += (basis @ standard).T

    rows, columns = entries(model.parameters.blocks)
    for j, stratum in enumerate(effects):
        at = size + np.flatnonzero(rows == j)
        slope = _unit(centre[at]) @ root[at, size:]
        sd, error = float(np.linalg.norm(centre[at])), float(np.linalg.norm(slope))
        variances = variance_quantiles(
            sd, error, stratum.df, stratum.size, ndtr(axes @ _unit(slope))
        )
        lengths = np.maximum(np.linalg.norm(found[:, at], axis=1), 1e-300)
        found[:, at] *= (np.sqrt(variances) / lengths)[:, None]
    # A column of L can change sign freely, and effects that are linear in it need one sign.
    for j in range(len(effects)):
        at = size + np.flatnonzero(columns == j)
        found[:, at] *= np.where(found[:, [size + j]] * centre[size + j] < 0, -1, 1)
    if model.has_one_sigma:
        scores = axes @ _unit(root[-1, size:])
        found[:, -1] = centre[-1] + np.log(_inflation(sampling.residual_df, scores))
    return found


def _inflation(df: float, scores: np.ndarray) -> np.ndarray:
    """Return the root of df over a chi-square variable, rising with its normal score."""
    return np.exp(np.interp(scores, _SCORES, np.log(df / chdtri(df, ndtr(_SCORES))) / 2))


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) or 1)
