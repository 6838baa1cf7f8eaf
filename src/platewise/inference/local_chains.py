"""Draws of z by HMC, with a chain for each group at each draw of theta, which stays fixed.

A Gaussian for each group is learned first, to start the chains and to whiten z. A pilot then runs
pairs of chains at the same theta from different starts, and lengthens them until the two agree.
Every draw is the end of a chain of that length.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from platewise.errors import ModelError
from platewise.inference.methods import LocalIW
from platewise.inference.stochastic.bounds import training
from platewise.inference.stochastic.bounds.bound import Bound, BoundParameters
from platewise.inference.stochastic.bounds.draws import at_batch
from platewise.inference.stochastic.bounds.variational import Variational
from platewise.inference.stochastic.proposals.gaussian import Gaussian
from platewise.inference.stochastic.proposals.per_group import proposal_for
from platewise.integrate.marginal_density import Positions
from platewise.model.batches import Batch
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities
from platewise.montecarlo import hmc
from platewise.montecarlo.adaptation import adapt_step_size
from platewise.runtime.compilation import jit
from platewise.runtime.executor import Executor
from platewise.runtime.threads import in_parallel

# The numbers, over all groups, that dense proposals may have.
_MAX_DENSE = 2**20
_CHAINS_AT_ONCE = 32
# Transitions after the warm-up, and the leapfrog steps of each.
_LENGTHS = (32, 4), (64, 16), (128, 64)
# This share of a pair's variance lies between its two chains if each is worth about four draws,
# and then the warm-up and the run together have long forgotten the start.
_MAX_BETWEEN = 0.2
# A mode is left out if its log density is this much lower, and half a nat for each coordinate.
_NEGLIGIBLE = 7.0


class _Start(NamedTuple):
    """Chains start at `sign` times a draw of their Gaussian, whose sd is multiplied by `spread`."""

    sign: float
    spread: float


_USUAL, _WIDE, _REFLECTED = _Start(1.0, 1.0), _Start(1.0, 2.0), _Start(-1.0, 1.0)


class _ChainEnds(NamedTuple):
    """Where chains ended, and their moments. The log density is those moments' last coordinate."""

    end: Float[np.ndarray, "chains size groups"]
    mean: Float[np.ndarray, "chains size_and_one groups"]
    variance: Float[np.ndarray, "chains size_and_one groups"]


