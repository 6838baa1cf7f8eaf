"""Annealed importance sampling with accept tests, between a standard normal q and a target p.

The chains pass through q^(1 - beta) p^beta (Neal, "Annealed Importance Sampling"). From q to p,
the mean weight is unbiased for p's normaliser, and from p to q for its reciprocal. The two
logarithms therefore bracket the truth (Grosse et al., "Sandwiching the marginal likelihood").
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from platewise.montecarlo import hmc
from platewise.montecarlo.adaptation import adapt_step_size
from platewise.montecarlo.annealing import run_annealing
from platewise.montecarlo.hmc import HMCState

NUM_KEPT = 16
"""How many of each chain's last states are returned."""

LEAPFROG_STEPS = 4

Points = Float[Array, "dimension chains targets"]


class AnnealingPath[Scalar](NamedTuple):
    """A run along the temperatures, on which 0 is q and 1 is p.

    Attributes:
        first: Where it starts.
        last: Where it ends. If that is the same place, the run is plain HMC.
        length: The number of transitions.
        adaptation: The rate at which step sizes adapt. The weights are unbiased only at zero.
    """

    first: Scalar
    last: Scalar
    length: Scalar
    adaptation: Scalar | float = 0.0


class AISResult[A: hmc.AnyArray](NamedTuple):
    """The chains' ends and log weights, and their step sizes.

    `draws` and `log_densities` have a first axis for the last states, in no order.
    """

    end: A
    log_weights: A
    log_step: A
    draws: A
    log_densities: A


def ais(
    key: Array,
    log_ratio: hmc.HMCTarget,
    start: Points,
    log_step: Float[Array, "chains targets"],
    curvature: Float[Array, "dimension targets"],
    path: AnnealingPath,
) -> AISResult[Array]:
    """Run chains along a path.

    Args:
        key: Seeds the run.
        log_ratio: log p - log q.
        start: Draws from where the path starts.
        log_step: Each chain's step, in the standard deviations that `curvature` implies.
        curvature: Roughly that of -log p along each axis. It sets the temperatures and the mass.
        path: The temperatures to pass.
    """
    excess_curvature = jnp.sqrt(jnp.mean((curvature - 1) ** 2, axis=0, keepdims=True)) + 0.01

    def beta_after(count: Any) -> Array:
        share = jnp.asarray(count / path.length, start.dtype)
        place = path.first + (path.last - path.first) * share
        # A typical direction shrinks by one factor at each temperature. Near q, betas are even.
        return jnp.expm1(place * jnp.log1p(excess_curvature)) / excess_curvature

    def tempered(state: HMCState, beta: Any) -> HMCState:
        log_density = beta * state.log_density - 0.5 * jnp.sum(state.position**2, axis=0)
        force = jnp.broadcast_to(beta, log_step.shape)[None] * state.gradient - state.position
        return HMCState(state.position, log_density, force)

    def kernel(count: Array, state: HMCState, carried: tuple) -> tuple[HMCState, tuple, Array]:
        (log_step, draws, log_densities), beta = carried, beta_after(count + 1)
        noise = hmc.noise_from_key(jax.random.fold_in(key, count), state.position)
        step_size = jnp.exp(log_step)[None] * lax.rsqrt(1 - beta + beta * curvature)[:, None]
        moved, info = hmc.transition(
            noise, log_ratio, state, step_size, LEAPFROG_STEPS, lambda x: tempered(x, beta)
        )
        carried = (
            adapt_step_size(log_step, info.acceptance, path.adaptation),
            draws.at[count % NUM_KEPT].set(moved.position),
            log_densities.at[count % NUM_KEPT].set(tempered(moved, 1.0).log_density),
        )
        return moved, carried, beta * (moved.log_density - state.log_density)

    carried = (
        log_step,
        *(jnp.zeros((NUM_KEPT, *each.shape), start.dtype) for each in (start, log_step)),
    )
    end, (log_step, draws, log_densities), log_weights = run_annealing(
        kernel, log_ratio.at(start), carried, path.length, beta_after(0), beta_after(path.length)
    )
    return AISResult(
        end=end.position,
        log_weights=log_weights,
        log_step=log_step,
        draws=draws,
        log_densities=log_densities,
    )
