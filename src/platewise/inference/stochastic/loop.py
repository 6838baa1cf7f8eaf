"""The minibatch loop, which every bound, stochastic EM and every deep model are trained by.

A variant is a *step* and a *plan*. The plan is made on the host, and says for each step which
batch it visits, and whatever else changes, such as its learning rate. A step reads and writes only
its own batch's slice of the state, so its cost does not grow with the number of groups.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from platewise.runtime.compilation import jit
from platewise.runtime.placement import Placement
from platewise.runtime.pytrees import PyTree
from platewise.runtime.stacks import SEGMENT, padded, read, write


class Split(NamedTuple):
    """Something that all batches share, and the stack of each batch's own, if there is any."""

    shared: PyTree
    own: PyTree


Step = Callable[[Split, Any, Any], tuple[Split, Array]]
"""A pytree that takes the state as one batch sees it, that batch, and its entry of the plan."""


def cooling(share: Any) -> Any:
    """Return the height of the cosine schedule, which falls from 1 to 0."""
    return (1 + np.cos(np.pi * share)) / 2


def follow(
    step: Step,
    state: Split,
    batches: Any,
    plan: Any,
    blank: np.ndarray,
    *,
    placement: Placement | None = None,
    window: int | None = None,
    large: bool = False,
) -> tuple[Split, np.ndarray]:
    """Take at most a segment of steps, and return the new state and each step's info.

    Args:
        step: Returns the new state, and an array of info.
        state: It is used up.
        batches: This process's slots of the batches, stacked.
        plan: A named tuple of arrays with an entry for each step. One of them is `batch`.
        blank: An array with the shape and the type of a step's info.
        placement: Where the arrays go. By default, on one device.
        window: If given, the stacks stay on the host, and this many batches visit the devices.
        large: Whether a step is mostly large products.
    """
    place, count, visiting = placement or Placement(), len(plan.batch), state.own
    needed, places = np.unique(plan.batch, return_inverse=True)
    if window is not None:
        plan, chosen = plan._replace(batch=places.astype(np.int32)), np.resize(needed, window)
        batches, visiting = jax.tree.map(lambda stack: stack[chosen], (batches, state.own))
    (shared, visited), infos = jit(_follow, large=large, donate_argnums=0)(
        Split(place.copied(state.shared), place.cut(visiting)),
        place.copied(step),
        place.cut(batches),
        padded(plan),
        np.int32(count),
        blank,
    )
    own = place.held(visited)
    if window is not None:
        for stack, new in zip(*map(jax.tree.leaves, (state.own, own)), strict=True):
            stack[needed] = np.asarray(new)[: len(needed)]
        own = state.own
    return Split(place.copied(shared), own), np.asarray(infos)[:count]


def _follow(
    state: Split, step: Step, batches: Any, plan: Any, count: Array, blank: Array
) -> tuple[Split, Array]:
    def own_at(state: Split, number: Any) -> PyTree:
        return read(state.own, read(plan.batch, number))

    def advance(number: Array, carried: tuple[Split, PyTree, Array]) -> tuple[Split, PyTree, Array]:
        (state, own, infos), entry = carried, read(plan, number)
        (shared, own), info = step(Split(state.shared, own), read(batches, entry.batch), entry)
        state = Split(shared, write(state.own, own, entry.batch))
        # Reading the next slice here, after the write, lets XLA change the stack in place.
        return state, own_at(state, number + 1), infos.at[number].set(info)

    first = state, own_at(state, np.int32(0)), jnp.broadcast_to(blank, (SEGMENT, *blank.shape))
    state, _, infos = lax.fori_loop(np.int32(0), count, advance, first)
    return state, infos
