"""A persistent HMC chain for each group, moved once whenever its batch is visited.

Given theta, the mean outer product of the gradients of log p(z, y) at posterior draws is the mean
posterior curvature, and so a dense mass matrix that costs nothing. The inverse mass's root is moved
until the whitened gradients have unit covariance. A factorisation at every step would wake LAPACK's
threads, which then spin on the cores that the products need.
"""

import dataclasses
import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from platewise.inference.methods import MCMCEM
from platewise.inference.stochastic.batch_density import BatchDensity
from platewise.inference.stochastic.point_estimate import PointParameters
from platewise.inference.stochastic.trainer import (
    Auxiliary,
    LocalState,
    Objective,
    Plan,
    StepInfo,
    TrainingState,
)
from platewise.model.two_way import TwoWay
from platewise.montecarlo import hmc
from platewise.montecarlo.adaptation import adapt_step_size
from platewise.montecarlo.hmc import AnyArray
from platewise.runtime.pytrees import PyTree

_SHARED_RATE = 0.3
_CHAIN_RATE = 0.2
# The mass matrix remembers about this many gradients for each of its rows.
_MEMORY = 20
_MAX_MEAN_SQUARE = 10.0


class PersistentChains(NamedTuple):
    """Each slot's z, and its step size relative to the shared one."""

    position: Float[AnyArray, "*batches size slots"]
    log_step: Float[AnyArray, "*batches slots"]


class ChainTuning(NamedTuple):
    """What all chains share: a step size, and R, where R R' is the inverse of the mass."""

    log_step: Float[AnyArray, ""]
    root: Float[AnyArray, "size size"]

    @staticmethod
    def initial(size: int, step_size: float | None, dtype: type) -> ChainTuning:
        log_step = math.log(step_size or 0.5 * size**-0.25)
        return ChainTuning(np.asarray(log_step, dtype), np.eye(size, dtype=dtype))


def persistent_chain_update(
    key: Array,
    target: BatchDensity,
    chains: PersistentChains,
    tuning: ChainTuning,
    num_steps: int,
    adaptation: Array | None,
) -> tuple[PersistentChains, ChainTuning, hmc.HMCInfo]:
    """Move each group's chain from where its last visit left it, and then adapt:

        z_i <- HMC(z_i),    with p(z_i | y_i, theta) invariant at the current theta.

    See Hoffman, "Learning Deep Latent Gaussian Models with Markov Chain Monte Carlo".

    `adaptation` scales the rates of adaptation, from 1 to 0. With None, the steps are not even
    jittered.
    """
    position = jnp.asarray(chains.position)
    size, noise = len(position), hmc.noise_from_key(key, position)
    root = TwoWay.of(tuning.root, tuning.root.dtype)

    def whitened(theta: PyTree, shift: Array) -> Array:
        return target.log_joint(theta, (position + root @ shift)[:, None])[0]

    density = target.density(whitened)
    step_size = jnp.exp(tuning.log_step + chains.log_step) * target.filled
    if adaptation is None:
        noise = noise._replace(jitter=1.0)
    # Theta has moved since the last visit, so a stored energy or force would be stale.
    start = density.at(jnp.zeros_like(position))
    end, info = hmc.transition(noise, density, start, step_size[None], num_steps)
    moved = chains._replace(position=position + root @ end.position)
    if adaptation is None:
        return moved, tuning, info

    rate = adaptation.astype(tuning.root.dtype)
    count = target.filled.sum(dtype=rate.dtype)
    acceptance = jnp.sum(info.acceptance * target.filled) / count
    chain_rate = rate * _CHAIN_RATE * target.filled
    chain_step = adapt_step_size(chains.log_step, info.acceptance, chain_rate, target=acceptance)
    shared_step = adapt_step_size(tuning.log_step, acceptance, rate * _SHARED_RATE)

    # A chain with short steps has large gradients, which would otherwise set the mass alone.
    scores = end.gradient * jnp.exp(chains.log_step)[None]
    squares = jnp.sum(scores**2, axis=0)
    shrink = jnp.minimum(lax.rsqrt(squares / (_MAX_MEAN_SQUARE * size)), 1)
    scores = jnp.where((target.filled & jnp.isfinite(squares))[None], scores * shrink[None], 0)
    share = rate * jnp.minimum(count / (_MEMORY * size), 0.1)
    excess = share / 2 * (scores @ scores.T / count - jnp.eye(size, dtype=rate.dtype))
    excess /= jnp.maximum(2 * jnp.sqrt(jnp.sum(excess**2)), 1)
    return (
        moved._replace(log_step=chain_step),
        ChainTuning(shared_step, tuning.root - root @ excess),
        info,
    )


class JointModel(Protocol):
    """A model, as a pytree."""

    def target(self, theta: PyTree, batch: PyTree) -> BatchDensity: ...

    def log_prior(self, theta: PyTree) -> Array | float:
        """Return one batch's share of theta's log prior."""
        ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CompleteDataObjective(Objective):
    """Stochastic EM: move each group's chain, and ascend log p(z, y | theta) where it ends.

    At draws of the posterior, that has the mean gradient of log p(y | theta): Fisher's identity.
    The plan's setting is the rate of adaptation.
    """

    model: JointModel
    method: MCMCEM = dataclasses.field(metadata={"static": True})

    def initial_state(self, theta: PyTree, z: np.ndarray) -> TrainingState:
        """Start the chains at `z`, given as (batch, coordinate, slot)."""
        return TrainingState(
            parameters=PointParameters(theta),
            tuning=ChainTuning.initial(z.shape[1], self.method.step_size, z.dtype.type),
            local=LocalState(chains=PersistentChains(z, np.zeros_like(z[:, 0]))),
        )

    def __call__(
        self, key: Array, state: TrainingState, batch: PyTree, plan: Plan
    ) -> tuple[Array, Auxiliary]:
        theta, filled = state.parameters.theta, batch.filled
        target = self.model.target(theta, batch)
        rate = jnp.asarray(plan.setting) if self.method.step_size is None else None
        chains, tuning, moves = persistent_chain_update(
            key, target, state.local.chains, state.tuning, self.method.leapfrog_steps, rate
        )
        [values] = target.log_joint(target.theta, jnp.expand_dims(chains.position, 1))
        total = jnp.where(filled, values, 0).sum() + self.model.log_prior(theta)
        accepted, divergent = jnp.sum(moves.acceptance * filled), jnp.sum(moves.divergent & filled)
        info = StepInfo(visits=filled.sum(), accepted=accepted, divergent=divergent)
        return total / len(values), Auxiliary(info=info, tuning=tuning, chains=chains)
