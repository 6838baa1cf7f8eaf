"""Look for other modes of theta, which no check made around the first one can see."""

import math
from collections.abc import Iterator

import numpy as np

from platewise.inference.optimise import bfgs
from platewise.inference.optimise.mode_search import Mode
from platewise.inference.policy import Policy, first_count, fresh, thinned
from platewise.integrate.grouped.marginal import Marginal
from platewise.integrate.marginal_density import Sweep, Vector

NEGLIGIBLE = 5.0
"""A mode this many nats below another holds under 1% of the posterior."""

_MAX_STEPS = 40
# A rough search that ends this many nats below the known mode is not worth finishing.
_HOPELESS = 20.0
_APART = 3.0


def starts(
    rng: np.random.Generator, cold: Marginal, warm: Marginal, mode: Mode, *, ml: bool
) -> Iterator[tuple[Marginal, Vector]]:
    """Yield the end of each rough search that leads elsewhere and about as high, with its density.

    The groups' modes at the known theta, which `warm` has, would lead back to it. So the searches
    begin with their mirror images, or with the model's own first z, which `cold` has.
    """
    count, seed = thinned(fresh(rng, cold, first_count(cold))).particles[:2]

    def search(density: Marginal, start: Vector) -> Sweep:
        pilot = density.pilot().with_particles(count, seed).during("Looking for other modes")
        if (here := pilot.sweep(start)).value == -np.inf:
            return here
        pilot.warm_start(here)
        return bfgs.ascend(pilot, here, mode.curvature, tolerance=0.5, steps=_MAX_STEPS)[0]

    centre, mirrored = mode.position, warm.forked(mirrored=True)
    jump = rng.standard_normal(len(centre)) * np.maximum(np.abs(centre), 2)
    tries = [(mirrored, -centre), (cold, centre + jump), (mirrored, centre - jump), (cold, -centre)]
    reference, weight = search(warm.forked(), centre), cold.pilot().weight
    # A maximum has no use for a mode that is only as high, such as its own mirror image.
    least = reference.value + (0.5 if ml else -_HOPELESS * weight)
    known = [centre, reference.position]
    for source, start in tries[: Policy(cold).num_restarts]:
        end = search(density := source.forked(), start)
        gaps = np.abs((end.position - np.array(known)) / mode.curvature.sd).max(axis=1)
        if end.value > least and gaps.min() > _APART * math.sqrt(weight):
            known.append(end.position)
            yield density, end.position


def distinct(modes: list[Mode], *, ml: bool) -> list[Mode]:
    """Keep the highest mode or, for a posterior, the distinct ones that may hold any mass."""
    if ml:
        return [max(modes, key=lambda mode: mode.value)]
    masses = [mode.value + mode.curvature.log_volume for mode in modes]
    kept: list[Mode] = []
    for index in np.argsort(masses)[::-1]:
        mode = modes[index]
        gaps = [np.abs(mode.position - other.position) / other.curvature.sd for other in kept]
        if masses[index] > max(masses) - 2 * NEGLIGIBLE and all(gap.max() > 1 for gap in gaps):
            kept.append(mode)
    return kept
