"""Find the peak of the marginal density, with as many particles as it turns out to need."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from platewise.inference.optimise import bfgs
from platewise.inference.optimise.bfgs import Curvature
from platewise.inference.verdict import Problem, graded
from platewise.integrate.grouped.importance import BLOCK
from platewise.integrate.grouped.marginal import Marginal, Particles, Sweep, Vector
from platewise.integrate.marginal_density import MarginalDensity
from platewise.montecarlo.weights import log_mean_exp

_PILOT_SUPPORT = 300
# A pilot this many times smaller than the data is worth a check that it can be probed instead.
_STAND_IN_SHARE = 20
_STEADY = 0.1
_SMOOTH = 256
# The small standard errors of a large table leave little room for bias.
_ON_ANY_DATA = 512
_MIN_EFFECTIVE = 4.0
_FREE_WORK = 5e6
_SIMPLIFY = "Simplify the model, or look for groups with extreme data."


@dataclasses.dataclass(frozen=True)
class Effort:
    """The most that a fit spends before it gives a verdict other than `ok`."""

    particles: int = 16_384
    row_particles: float = 4e9
    steps: int = 300
    surrogate_rounds: int = 12
    importance_draws: int = 12_288
    # Where a sweep is a factorisation, the samplers take fewer draws.
    dear_sweeps: bool = False
    chain_iterations: int = 1000

    def allows(self, count: int, target: MarginalDensity) -> bool:
        affordable = max(self.row_particles / target.num_rows, _ON_ANY_DATA)
        return count <= min(self.particles, affordable)


class Mode(NamedTuple):
    """The maximum, and the Gaussian around it.

    Attributes:
        position: The estimate, from fresh particles.
        curvature: The true curvature there.
        particles: Particles that were found to be enough.
        problems: The checks that failed.
        last: The last sweep of the search.
        stand_in: A sample of the groups that has the density's shape, if one was found.
    """

    position: Vector
    curvature: Curvature
    particles: Particles
    problems: list[Problem]
    last: Sweep
    stand_in: MarginalDensity | None = None


class Value(NamedTuple):
    """A log density, its Monte Carlo error, and the worst group's effective sample size."""

    value: float
    error: float
    effective_size: float


def fresh(rng: np.random.Generator, count: int) -> Particles:
    """Return particles that have not been used before."""
    return Particles(count, int(rng.integers(2**32)))


def first_count(target: Marginal) -> int:
    """Return the number of particles to begin with, which grows with the size of z."""
    return BLOCK << min(max(len(target.model.local_start) - 2, 0), 3)


