"""How much a fit spends: every budget and threshold that depends on the cost of a sweep.

A sweep is one evaluation of log p(y | theta), over all the data. The values were set together,
against the study of hard problems in the benchmarks, which any change to them must pass again.
"""

import dataclasses
import math
from typing import cast

import numpy as np

from platewise.inference.verdict import LIMITS
from platewise.integrate.grouped.marginal import Marginal
from platewise.integrate.marginal_density import BLOCK, MarginalDensity
from platewise.montecarlo.spread import Errors

# Up to this cost, in rows, a sweep is so quick that thousands of them hardly matter.
_CHEAP = 20_000
# The small standard errors of a large table leave little room for bias.
_PARTICLES_ON_ANY_DATA = 512
# A sweep of this many rows times particles costs next to nothing.
_FREE_ROW_PARTICLES = 5e6
_MAX_UNCOMPILED_WORK = 3e7
_SAMPLING_SWEEPS = 1500
SEARCH_SWEEPS = 20
"""A search for the mode of a large table takes about as much work as this many sweeps."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Effort:
    """The most that a fit spends before it gives a verdict other than `ok`."""

    particles: int = 16_384
    row_particles: float = 4e9
    steps: int = 300
    surrogate_rounds: int = 12
    importance_draws: int = 12_288
    effective_draws: int = 2000
    chain_iterations: int = 1000

    def allows(self, count: int, density: MarginalDensity) -> bool:
        """Tell whether a sweep may have this many particles for each group."""
        affordable = max(self.row_particles / density.num_rows, _PARTICLES_ON_ANY_DATA)
        return count <= min(self.particles, affordable)


FACTORISING = Effort(effective_draws=1000)
"""Where a sweep is a factorisation, the samplers take fewer draws."""


class Policy:
    """The choices that follow from whether a density is cheap to sweep."""

    def __init__(self, density: MarginalDensity) -> None:
        self._is_cheap = cheap = density.cost <= _CHEAP

        # How near the mode to stop, in sd. A step costs more on more rows.
        self.mode_tolerance = min(max(1e-7 * density.num_rows, 1e-4), 0.05)
        # The scores' outer products are a free first Hessian, but a rougher one than differences.
        self.starts_from_scores = not cheap
        # Central differences are of second order, and take twice the sweeps of forward ones.
        self.central_differences = cheap
        # Each restart of the search for other modes takes up to forty steps.
        self.num_restarts = 4 if cheap else 1
        # A standard error is checked along every axis, or only along the longest.
        self.num_checked_axes = None if cheap else 1
        # A restricted maximum is polished on the exact likelihood, in double precision.
        self.polishes_reml = cheap

        # More rounds of probes measure the residuals better, and so can accept larger ones. That
        # is worth their cost only where importance sampling is slow.
        self.probe_limits = [0.05] if cheap else [0.1, 0.13, LIMITS["probe_residual"]]
        # The tails are probed along every axis, or along a few diagonals.
        self.max_tail_directions = math.inf if cheap else 3
        # More scales than this take thousands of gradients to follow, which only a strong funnel
        # repays. Milder ones are left to the samplers.
        self.max_followed_scales = math.inf if cheap else 8
        # A proposal adapts by its own weights if this share of its draws is effective. Otherwise
        # a surrogate is fitted, which takes fewer sweeps and more work between them.
        self.min_pilot_efficiency = 0.1 if cheap else 0.3
        # Smaller rounds of importance sampling stop sooner, and refit the proposal more often.
        self.importance_batch = 512 if cheap else 256
        # This many draws are swept again with more particles, to measure the particles' error.
        self.num_rechecked = 32 if cheap else 8

        # EP's sites settle to this share of their first move while the Hessian is measured, since
        # central differences are worth sites that are as exact.
        self.hessian_site_share = 0.02 if cheap else 0.1
        # And to within this move while theta is sampled.
        self.sampling_site_tolerance = 0.05 if cheap else 0.2
        # If EP's correction moves the mode by up to this many sd, one Newton step follows it.
        self.max_newton_move = 0.05 if cheap else 0.2

        # A sweep for each draw gives the effects exactly, even where an expansion would do.
        self.draws_effects_exactly = cheap

    def min_effective_draws(self, effort: Effort) -> int:
        """Return the fewest draws that will do, however well they seem to know the spreads."""
        return effort.effective_draws if self._is_cheap else 400

    def is_precise(self, errors: Errors, num_draws: float) -> bool:
        """Tell whether more draws would not be worth their sweeps.

        A very heavy tail leaves an sd uncertain for good, so the aim is lowered once many draws
        have been spent on it.
        """
        if not self._is_cheap:
            return errors.width <= (0.04 if num_draws >= 1500 else 0.035)
        return errors.width <= 0.035 if num_draws >= 4096 else max(errors) <= 0.03

    def effect_halvings(self, *, is_nonlinear: bool) -> int:
        """Return how often to halve theta's draws into regions, each of which takes a run of EP.

        One region will do unless the effects are far from linear in theta.
        """
        return 6 if self._is_cheap else 3 if is_nonlinear else 0


def repays_compiling(row_sweeps: float, *, is_single: bool) -> bool:
    """Tell whether JAX would make up for its seconds of start-up, over so many rows times sweeps.

    With a formula's first particles it saves about 0.2 microseconds on each in single precision,
    and 0.6 in double. It saves nothing where the groups' posteriors are Gaussian.
    """
    return row_sweeps * (1 if is_single else 3) > _MAX_UNCOMPILED_WORK


def for_sampling[Density: MarginalDensity](density: Density) -> Density:
    """Compile a formula's density now, if the sweeps of importance sampling would repay that."""
    if not isinstance(density, Marginal) or density.compiled is None:
        return density
    work = _SAMPLING_SWEEPS * density.num_rows * density.num_particles / first_count(density)
    repays = repays_compiling(work, is_single=density.dtype == np.float32)
    return cast("Density", density.in_jax()) if repays else density


def first_count(density: Marginal) -> int:
    """Return the number of particles to begin with, which grows with the size of z."""
    return BLOCK << min(max(density.local_size - 2, 0), 3)


def check_count(density: MarginalDensity, count: int) -> int:
    """Return how many particles check `count` of them: twice as many, or more if they are free."""
    free = 1 << max(int(math.log2(_FREE_ROW_PARTICLES / density.num_rows)), 0)
    return max(2 * count, min(free, 16 * count))


def thinned[Density: MarginalDensity](density: Density) -> Density:
    """Thin the particles, where that saves time, for work that their error hardly affects.

    That is differences of the gradient, in which it cancels, and the first steps of a search.
    """
    count = density.num_particles
    return density.with_particles(count if density.cost <= _CHEAP else max(count // 4, BLOCK))


def fresh[Density: MarginalDensity](
    rng: np.random.Generator, density: Density, count: int | None = None
) -> Density:
    """Take particles that have not been used before, by default as many as it has."""
    return density.with_particles(count or density.num_particles, int(rng.integers(2**32)))
