"""Find the mode of the marginal density and its value there, with as many particles as needed."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from platewise.inference.optimise import bfgs, hessian
from platewise.inference.optimise.hessian import Curvature
from platewise.inference.policy import Effort, check_count, first_count, fresh, thinned
from platewise.inference.verdict import LIMITS, Problem, graded
from platewise.integrate.grouped.marginal import Marginal, Replicated
from platewise.integrate.marginal_density import MarginalDensity, Sweep, Vector

_PILOT_SUPPORT = 300
# A pilot this many times smaller than the data is worth a check that it can be probed instead.
_SUBSAMPLE_SHARE = 3
# With fewer particles, the density can be too rough to optimise.
_SMOOTH = 256
_MIN_EFFECTIVE = LIMITS["worst_group_effective_size"]


class Mode[Density: MarginalDensity](NamedTuple):
    """A maximum of the marginal density, and the Gaussian around it.

    Attributes:
        density: That density, with particles that were found to be enough.
        position: The estimate, from fresh particles.
        curvature: The true curvature there.
        value: The log density there. An engine refines it, and measures its `error`.
        problems: The checks that the search failed.
        last: Its last sweep.
        proposal_problems: The checks that the groups' proposals failed.
        subsample: A sample of the groups that has the density's shape, if one was found.
    """

    density: Density
    position: Vector
    curvature: Curvature
    value: float
    problems: list[Problem]
    last: Sweep
    error: float = 0.0
    proposal_problems: Sequence[Problem] = ()
    subsample: Density | None = None

    @staticmethod
    def at[Of: MarginalDensity](density: Of, last: Sweep, curvature: Curvature) -> Mode[Of]:
        """Describe the end of a search."""
        return Mode(
            density=density,
            position=last.position,
            curvature=curvature,
            value=last.value,
            problems=bfgs.convergence_problems(last, curvature),
            last=last,
        )

    def stepped(self, gradient: Vector) -> Mode[Density]:
        """Take a Newton step."""
        return self._replace(position=self.position + self.curvature.step(gradient))


def find_mode(
    rng: np.random.Generator, density: Marginal, start: Vector, effort: Effort
) -> Mode[Marginal]:
    """Maximise, then raise the particle count until fresh particles stop moving the estimate."""
    density = fresh(rng, density.during("Finding the mode"), first_count(density))
    here, guess, of_pilot = _approach(density, start, effort)
    while True:
        remeasure = functools.partial(_curvature, thinned(density), of_pilot)
        count, of_pilot = density.num_particles, None
        here, guess = bfgs.maximise(density, here, guess, steps=effort.steps, remeasure=remeasure)
        more = fresh(rng, density.during("Checking with fresh draws"), check_count(density, count))
        check = here if density.is_exact else more.sweep(here.position)
        move = guess.distance(check.gradient - here.gradient) if check.value > -np.inf else np.inf
        is_stuck = bfgs.convergence_problems(here, guess) and count < _SMOOTH
        if (move <= bfgs.CONVERGED and not is_stuck) or not effort.allows(8 * count, density):
            break
        density = fresh(rng, density, 4 * count)
        if (retry := density.sweep(here.position)).value == -np.inf:
            break
        here = retry

    mode, count, pilot = Mode.at(density, here, guess), density.num_particles, density.pilot()
    cause = f"With {count} particles a group, the estimate still moves by {move:.2g} sd."
    mode.problems.extend(graded(move, 2 * bfgs.CONVERGED, 0.5, cause, bfgs.NEXT_STEP))
    is_small = _SUBSAMPLE_SHARE * pilot.totals.groups <= density.totals.groups
    if is_small and _is_typical(thinned(density).pilot().sweep(here.position), here):
        mode = mode._replace(subsample=pilot)
    return mode if mode.problems else mode.stepped(check.gradient)


def _approach(
    density: Marginal, start: Vector, effort: Effort
) -> tuple[Sweep, Curvature, Mode | None]:
    """Get near the mode with few particles and, if there is one, the pilot sample of groups."""
    pilot, of_pilot = thinned(density).pilot(), None
    here = bfgs.first_sweep(pilot, start)
    guess = hessian.initial(pilot, here)
    if pilot.weight != 1:
        here, guess = bfgs.maximise(pilot, here, guess, tolerance=1.0, steps=effort.steps)
        of_pilot = Mode.at(pilot, here, guess) if guess.ascent is None else None
    elif pilot.num_particles != density.num_particles:
        steps = min(len(start) + 12, effort.steps)
        here, guess = bfgs.ascend(pilot, here, guess, tolerance=1.0, steps=steps)
    else:
        return here, guess, None
    # A row that the pilot lacks may overflow at the pilot's maximum.
    return bfgs.first_sweep(density, here.position, fallback=start), guess, of_pilot


def _curvature(
    density: Marginal, of_pilot: Mode | None, here: Sweep, guess: Curvature
) -> Curvature:
    """Use the pilot's, at its own mode or else at this one, if it is typical there."""
    if of_pilot is not None and _is_typical(of_pilot.last, here):
        return of_pilot.curvature
    pilot = density.pilot()
    is_enough = pilot.weight != 1 and _is_typical(pilot.sweep(here.position), here)
    return hessian.measure(pilot if is_enough else density, here.position, guess)


def _is_typical(sample: Sweep, here: Sweep) -> bool:
    """Tell whether the pilot groups' scores show that they have the shape of all the groups.

    They must reproduce the standard errors that all groups' scores give, and not by luck: many
    of them must inform every parameter.
    """
    ratio = hessian.from_precision(sample.outer).sd / hessian.from_precision(here.outer).sd
    return bool(np.abs(ratio - 1).max() < 0.04 and sample.support >= _PILOT_SUPPORT)


def wanted_error(num_groups: int) -> float:
    """Return the Monte Carlo error of the log density that a fit aims for."""
    return 0.02 + 0.003 * math.sqrt(num_groups)


def log_density_at(
    rng: np.random.Generator,
    density: Marginal,
    position: Vector,
    effort: Effort,
    *,
    slack: float = 1.0,
) -> tuple[Replicated, list[Problem]]:
    """Estimate the log density from two fresh sets of particles, and its error from their gap.

    The sets begin larger than the density's own, and grow until that error is small. `slack`
    accepts an error that many times the usual one.
    """
    density = density.during("Measuring the likelihood")
    count = check_count(density, density.num_particles)
    wanted = wanted_error(density.totals.groups)
    while True:
        seeds = int(rng.integers(2**32)), int(rng.integers(2**32))
        found = density.with_particles(count).replicate(position, seeds, _MIN_EFFECTIVE)
        enough = found.error <= slack * wanted and found.effective_size >= _MIN_EFFECTIVE
        # More particles cannot help a group whose mode was not found.
        if enough or found.effective_size == 0 or not effort.allows(2 * count, density):
            break
        count *= 4 if found.error > 3 * wanted and effort.allows(4 * count, density) else 2

    poor = found.num_poor
    cause = f"The proposal is poor in {poor} of the groups, even with {2 * count} particles."
    problems = graded(poor, 0, 0.01 * density.totals.groups, cause, bfgs.NEXT_STEP)
    cause = f"The log-likelihood's Monte Carlo error is {found.error:.2g}."
    return found, problems + graded(found.error, 5 * wanted, 50 * wanted, cause, bfgs.NEXT_STEP)
