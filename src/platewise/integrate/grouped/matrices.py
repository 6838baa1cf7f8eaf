"""Linear algebra on one small matrix for each lane, with the lane as the last axis.

LAPACK, called once for each matrix, would cost as much as the rest of a sweep.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

Matrices = Float[Array, "size size lanes"]
Vectors = Float[Array, "size lanes"]
Columns = Float[Array, "size n lanes"]


def times(matrix: Matrices, vector: Vectors) -> Vectors:
    return jnp.sum(matrix * vector[None], axis=1)


def transpose_times(matrix: Matrices, vector: Vectors) -> Vectors:
    return jnp.sum(matrix * vector[:, None], axis=0)


def product(left: Matrices, right: Columns) -> Columns:
    return jnp.sum(left[:, :, None] * right[None], axis=1)


def transpose(matrix: Matrices) -> Matrices:
    return jnp.swapaxes(matrix, 0, 1)


def identity(like: Matrices) -> Matrices:
    return jnp.broadcast_to(np.eye(len(like), dtype=like.dtype)[:, :, None], like.shape)


def diagonal(matrix: Matrices) -> Vectors:
    return jnp.sum(matrix * identity(matrix), axis=0)


def solve_lower(matrix: Matrices, right: Columns) -> Columns:
    """Solve a lower-triangular system by forward substitution."""
    row = np.arange(len(matrix))[:, None, None]

    def substitute(pivot: Array, partial: Array) -> Array:
        column = lax.dynamic_index_in_dim(matrix, pivot, axis=1)
        solved = lax.dynamic_index_in_dim(partial, pivot) / lax.dynamic_index_in_dim(column, pivot)
        return jnp.where(row == pivot, solved, partial - column * solved)

    return lax.fori_loop(0, len(matrix), substitute, right)


def inverse_cholesky(matrix: Matrices) -> Matrices:
    """Return the lower-triangular R with R A R' = I, a row at a time, for a symmetric A.

    A pivot that is not positive is replaced by its size, so R' R is always positive
    definite and always gives a direction of ascent.
    """
    place = np.arange(len(matrix))[:, None]

    def add_row(pivot: Array, root: Array) -> Array:
        column = lax.dynamic_index_in_dim(matrix, pivot, keepdims=False)
        known, unit = times(root, column), place == pivot
        square = jnp.sum(jnp.where(unit, column, -known * known), axis=0, keepdims=True)
        row = (unit - transpose_times(root, known)) * lax.rsqrt(jnp.maximum(jnp.abs(square), 1e-20))
        return lax.dynamic_update_index_in_dim(root, row, pivot, 0)

    return lax.fori_loop(0, len(matrix), add_row, jnp.zeros_like(matrix))
