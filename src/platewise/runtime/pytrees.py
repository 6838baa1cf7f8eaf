"""Nested containers of arrays."""

from collections.abc import Callable
from typing import Any

PyTree = Any


def map_arrays(function: Callable[..., Any], tree: PyTree, *others: PyTree) -> PyTree:
    """Map over nested tuples and lists as `jax.tree.map` does, without the wait for JAX."""
    if not isinstance(tree, tuple | list):
        return None if tree is None else function(tree, *others)
    mapped = (map_arrays(function, *each) for each in zip(tree, *others, strict=True))
    return getattr(type(tree), "_make", type(tree))(mapped)
