"""A row's log-likelihood, with its weight and with the linear predictors of the family's extras."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from platewise.errors import ModelError
from platewise.mixed.families import NAMES, Family, Response
from platewise.model.latent_gaussian import Expansion, Observed, SideColumns
from platewise.montecarlo.special import with_stored_slopes
from platewise.runtime.pytrees import PyTree, map_arrays

_ROWS_IN_A_STAND_IN = 16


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


@functools.cache
def expansion_of(family: Family) -> Callable[..., Expansion]:
    """Return the `expansion` of a `LatentGaussian`."""

    def total(y: PyTree, *arguments: Array) -> tuple[Array, Array]:
        values = jax.vmap(family.log_likelihood)(y, *arguments)
        return values.sum(), values

    @jax.jit
    def program(y: PyTree, eta: Array, *extras: Array) -> tuple:
        gradient = jax.grad(total, range(1, 2 + len(extras)), has_aux=True)
        slopes, changes, values = jax.jvp(
            lambda x: gradient(y, x, *extras), (eta,), (jnp.ones_like(eta),), has_aux=True
        )
        return values, changes[0], *slopes

    def expansion(y: PyTree, eta: np.ndarray, *extras: np.ndarray) -> Expansion:
        flat = map_arrays(lambda x: np.broadcast_to(x, eta.shape).ravel(), (y, eta, *extras))
        with jax.enable_x64():
            value, second, first, *rest = (
                np.reshape(np.asarray(x), eta.shape) for x in program(*flat)
            )
        return Expansion(value, lambda: first, lambda: second, lambda: rest)

    return expansion


@functools.cache
def of_row(family: Family) -> Callable[[Observed, Array, Any], Array]:
    """Return the same function for every fit of a family, so that they share programs."""
    of_eta = family.log_likelihood
    # A user's family may have no reverse mode, or default arguments that cannot be traced.
    if family.name in NAMES:
        of_eta = with_stored_slopes(of_eta)

    def log_likelihood(row: Observed, eta: Array, coefficients: Any) -> Array:
        extras, at = [], 0
        for side in row.sides:
            if side is None:
                extras.append(coefficients[at])
            else:
                slopes = coefficients[at : at + len(side[0])] if len(side[0]) else 0
                extras.append(jnp.sum(side[0] * slopes) + side[1])
            at += 1 if side is None else len(side[0])
        value = of_eta(row.y, eta, *extras)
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


@jax.enable_x64()
def check(family: Family, observed: Observed, coefficients: np.ndarray) -> None:
    """Refuse a family whose log-likelihood JAX cannot trace."""
    row = jax.tree.map(lambda column: column[0], observed)
    try:
        shape = jax.eval_shape(of_row(family), row, np.float64(0), coefficients).shape
    except Exception as error:
        raise ModelError(
            f"The log_likelihood of {family.name!r} must take y, eta and each extra, and be "
            f"written in JAX. It failed: {str(error).splitlines()[0]}"
        ) from error
    if shape:
        raise ModelError(f"The log_likelihood of {family.name!r} must return one number.")
