"""Each group's term in a local bound: the logarithm of an unbiased estimate of p(y | theta)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from platewise.inference.stochastic.batch_density import Points, Target
from platewise.inference.stochastic.proposals import Gaussian
from platewise.montecarlo.logistic import log_standard_normal
from platewise.montecarlo.uncorrected_annealing import Schedule, anneal
from platewise.montecarlo.weights import log_mean_exp
from platewise.runtime.pytrees import PyTree


class Weighted(NamedTuple):
    """Particles and their log weights. `surrogate` has the gradient of `log_mean`."""

    points: Float[Array, "size particles slots"]
    log_weights: Float[Array, "particles slots"]
    surrogate: Float[Array, ""]
    refused: Float[Array, ""] | float = 0.0

    @property
    def log_mean(self) -> Float[Array, ""]:
        """Return the sum over slots of log((w_1 + ... + w_K) / K)."""
        return jnp.sum(log_mean_exp(self.log_weights), dtype=jnp.float64)


def log_ratio(target: Target, q: Gaussian, points: Points) -> Float[Array, "particles slots"]:
    """Return log p(z, y | theta) - log q(z) at standardised points, and 0 in empty slots."""
    log_p = target.log_joint(target.theta, q.place(points))
    return _relative(target, q, points, log_p)


def _relative(target: Target, q: Gaussian, points: Array, log_p: Array) -> Array:
    ratio = log_p + q.log_volume[None] - log_standard_normal(points)
    return jnp.where(target.filled[None], ratio, 0)


def tighten(
    target: Target,
    q: Gaussian,
    noise: Points,
    schedule: Schedule | None,
    warmth: Any,
    *,
    learned: bool = True,
) -> Weighted:
    """Anneal if there is a schedule, with its steps scaled by `warmth`, and otherwise weight."""
    if schedule is not None:
        step_size = warmth * jnp.exp(schedule.log_step)
        return _by_annealing(target, q, noise, schedule, step_size, learned)
    return (_by_importance if learned else _by_plain_importance)(target, q, noise)


def _by_plain_importance(target: Target, q: Gaussian, points: Points) -> Weighted:
    """Weight K draws, with the plain gradient. It has no noise where q follows theta exactly."""
    log_weights = log_ratio(target, q, points)
    return Weighted(q.place(points), log_weights, jnp.sum(log_mean_exp(log_weights)))


def _by_importance(target: Target, q: Gaussian, points: Points) -> Weighted:
    """Weight K draws, with the doubly reparameterised gradient (Tucker et al., 2019).

    With normalised weights v, the density's direct dependence on theta counts v times, and
    every path through the proposal v^2 times.
    """
    z = q.place(points)
    log_p, pull_back = jax.vjp(target.log_joint, *lax.stop_gradient((target.theta, z)))
    log_weights = lax.stop_gradient(_relative(target, q, points, log_p))
    weights = jax.nn.softmax(log_weights, axis=0) * target.filled[None]
    by_theta, by_z = pull_back(weights)
    by_z = weights[None] * (by_z + weights[None] * q.steepness(points))
    return Weighted(z, log_weights, _inner((by_theta, by_z), (target.theta, z)))


def _by_annealing(
    target: Target,
    q: Gaussian,
    noise: Float[Array, "size draws slots"],
    schedule: Schedule,
    step_size: Float[Array, " size"],
    learned: bool,
) -> Weighted:
    """Anneal each group's first draw, in coordinates where its proposal is standard."""
    end, log_weights, terms, refused, shadow, shares = anneal(
        jnp.moveaxis(noise[:, 1:], 1, 0),
        lambda points: log_ratio(target, q, points[:, None])[0],
        noise[:, 0],
        schedule,
        step_size[:, None] * target.filled[None],
    )
    surrogate = jnp.sum(terms + (control(target, q, shadow, shares) if learned else 0))
    return Weighted(q.place(end[:, None]), log_weights[None], surrogate, refused)


def control(
    target: Target, q: Gaussian, shadow: Array, shares: Float[Array, " points"]
) -> Float[Array, " slots"]:
    """Return terms whose gradient has mean zero, and cancels the noise of annealing from q."""
    return shares @ q.score(shadow) * target.filled


def _inner(left: PyTree, right: PyTree) -> Array:
    return jnp.asarray(sum(jax.tree.leaves(jax.tree.map(lambda x, y: jnp.sum(x * y), left, right))))
