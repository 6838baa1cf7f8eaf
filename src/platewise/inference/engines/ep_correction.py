"""Measure what EP's evidence lacks near a mode, and fit a quadratic correction to it."""

import functools
import math
from typing import NamedTuple

import numpy as np

from platewise.inference.optimise.mode_search import Mode
from platewise.inference.policy import Effort
from platewise.inference.verdict import LIMITS, Problem, graded
from platewise.integrate.ep import correction
from platewise.integrate.ep.density import EPDensity, QuadraticCorrection
from platewise.integrate.marginal_density import BLOCK, Particles, Positions, Vector

# The correction is measured again while it moves the mode by more than this many sd.
STEADY = 0.5
_NEXT_STEP = "Fit the posterior of at most 20,000 rows, which can turn to MCMC, or drop a factor."
# These are in standard deviations of theta.
_DIFFERENCE, _NEGLIGIBLE = 0.25, 0.05
_RECHECKED = 8
_FREE_WORK = 5e5
# The mean of the two estimates within groups, plus the part between them.
_TOTAL = [0.5, 0.5, 0, 1]


class MeasuredCorrection(NamedTuple):
    """The correction, and how far it can be trusted.

    Attributes:
        error: The Monte Carlo error of its value.
        noise: How far, in sd, that of its gradient moves theta.
        series_move: How far the series between groups does.
        particles: Those that measured it.
        last_move: How far it moved the mode, in sd, from where the one before it had left that.
    """

    correction: QuadraticCorrection
    error: float = 0.0
    noise: float = 0.0
    series_move: float = 0.0
    particles: Particles | None = None
    last_move: float = 0.0

    @property
    def problems(self) -> list[Problem]:
        move = self.last_move
        cause = f"The correction for short groups still moves the estimate by {move:.2g} sd."
        problems = graded(move, STEADY, 2 * STEADY, cause, _NEXT_STEP)
        cause = f"The Monte Carlo error of the estimate is {self.noise:.2g} sd."
        problems += graded(self.noise, 0.2, 0.5, cause, _NEXT_STEP)
        cause = (
            "The rows say little about the effects of a factor other than the largest, and the "
            f"series that allows for that moves the estimate by {self.series_move:.2g} sd."
        )
        return problems + graded(self.series_move, LIMITS["series_move"], 1.5, cause, _NEXT_STEP)


def measure(rng: np.random.Generator, mode: Mode[EPDensity]) -> MeasuredCorrection:
    """Take differences of the correction, with more particles until two sets agree on them."""
    density, root = mode.density.during("Correcting for short groups"), mode.curvature.root
    failed = MeasuredCorrection(density.correction, error=math.inf, noise=math.inf)
    lengths = _DIFFERENCE / np.maximum(np.abs(root).max(axis=0), 1)
    points = mode.position + np.vstack([0 * lengths, (root * lengths).T])
    count = BLOCK << int(np.clip(math.log2(_FREE_WORK / BLOCK / density.num_rows), 0, 4))
    while True:
        particles = Particles.fresh(rng, count)
        found = _corrections(density, particles, points)
        if not np.isfinite(found).all():
            return failed
        first, second, _, between = (found[1:] - found[0]).T / lengths
        noise = float(np.linalg.norm(first - second)) / 2
        if noise <= _NEGLIGIBLE or not Effort(particles=4096).allows(4 * count, density):
            break
        count *= 4
    gradient = (first + second) / 2 + between
    slope, value = float(np.linalg.norm(gradient)), float(found[0] @ _TOTAL)
    axis, curvature = gradient / (slope or 1), 0.0
    if slope > _NEGLIGIBLE:
        length = 1 / max(np.abs(root @ axis).max(), 1)
        ends = mode.position + np.outer([-length, length], root @ axis)
        back, ahead = (_corrections(density, particles, ends) @ _TOTAL - value) / length
        slope, curvature = (ahead - back) / 2, (ahead + back) / length
        if not math.isfinite(curvature):
            return failed
    direction = np.linalg.solve(root.T, axis)
    return MeasuredCorrection(
        QuadraticCorrection(
            origin=mode.position, direction=direction, value=value, slope=slope, curvature=curvature
        ),
        error=math.sqrt(found[0, 2]),
        noise=noise,
        series_move=float(np.linalg.norm(between)),
        particles=particles,
    )


def check(density: EPDensity, measured: MeasuredCorrection, draws: Positions) -> list[Problem]:
    """Compare the quadratic with the correction itself, at a few draws of the posterior."""
    if measured.particles is None or measured.correction.slope <= _NEGLIGIBLE:
        return []
    density, draws = density.during("Checking with fresh draws"), draws[:_RECHECKED]
    errors = _corrections(density, measured.particles, draws) @ _TOTAL
    spread = float(np.std(errors - [measured.correction(each)[0] for each in draws], ddof=1))
    cause = f"Over the posterior, the correction for short groups is off by {spread:.2g}."
    return graded(spread, 0.2, 0.5, cause, _NEXT_STEP)


def _corrections(density: EPDensity, particles: Particles, positions: Positions) -> np.ndarray:
    return np.array(density.over(functools.partial(_parts, density, particles), positions))


def _parts(density: EPDensity, particles: Particles, position: Vector) -> np.ndarray:
    """Return two estimates of the part within groups, its variance, and the part between them."""
    at, propagation = density.approximate(position)[1], density.propagation
    if at is None:
        return np.full(4, np.nan)
    sets = particles, particles._replace(seed=particles.seed ^ 1)
    first, second = (correction.within_groups(propagation, at, each) for each in sets)
    between = correction.between_groups(propagation, at).sum()
    return np.array([first.sum(), second.sum(), np.sum((first - second) ** 2) / 4, between])
