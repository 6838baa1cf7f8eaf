"""The contract for a model whose rows share effects of several grouping factors.

Row i has the likelihood p(y_i | eta_i, extras), where

    eta_i = offset_i + x_i' beta + z_i' L u_i

and u_i stacks a standard normal vector for each factor's level in that row.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from platewise.model.hierarchy import GlobalDensity
from platewise.runtime.pytrees import PyTree


class Factor(NamedTuple):
    """Each row's level, numbered from 0 with no gaps, and its columns of z."""

    level: Int[np.ndarray, " rows"]
    columns: Float[np.ndarray, "effects rows"]


class Theta(NamedTuple):
    """Beta, L and the likelihood's own parameters. L is zero between factors."""

    fixed: PyTree
    loadings: PyTree
    extras: PyTree


class Crossed(NamedTuple):
    """The data and their likelihood. Nesting is the special case where levels never mix.

    Attributes:
        rows: A pytree of arrays whose first axis is the row.
        row_likelihood: `row_likelihood(row, eta, extras)`.
        is_gaussian: Whether that is quadratic in eta.
        allows_single: Whether it is accurate in single precision.
    """

    fixed: Float[np.ndarray, "rows columns"]
    offset: np.ndarray
    factors: list[Factor]
    rows: PyTree
    row_likelihood: Callable[..., Array]
    is_gaussian: bool
    allows_single: bool = False


class Globals(NamedTuple):
    """The density whose `derive` gives a `Theta`, and the positions to search from."""

    density: GlobalDensity
    starts: list[np.ndarray]
