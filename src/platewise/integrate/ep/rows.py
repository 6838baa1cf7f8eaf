"""The compiled work on rows: derivatives, quadrature and particles.

A row's *site* is a Gaussian stand-in for its likelihood, and its *ratio* is the one over the other.
Every function takes the likelihood of all rows, as a function of eta and the extras.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from platewise.montecarlo import logistic
from platewise.runtime.pytrees import PyTree

Likelihood = Callable[[Array, Array], Array]

NODES_AT_ONCE = 4
_MAX_LOG_RATIO = 70


class Sites[Numbers: (np.ndarray, Array)](NamedTuple):
    """Each row's log site is shift * d - precision * d^2 / 2, where d = eta - centre."""

    centre: Numbers
    shift: Numbers
    precision: Numbers

    def moved(self, to: Numbers) -> Sites[Numbers]:
        """Describe the same sites from other centres."""
        return Sites(to, self.shift - self.precision * (to - self.centre), self.precision)


class Nodes[Numbers](NamedTuple):
    """The first `number` of these integrate against a standard normal. The rest have no weight."""

    number: Numbers
    points: Numbers
    log_weights: Numbers


def of_every_row(
    likelihood: Callable[..., Array], rows: PyTree, eta: Array, extras: Array
) -> Array:
    return jax.vmap(likelihood, (0, 0, None))(rows, eta, extras)


def expand(likelihood: Likelihood, extras: Array, eta: Array) -> tuple[Array, Array, Array]:
    """Return the log-likelihoods, their slopes, and minus their curvatures."""

    def sloped(eta: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda x: likelihood(x, extras), (eta,), (jnp.ones_like(eta),))

    (value, slope), (_, curvature) = jax.jvp(sloped, (eta,), (jnp.ones_like(eta),))
    return value, slope, -curvature


def _log_ratio(likelihood: Likelihood, extras: Array, sites: Sites, d: Array) -> Array:
    log_site = d * (sites.shift - sites.precision * d / 2)
    return likelihood(sites.centre + d, extras) - log_site


def _bounded_exp(log_ratio: Array) -> Array:
    """A likelihood that overflows far from its site counts as zero."""
    return jnp.where(jnp.isnan(log_ratio), 0, jnp.exp(jnp.minimum(log_ratio, _MAX_LOG_RATIO)))


def log_ratios(likelihood: Likelihood, extras: Array, sites: Sites, distances: Array) -> Array:
    """Return each row's log ratio, for each column of `distances` from its centre."""
    found = jax.vmap(lambda d: _log_ratio(likelihood, extras, sites, d), 1, 1)(distances)
    return jnp.where(jnp.isnan(found), -jnp.inf, found)


def tilt(
    likelihood: Likelihood, extras: Array, sites: Sites, sd: Array, nodes: Nodes[Array]
) -> tuple[Array, ...]:
    """Weight a normal eta around `sites.centre` by the ratio.

    Returns:
        The log of the mean ratio, and the first four moments of the standardised eta.
    """
    at_centre = likelihood(sites.centre, extras)

    def weights(point: Array, log_weight: Array) -> Array:
        log_ratio = _log_ratio(likelihood, extras, sites, sd * point)
        return _bounded_exp(log_ratio - at_centre + log_weight)

    def add(block: Array, sums: Array) -> Array:
        points, log_weights = (x.reshape(-1, NODES_AT_ONCE)[block] for x in nodes[1:])
        return sums + jnp.vander(points, 5, True).T @ jax.vmap(weights)(points, log_weights)

    blocks, zeros = -(-nodes.number // NODES_AT_ONCE), jnp.zeros((5, len(sd)), sd.dtype)
    total, *sums = lax.fori_loop(0, blocks, add, zeros)
    return at_centre + jnp.log(total), *(each / total for each in sums)


def score(
    likelihood: Likelihood,
    extras: Array,
    sites: Sites,
    sd: Array,
    log_means: Array,
    is_real: Array,
    nodes: Nodes[Array],
) -> Array:
    """Return the derivative of the sum of the log mean ratios in the extras."""

    def add(node: Array, total: Array) -> Array:
        d = sd * nodes.points[node]
        log_ratio = _log_ratio(likelihood, extras, sites, d) - log_means
        weight = _bounded_exp(log_ratio + nodes.log_weights[node]) * is_real
        eta = sites.centre + jnp.where(weight > 0, d, 0)
        return total + jax.vjp(lambda x: likelihood(eta, x), extras)[1](weight)[0]

    return lax.fori_loop(0, nodes.number, add, jnp.zeros_like(extras))


class ParticleBlock[Numbers](NamedTuple):
    """Some particles of every local group.

    Attributes:
        numbers: Their numbers in the lattice, which has the given `step`, `width` and `seed`.
        deviations: What their shared effects add to u, as (particle, effect).
    """

    numbers: Numbers
    step: Numbers
    width: Numbers
    seed: Numbers
    deviations: Numbers


def weigh(
    likelihood: Likelihood,
    extras: Array,
    sites: Sites,
    log_means: Array,
    design: tuple[Array, Array, Array, Array, Array],
    block: ParticleBlock[Array],
) -> tuple[Array, Array, Array]:
    """Sum over particles each group's weight, it times all its ratios, and it times each one.

    The design's first axis is the row, or for `identity` the group.
    """
    a, index, whitened, group, identity = (each.T for each in design)
    offsets = logistic.random_shifts(block.seed, identity, len(whitened))
    no_tail = jnp.zeros((), np.float32)
    points, log_q = logistic.logistic_points(
        block.numbers, block.step, offsets, block.width, no_tail
    )
    weights = jnp.exp(logistic.log_standard_normal(points) - log_q).astype(a.dtype)

    def add(sums: tuple[Array, Array], particle: tuple[Array, ...]) -> tuple[tuple, None]:
        local, deviation, weight = particle
        d = sum(column * deviation[at] for column, at in zip(a, index, strict=True))
        d += sum(column * each[group] for column, each in zip(whitened, local, strict=True))
        log_ratio = _log_ratio(likelihood, extras, sites, jnp.asarray(d)) - log_means
        together = _bounded_exp(jax.ops.segment_sum(log_ratio, group, len(identity)))
        apart = _bounded_exp(log_ratio)
        return (sums[0] + weight * together, sums[1] + weight[group] * apart), None

    zeros = jnp.zeros_like(weights[0]), jnp.zeros_like(log_means)
    particles = jnp.swapaxes(points, 0, 1), block.deviations, weights
    return weights.sum(axis=0), *lax.scan(add, zeros, particles)[0]
