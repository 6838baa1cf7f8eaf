"""Recover the groups' effects from a finished fit, in a form that needs no rows."""

import numpy as np

from platewise.fitting import latents
from platewise.fitting.engine import Result
from platewise.mixed.effects import NUM_DRAWS, Drawn, Effects, Expanded
from platewise.mixed.parameters import Parameters

# The draws of this many effects take 16 MB.
_MOST_DRAWN = 2000


def group_effects(result: Result, parameters: Parameters, seed: int) -> Effects:
    """Draw the effects if they are few, unless that is slow and theta is Gaussian anyway."""
    target, count, draws = result.target, result.particles.number, result.draws[:NUM_DRAWS]
    few = len(target.groups) * sum(parameters.blocks) <= _MOST_DRAWN
    if few and not parameters.ml and (target.is_cheap or result.tier != "gaussian"):
        z = latents.joint_draws(seed, target, draws, count)
        drawn = parameters.unit * parameters.inner_loadings(draws) @ z
        return Drawn(drawn.transpose(2, 1, 0).astype(np.float32))

    step = 0.05 / np.maximum(np.abs(result.shape.root).max(axis=0), 1)
    points = result.centre + np.vstack([0 * step, (result.shape.root * step).T])
    loadings = parameters.unit * parameters.inner_loadings(points)
    modes = loadings @ latents.modes(target, points)
    slope = (modes[1:] - modes[0]).transpose(2, 1, 0) / step
    mean, root, skew = latents.moments(seed, target, result.centre, max(4 * count, 64))
    return Expanded(
        mean=(loadings[0] @ mean).T,
        slope=slope.astype(np.float32),
        root=(loadings[0] @ root.transpose(2, 0, 1)).astype(np.float32),
        skew=np.moveaxis(skew, -1, 0).astype(np.float32),
        deviations=np.linalg.solve(result.shape.root, (draws - result.centre).T).T,
    )
