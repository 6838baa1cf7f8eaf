"""What the bounds and the chains need of a model: the joint density of one batch's groups."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, DTypeLike, Float

from platewise.model import batches
from platewise.model.hierarchy import LocalDensity
from platewise.montecarlo.hmc import HMCTarget, differentiated
from platewise.runtime.pytrees import PyTree

Points = Float[Array, "size particles slots"]


class BatchDensity(NamedTuple):
    """log p(z, y | theta) for every slot of a batch.

    Attributes:
        log_joint: Takes theta and points, and returns a value for each particle and slot.
        theta: The current theta.
        filled: Whether each slot holds a group.
        rough: Theta in a form that gives the gradient in z sooner, if less precisely, or None.
    """

    log_joint: Callable[[PyTree, Array], Array]
    theta: PyTree
    filled: Bool[Array, " slots"]
    rough: PyTree = None

    @staticmethod
    def of(
        local: LocalDensity, batch: batches.Batch, theta: PyTree, dtype: DTypeLike
    ) -> BatchDensity:
        """Take a hierarchy's groups, with theta in their precision."""
        log_joint = functools.partial(batches.log_joint, local, batch)
        theta = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), theta)
        return BatchDensity(log_joint=log_joint, theta=theta, filled=batch.filled)

    def density(self, of: Callable[[PyTree, Array], Array]) -> HMCTarget:
        """Return, for HMC, a log density that is a function of a fixed theta and the position."""
        forms = self.theta, self.theta if self.rough is None else self.rough
        return differentiated(*(functools.partial(of, each) for each in lax.stop_gradient(forms)))
