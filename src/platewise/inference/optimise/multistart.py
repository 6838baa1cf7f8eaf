"""Look for other peaks of theta, which no check made around the first one can see."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import jax
import numpy as np

from platewise.inference.optimise import bfgs, mode_search
from platewise.inference.optimise.mode_search import Mode
from platewise.integrate.grouped.marginal import Marginal, Sweep, Vector
from platewise.runtime.pytrees import PyTree

_MAX_STEPS = 40
# A rough climb that ends this many nats below the known peak is not worth finishing.
_HOPELESS = 20.0
_APART = 3.0


def starts(
    rng: np.random.Generator, cold: Marginal, warm: Marginal, top: Mode, *, ml: bool
) -> Iterator[tuple[Marginal, Vector]]:
    """Yield the ends of rough climbs that lead elsewhere, and about as high, with their modes.

    The groups' modes at the known peak, which `warm` has, would lead back to it. So the climbs
    begin with their mirror images, or with the model's own first z, which `cold` has.
    """
    particles = mode_search.fewer(mode_search.fresh(rng, mode_search.first_count(cold)), cold)

    def climbed(start: Vector, modes: dict[int, PyTree]) -> tuple[Marginal, Sweep]:
        target = dataclasses.replace(cold, modes=dict(modes))
        pilot = target.pilot().during("Looking for other peaks")
        if (here := pilot.sweep(start, particles)).value == -np.inf:
            return target, here
        pilot.settle(here)
        options = {"tolerance": 0.5, "max_steps": _MAX_STEPS}
        return target, bfgs.ascend(pilot, here, top.curvature, particles, **options)[0]

    mirrored = {key: jax.device_put(-np.asarray(x), x.sharding) for key, x in warm.modes.items()}
    jump = rng.standard_normal(len(top.position)) * np.maximum(np.abs(top.position), 2)
    tries = [(-top.position, mirrored), (top.position + jump, cold.modes)]
    tries += [(top.position - jump, mirrored), (-top.position, cold.modes)]
    own, weight = climbed(top.position, warm.modes)[1], cold.pilot().weight
    # A maximum has no use for a peak that is only as high, such as its own mirror image.
    least, known = own.value + (0.5 if ml else -_HOPELESS * weight), [top.position, own.position]
    for target, end in itertools.starmap(climbed, tries[: None if cold.is_cheap else 1]):
        gaps = np.abs((end.position - np.array(known)) / top.curvature.sd).max(axis=1)
        if end.value > least and gaps.min() > _APART * math.sqrt(weight):
            known.append(end.position)
            yield target, end.position
