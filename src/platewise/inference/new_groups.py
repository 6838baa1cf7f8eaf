"""Draws of z in groups that a fit has not seen, one for each of its draws of theta.

The fit's verdict says nothing of these groups, which may have far fewer rows than the fitted ones.
So their importance weights are measured afresh, and where those are poor, chains take over.
"""

import math

import jax
import numpy as np
from jaxtyping import Float

from platewise.inference import local_chains
from platewise.inference.optimise import bfgs, proposal_adaptation
from platewise.inference.policy import fresh
from platewise.integrate.grouped import latents
from platewise.integrate.grouped.marginal import Marginal
from platewise.integrate.marginal_density import Positions
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities

# Resampling from K particles misplaces about v / K of the mass, if their weights have variance v.
_MAX_BIAS = 0.005
_MAX_PARTICLES = 4096
_TRIAL_PARTICLES, _TRIAL_POSITIONS = 1024, 8


@jax.enable_x64()
def draw(
    model: Densities,
    positions: Positions,
    num_particles: int | None,
    seed: int,
    num_draws: int,
    new: Groups,
) -> Float[np.ndarray, "draws size groups"]:
    """Draw z for the first `num_draws` positions.

    `num_particles` is what the fitted groups needed, or None if weighting could not reach them.
    """
    rng, centre = np.random.default_rng(seed), positions.mean(axis=0)
    if num_particles is not None:
        density = Marginal.of(model, new).with_particles(num_particles, seed)
        bfgs.first_sweep(density, centre)
        density, problems = proposal_adaptation.adapt(rng, density, centre)
        needed = _weight_variance(rng, density, positions) / _MAX_BIAS
        if needed <= max(_MAX_PARTICLES, num_particles) and not problems:
            count = 2 ** math.ceil(math.log2(max(needed, num_particles)))
            return latents.joint_draws(seed, density, positions[:num_draws], count)
    return local_chains.draw(rng, model, positions, num_draws, new)


def _weight_variance(rng: np.random.Generator, density: Marginal, positions: Positions) -> float:
    """Return the relative variance of the weights, in the group where it is greatest."""
    trials = positions[:_TRIAL_POSITIONS]
    sizes = [fresh(rng, density, _TRIAL_PARTICLES).by_group(position)[1] for position in trials]
    with np.errstate(divide="ignore"):
        return float(np.mean(_TRIAL_PARTICLES / np.array(sizes), axis=0).max() - 1)
