"""Sums by index along the last axis, for any leading axes."""

import math

import numpy as np
lazy from scipy import sparse

# From this many numbers, a call for each leading index costs less than an index for them all.
_LONG = 2048
# From this many entries, and for several vectors, SciPy repays its import and its checks.
_MANY_ENTRIES, _SEVERAL = 2**15, 4


def add_at(sums: np.ndarray, numbers: np.ndarray, values: np.ndarray) -> None:
    """Add values, whose last axes have the shape of `numbers`, to contiguous sums."""
    numbers, count = numbers.ravel(), math.prod(sums.shape[:-1])
    sums, values = sums.reshape(count, sums.shape[-1]), values.reshape(count, len(numbers))
    if count == 1 or len(numbers) >= _LONG:
        for row, each in zip(sums, values, strict=True):
            np.add.at(row, numbers, each)
    else:
        every = sums.shape[1] * np.arange(count)[:, None] + numbers
        np.add.at(sums.reshape(-1), every.ravel(), values.ravel())


def totals(numbers: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Return the sum of the values that have each number."""
    sums = np.zeros((*values.shape[: values.ndim - numbers.ndim], count), values.dtype)
    add_at(sums, numbers, values)
    return sums


def sparse_product(
    values: np.ndarray, rows: np.ndarray, columns: np.ndarray, vectors: np.ndarray, count: int
) -> np.ndarray:
    """Multiply vectors by the matrix of `count` rows that has `values` at (rows, columns)."""
    is_one = values.ndim == 1 and vectors.ndim == 2
    if is_one and len(values) >= _MANY_ENTRIES and len(vectors) >= _SEVERAL:
        return vectors @ sparse.coo_array((values, (columns, rows)), (vectors.shape[1], count))
    return totals(rows, values * vectors.take(columns, -1), count)


def flattened(array: np.ndarray, axes: int = 2) -> np.ndarray:
    """Join the last axes into one."""
    return array.reshape(*array.shape[:-axes], math.prod(array.shape[-axes:]))


def components(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    """Label each vertex of a graph, given its edges, by the least one that it is connected to."""
    label = np.arange(count)
    while (apart := label[first] != label[second]).any():
        first, second = label[first[apart]], label[second[apart]]
        np.minimum.at(label, np.maximum(first, second), np.minimum(first, second))
        while not np.array_equal(label, further := label[label]):
            label = further
    return label
