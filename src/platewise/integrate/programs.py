"""The compiled functions of theta alone."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from platewise.model.hierarchy import GlobalDensity
from platewise.model.space import Packing, Space
from platewise.runtime.compilation import jit

_BLOCK = 1024


def compile_for_theta(density: GlobalDensity, start: np.ndarray) -> Callable[..., Array]:
    """This program does so little that optimising it would cost more than it saves."""
    density = jax.device_put(density)
    program = jit(_for_theta, optimise=False).lower(density, start).compile()
    return functools.partial(program, density)


def _for_theta(density: GlobalDensity, position: Array) -> Array:
    """Stack the log prior on the flat theta. Values are column 0, and the Jacobian the rest."""

    def flat(position: Array) -> tuple[Array, Array]:
        theta, log_prior = density(position)
        values = jnp.concatenate([log_prior[None], Packing.of(theta).ravel(theta)])
        return values, values

    jacobian, values = jax.jacfwd(flat, has_aux=True)(position)
    return jnp.concatenate([values[:, None], jacobian], axis=1)


def constrained(space: Space, positions: np.ndarray) -> np.ndarray:
    """Map draws of theta to its support, in blocks of one size so that one program serves."""
    if all(transform is None for transform in space.transforms):
        return positions
    count = len(positions)
    blocks = np.resize(positions, (-(-count // _BLOCK), _BLOCK, positions.shape[1]))
    return np.concatenate([jit(_constrained, optimise=False)(space, x) for x in blocks])[:count]


def _constrained(space: Space, positions: Array) -> Array:
    def flat(position: Array) -> Array:
        theta = space.constrain(space.packing.unravel(position))[0]
        return Packing.of(theta).ravel(theta)

    return jax.vmap(flat)(positions)
