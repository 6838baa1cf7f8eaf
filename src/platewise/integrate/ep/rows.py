"""The compiled work on rows: derivatives, quadrature and particles.

A row's *site* is a Gaussian stand-in for its likelihood, and its *ratio* is the one over the other.
Every function takes the likelihood of all rows, as a function of eta and the extras.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from platewise.montecarlo import logistic

Likelihood = Callable[[Array, Array], Array]

NODES_AT_ONCE = 4
_MAX_LOG_RATIO = 70


class Sites(NamedTuple):
    """Each row's log site is force * d - precision * d^2 / 2, where d = eta - `at`."""

    at: Any
    force: Any
    precision: Any

    def moved(self, to: Any) -> Sites:
        """Describe the same sites from other points."""
        return Sites(to, self.force - self.precision * (to - self.at), self.precision)


class Nodes(NamedTuple):
    """The first `count` of these integrate against a standard normal. The rest have no weight."""

    count: Any
    points: Any
    log_weights: Any


def of_every_row(likelihood: Callable[..., Array], rows: Any, eta: Array, extras: Array) -> Array:
    return jax.vmap(likelihood, (0, 0, None))(rows, eta, extras)


def expand(likelihood: Likelihood, extras: Array, eta: Array) -> tuple[Array, Array, Array]:
    """Return the log-likelihoods, their slopes, and minus their curvatures."""

    def sloped(eta: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda x: likelihood(x, extras), (eta,), (jnp.ones_like(eta),))

    (value, slope), (_, curvature) = jax.jvp(sloped, (eta,), (jnp.ones_like(eta),))
    return value, slope, -curvature


def _log_ratio(likelihood: Likelihood, extras: Array, sites: Sites, shift: Array) -> Array:
    log_site = shift * (sites.force - sites.precision * shift / 2)
    return likelihood(sites.at + shift, extras) - log_site


def _bounded_exp(log_ratio: Array) -> Array:
    """A likelihood that overflows far from its site counts as zero."""
    return jnp.where(jnp.isnan(log_ratio), 0, jnp.exp(jnp.minimum(log_ratio, _MAX_LOG_RATIO)))


def log_ratios(likelihood: Likelihood, extras: Array, sites: Sites, shifts: Array) -> Array:
    """Return each row's log ratio, for each column of `shifts` from `sites.at`."""
    found = jax.vmap(lambda shift: _log_ratio(likelihood, extras, sites, shift), 1, 1)(shifts)
    return jnp.where(jnp.isnan(found), -jnp.inf, found)


def tilt(
    likelihood: Likelihood, extras: Array, sites: Sites, sd: Array, nodes: Nodes
) -> tuple[Array, ...]:
    """Weight a normal eta around `sites.at` by the ratio.

    Returns:
        The log of the mean ratio, and the first four moments of the standardised eta.
    """
    centre = likelihood(sites.at, extras)

    def weights(point: Array, log_weight: Array) -> Array:
        return _bounded_exp(_log_ratio(likelihood, extras, sites, sd * point) - centre + log_weight)

    def add(block: Array, sums: Array) -> Array:
        points, log_weights = (x.reshape(-1, NODES_AT_ONCE)[block] for x in nodes[1:])
        return sums + jnp.vander(points, 5, True).T @ jax.vmap(weights)(points, log_weights)

    blocks, zeros = -(-nodes.count // NODES_AT_ONCE), jnp.zeros((5, len(sd)), sd.dtype)
    total, *sums = lax.fori_loop(0, blocks, add, zeros)
    return centre + jnp.log(total), *(each / total for each in sums)


def score(
    likelihood: Likelihood,
    extras: Array,
    sites: Sites,
    sd: Array,
    log_means: Array,
    is_real: Array,
    nodes: Nodes,
) -> Array:
    """Return the derivative of the sum of the log mean ratios in the extras."""

    def add(node: Array, total: Array) -> Array:
        shift = sd * nodes.points[node]
        log_ratio = _log_ratio(likelihood, extras, sites, shift) - log_means
        weight = _bounded_exp(log_ratio + nodes.log_weights[node]) * is_real
        eta = sites.at + jnp.where(weight > 0, shift, 0)
        return total + jax.vjp(lambda x: likelihood(eta, x), extras)[1](weight)[0]

    return lax.fori_loop(0, nodes.count, add, jnp.zeros_like(extras))


class Block(NamedTuple):
    """Some particles of every local group.

    Attributes:
        numbers: Their numbers in the lattice, which has the given `step`, `width` and `seed`.
        deviations: What their shared effects add to u, as (particle, effect).
    """

    numbers: Any
    step: Any
    width: Any
    seed: Any
    deviations: Any


def weigh(
    likelihood: Likelihood,
    extras: Array,
    sites: Sites,
    log_means: Array,
    design: tuple[Array, Array, Array, Array, Array],
    block: Block,
) -> tuple[Array, Array, Array]:
    """Sum over particles each group's weight, it times all its ratios, and it times each one.

    The design's first axis is the row, or for `identity` the group.
    """
    a, index, whitened, group, identity = (each.T for each in design)
    shifts = logistic.random_shifts(block.seed, identity, len(whitened))
    light = jnp.zeros((), np.float32)
    points, log_q = logistic.logistic_points(block.numbers, block.step, shifts, block.width, light)
    weights = jnp.exp(logistic.log_standard_normal(points) - log_q).astype(a.dtype)

    def add(sums: tuple[Array, Array], particle: tuple[Array, ...]) -> tuple[Any, None]:
        own, deviation, weight = particle
        shift = sum(column * deviation[at] for column, at in zip(a, index, strict=True))
        shift += sum(column * each[group] for column, each in zip(whitened, own, strict=True))
        log_ratio = _log_ratio(likelihood, extras, sites, jnp.asarray(shift)) - log_means
        together = _bounded_exp(jax.ops.segment_sum(log_ratio, group, len(identity)))
        apart = _bounded_exp(log_ratio)
        return (sums[0] + weight * together, sums[1] + weight[group] * apart), None

    zeros = jnp.zeros_like(weights[0]), jnp.zeros_like(log_means)
    particles = jnp.swapaxes(points, 0, 1), block.deviations, weights
    return weights.sum(axis=0), *lax.scan(add, zeros, particles)[0]
