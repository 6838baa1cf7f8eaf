"""Gaussian proposals q(z | theta) for the groups of a batch.

A proposal is a pytree of what it learns. `given` turns it into a Gaussian for each group,
and `moved` applies a change whose entries are of order one, whatever the units of z.
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from platewise.inference.stochastic.batch_density import Points, Target
from platewise.integrate.grouped import laplace, matrices
from platewise.model.batches import Batch, log_joint
from platewise.model.hierarchy import LocalDensity
from platewise.model.layout import copies
from platewise.runtime.pytrees import PyTree

FIRST_SCALE = 0.1
_SHARED_GAIN = 4.0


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

    def steepness(self, points: Points) -> Points:
        """Return minus the gradient of log q at the placed points, as a constant."""
        root, points = lax.stop_gradient((self.root, points))
        return points / root[:, None] if root.ndim == 2 else matrices.solve_lower(root, points)

    def score(self, points: Points) -> Float[Array, "particles slots"]:
        """Return a function with the gradient of log q at the placed points, held still.

        At standard normal points that gradient has mean zero.
        """
        along = self.steepness(points) * self.place(lax.stop_gradient(points))
        return jnp.sum(along, axis=0) - self.log_volume[None]


class Context(NamedTuple):
    """What a proposal may depend on. `standard` is theta in the coordinates of q(theta)."""

    density: LocalDensity
    batch: Batch
    theta: PyTree
    standard: Array

    @property
    def target(self) -> Target:
        density = functools.partial(log_joint, self.density, self.batch)
        return Target(density, self.theta, self.batch.filled)


def stride(mean: Array, scale: Array, burn_in_weight: Array) -> Array:
    """Return a mean's unit of change: its sd, and far more while it may be far from home."""
    return scale + burn_in_weight * 0.3 * (1 + jnp.abs(mean))


class Learned(NamedTuple):
    """A Gaussian of its own for each group.

    Attributes:
        mean: The mean, where theta is at the centre of q(theta).
        log_scale: The logarithm of the root's diagonal.
        below: The rest of the root, relative to that, or None for a diagonal Gaussian.
        slope: The mean's change with the standardised theta, or None.
    """

    mean: Any
    log_scale: Any
    below: Any
    slope: Any

    @staticmethod
    def first(start: np.ndarray, slots: int, *, full: bool, num_slopes: int) -> Learned:
        mean, size = np.tile(start[:, None], slots), len(start)
        below = np.zeros((size, size, slots), start.dtype) if full else None
        slope = np.zeros((size, num_slopes, slots), start.dtype) if num_slopes else None
        return Learned(mean, np.full_like(mean, math.log(FIRST_SCALE)), below, slope)

    def given(self, context: Context) -> Gaussian:
        return self.at(context.standard)

    def at(self, standard: Array | np.ndarray) -> Gaussian:
        mean, root = self.mean, jnp.exp(self.log_scale)
        if self.slope is not None:
            mean += jnp.sum(self.slope * standard[None, :, None], axis=1)
        if self.below is not None:
            lower = np.tri(len(mean), k=-1, dtype=bool)[:, :, None]
            root = jnp.where(lower, self.below, matrices.identity(self.below)) * root[None]
        return Gaussian(mean, root)

    def moved(self, change: Learned, burn_in_weight: Array) -> Learned:
        scale, below, slope = jnp.exp(self.log_scale), self.below, self.slope
        if below is not None:
            below += change.below * (0.3 / math.sqrt(len(below)))
        if slope is not None:
            slope += change.slope * scale[:, None] * (0.3 / math.sqrt(slope.shape[1]))
        # Theta can only move as fast as all the groups do together, and their mean is less noisy.
        gain = min(math.sqrt(scale.shape[1]) / 3, _SHARED_GAIN)
        shift, growth = (x + gain * x.mean(axis=1, keepdims=True) for x in change[:2])
        mean = self.mean + shift * stride(self.mean, scale, burn_in_weight)
        return Learned(mean, self.log_scale + 0.5 * growth, below, slope)


class AtMode(NamedTuple):
    """The Laplace approximation at each theta, found from `start`. It learns nothing."""

    start: Any

    def given(self, context: Context) -> Gaussian:
        density, batch, theta, _ = context
        theta, start = copies((theta, self.start), len(batch.length))
        found = laplace.differentiable(density, batch.as_chunk(), theta, start)
        return Gaussian(*(jnp.take(each, batch.first_lane, -1, mode="clip") for each in found))

    def moved(self, change: AtMode, burn_in_weight: Array) -> AtMode:
        return self
