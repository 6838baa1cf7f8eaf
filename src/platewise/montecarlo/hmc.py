"""Hamiltonian Monte Carlo (Neal, 2011) for many chains in step, on NumPy or JAX arrays.

Coordinates come first and chains after them. The mass is the identity, so the caller whitens.
On NumPy arrays nothing is traced or compiled, so the density may be a sweep over chunks of data.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy import jax
lazy import jax.numpy as jnp

DIVERGENT_ENERGY = 100.0

type AnyArray = np.ndarray | jax.Array


class HMCState[A: AnyArray](NamedTuple):
    """Where the chains are, with the log density and its gradient there."""

    position: A
    log_density: A
    gradient: A


class HMCInfo[A: AnyArray](NamedTuple):
    """Each chain's probability of acceptance, and whether its trajectory diverged."""

    acceptance: A
    divergent: A


class HMCTarget[A: AnyArray](NamedTuple):
    """A log density for each chain, and a cheaper gradient for the inside of a trajectory.

    Any function of position will do for that gradient: the chains stay exact.
    """

    at: Callable[[A], HMCState[A]]
    approximate_gradient: Callable[[A], A]


class HMCNoise[A: AnyArray](NamedTuple):
    """The random numbers of one transition.

    Attributes:
        jitter: Multiplies each chain's step size, so that some steps suit the narrow parts of the
            target and no trajectory's length resonates with it.
        momentum: Standard normal.
        uniform: Decides each chain's Metropolis test.
    """

    jitter: A | float
    momentum: A
    uniform: A


def differentiated(
    log_density: Callable[[jax.Array], jax.Array],
    approximation: Callable[[jax.Array], jax.Array] | None = None,
) -> HMCTarget[jax.Array]:
    """Make a target of a JAX function, and of any cheaper likeness of it."""

    def at(position: jax.Array) -> HMCState[jax.Array]:
        values, pull_back = jax.vjp(log_density, position)
        [gradient] = pull_back(jnp.ones_like(values))
        return HMCState(position=position, log_density=values, gradient=gradient)

    return HMCTarget(at, jax.grad(lambda x: (approximation or log_density)(x).sum()))


def noise_from_key(key: jax.Array, position: jax.Array) -> HMCNoise[jax.Array]:
    jitter_key, move_key = jax.random.split(key)
    momentum_key, accept_key = jax.random.split(move_key)
    chains, dtype = position.shape[1:], position.dtype
    return HMCNoise(
        jitter=jax.random.uniform(jitter_key, (1, *chains), dtype, 0.5, 1.5),
        momentum=jax.random.normal(momentum_key, position.shape, dtype),
        uniform=jax.random.uniform(accept_key, chains, dtype),
    )


def noise_from_generator(rng: np.random.Generator, position: np.ndarray) -> HMCNoise[np.ndarray]:
    """The host's chains share one step size, so their jitter is wider."""
    size, chains = position.shape
    return HMCNoise(
        jitter=rng.uniform(0.3, 1.5, (1, chains)),
        momentum=rng.standard_normal((chains, size)).T,
        uniform=rng.random(chains),
    )


def leapfrog[A: AnyArray](
    evaluate: Callable[[A], HMCState[A]],
    state: HMCState[A],
    momentum: Any,
    step_size: Any,
    force: Callable[[HMCState[A]], A],
) -> tuple[HMCState[A], A]:
    """Take one step of Hamilton's equations."""
    momentum = momentum + step_size / 2 * force(state)
    state = evaluate(state.position + step_size * momentum)
    return state, momentum + step_size / 2 * force(state)


@np.errstate(over="ignore", invalid="ignore")
def transition[A: AnyArray](
    noise: HMCNoise[A],
    target: HMCTarget[A],
    state: HMCState[A],
    step_size: A | float,
    num_steps: int,
    tempered: Callable[[HMCState[A]], HMCState[A]] = lambda state: state,
) -> tuple[HMCState[A], HMCInfo[A]]:
    """Move every chain by one exact update. A trajectory that is not finite is rejected.

    `tempered` turns a state of `target` into one of the distribution to leave invariant.
    """
    xp: Any = state.position.__array_namespace__()
    jittered = step_size * noise.jitter

    def approximately(position: A) -> HMCState[A]:
        return state._replace(position=position, gradient=target.approximate_gradient(position))

    def step(evaluate: Callable[[A], HMCState[A]], phase: tuple) -> tuple[HMCState[A], A]:
        return leapfrog(
            evaluate, phase[0], phase[1], jittered, force=lambda x: tempered(x).gradient
        )

    # Both ends use the exact force, so the sequence of kicks reads the same backwards.
    phase = state, noise.momentum
    if xp is np:
        for _ in range(1, num_steps):
            phase = step(approximately, phase)
    else:
        phase = jax.lax.fori_loop(1, num_steps, lambda _, x: step(approximately, x), phase)
    proposed, momentum = step(target.at, phase)

    gain = tempered(proposed).log_density - tempered(state).log_density
    energy_error = 0.5 * xp.sum(momentum**2 - noise.momentum**2, axis=0) - gain
    energy_error = xp.where(xp.isfinite(energy_error), energy_error, xp.inf)
    acceptance = xp.exp(-xp.maximum(energy_error, 0))
    accept = noise.uniform < acceptance
    moved = HMCState(
        position=xp.where(accept[None], proposed.position, state.position),
        log_density=xp.where(accept, proposed.log_density, state.log_density),
        gradient=xp.where(accept[None], proposed.gradient, state.gradient),
    )
    return moved, HMCInfo(acceptance=acceptance, divergent=energy_error > DIVERGENT_ENERGY)