def fewer(particles: Particles, target: MarginalDensity) -> Particles:
    """Thin the particles, where that saves time, for work that their error hardly affects.

    That is differences of the gradient, in which it cancels, and the first steps of a search.
    """
    count = particles.number if target.is_cheap else max(particles.number // 4, BLOCK)
    return particles._replace(number=count)


def find_mode(
    rng: np.random.Generator, target: Marginal, pilot: Marginal, start: Vector, effort: Effort
) -> Mode:
    """Maximise, then raise the particle count until fresh particles stop moving the estimate.

    `pilot` is the target itself, or a random sample of its groups that gets close cheaply.
    """
    target, pilot = target.during("Finding the peak"), pilot.during("Finding the peak")
    particles = fresh(rng, first_count(target))
    rough = fewer(particles, target)
    here = bfgs.first_sweep(pilot, start, rough)
    guess = bfgs.first_curvature(pilot, here, rough)
    if pilot.weight != 1:
        remeasure = functools.partial(_true_curvature, pilot, pilot, rough)
        here, guess = optimise(pilot, here, guess, rough, effort, 1.0, remeasure)
    elif rough != particles:
        steps = min(len(start) + 12, effort.steps)
        here, guess = bfgs.ascend(target, here, guess, rough, tolerance=1.0, max_steps=steps)
    if pilot.weight != 1 or rough != particles:
        # A row that the pilot lacks may overflow at the pilot's maximum.
        here = bfgs.first_sweep(target, here.position, particles, fallback=start)
    tolerance = tolerance_for(target)
    while True:
        remeasure = functools.partial(_true_curvature, target, pilot, fewer(particles, target))
        here, guess = optimise(target, here, guess, particles, effort, tolerance, remeasure)
        check = target.during("Checking with fresh draws").sweep(
            here.position, fresh(rng, _check_count(target, particles.number))
        )
        move = guess.distance(check.gradient - here.gradient) if check.value > -np.inf else np.inf
        # Too few particles can also make the surface too rough to climb.
        stuck = unconverged(here, guess) and particles.number < _SMOOTH
        if (move <= _STEADY and not stuck) or not effort.allows(8 * particles.number, target):
            break
        particles = fresh(rng, 4 * particles.number)
        retry = target.sweep(here.position, particles)
        if retry.value == -np.inf:
            break
        here = retry

    problems = unconverged(here, guess)
    cause = f"With {particles.number} particles a group, the estimate still moves by {move:.2g} sd."
    problems += graded(move, 2 * _STEADY, 0.5, cause, _SIMPLIFY)
    position = here.position
    if not problems:
        position = position + guess.step(check.gradient)
    is_small = _STAND_IN_SHARE * pilot.totals.groups <= target.totals.groups
    stand_in = pilot if is_small and _is_typical(pilot, fewer(particles, target), here) else None
    return Mode(position, guess, particles, problems, here, stand_in)


def tolerance_for(target: MarginalDensity) -> float:
    """Return how near the maximum to stop, in sd. Steps are dearer on more rows."""
    return min(max(1e-7 * target.num_rows, 1e-4), 0.05)


def unconverged(here: Sweep, shape: Curvature) -> list[Problem]:
    remaining = shape.distance(here.gradient) if shape.ascent is None else np.inf
    cause = "The search for the maximum did not converge."
    return graded(remaining, _STEADY, 0.5, cause, _SIMPLIFY)


def _check_count(target: Marginal, count: int) -> int:
    """Return at least twice the count, and more where more cost next to nothing."""
    free = 1 << max(int(math.log2(_FREE_WORK / target.num_rows)), 0)
    return max(2 * count, min(free, 16 * count))


def optimise(
    target: MarginalDensity,
    here: Sweep,
    guess: Curvature,
    particles: Particles,
    effort: Effort,
    tolerance: float,
    remeasure: Callable[[Sweep, Curvature], Curvature],
) -> tuple[Sweep, Curvature]:
    """Alternate BFGS with the true Hessian until that agrees that this is a maximum."""
    max_steps = min(len(here.position) + 12, effort.steps)
    for attempt in range(max(effort.steps // max_steps, 1)):
        before = here
        here, guess = bfgs.ascend(
            target, here, guess, particles, tolerance=tolerance, max_steps=max_steps
        )
        guess = remeasure(here, guess)
        if guess.ascent is not None:
            step = guess.ascent / max(1, np.abs(guess.ascent).max())
            step *= 1 if step @ here.gradient >= 0 else -1
            here = bfgs.line_search(target, here, step, particles) or here
        elif guess.distance(here.gradient) < max(2 * tolerance, 0.003):
            break
        if here is before and attempt > 0:
            break
    return here, guess


def _true_curvature(
    target: Marginal, pilot: Marginal, particles: Particles, here: Sweep, guess: Curvature
) -> Curvature:
    is_enough = pilot.weight != target.weight and _is_typical(pilot, particles, here)
    return bfgs.curvature(pilot if is_enough else target, here.position, particles, guess)


def _is_typical(pilot: Marginal, particles: Particles, here: Sweep) -> bool:
    """Tell whether the pilot groups' scores show that they have the shape of all the groups.

    They must reproduce the standard errors that all groups' scores give, and not by luck: many
    of them must inform every parameter.
    """
    sample = pilot.sweep(here.position, particles)
    ratio = bfgs.from_precision(sample.outer).sd / bfgs.from_precision(here.outer).sd
    return bool(np.abs(ratio - 1).max() < 0.04 and sample.support >= _PILOT_SUPPORT)


def measure(
    rng: np.random.Generator,
    target: Marginal,
    position: Vector,
    count: int,
    effort: Effort,
    *,
    slack: float = 1.0,
) -> tuple[Value, list[Problem]]:
    """Estimate the log density from two fresh sets of particles, and its error from their gap.

    The logarithm of a mean is too low by half its relative variance, group by group. The same
    gap estimates that variance, so the bias is added back. `slack` accepts an error that many
    times the usual one.
    """
    target = target.during("Measuring the likelihood")
    count = _check_count(target, count)
    wanted = 0.02 + 0.003 * math.sqrt(target.totals.groups)
    while True:
        result, poor = _compare(target, position, fresh(rng, count), fresh(rng, count))
        enough = result.error <= slack * wanted and result.effective_size >= _MIN_EFFECTIVE
        # More particles cannot help a group whose mode was not found.
        if enough or result.effective_size == 0 or not effort.allows(2 * count, target):
            break
        count *= 4 if result.error > 3 * wanted and effort.allows(4 * count, target) else 2

    cause = f"The proposal is poor in {poor} of the groups, even with {2 * count} particles."
    problems = graded(poor, 0, 0.01 * target.totals.groups, cause, _SIMPLIFY)
    cause = f"The log-likelihood's Monte Carlo error is {result.error:.2g}."
    return result, problems + graded(result.error, 5 * wanted, 50 * wanted, cause, _SIMPLIFY)


def _compare(target: Marginal, position: Vector, *sets: Particles) -> tuple[Value, int]:
    """Return the value that two sets of particles give, and the number of groups with too few."""

    def of_shard(shard: Marginal) -> list[float]:
        (first, sizes), (second, more) = (shard.by_group(position, each) for each in sets)
        variance, sizes = np.sum(np.tanh((second - first) / 2) ** 2), np.nan_to_num(sizes + more)
        value = np.sum(log_mean_exp(np.array([first, second]))) + variance / 2
        return [value, variance, np.sum(sizes < _MIN_EFFECTIVE), sizes.min()]

    def own() -> np.ndarray:
        found, cluster = np.array([of_shard(each) for each in target.by_shard()]), target.cluster
        least = found[:, 3].min() * (np.arange(cluster.processes) == cluster.process_id)
        return np.r_[found[:, :3].sum(axis=0), least]

    with np.errstate(invalid="ignore"):
        value, variance, poor, *least = target.summed((2, position, sets), own)
    value += np.asarray(target.programs.for_theta(position))[0, 0]
    value = float(value) if np.isfinite(value) else -math.inf
    return Value(value, math.sqrt(variance), float(min(least))), int(poor)