def draw(
    rng: np.random.Generator, model: Densities, positions: Positions, num_draws: int, data: Groups
) -> Float[np.ndarray, "draws size groups"]:
    """Draw z for the first `num_draws` positions, or refuse a group whose chains do not mix."""
    trainer = _proposals(rng, model, positions, data)
    parameters, batch = at_batch(trainer.state, trainer.batches, 0)
    groups, count = np.asarray(batch.group), -(-num_draws // _CHAINS_AT_ONCE)
    blocks = np.resize(positions, (count, _CHAINS_AT_ONCE, positions.shape[1]))

    def run(length: tuple[int, int], tasks: list[tuple[Positions, _Start]]) -> list[_ChainEnds]:
        def of_block(task: tuple) -> _ChainEnds:
            with jax.enable_x64():
                found = jit(_advance, static_argnums=0)(
                    length, trainer.objective, parameters, batch, *task
                )
            return jax.device_get(found)

        return list(in_parallel(of_block, [(rng.integers(2**63), *task) for task in tasks]))

    between = np.ones(len(groups))
    for length in _LENGTHS:
        between = _between(*run(length, [(blocks[0], x) for x in (_USUAL, _WIDE, _REFLECTED)]))
        if np.all(between <= _MAX_BETWEEN):
            ends = [each.end for each in run(length, [(block, _USUAL) for block in blocks])]
            return np.concatenate(ends)[:num_draws, :, np.argsort(groups)]
    raise ModelError(
        f"The chains of the new group {groups[np.argmax(between)]} do not agree, so its z cannot "
        "be drawn. Look for missing or extreme data, or give z a prior that leaves it one mode."
    )


def _proposals(
    rng: np.random.Generator, model: Densities, positions: Positions, data: Groups
) -> training.BoundTrainer:
    """Learn each group's Gaussian, with q(theta) held at the moments of the draws."""
    method = LocalIW(4, proposal=proposal_for(model, data, _MAX_DENSE))
    trainer = training.initial_trainer(rng, model, data, method, len(data.sizes))
    q = Variational(positions.mean(axis=0), np.linalg.cholesky(np.atleast_2d(np.cov(positions.T))))
    trainer.state = trainer.state._replace(parameters=trainer.state.parameters._replace(q=q))
    training.train(rng, trainer, Executor(), held=True)
    return trainer


def _between(
    usual: _ChainEnds, wide: _ChainEnds, reflected: _ChainEnds
) -> Float[np.ndarray, " groups"]:
    """Return the share of variance that is between two chains, in each group's worst coordinate.

    A chain that starts at the reflection of z finds a symmetric model's other mode, if it has one.
    """

    def share(other: _ChainEnds) -> np.ndarray:
        between = (usual.mean - other.mean) ** 2
        return between / (between + usual.variance + other.variance)

    with np.errstate(all="ignore"):
        depth = usual.mean[:, -1:] - reflected.mean[:, -1:]
        matters = depth < _NEGLIGIBLE + usual.end.shape[1] / 2
        shares = share(wide), np.where(matters, share(reflected), 0)
    return np.mean(shares, axis=1).max(axis=(0, 1))


def _advance(
    length: tuple[int, int],
    bound: Bound,
    parameters: BoundParameters,
    batch: Batch,
    seed: Array,
    positions: Array,
    start: _Start,
) -> _ChainEnds:
    """Run a chain at each position. Each adapts its own step size, which suits only its theta."""
    (num_transitions, num_steps), (q, _, proposal) = length, parameters
    size, slots, dtype = len(bound.local_start), len(batch.group), bound.local_start.dtype

    def chain(key: Array, position: Array) -> _ChainEnds:
        _, joint, gaussian = bound.given(proposal, batch, position, q.standardise(position))
        key, start_key = jax.random.split(key)
        noise = start.spread * jax.random.normal(start_key, (size, 1, slots), dtype)
        place = Gaussian(start.sign * gaussian.place(noise)[:, 0], gaussian.root).place

        def log_density(shift: Array) -> Array:
            return joint.log_joint(joint.theta, place(shift[:, None]))[0]

        density = hmc.differentiated(log_density)

        def transition(carried: tuple, index: Array) -> tuple[tuple, None]:
            state, log_step, sums = carried
            noise = hmc.noise_from_key(jax.random.fold_in(key, index), state.position)
            state, info = hmc.transition(noise, density, state, jnp.exp(log_step)[None], num_steps)
            is_warm = index >= num_transitions
            rate = jnp.where(is_warm, 0, 2 / (1 + 8 * index / num_transitions))
            log_step = adapt_step_size(log_step, info.acceptance, rate.astype(dtype))
            seen = jnp.vstack([place(state.position[:, None])[:, 0], state.log_density])
            seen = seen.astype(jnp.float64)
            return (state, log_step, sums + jnp.where(is_warm, jnp.stack([seen, seen**2]), 0)), None

        log_step = jnp.full(slots, np.log(0.5 * size**-0.25), dtype)
        first = (
            density.at(jnp.zeros((size, slots), dtype)),
            log_step,
            jnp.zeros((2, size + 1, slots)),
        )
        (state, _, sums), _ = lax.scan(transition, first, jnp.arange(2 * num_transitions))
        mean, square = sums / num_transitions
        end = place(state.position[:, None])[:, 0]
        return _ChainEnds(end=end, mean=mean, variance=square - mean**2)  # type: ignore[arg-type]

    keys = jax.random.split(jax.random.key(seed), len(positions))
    return jax.vmap(chain)(keys, positions)
