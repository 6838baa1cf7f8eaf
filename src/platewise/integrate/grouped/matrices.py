"""Linear algebra on one small matrix for each lane, with the lane as the last axis.

LAPACK, called once for each matrix, would cost as much as the rest of a sweep.
"""

import numpy as np
lazy from jaxtyping import Float

from platewise.runtime import backend
from platewise.runtime.backend import Array

type Matrices = Float[Array, "size size lanes"]
type Vectors = Float[Array, "size lanes"]
type Columns = Float[Array, "size n lanes"]


def times(matrix: Matrices, vector: Vectors) -> Vectors:
    return (matrix * vector[None]).sum(axis=1)


def transpose_times(matrix: Matrices, vector: Vectors) -> Vectors:
    return (matrix * vector[:, None]).sum(axis=0)


def product(left: Matrices, right: Columns) -> Columns:
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        # XLA fuses the product into the sum, and NumPy would store it whole.
        return np.einsum("ijl,jnl->inl", left, right)
    return (left[:, :, None] * right[None]).sum(axis=1)


def transpose(matrix: Matrices) -> Matrices:
    return matrix.swapaxes(0, 1)


def identity(like: Matrices) -> Float[Array, "size size 1"]:
    return np.eye(len(like), dtype=like.dtype)[:, :, None]


def diagonal(matrix: Matrices) -> Vectors:
    return (matrix * identity(matrix)).sum(axis=0)


def solve_lower(matrix: Matrices, right: Columns) -> Columns:
    """Solve a lower-triangular system by forward substitution."""
    ops, row = backend.of(right), np.arange(len(matrix))[:, None, None]

    def substitute(pivot: Array, partial: Array) -> Array:
        column = ops.row(transpose(matrix), pivot)[:, None]
        solved = ops.row(partial, pivot)[None] / ops.row(column, pivot)[None]
        return ops.xp.where(row == pivot, solved, partial - column * solved)

    return ops.fori_loop(0, len(matrix), substitute, right)


def inverse_cholesky(matrix: Matrices) -> Matrices:
    """Return the lower-triangular R with R A R' = I, a row at a time, for a symmetric A.

    A pivot that is not positive is replaced by its size, so R' R is always positive
    definite and always gives a direction of ascent.
    """
    ops, place = backend.of(matrix), np.arange(len(matrix))[:, None]
    xp = ops.xp

    def add_row(pivot: Array, root: Array) -> Array:
        column = ops.row(matrix, pivot)
        known, unit = times(root, column), place == pivot
        square = xp.where(unit, column, -known * known).sum(axis=0, keepdims=True)
        row = (unit - transpose_times(root, known)) / xp.sqrt(xp.maximum(xp.abs(square), 1e-20))
        return ops.with_row(root, pivot, row)

    return ops.fori_loop(0, len(matrix), add_row, xp.zeros_like(matrix))
