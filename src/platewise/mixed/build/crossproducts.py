"""Sums of products of columns, group by group."""

import numpy as np
from jaxtyping import Float
lazy from scipy import sparse

from platewise.mixed.formula.groupings import Levels


def by_level(
    level: Levels, left: Float[np.ndarray, "rows left"], right: Float[np.ndarray, "rows right"]
) -> Float[np.ndarray, "levels left right"]:
    """Return left' right over the rows of each level."""
    pointers, shape = np.arange(len(level) + 1), (level.max() + 1, len(level))
    right = np.ascontiguousarray(right)
    return np.stack([sparse.csc_array((x, level, pointers), shape) @ right for x in left.T], axis=1)


def whitening(products: Float[np.ndarray, "columns columns"]) -> Float[np.ndarray, "columns rank"]:
    """Given X'X, return the W for which X W is an orthonormal basis of X's columns."""
    values, vectors = np.linalg.eigh(products)
    kept = values > 1e-12 * values.max(initial=0)
    return vectors[:, kept] / np.sqrt(values[kept])
