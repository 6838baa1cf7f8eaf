"""The likelihood of one cell, given the decoder's output eta and the column's log dispersion."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betaln, gammaln
from jaxtyping import Array

NOISE_FLOOR = 0.01
"""The least Gaussian noise, in the column's sd. Without one the likelihood may have no maximum."""


class Likelihood(NamedTuple):
    """A family of distributions.

    Attributes:
        log_density: Of x, eta and the log dispersion, with every constant.
        mean: Of eta.
        information: The Fisher information about eta, of eta and the log dispersion.
        draw: A draw on the host, from a generator, the mean and the log dispersion.
        marginal: The eta and the log dispersion that fit a mean and a variance of n cells.
        is_count: If so, an encoder sees log(1 + x).
    """

    log_density: Callable[[Array, Array, Array], Array]
    mean: Callable[[Array], Array]
    information: Callable[[Array, Array], Array]
    draw: Callable[[np.random.Generator, np.ndarray, np.ndarray], np.ndarray]
    marginal: Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
    is_count: bool = False


@jax.custom_jvp
def _softplus(x: Array) -> Array:
    return jax.nn.softplus(x)


# JAX's own derivative needs the value, which a force would otherwise never compute.
# `special.softplus` has an absolute error, which a large count would multiply.
_softplus.defjvps(lambda change, _, x: change * jax.nn.sigmoid(x))


def _gaussian(x: Array, eta: Array, log_sd: Array) -> Array:
    sd = NOISE_FLOOR + jnp.exp(log_sd)
    return -0.5 * ((x - eta) * (1 / sd)) ** 2 - jnp.log(sd) - 0.5 * math.log(2 * math.pi)


def _poisson(x: Array, eta: Array, _: Array) -> Array:
    """Work from the best fit, eta = log x, so that large counts keep their precision."""
    count = jnp.maximum(x, 1)
    excess = eta - jnp.log(count)
    stirling = -0.5 * jnp.log(2 * math.pi * count) - 1 / (12 * count) + 1 / (360 * count**3)
    best = jnp.where(count > 10, stirling, count * jnp.log(count) - count - gammaln(count + 1))
    growth = jnp.expm1(excess)
    return jnp.where(x > 0, best + x * (excess - growth), -1 - growth)


def _negative_binomial(x: Array, eta: Array, log_shape: Array) -> Array:
    shape = jnp.exp(log_shape)
    ways = -betaln(*jnp.broadcast_arrays(x + 1, shape)) - jnp.log(x + shape)
    return ways - shape * _softplus(eta - log_shape) - x * _softplus(log_shape - eta)


def _count_marginal(mean: Any, variance: Any, count: Any) -> tuple[np.ndarray, np.ndarray]:
    mean = mean + 0.5 / count
    return np.log(mean), np.log(mean**2 / np.maximum(variance - mean, mean**2 / 100))


def _counts(rng: np.random.Generator, mean: np.ndarray) -> np.ndarray:
    return rng.poisson(np.minimum(mean, 1e15))


LIKELIHOODS = {
    "bernoulli": Likelihood(
        log_density=lambda x, eta, _: x * eta - _softplus(eta),
        mean=jax.nn.sigmoid,
        information=lambda eta, _: jax.nn.sigmoid(eta) * jax.nn.sigmoid(-eta),
        draw=lambda rng, mean, _: rng.random(mean.shape) < mean,
        marginal=lambda mean, _, n: (np.log((n * mean + 0.5) / (n - n * mean + 0.5)), 0 * mean),
    ),
    "gaussian": Likelihood(
        log_density=_gaussian,
        mean=lambda eta: eta,
        information=lambda _, log_sd: (NOISE_FLOOR + jnp.exp(log_sd)) ** -2,
        draw=lambda rng, mean, log_sd: rng.normal(mean, NOISE_FLOOR + np.exp(log_sd)),
        marginal=lambda mean, variance, _: (
            mean,
            np.log(np.maximum(variance**0.5 - NOISE_FLOOR, 1e-6)),
        ),
    ),
    "poisson": Likelihood(
        log_density=_poisson,
        mean=jnp.exp,
        information=lambda eta, _: jnp.exp(eta),
        draw=lambda rng, mean, _: _counts(rng, mean),
        marginal=_count_marginal,
        is_count=True,
    ),
    "negative_binomial": Likelihood(
        log_density=_negative_binomial,
        mean=jnp.exp,
        information=lambda eta, log_shape: jnp.exp(log_shape) * jax.nn.sigmoid(eta - log_shape),
        draw=lambda rng, mean, log_shape: _counts(
            rng, rng.gamma(np.exp(log_shape), mean * np.exp(-log_shape))
        ),
        marginal=_count_marginal,
        is_count=True,
    ),
}
