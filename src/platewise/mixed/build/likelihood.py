"""A row's log-likelihood, with its weight and with the linear predictors of the family's extras."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy import jax
lazy import jax.numpy as jnp
lazy from jaxtyping import Array

from platewise.errors import ModelError
from platewise.mixed.families import Family, Response
from platewise.model.latent_gaussian import Expansion, Observed, SideColumns
from platewise.runtime.pytrees import PyTree
lazy from platewise.montecarlo.traced_special import with_stored_slopes

_ROWS_IN_A_STAND_IN = 16
# A user's family is compiled for these lengths alone.
_COMPILED_LENGTHS = 2**9, 2**12, 2**15


class ModelRows(NamedTuple):
    """A piece in orthonormal coordinates. Without its groups, JAX maps over it by rows.

    Attributes:
        blocks: The columns of each block of correlated group effects, for all factors.
        groups: Each factor's levels.
    """

    x: np.ndarray
    blocks: tuple[np.ndarray, ...]
    observed: Observed
    offset: np.ndarray | None
    groups: list[np.ndarray]

    @property
    def z(self) -> np.ndarray:
        return np.hstack([np.empty((len(self.x), 0)), *self.blocks])

    @property
    def weights(self) -> np.ndarray:
        return np.ones(len(self.x)) if self.observed.weight is None else self.observed.weight

    @property
    def units(self) -> np.ndarray:
        """Number the groups of the one factor. With none, some rows at a time stand in for one."""
        return self.groups[0] if self.groups else np.arange(len(self.x)) // _ROWS_IN_A_STAND_IN


def observe(
    family: Family, response: Response, sides: list[SideColumns | None]
) -> tuple[Observed, np.ndarray]:
    """Return the rows, and each one's terms that `of_row` leaves out."""
    y, constant = family.columns(response)
    constant = constant * (1 if response.weights is None else response.weights)
    return Observed(y, response.weights, tuple(sides)), np.broadcast_to(constant, len(response[0]))


def expansion_of(family: Family) -> Callable[..., Expansion]:
    """Return the `expansion` of a `LatentGaussian`."""
    return family.expansion or _compiled_expansion(family)


@functools.cache
def _compiled_expansion(family: Family) -> Callable[..., Expansion]:
    """Differentiate a user's family in forward mode, as it may have no other."""

    @jax.jit
    @jax.vmap
    def program(y: PyTree, eta: Array, *extras: Array) -> tuple:
        def at(eta: Array, *extras: Array) -> Array:
            return family.log_likelihood(y, eta, *extras)

        first, *rest = (jax.jacfwd(at, j) for j in range(1 + len(extras)))
        return tuple(each(eta, *extras) for each in (at, first, jax.jacfwd(first), *rest))

    def expansion(y: PyTree, eta: np.ndarray, *extras: np.ndarray) -> Expansion:
        length = next((x for x in _COMPILED_LENGTHS if x >= eta.size), _COMPILED_LENGTHS[-1])
        shape = math.ceil(eta.size / length) or 1, length
        leaves, tree = jax.tree.flatten((y, eta, *(np.asarray(x, eta.dtype) for x in extras)))
        padded = [np.resize(np.broadcast_to(x, eta.shape), shape) for x in leaves]
        with jax.enable_x64():
            parts = [program(*tree.unflatten(part)) for part in zip(*padded, strict=True)]
        value, first, second, *rest = (
            np.concatenate(each, dtype=eta.dtype)[: eta.size].reshape(eta.shape)
            for each in zip(*parts, strict=True)
        )
        return Expansion(value, lambda: first, lambda: second, lambda: rest)

    return expansion


@functools.cache
def of_row(family: Family) -> Callable[[Observed, Array, Any], Array]:
    """Return the same function for every fit of a family, so that they share programs."""

    def log_likelihood(row: Observed, eta: Array, coefficients: Any) -> Array:
        extras, at = [], 0
        for side in row.sides:
            if side is None:
                extras.append(coefficients[at])
            else:
                slopes = coefficients[at : at + len(side[0])] if len(side[0]) else 0
                extras.append(jnp.sum(side[0] * slopes) + side[1])
            at += 1 if side is None else len(side[0])
        # A user's family may have no reverse mode, or default arguments that cannot be traced.
        of_eta = family.log_likelihood
        value = (with_stored_slopes(of_eta) if family.expansion else of_eta)(row.y, eta, *extras)
        return value if row.weight is None else value * row.weight

    return log_likelihood


@functools.cache
def of_grouped_row(family: Family) -> Callable[..., Array]:
    """Return the `row_likelihood` of a `Hierarchy`."""

    def log_likelihood(row: ModelRows, z: tuple[Array, ...], theta: dict[str, Any]) -> Array:
        eta = jnp.sum(row.x * theta["fixed"])
        eta = eta if row.offset is None else eta + row.offset
        blocks = zip(row.blocks, theta["loadings"], strict=True)
        slopes = [jnp.sum(values * column) for values, columns in blocks for column in columns]
        for slope, coordinate in zip(slopes, z, strict=False):
            eta = eta + slope * coordinate
        return of_row(family)(row.observed, eta, theta["extras"])

    return log_likelihood


def standard_normal(z: tuple[Array, ...], _: Any) -> Array:
    return jnp.asarray(-0.5 * sum(each * each for each in z) - len(z) / 2 * math.log(2 * math.pi))


def check(family: Family, observed: Observed, coefficients: np.ndarray) -> None:
    """Refuse a family whose log-likelihood JAX cannot trace."""
    if family.expansion:
        return
    row = jax.tree.map(lambda column: column[0], observed)
    try:
        with jax.enable_x64():
            shape = jax.eval_shape(of_row(family), row, np.float64(0), coefficients).shape
    except Exception as error:
        raise ModelError(
            f"The log_likelihood of {family.name!r} must take y, eta and each extra, and be "
            f"written in JAX. It failed: {str(error).splitlines()[0]}"
        ) from error
    if shape:
        raise ModelError(f"The log_likelihood of {family.name!r} must return one number.")
