"""Draws of theta and z from a trained bound, by resampling its weighted particles."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from platewise.inference.stochastic.bounds.bound import Bound, BoundParameters
from platewise.inference.stochastic.trainer import Trainer, TrainingState
from platewise.model.batches import Batch
from platewise.runtime.compilation import jit
from platewise.runtime.stacks import SEGMENT, padded, read
from platewise.runtime.threads import in_parallel

# A draw of z is resampled from this many particles, or annealing runs. One run ends too wide.
_RESAMPLED = 64
_ANNEALING_RUNS = 8


def at_batch(
    state: TrainingState, batches: Batch, index: Array | int
) -> tuple[BoundParameters, Batch]:
    """Return the parameters as one batch sees them, and that batch."""
    local, batch = read((state.local._replace(optimiser=None), batches), index)
    return BoundParameters.of(state._replace(local=local)), batch


def resampled(
    trainer: Trainer[Bound], noise: np.ndarray, seeds: np.ndarray, *, with_z: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return theta and z, as (draw, coordinate, group), given each draw's noise for theta."""
    program, filled = jit(_draw, static_argnums=0), np.asarray(trainer.batches.filled)
    order = np.argsort(np.asarray(trainer.batches.group)[filled])

    def segment(first: int) -> tuple[np.ndarray, np.ndarray]:
        some = noise[first : first + SEGMENT], seeds[first : first + SEGMENT]
        inputs = trainer.objective, trainer.state, trainer.batches, *padded(some)
        with jax.enable_x64():
            outputs = program(with_z, *inputs, np.int32(len(some[1])))
        position, z = (np.asarray(each)[: len(some[1])] for each in outputs)
        return position, z.transpose(0, 2, 1, 3)[:, :, filled][:, :, order]

    positions, points = zip(*in_parallel(segment, range(0, len(seeds), SEGMENT)), strict=True)
    return np.concatenate(positions), np.concatenate(points)


def _draw(
    with_z: bool,
    bound: Bound,
    state: TrainingState,
    batches: Batch,
    theta_noise: Array,
    seeds: Array,
    count: Array,
) -> tuple[Array, Array]:
    method = bound.method
    repeats = _ANNEALING_RUNS if method.annealed else -(-_RESAMPLED // method.particles)

    def one_draw(step: Array) -> tuple[Array, Array]:
        def one_batch(index: Array) -> tuple[Array, Array]:
            parameters, batch = at_batch(state, batches, index)
            key = jax.random.fold_in(jax.random.key(seeds[step]), index)
            keys = jax.random.split(key, 1 + (repeats if method.local else 1))
            runs = lax.map(
                lambda key: bound.draw(
                    parameters, batch, bound.noise(key, theta_noise[step], batch)
                ),
                keys[1:],
            )
            log_weights, positions = jnp.concatenate(runs.log_weights), runs.theta[0]
            log_weights = jnp.where(jnp.isnan(log_weights), -np.inf, log_weights)
            chosen = jax.random.categorical(keys[0], log_weights, axis=0)
            z = jnp.take_along_axis(jnp.hstack(runs.z), chosen[None, None], axis=1)
            return positions[chosen[0] % len(positions)], z[:, 0] if with_z else z[:0, 0]

        positions, z = lax.map(one_batch, jnp.arange(len(batches.group)))
        return positions[0], z

    def store(step: Array, stacks: tuple[Array, Array]) -> tuple[Array, Array]:
        return jax.tree.map(lambda stack, new: stack.at[step].set(new), stacks, one_draw(step))

    shapes = jax.eval_shape(one_draw, count)
    empty = jax.tree.map(lambda x: jnp.zeros((SEGMENT, *x.shape), x.dtype), shapes)
    return lax.fori_loop(np.int32(0), count, store, empty)
