"""Find the peak, add the remainder that is measured there, and correct the Gaussian around it."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import numpy as np

from platewise.inference import grouped_fit
from platewise.inference.optimise import bfgs, mode_search
from platewise.inference.optimise.bfgs import Curvature
from platewise.inference.optimise.mode_search import Effort, Mode, Value
from platewise.inference.posterior import joint_crossed, tiers
from platewise.inference.posterior.sampling import Roles
from platewise.inference.result import Result, Sweeps
from platewise.inference.verdict import Problem, graded
from platewise.integrate import programs
from platewise.integrate.ep import effects, remainder
from platewise.integrate.ep.density import UNUSED, Density, QuadraticCorrection, UnsettledError
from platewise.integrate.ep.propagation import Propagation
from platewise.integrate.grouped.importance import BLOCK
from platewise.integrate.grouped.marginal import Particles, Positions, Vector
from platewise.model.crossed import Crossed, Globals
from platewise.runtime.progress import Progress
from platewise.runtime.settings import one_blas_thread

_MAX_ROUNDS = 6
# These are in standard deviations of theta.
_DIFFERENCE, _NEGLIGIBLE, _STEADY = 0.25, 0.05, 0.5
_RECHECKED = 8
_FREE_WORK = 5e5
_SIMPLIFY = "Fit the posterior of at most 20,000 rows, which can turn to MCMC, or drop a factor."


class _Measured(NamedTuple):
    """The remainder, its error, how far that error moves theta, and how far its series does."""

    ridge: QuadraticCorrection
    error: float = 0.0
    noise: float = 0.0
    series_move: float = 0.0
    particles: Particles = UNUSED

    @property
    def problems(self) -> list[Problem]:
        cause = f"The Monte Carlo error of the estimate is {self.noise:.2g} sd."
        problems = graded(self.noise, 0.2, 0.5, cause, _SIMPLIFY)
        cause = (
            "The rows say little about the effects of a factor other than the largest, and the "
            f"series that allows for that moves the estimate by {self.series_move:.2g} sd."
        )
        return problems + graded(self.series_move, 0.5, 1.5, cause, _SIMPLIFY)


@jax.enable_x64()
@one_blas_thread()
def fit(
    model: Crossed,
    of_theta: Globals,
    roles: Roles,
    *,
    restricted: bool,
    seed: int,
    progress: Progress | None,
) -> Result:
    """Return the posterior or, if theta has no prior, the maximum."""
    rng, first = np.random.default_rng(seed), of_theta.starts[0]
    for_theta = programs.compile_for_theta(of_theta.density, first)
    plain = Density(
        Propagation(model), for_theta, QuadraticCorrection(first, 0 * first), restricted, progress
    )
    ml = of_theta.density.prior is None
    has_chains = not (ml or model.is_gaussian) and plain.num_rows <= joint_crossed.MAX_ROWS
    try:
        tops = grouped_fit.contenders([_peak(plain, start) for start in of_theta.starts], ml=ml)
        found = [_finish(rng, plain, top, roles, ml=ml, has_chains=has_chains) for top in tops]
    except UnsettledError:
        if not has_chains:
            raise
        return joint_crossed.fit(rng, plain, of_theta, roles)
    return grouped_fit.greatest(found)


def _peak(target: Density, start: Vector, guess: Curvature | None = None) -> Mode:
    tolerance = mode_search.tolerance_for(target)
    target = target.during("Finding the peak").to_within(tolerance, 0.1)
    here = target.sweep(start, UNUSED)
    if here.value == -np.inf:
        raise UnsettledError
    target.settle(here)
    if guess is None:
        rough = Curvature(np.eye(len(start)) / math.sqrt(target.propagation.pattern.groups))
        # With the sites held still, this is a first guess that takes one step for each parameter.
        guess = bfgs.curvature(target.to_within(math.inf), start, UNUSED, rough, attempts=1)
    here, guess = mode_search.optimise(
        target, here, guess, UNUSED, Effort(), tolerance, target.curvature
    )
    return Mode(here.position, guess, UNUSED, mode_search.unconverged(here, guess), here)


def _finish(
    rng: np.random.Generator,
    target: Density,
    top: Mode,
    roles: Roles,
    *,
    ml: bool,
    has_chains: bool,
) -> Result:
    """If the fit `has_chains` to turn to, it gives up at the first check that it fails."""
    target.settle(top.last)
    measured, move = _Measured(target.ridge), 0.0
    for _ in range(0 if target.propagation.model.is_gaussian else _MAX_ROUNDS):
        measured = _measure(rng, target, top)
        if has_chains and measured.problems:
            raise UnsettledError
        change = measured.ridge(top.position)[1] - target.ridge(top.position)[1]
        target = dataclasses.replace(target, ridge=measured.ridge)
        if (move := top.curvature.distance(change)) > _NEGLIGIBLE * (1 if target.is_cheap else 4):
            top = _peak(target, top.position, top.curvature)
        else:
            top = top._replace(position=top.position + top.curvature.step(change))
        if move < _STEADY:
            break
    last = target.to_within(0.01).sweep(top.position, UNUSED)
    if not top.problems:
        top = top._replace(position=top.position + top.curvature.step(last.gradient))
        top = top._replace(problems=mode_search.unconverged(last, top.curvature))
    target = target.to_within(0.05 if target.is_cheap else 0.2)
    height = Value(last.value, measured.error, math.inf)
    # Chains on everything at once are far sooner done than chains whose every step is a sweep.
    effort = Effort(dear_sweeps=True, chain_iterations=0 if has_chains else Effort.chain_iterations)
    found = tiers.conclude(rng, target, top, height, effort, roles, ml=ml)

    cause = f"The correction for short groups still moves the estimate by {move:.2g} sd."
    problems = graded(move, _STEADY, 2 * _STEADY, cause, _SIMPLIFY)
    problems += measured.problems
    if not ml and measured.ridge.slope > _NEGLIGIBLE:
        problems += _check_ridge(target, found.draws[:_RECHECKED], measured.particles)
    if has_chains and (problems or found.problems):
        raise UnsettledError
    halvings = 6 if target.is_cheap else 3 if found.tier in tiers.CORRECTED else 0
    own = {"remainder": measured.ridge.value, "series_move": measured.series_move}
    return Result(
        None,
        top.position if ml else found.draws.mean(axis=0),
        top.curvature,
        found.draws,
        None,
        "log_likelihood" if ml else "log_evidence",
        found.value,
        found.error,
        found.tier,
        diagnostics=own | found.diagnostics,
        problems=problems + found.problems,
        sweeps=Sweeps(target.to_within(0.02), UNUSED),
        factor_effects=functools.partial(effects.draws, target, found.draws, halvings),
    )


def _remainders(target: Density, particles: Particles, position: Vector) -> np.ndarray:
    """Return two estimates of the part within groups, its variance, and the part between them."""
    at, propagation = target.approximate(position)[1], target.propagation
    if at is None:
        return np.full(4, np.nan)
    sets = particles, particles._replace(seed=particles.seed ^ 1)
    first, second = (remainder.within_groups(propagation, at, each) for each in sets)
    between = remainder.between_groups(propagation, at).sum()
    return np.array([first.sum(), second.sum(), np.sum((first - second) ** 2) / 4, between])


def _totals(target: Density, particles: Particles, positions: Positions) -> np.ndarray:
    found = target.over(functools.partial(_remainders, target, particles), positions)
    return np.array(found) @ [0.5, 0.5, 0, 1]


def _measure(rng: np.random.Generator, target: Density, top: Mode) -> _Measured:
    """Take differences of the remainder, with more particles until two sets agree on them."""
    target, root = target.during("Correcting for short groups"), top.curvature.root
    lengths = _DIFFERENCE / np.maximum(np.abs(root).max(axis=0), 1)
    points = top.position + np.vstack([0 * lengths, (root * lengths).T])
    count = BLOCK << int(np.clip(math.log2(_FREE_WORK / BLOCK / target.num_rows), 0, 4))
    while True:
        particles = mode_search.fresh(rng, count)
        found = np.array(target.over(functools.partial(_remainders, target, particles), points))
        if not np.isfinite(found).all():
            return _Measured(target.ridge, math.inf, math.inf)
        first, second, _, between = (found[1:] - found[0]).T / lengths
        noise = float(np.linalg.norm(first - second)) / 2
        if noise <= _NEGLIGIBLE or not Effort(particles=4096).allows(4 * count, target):
            break
        count *= 4
    gradient = (first + second) / 2 + between
    slope, value = float(np.linalg.norm(gradient)), float(found[0] @ [0.5, 0.5, 0, 1])
    axis = gradient / (slope or 1)
    ridge = QuadraticCorrection(top.position, np.linalg.solve(root.T, axis), value, slope)
    if slope > _NEGLIGIBLE:
        length = 1 / max(np.abs(root @ axis).max(), 1)
        ends = top.position + np.outer([-length, length], root @ axis)
        back, ahead = (_totals(target, particles, ends) - value) / length
        ridge = ridge._replace(slope=(ahead - back) / 2, curvature=(ahead + back) / length)
        if not math.isfinite(ridge.curvature):
            return _Measured(target.ridge, math.inf, math.inf)
    series_move = float(np.linalg.norm(between))
    return _Measured(ridge, math.sqrt(found[0, 2]), noise, series_move, particles)


def _check_ridge(target: Density, draws: Positions, particles: Particles) -> list[Problem]:
    target = target.during("Checking with fresh draws")
    errors = _totals(target, particles, draws) - [target.ridge(each)[0] for each in draws]
    spread = float(errors.std(ddof=1))
    cause = f"Over the posterior, the correction for short groups is off by {spread:.2g}."
    return graded(spread, 0.2, 0.5, cause, _SIMPLIFY)
