"""Sums of products of columns, group by group."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int
lazy from scipy import sparse

from platewise.io.pieces import Pieces
from platewise.mixed.build.model import Rows

Levels = Int[np.ndarray, " rows"]


def totals[Piece](
    pieces: Pieces[Piece], sums: Callable[[Piece], list[np.ndarray]]
) -> list[np.ndarray]:
    """Add up each of some arrays over all the pieces."""
    return [np.add.reduce(each) for each in zip(*pieces.over(sums), strict=True)]


def by_level(
    level: Levels, left: Float[np.ndarray, "rows left"], right: Float[np.ndarray, "rows right"]
) -> Float[np.ndarray, "levels left right"]:
    """Return left' right over the rows of each level."""
    pointers, shape = np.arange(len(level) + 1), (level.max() + 1, len(level))
    right = np.ascontiguousarray(right)
    return np.stack([sparse.csc_array((x, level, pointers), shape) @ right for x in left.T], axis=1)


def cells(first: Levels, second: Levels) -> Levels:
    """Number the pairs of levels that occur."""
    return np.unique(first.astype(np.int64) * (second.max() + 1) + second, return_inverse=True)[1]


def members(level: Levels) -> Int[np.ndarray, " levels"]:
    """Return one row of each level."""
    found = np.empty(level.max() + 1, np.intp)
    found[level] = np.arange(len(level))
    return found


def whitening(products: Float[np.ndarray, "columns columns"]) -> Float[np.ndarray, "columns rank"]:
    """Given X'X, return the W for which X W is an orthonormal basis of X's columns."""
    values, vectors = np.linalg.eigh(products)
    kept = values > 1e-12 * values.max(initial=0)
    return vectors[:, kept] / np.sqrt(values[kept])


def effect_columns(rows: Rows) -> Float[np.ndarray, "rows effects"]:
    """Return the orthonormal group designs of all factors, side by side."""
    return np.hstack([np.empty((len(rows.columns["fixed"]), 0)), *rows.columns["group"]])
