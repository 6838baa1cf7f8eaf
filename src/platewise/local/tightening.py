"""Each group's term in a local bound: the logarithm of an unbiased estimate of p(y | theta)."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from platewise.local.proposals import Context, Gaussian, Points
from platewise.model.batches import log_joint
from platewise.model.space import PyTree
from platewise.montecarlo.annealing import Schedule, anneal
from platewise.montecarlo.logistic import log_standard_normal


class Weighted(NamedTuple):
    """Particles and their log weights. `surrogate` has the gradient of `log_mean`."""

    points: Float[Array, "size particles slots"]
    log_weights: Float[Array, "particles slots"]
    surrogate: Float[Array, ""]
    refused: Float[Array, ""] | float = 0.0

    @property
    def log_mean(self) -> Float[Array, ""]:
        """Return the sum over slots of log((w_1 + ... + w_K) / K)."""
        terms = jax.nn.logsumexp(self.log_weights, axis=0) - math.log(len(self.log_weights))
        return jnp.sum(terms, dtype=jnp.float64)


def log_ratio(context: Context, q: Gaussian, points: Points) -> Float[Array, "particles slots"]:
    """Return log p(z, y | theta) - log q(z) at standardised points, and 0 in empty slots."""
    log_p = log_joint(context.density, context.batch, context.theta, q.place(points))
    return _relative(context, q, points, log_p)


def _relative(context: Context, q: Gaussian, points: Array, log_p: Array) -> Array:
    ratio = log_p + q.log_volume[None] - log_standard_normal(points)
    return jnp.where(context.batch.filled[None], ratio, 0)


def by_plain_importance(context: Context, q: Gaussian, points: Points) -> Weighted:
    """Weight K draws, with the plain gradient. It has no noise where q follows theta exactly."""
    log_weights = log_ratio(context, q, points)
    return Weighted(q.place(points), log_weights, jnp.sum(jax.nn.logsumexp(log_weights, axis=0)))


def by_importance(context: Context, q: Gaussian, points: Points) -> Weighted:
    """Weight K draws, with the doubly reparameterised gradient (Tucker et al., 2019).

    With normalised weights v, the density's direct dependence on theta counts v times, and
    every path through the proposal v^2 times.
    """
    z, density = q.place(points), functools.partial(log_joint, context.density, context.batch)
    log_p, pull_back = jax.vjp(density, *lax.stop_gradient((context.theta, z)))
    log_weights = lax.stop_gradient(_relative(context, q, points, log_p))
    weights = jax.nn.softmax(log_weights, axis=0) * context.batch.filled[None]
    by_theta, by_z = pull_back(weights)
    by_z = weights[None] * (by_z + weights[None] * q.steepness(points))
    return Weighted(z, log_weights, _inner((by_theta, by_z), (context.theta, z)))


def by_annealing(
    context: Context,
    q: Gaussian,
    noise: Float[Array, "size draws slots"],
    schedule: Schedule,
    step_size: Float[Array, " size"],
    learned: bool,
) -> Weighted:
    """Anneal each group's first draw, in coordinates where its proposal is standard."""
    end, log_weights, terms, refused, shadow, shares = anneal(
        jnp.moveaxis(noise[:, 1:], 1, 0),
        lambda points: log_ratio(context, q, points[:, None])[0],
        noise[:, 0],
        schedule,
        step_size[:, None] * context.batch.filled[None],
    )
    surrogate = jnp.sum(terms + (control(context, q, shadow, shares) if learned else 0))
    return Weighted(q.place(end[:, None]), log_weights[None], surrogate, refused)


def control(
    context: Context, q: Gaussian, shadow: Array, shares: Float[Array, " points"]
) -> Float[Array, " slots"]:
    """Return terms whose gradient has mean zero, and cancels the noise of annealing from q."""
    return shares @ q.score(shadow) * context.batch.filled


def _inner(left: PyTree, right: PyTree) -> Array:
    return jnp.asarray(sum(jax.tree.leaves(jax.tree.map(lambda x, y: jnp.sum(x * y), left, right))))
