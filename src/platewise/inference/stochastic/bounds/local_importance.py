"""The local importance bound: each group averages importance weights of its own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float
lazy import optax

from platewise.inference.stochastic.batch_density import BatchDensity, Points
from platewise.inference.stochastic.proposals.gaussian import Gaussian
from platewise.montecarlo.logistic import log_standard_normal
from platewise.montecarlo.weights import log_mean_exp


class WeightedParticles(NamedTuple):
    """Each slot's particles, whose mean weight is unbiased for its p(y | theta).

    Attributes:
        z: The particles.
        log_weights: Their log weights, which are 0 in an empty slot.
        surrogate: A number with the gradient of `log_estimate`, in expectation.
        refused: The share of annealing's chains in which a step was refused.
    """

    z: Points
    log_weights: Float[Array, "particles #slots"]
    surrogate: Float[Array, ""]
    refused: Float[Array, ""] | float = 0.0

    @property
    def log_estimate(self) -> Float[Array, ""]:
        """Return the sum over slots of log((w_1 + ... + w_K) / K)."""
        return jnp.sum(log_mean_exp(self.log_weights), dtype=jnp.float64)


def local_importance_bound(
    density: BatchDensity, q: Gaussian, noise: Points, *, is_learned: bool
) -> WeightedParticles:
    """Draw, for each group i, with z_ik = q.place(noise_ik),

        log (1/K) sum_k w_ik,    w_ik = p(z_ik, y_i | theta) / q(z_ik | theta).

    Its mean is below log p(y_i | theta) (Burda et al., 2016). With K = 1 it is the ELBO.

    A learned q gets the doubly reparameterised gradient (Tucker et al., 2019). With normalised
    weights v, the density's direct dependence on theta counts v times, and every path through q
    v^2 times. Any other q gets the plain gradient, which has no noise where it is exact.
    """
    z = q.place(noise)
    if not is_learned:
        log_weights = log_ratio(density, q, noise)
        surrogate = jnp.sum(log_mean_exp(log_weights))
        return WeightedParticles(z=z, log_weights=log_weights, surrogate=surrogate)
    log_p, pull_back = jax.vjp(density.log_joint, *lax.stop_gradient((density.theta, z)))
    log_weights = lax.stop_gradient(_minus_log_q(log_p, density, q, noise))
    weights = jax.nn.softmax(log_weights, axis=0) * density.filled[None]
    by_theta, by_z = pull_back(weights)
    by_z = weights[None] * (by_z + weights[None] * q.negative_gradient(noise))
    surrogate = optax.tree.sum(optax.tree.mul((by_theta, by_z), (density.theta, z)))
    return WeightedParticles(z=z, log_weights=log_weights, surrogate=jnp.asarray(surrogate))


def log_ratio(density: BatchDensity, q: Gaussian, noise: Points) -> Float[Array, "particles slots"]:
    """Return log p(z, y | theta) - log q(z) at z = q.place(noise), and 0 in empty slots."""
    return _minus_log_q(density.log_joint(density.theta, q.place(noise)), density, q, noise)


def _minus_log_q(log_p: Array, density: BatchDensity, q: Gaussian, noise: Array) -> Array:
    ratio = log_p + q.log_volume[None] - log_standard_normal(noise)
    return jnp.where(density.filled[None], ratio, 0)
