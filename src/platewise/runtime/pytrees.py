"""JAX's nested containers of arrays."""

from typing import Any

lazy import jax
lazy import jax.numpy as jnp

PyTree = Any


def selected(condition: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    """Take `new` where the condition, which spans each leaf's last axes, holds, and else `old`."""
    return jax.tree.map(
        lambda x, y: jnp.where(jnp.broadcast_to(condition, x.shape), x, y), new, old
    )
