"""The compiled functions of theta alone, and the loop that takes a block of theta in one call."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from platewise.integrate.marginal_density import Positions
from platewise.model.derived import Derive, Derived
from platewise.model.hierarchy import GlobalDensity
from platewise.model.space import Packing, Space
from platewise.runtime.compilation import jit
from platewise.runtime.pytrees import PyTree

MAX_BLOCK = 64
_MAX_JACOBIAN_ENTRIES = 2**16
_CONSTRAINED_BLOCK = 1024


def map_first(function: Callable[..., PyTree], count: Array, *blocks: Array) -> PyTree:
    """Map over the first `count` rows of some arrays, and leave the other results zero.

    A call costs more than a small model's arithmetic, so it should do many values of theta.
    Since the count is not part of the program, one value still costs only one.
    """
    # The inner `jit` lets the shapes and the loop share one trace.
    function, size = jax.jit(function), len(blocks[0])
    if size == 1:
        return jax.tree.map(lambda x: x[None], function(*(block[0] for block in blocks)))

    def step(row: Array, results: PyTree) -> PyTree:
        at = {"index": row, "axis": 0, "allow_negative_indices": False}
        new = function(*(lax.dynamic_index_in_dim(x, keepdims=False, **at) for x in blocks))
        return jax.tree.map(functools.partial(lax.dynamic_update_index_in_dim, **at), results, new)

    shapes = function.eval_shape(*(block[0] for block in blocks))
    zeros = jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), shapes)
    return lax.fori_loop(np.int32(0), count, step, zeros)


def padded(rows: np.ndarray, size: int) -> np.ndarray:
    """Fill a block up with zeros."""
    block = np.zeros((size, *rows.shape[1:]), rows.dtype)
    block[: len(rows)] = rows
    return block


def compile_global(density: GlobalDensity) -> Derive:
    """This program does so little that optimising it would cost more than it saves."""
    size, density = density.space.packing.size, jax.device_put(density)
    block = int(np.clip(_MAX_JACOBIAN_ENTRIES // size**2, 1, MAX_BLOCK))
    example = np.int32(0), np.zeros((block, size))
    program = jit(_value_and_jacobian, optimise=False).lower(density, *example).compile()

    @jax.enable_x64()
    def derive(positions: Positions) -> Derived:
        blocks = np.split(np.asarray(positions, float), range(block, len(positions), block))
        outputs = [(len(x), program(density, np.int32(len(x)), padded(x, block))) for x in blocks]
        table = np.concatenate([np.asarray(output)[:count] for count, output in outputs])
        return Derived(
            positions=positions,
            log_prior=table[:, 0, 0],
            prior_gradient=lambda: table[:, 0, 1:],
            theta=table[:, 1:, 0],
            pull_back=lambda score: score @ table[:, 1:, 1:],
        )

    return derive


def _value_and_jacobian(density: GlobalDensity, count: Array, positions: Array) -> Array:
    """Stack the log prior on the flat theta. Values are column 0, and the Jacobian the rest."""

    def flat(position: Array) -> tuple[Array, Array]:
        theta, log_prior = density(position)
        values = jnp.concatenate([log_prior[None], Packing.of(theta).ravel(theta)])
        return values, values

    def table(position: Array) -> Array:
        jacobian, values = jax.jacfwd(flat, has_aux=True)(position)
        return jnp.concatenate([values[:, None], jacobian], axis=1)

    return map_first(table, count, positions)


def constrained(space: Space, positions: np.ndarray) -> np.ndarray:
    """Map draws of theta to its support, in blocks of one size so that one program serves."""
    if all(transform is None for transform in space.transforms):
        return positions
    count, size = positions.shape
    blocks = np.resize(positions, (-(-count // _CONSTRAINED_BLOCK), _CONSTRAINED_BLOCK, size))
    return np.concatenate([jit(_constrained, optimise=False)(space, x) for x in blocks])[:count]


def _constrained(space: Space, positions: Array) -> Array:
    return jax.vmap(space.flat_values)(positions)
