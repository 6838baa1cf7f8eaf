"""Hamiltonian Monte Carlo with an accept test, compiled, for many chains in step.

Coordinates come first and chains after them. The mass is the identity, so the caller whitens.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from platewise.montecarlo.hamiltonian import DIVERGENT_ENERGY, Info, State, leapfrog

ACCEPTANCE = 0.75
"""The mean chance of acceptance that step sizes adapt to."""

Points = Float[Array, "dimension *chains"]


class Density(NamedTuple):
    """A log density for each chain, and a cheaper likeness of it for the force.

    Any force that is a function of position leaves the chains exact.
    """

    exact: Callable[[Any], Any]
    rough: Callable[[Any], Any]

    def at(self, position: Points) -> State:
        values, pull_back = jax.vjp(self.exact, position)
        return State(position, values, *pull_back(jnp.ones_like(values)))


def jittered(key: Array, step_size: Float[Array, "*chains"]) -> Float[Array, "*chains"]:
    """Vary the steps, so that some suit a narrow place and no trajectory's length resonates."""
    return step_size * jax.random.uniform(key, step_size.shape, step_size.dtype, 0.5, 1.5)


def selected(accept: Array, new: Any, old: Any) -> Any:
    """Take each chain from the tree `new` if it is accepted, and otherwise from `old`."""
    return jax.tree.map(lambda x, y: jnp.where(jnp.broadcast_to(accept, x.shape), x, y), new, old)


def transition(
    key: Array,
    density: Density,
    state: State,
    step_size: Array,
    num_steps: int,
    target: Callable[[State], State] = lambda state: state,
) -> tuple[State, Info]:
    """Move every chain by one exact update. A trajectory that is not finite is rejected.

    `target` turns a state of `density` into one of the distribution to keep, as tempering does.
    """

    def passing(position: Array) -> State:
        gradient = jax.grad(lambda x: density.rough(x).sum())(position)
        return State(position, state.log_density, gradient)

    def step(evaluate: Callable[[Any], State], phase: tuple[State, Array]) -> tuple[State, Array]:
        return leapfrog(evaluate, *phase, step_size, force=lambda state: target(state).gradient)

    momentum_key, accept_key = jax.random.split(key)
    momentum = jax.random.normal(momentum_key, state.position.shape, state.position.dtype)
    # Both ends use the exact force, so the sequence of kicks reads the same backwards.
    phase = lax.fori_loop(1, num_steps, lambda _, phase: step(passing, phase), (state, momentum))
    proposed, after = step(density.at, phase)
    gain = target(proposed).log_density - target(state).log_density
    rise = 0.5 * jnp.sum(after**2 - momentum**2, axis=0) - gain
    rise = jnp.where(jnp.isfinite(rise), rise, jnp.inf)
    acceptance = jnp.exp(-jnp.maximum(rise, 0))
    accept = jax.random.uniform(accept_key, rise.shape, rise.dtype) < acceptance
    return selected(accept, proposed, state), Info(acceptance, rise > DIVERGENT_ENERGY)
