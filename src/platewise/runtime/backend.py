"""One algorithm for two kinds of array: NumPy's run at once, and JAX's are traced and compiled.

A record's annotations are read when it is defined. So a module that NumPy alone can run takes its
`Array` from here, and quotes any type that would import JAX.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy import jax
lazy import jax.numpy as jnp
lazy from jax import lax

from platewise.runtime.pytrees import PyTree, map_arrays

Array = Any
"""An array of NumPy's or of JAX's."""


class Backend(NamedTuple):
    """An array namespace, with the control flow of `jax.lax` and its access to an array's rows."""

    xp: Any
    tree_map: Callable[..., PyTree]
    while_loop: Callable[..., PyTree]
    fori_loop: Callable[..., PyTree]
    cond: Callable[..., PyTree]
    row: Callable[[Array, Array], Array]
    with_row: Callable[[Array, Array, Array], Array]

    def selected(self, condition: Array, new: PyTree, old: PyTree) -> PyTree:
        """Take `new` where the condition, which spans each leaf's last axes, holds."""

        def of_leaf(x: Array, y: Array) -> Array:
            return self.xp.where(condition[(None,) * (x.ndim - condition.ndim)], x, y)

        return self.tree_map(of_leaf, new, old)


def _while_loop(unfinished: Callable[..., Array], advance: Callable, state: PyTree) -> PyTree:
    while unfinished(state):
        state = advance(state)
    return state


def _fori_loop(first: int, end: int, advance: Callable, state: PyTree) -> PyTree:
    for index in range(first, end):
        state = advance(index, state)
    return state


def _with_row(array: np.ndarray, index: int, row: np.ndarray) -> np.ndarray:
    changed = array.copy()
    changed[index] = row
    return changed


NUMPY = Backend(
    xp=np,
    tree_map=map_arrays,
    while_loop=_while_loop,
    fori_loop=_fori_loop,
    cond=lambda condition, if_true, if_false: if_true() if condition else if_false(),
    row=lambda array, index: array[index],
    with_row=_with_row,
)


@functools.cache
def traced() -> Backend:
    return Backend(
        xp=jnp,
        tree_map=jax.tree.map,
        while_loop=lax.while_loop,
        fori_loop=lax.fori_loop,
        cond=lax.cond,
        row=functools.partial(lax.dynamic_index_in_dim, keepdims=False),
        with_row=lambda array, index, row: lax.dynamic_update_index_in_dim(array, row, index, 0),
    )


def of(array: Array) -> Backend:
    return NUMPY if isinstance(array, np.ndarray) else traced()
