"""A persistent HMC chain for each group, moved once whenever its batch is visited.

Given theta, the mean outer product of the gradients of log p(z, y) at posterior draws is the mean
posterior curvature, and so a dense mass matrix that costs nothing. The inverse mass's root is moved
until the whitened gradients have unit covariance. A factorisation at every step would wake LAPACK's
threads, which then spin on the cores that the products need.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from platewise.inference.stochastic.batch_density import Target
from platewise.model.two_way import TwoWay
from platewise.montecarlo import hmc
from platewise.montecarlo.adaptation import adapt_step_size
from platewise.runtime.pytrees import PyTree

_SHARED_RATE = 0.3
_OWN_RATE = 0.2
# The mass matrix remembers about this many gradients for each of its rows.
_MEMORY = 20
_OUTLYING = 10.0


class Chains(NamedTuple):
    """Each slot's z, and its step size relative to the shared one."""

    position: Any
    log_step: Any

    @staticmethod
    def at(position: np.ndarray) -> Chains:
        """Start chains at points given as (batch, coordinate, slot)."""
        return Chains(position, np.zeros_like(position[:, 0]))


class Tuning(NamedTuple):
    """What all chains share: a step size, and R, where R R' is the inverse of the mass."""

    log_step: Any
    root: Any

    @staticmethod
    def first(size: int, step_size: float | None, dtype: type) -> Tuning:
        log_step = math.log(step_size or 0.5 * size**-0.25)
        return Tuning(np.asarray(log_step, dtype), np.eye(size, dtype=dtype))


def advance(
    key: Array,
    target: Target,
    chains: Chains,
    tuning: Tuning,
    num_steps: int,
    adaptation: Array | None,
) -> tuple[Chains, Tuning, hmc.HMCInfo]:
    """Move each chain by one exact update, and then adapt.

    `adaptation` scales the rates of adaptation, from 1 to 0. With None, the steps are not even
    jittered.
    """
    size, noise = len(chains.position), hmc.noise_from_key(key, chains.position)
    root = TwoWay.of(tuning.root, tuning.root.dtype)

    def whitened(theta: PyTree, shift: Array) -> Array:
        return target.log_joint(theta, (chains.position + root @ shift)[:, None])[0]

    density = target.density(whitened)
    step_size = jnp.exp(tuning.log_step + chains.log_step) * target.filled
    if adaptation is None:
        noise = noise._replace(jitter=1.0)
    # Theta has moved since the last visit, so a stored energy or force would be stale.
    start = density.at(jnp.zeros_like(chains.position))
    end, info = hmc.transition(noise, density, start, step_size[None], num_steps)
    moved = chains._replace(position=chains.position + root @ end.position)
    if adaptation is None:
        return moved, tuning, info

    rate = adaptation.astype(tuning.root.dtype)
    count = target.filled.sum(dtype=rate.dtype)
    acceptance = jnp.sum(info.acceptance * target.filled) / count
    own_rate = rate * _OWN_RATE * target.filled
    own_step = adapt_step_size(chains.log_step, info.acceptance, own_rate, target=acceptance)
    shared_step = adapt_step_size(tuning.log_step, acceptance, rate * _SHARED_RATE)

    # A chain with short steps has large gradients, which would otherwise set the mass alone.
    scores = end.gradient * jnp.exp(chains.log_step)[None]
    squares = jnp.sum(scores**2, axis=0)
    shrink = jnp.minimum(lax.rsqrt(squares / (_OUTLYING * size)), 1)
    scores = jnp.where((target.filled & jnp.isfinite(squares))[None], scores * shrink[None], 0)
    share = rate * jnp.minimum(count / (_MEMORY * size), 0.1)
    excess = share / 2 * (scores @ scores.T / count - jnp.eye(size, dtype=rate.dtype))
    excess /= jnp.maximum(2 * jnp.sqrt(jnp.sum(excess**2)), 1)
    return moved._replace(log_step=own_step), Tuning(shared_step, tuning.root - root @ excess), info
