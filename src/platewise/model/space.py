"""Pytrees of parameters as flat, unconstrained vectors."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
lazy from numpyro.distributions import biject_to
lazy from numpyro.distributions.transforms import Transform

from platewise.errors import ModelError, nearest
from platewise.runtime.pytrees import PyTree


@dataclasses.dataclass(frozen=True)
class Packing:
    """The shapes of a pytree's leaves. The flat axis is first, and batch axes follow it."""

    structure: jax.tree_util.PyTreeDef  # pyright: ignore[reportInvalidTypeForm]
    shapes: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(tree: PyTree) -> Packing:
        leaves, structure = jax.tree.flatten(tree)
        return Packing(structure, tuple(np.shape(leaf) for leaf in leaves))

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    def unravel(self, flat: Array | np.ndarray) -> PyTree:
        ends = itertools.accumulate(math.prod(shape) for shape in self.shapes)
        leaves = [
            flat[end - math.prod(shape) : end].reshape(shape + flat.shape[1:])
            for end, shape in zip(ends, self.shapes, strict=True)
        ]
        return jax.tree.unflatten(self.structure, leaves)

    def ravel(self, tree: PyTree) -> Array:
        leaves = zip(jax.tree.leaves(tree), self.shapes, strict=True)
        return jnp.concatenate(
            [
                jnp.reshape(leaf, (math.prod(shape), *jnp.shape(leaf)[len(shape) :]))
                for leaf, shape in leaves
            ]
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Space:
    """A pytree in unconstrained coordinates, with each leaf's map to its support."""

    transforms: tuple[Transform | None, ...]
    packing: Packing = dataclasses.field(metadata={"static": True})

    def constrain(self, free: PyTree) -> tuple[PyTree, Array | float]:
        """Return the constrained pytree, and the log determinant of the map to it."""
        leaves, log_determinant = jax.tree.leaves(free), 0.0
        for index, transform in enumerate(self.transforms):
            if transform is not None:
                leaf, leaves[index] = leaves[index], transform(leaves[index])
                log_determinant += jnp.sum(transform.log_abs_det_jacobian(leaf, leaves[index]))
        return jax.tree.unflatten(self.packing.structure, leaves), log_determinant

    def values(self, position: Array | np.ndarray) -> PyTree:
        """Return the constrained pytree at a flat position."""
        return self.constrain(self.packing.unravel(position))[0]

    def flat_values(self, position: Array) -> Array:
        return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(self.values(position))])


def unconstrain(start: PyTree, support: PyTree, name: str) -> tuple[Space, np.ndarray]:
    """Return the space of `start`, and `start` as a flat vector in it."""
    leaves, structure = jax.tree.flatten(start)
    leaves = [np.asarray(leaf, np.float64) for leaf in leaves]
    if not sum(leaf.size for leaf in leaves):
        raise ModelError(f"{name}_start holds no parameters.")
    transforms = _transforms(start, support, name) if support is not None else [None] * len(leaves)
    free = [
        leaf if transform is None else np.asarray(transform.inv(jnp.asarray(leaf)))
        for leaf, transform in zip(leaves, transforms, strict=True)
    ]
    flat = np.concatenate([leaf.ravel() for leaf in free])
    if not np.isfinite(flat).all():
        raise ModelError(f"{name}_start must be finite and inside its support, but is {start}.")
    return Space(tuple(transforms), Packing.of(jax.tree.unflatten(structure, free))), flat


def _transforms(start: PyTree, support: PyTree, name: str) -> list[Transform | None]:
    if isinstance(start, dict) and isinstance(support, dict):
        for key in support.keys() - start.keys():
            hint = nearest(str(key), map(str, start))
            raise ModelError(f"{name}_support names {key!r}, which {name}_start lacks. {hint}")
        support = {
            key: support.get(key) or jax.tree.map(lambda _: None, start[key]) for key in start
        }
    try:
        constraints = jax.tree.structure(start).flatten_up_to(support)
        return [None if constraint is None else biject_to(constraint) for constraint in constraints]
    except (ValueError, NotImplementedError) as error:
        raise ModelError(
            f"{name}_support must give a continuous NumPyro constraint, or None, for each leaf "
            f"of {name}_start: {error}"
        ) from error
