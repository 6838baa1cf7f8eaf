"""The contract for every formula: rows that see Gaussian effects through a linear predictor.

Row i has the likelihood p(y_i | eta_i, extras_i), where

    eta_i = offset_i + x_i' beta + z_i' L u_i

and u_i stacks a standard normal vector for each factor's level in that row. Since that likelihood
is the only nonlinearity, such a model needs no automatic differentiation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from jaxtyping import Float, Int

from platewise.model.derived import Derive
from platewise.runtime.pytrees import PyTree
lazy from platewise.model.hierarchy import GlobalDensity

SideColumns = tuple[np.ndarray, np.ndarray]
"""The columns of an extra's formula, and their offset."""


class Expansion(NamedTuple):
    """Rows' log-likelihoods, and functions that give their derivatives if those are wanted.

    Every result broadcasts against eta, and has its precision.

    Attributes:
        slope: The first derivative in eta.
        curvature: The second.
        extra_slopes: The first derivative in each extra, on its link's scale.
    """

    value: Any
    slope: Callable[[], Any]
    curvature: Callable[[], Any]
    extra_slopes: Callable[[], Sequence[Any]] = tuple


class Observed(NamedTuple):
    """What the likelihood reads of the rows, apart from eta.

    Attributes:
        y: The family's columns.
        weight: What multiplies each row's log-likelihood.
        sides: For each extra. They are None if it is one number.
    """

    y: PyTree
    weight: np.ndarray | None
    sides: tuple[SideColumns | None, ...]


class Factor(NamedTuple):
    """Each row's level, numbered from 0 with no gaps, and its columns of z."""

    level: Int[np.ndarray, " rows"]
    columns: Float[np.ndarray, "effects rows"]


class Theta(NamedTuple):
    """Beta, L and the coefficients of the extras. L is zero between factors."""

    fixed: PyTree
    loadings: PyTree
    extras: PyTree


class LatentGaussian(NamedTuple):
    """The data and their likelihood, for any number of factors, nested or crossed.

    Attributes:
        expansion: `expansion(y, eta, *extras)` for NumPy arrays that broadcast together.
        row_likelihood: `row_likelihood(row, eta, coefficients)` for one row of `rows`, in JAX.
        is_gaussian: Whether the value is -(y - eta)^2 exp(-2 extra) / 2 - extra.
        allows_single: Whether it is accurate in single precision.
    """

    fixed: Float[np.ndarray, "rows columns"]
    offset: np.ndarray
    factors: list[Factor]
    rows: Observed
    expansion: Callable[..., Expansion]
    row_likelihood: Callable[..., Any]
    is_gaussian: bool
    allows_single: bool = False


class Globals(NamedTuple):
    """The global part of a `LatentGaussian` model.

    Attributes:
        derive: In NumPy. Its flat theta is beta, then L by rows, then the extras' coefficients.
        traced: Returns the same in JAX, with a `Theta` as its result, for joint chains.
        starts: The positions to search from.
        ml: Whether there is no prior.
    """

    derive: Derive
    traced: "Callable[[], GlobalDensity]"
    starts: list[np.ndarray]
    ml: bool
