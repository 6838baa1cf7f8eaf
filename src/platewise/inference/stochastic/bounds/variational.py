"""The Gaussian q(theta) that a bound learns."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from platewise.inference.stochastic.proposals.gaussian import INITIAL_SCALE, step_unit
from platewise.montecarlo.hmc import AnyArray


class Variational(NamedTuple):
    """theta = mean + root e, for standard normal e. `root` is lower triangular, or a diagonal."""

    mean: Float[AnyArray, " theta"]
    root: Float[AnyArray, "*theta_twice_or_once"]

    @staticmethod
    def initial(start: np.ndarray, *, full: bool, spread: float) -> Variational:
        scale = np.full(len(start), INITIAL_SCALE * spread)
        return Variational(start, np.diag(scale) if full else scale)

    @property
    def matrix(self) -> np.ndarray:
        """Return the root as a matrix, on the host."""
        root = np.asarray(self.root)
        return root if root.ndim == 2 else np.diag(root)

    @property
    def log_volume(self) -> Array:
        return jnp.sum(jnp.log(self.root if self.root.ndim == 1 else jnp.diagonal(self.root)))

    def place(self, standard: Array) -> Array:
        scaled = standard * self.root if self.root.ndim == 1 else jnp.matmul(self.root, standard)
        return scaled + self.mean

    def standardise(self, position: Array) -> Array:
        """Invert `place`, with this Gaussian held constant."""
        mean, root = lax.stop_gradient(self)
        if root.ndim == 1:
            return (position - mean) / root
        centred = (position - mean)[:, None]
        return lax.linalg.triangular_solve(root, centred, left_side=True, lower=True)[:, 0]

    def moved(self, change: Variational, burn_in_weight: Array, spread: float = 1.0) -> Variational:
        """Apply a change in q's own coordinates, so that one step size suits every model.

        `spread` is q's sd as a share of the posterior's.
        """
        if self.root.ndim == 1:
            sd, root = self.root, self.root * jnp.exp(0.5 * change.root)
        else:
            below = jnp.tril(change.root, -1) * (0.3 / math.sqrt(len(self.mean)))
            sd = jnp.linalg.norm(self.root, axis=1)
            root = self.root @ (below + jnp.diag(jnp.exp(0.5 * jnp.diagonal(change.root))))
        shift = self._replace(mean=0.0).place(jnp.asarray(change.mean)) / sd
        unit = step_unit(self.mean, sd / spread, burn_in_weight)
        return Variational(self.mean + shift * unit, root)
