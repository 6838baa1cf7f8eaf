"""A Gaussian that each group learns for itself: the diagonal, full and affine proposals."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from platewise.inference.methods import ProposalName
from platewise.inference.stochastic.proposals.gaussian import (
    INITIAL_SCALE,
    Context,
    Gaussian,
    step_unit,
)
from platewise.integrate.grouped import matrices
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities
from platewise.montecarlo.hmc import AnyArray

_SHARED_GAIN = 4.0


class PerGroup(NamedTuple):
    """The Gaussians of a batch's groups.

    Attributes:
        mean: The mean, where theta is at the centre of q(theta).
        log_scale: The logarithm of the root's diagonal.
        below: The rest of the root, relative to that, or None for a diagonal Gaussian.
        slope: The mean's change with the standardised theta, or None.
    """

    per_group = True

    mean: Float[AnyArray, "size slots"]
    log_scale: Float[AnyArray, "size slots"]
    below: Float[AnyArray, "size size slots"] | None
    slope: Float[AnyArray, "size theta slots"] | None

    def given(self, context: Context) -> Gaussian:
        return self.at(context.standard)

    def at(self, standard: AnyArray) -> Gaussian:
        mean, root = jnp.asarray(self.mean), jnp.exp(self.log_scale)
        if self.slope is not None:
            mean += jnp.sum(self.slope * standard[None, :, None], axis=1)
        if self.below is not None:
            lower = np.tri(len(mean), k=-1, dtype=bool)[:, :, None]
            root = (
                jnp.where(lower, self.below, matrices.identity(jnp.asarray(self.below)))
                * root[None]
            )
        return Gaussian(mean, root)

    def moved(self, change: PerGroup, burn_in_weight: Array) -> PerGroup:
        scale, below, slope = jnp.exp(self.log_scale), self.below, self.slope
        if below is not None and change.below is not None:
            below += change.below * (0.3 / math.sqrt(len(below)))
        if slope is not None and change.slope is not None:
            slope += change.slope * scale[:, None] * (0.3 / math.sqrt(slope.shape[1]))
        # Theta can only move as fast as all the groups do together, and their mean is less noisy.
        gain = min(math.sqrt(scale.shape[1]) / 3, _SHARED_GAIN)
        shift, growth = (x + gain * x.mean(axis=1, keepdims=True) for x in change[:2])
        mean = self.mean + shift * step_unit(self.mean, scale, burn_in_weight)
        return PerGroup(
            mean=mean, log_scale=self.log_scale + 0.5 * growth, below=below, slope=slope
        )


def initial(
    rng: np.random.Generator,
    data: Groups,
    start: np.ndarray,
    num_globals: int,
    *,
    dense: bool,
    affine: bool,
) -> PerGroup:
    size = len(start)
    return PerGroup(
        mean=start,
        log_scale=np.full(size, math.log(INITIAL_SCALE)),
        below=np.zeros((size, size)) if dense else None,
        slope=np.zeros((size, num_globals)) if affine else None,
    )


def proposal_for(model: Densities, data: Groups, max_numbers: int) -> ProposalName:
    """Choose dense proposals if those of all the groups together have few enough numbers."""
    size, num_globals = len(model.local_start), len(model.global_start)
    return "affine" if len(data.sizes) * size * (size + num_globals) <= max_numbers else "diagonal"
