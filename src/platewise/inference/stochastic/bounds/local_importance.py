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


class BoundDraw(NamedTuple):
    """A draw of a bound, and the weighted particles behind it.

    Attributes:
        value: The draw, summed over the batch's groups.
        surrogate: A number with the gradient that the parameters are to follow.
        z: The particles.
        log_weights: Their log weights, for each slot or for all. They are 0 in an empty slot.
        refused: The share of annealing's chains in which a step was refused.
        theta: The draws of theta, for each particle or for all, unless it was given.
    """

    value: Float[Array, ""]
    surrogate: Float[Array, ""]
    z: Points
    log_weights: Float[Array, "particles #slots"]
    refused: Float[Array, ""] | float = 0.0
    theta: Float[Array, "#particles theta"] | None = None


def local_importance_bound(
    density: BatchDensity, q: Gaussian, noise: Points, *, is_learned: bool
) -> BoundDraw:
    """Draw, for each group i, with z_ik = q.place(noise_ik),

        log (1/K) sum_k w_ik,    w_ik = p(z_ik, y_i | theta) / q(z_ik | theta).

    Its mean is below log p(y_i | theta) (Burda et al., 2016). With K = 1 it is the ELBO.

    A learned q gets the doubly reparameterised gradient (Tucker et al., 2019). With normalised
    weights v, the density's direct dependence on theta counts v times, and every path through q
    v^2 times. Any other q gets the plain gradient, which has no noise where it is exact.
    """
    z = q.place(noise)
    if is_learned:
        log_p, pull_back = jax.vjp(density.log_joint, *lax.stop_gradient((density.theta, z)))
        log_weights = lax.stop_gradient(_minus_log_q(log_p, density, q, noise))
        weights = jax.nn.softmax(log_weights, axis=0) * density.filled[None]
        by_theta, by_z = pull_back(weights)
        by_z = weights[None] * (by_z + weights[None] * q.negative_gradient(noise))
        products = optax.tree.mul((by_theta, by_z), (density.theta, z))
        surrogate = jnp.asarray(optax.tree.sum(products))
    else:
        log_weights = log_ratio(density, q, noise)
        surrogate = jnp.sum(log_mean_exp(log_weights))
    value = jnp.sum(log_mean_exp(log_weights), dtype=float)
    return BoundDraw(value=value, surrogate=surrogate, z=z, log_weights=log_weights)


def log_ratio(density: BatchDensity, q: Gaussian, noise: Points) -> Float[Array, "particles slots"]:
    """Return log p(z, y | theta) - log q(z) at z = q.place(noise), and 0 in empty slots."""
    return _minus_log_q(density.log_joint(density.theta, q.place(noise)), density, q, noise)


def _minus_log_q(log_p: Array, density: BatchDensity, q: Gaussian, noise: Array) -> Array:
    ratio = log_p + q.log_volume[None] - log_standard_normal(noise)
    return jnp.where(density.filled[None], ratio, 0)
