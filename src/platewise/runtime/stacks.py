"""The stacks that a compiled loop works on: inputs by step, and state by batch."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Array

from platewise.runtime.pytrees import PyTree

SEGMENT = 128
"""The most steps that run between two returns to Python."""


def padded(steps: PyTree) -> PyTree:
    """Fill a whole segment, so that every number of steps shares one program."""
    return jax.tree.map(lambda leaf: np.resize(leaf, (SEGMENT, *leaf.shape[1:])), steps)


def in_blocks(values: np.ndarray) -> Iterator[slice]:
    """Yield some rows at a time, so that an array on disk is never all in memory."""
    step = max(2**18 * len(values) // max(values.size, 1), 1)
    return (slice(start, start + step) for start in range(0, len(values), step))


def read(stacked: PyTree, index: Any) -> PyTree:
    def current(leaf: Array) -> Array:
        return lax.dynamic_index_in_dim(leaf, index, keepdims=False, allow_negative_indices=False)

    return jax.tree.map(current, stacked)


def write(stacked: PyTree, entry: PyTree, index: Any) -> PyTree:
    """Replace one entry. XLA does it in place only if the loop reads the stack after this."""
    return jax.tree.map(
        lambda stack, new: lax.dynamic_update_index_in_dim(stack, new, index, 0), stacked, entry
    )
