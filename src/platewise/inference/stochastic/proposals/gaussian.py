"""What a proposal is, what it may depend on, and the Gaussian that it gives each group."""

from typing import NamedTuple, Protocol, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from platewise.inference.stochastic.batch_density import Points
from platewise.integrate.grouped import matrices
from platewise.model.batches import Batch
from platewise.model.hierarchy import LocalDensity
from platewise.montecarlo.hmc import AnyArray
from platewise.runtime.pytrees import PyTree

INITIAL_SCALE = 0.1


class Gaussian(NamedTuple):
    """z = mean + root' e for standard normal e. `root` is lower triangular, or just a diagonal."""

    mean: Float[Array, "size slots"]
    root: Float[Array, "*size_twice_or_once slots"]

    def place(self, points: Points) -> Points:
        if self.root.ndim == 2:
            return self.mean[:, None] + self.root[:, None] * points
        return self.mean[:, None] + matrices.product(matrices.transpose(self.root), points)

    @property
    def log_volume(self) -> Float[Array, " slots"]:
        diagonal = self.root if self.root.ndim == 2 else matrices.diagonal(self.root)
        return jnp.sum(jnp.log(diagonal), axis=0)

    def negative_gradient(self, points: Points) -> Points:
        """Return minus the gradient of log q at the placed points, as a constant."""
        root, points = lax.stop_gradient((self.root, points))
        return points / root[:, None] if root.ndim == 2 else matrices.solve_lower(root, points)

    def score(self, points: Points) -> Float[Array, "particles slots"]:
        """Return a function with the gradient of log q at the placed points, held still.

        At standard normal points that gradient has mean zero.
        """
        along = self.negative_gradient(points) * self.place(lax.stop_gradient(points))
        return jnp.sum(along, axis=0) - self.log_volume[None]


class Context(NamedTuple):
    """What a proposal may depend on.

    Attributes:
        density: The model of one group.
        start: The vector at which a z starts.
        batch: The groups, one in each slot.
        theta: The global parameters.
        standard: Theta in the coordinates in which q(theta) is standard normal.
    """

    density: LocalDensity
    start: Float[Array, " size"]
    batch: Batch
    theta: PyTree
    standard: Float[Array, " theta"]


class Proposal(Protocol):
    """A named tuple of the arrays that it learns, if any, with a class attribute `per_group`.

    If that is true, `initial` gives one group's arrays. Every group then learns a copy, and the
    methods see those of a batch, with the slots as a last axis.
    """

    per_group: bool

    def given(self, context: Context) -> Gaussian:
        """Return the Gaussian of each slot."""
        ...

    def moved(self, change: Self, burn_in_weight: Array) -> Self:
        """Apply a change whose entries are of order one, whatever the units of z.

        `burn_in_weight` falls from 1, while the optimum may be far away, to 0.
        """
        ...


def step_unit(mean: AnyArray, scale: AnyArray, burn_in_weight: Array) -> Array:
    """Return a mean's unit of change: its sd, and far more during burn-in."""
    return burn_in_weight * 0.3 * (1 + jnp.abs(mean)) + scale
