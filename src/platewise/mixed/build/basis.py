"""Orthonormal coordinates for a design, so that its units and origin do not matter."""

import itertools
from typing import NamedTuple

import numpy as np
lazy from jaxtyping import Float

from platewise.errors import DataError
from platewise.io.moments import Moments

_COLLINEAR = 1e-6
_ROUNDING = 1e-13
# So that no second copy of a large design is made.
_ROWS_AT_ONCE = 2**14


class Basis(NamedTuple):
    """A design's independent columns X, with X = Q `triangle` and Q'Q = n I.

    Attributes:
        kept: Which columns are not combinations of earlier ones.
        names: Theirs. Those of the others are `left_out`.
        triangle: The upper-triangular map from Q to them.
        mean: Their means.
        sd: Their standard deviations, dividing by n - 1.
        aliases: Each other column, as a combination of them.
        constant: The combination of them that is 1 in every row, if there is one.
        orthonormal_mean: The means of Q.
    """

    kept: np.ndarray
    names: list[str]
    left_out: list[str]
    triangle: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    aliases: np.ndarray
    constant: np.ndarray | None
    orthonormal_mean: np.ndarray

    def orthonormal(self, values: np.ndarray) -> np.ndarray:
        """Return Q for some rows of the design. Centring first keeps the digits.

        Each column stays in one run of memory: NumPy is slow along a short last axis.
        """
        inverse, kept = np.linalg.inv(self.triangle), slice(None) if self.kept.all() else self.kept
        columns = np.empty((len(values), len(inverse)), order="F")
        for first in range(0, len(values), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            np.matmul(inverse.T, (values[rows, kept] - self.mean).T, out=columns[rows].T)
        columns += self.orthonormal_mean
        return columns


def of(names: list[str], moments: Moments) -> Basis:
    """Find the basis from the design's moments.

    A small matrix with the same cross-products stands in for the design, and its last row carries
    the means without loss.
    """
    _, mean, covariance = moments
    spread = np.sqrt(np.diag(covariance))
    if not np.isfinite(spread).all():
        name = names[np.argmin(np.isfinite(spread))]
        raise DataError(f"The values of {name!r} are too large to compute with. Rescale them.")
    unit = np.where(spread > 0, spread, 1)
    values, vectors = np.linalg.eigh(covariance / np.outer(unit, unit))
    values = np.where(values > 10 * len(values) * np.finfo(float).eps, values, 0)
    small = np.vstack([np.sqrt(values)[:, None] * vectors.T * spread, mean])

    directions, kept = np.zeros((len(small), 0)), np.zeros(len(mean), bool)
    for j, column in enumerate(small.T):
        rest = _residual(directions, column)
        if np.linalg.norm(rest) > _COLLINEAR * spread[j] + _ROUNDING * abs(mean[j]):
            directions, kept[j] = np.column_stack([directions, rest / np.linalg.norm(rest)]), True
    triangle = np.triu(directions.T @ small[:, kept])
    inverse, one = np.linalg.inv(triangle), np.eye(len(small))[-1]
    has_constant = np.linalg.norm(_residual(directions, one)) < _ROUNDING**0.75
    return Basis(
        kept=kept,
        names=list(itertools.compress(names, kept)),
        left_out=list(itertools.compress(names, ~kept)),
        triangle=triangle,
        mean=mean[kept],
        sd=moments.sd[kept],
        aliases=inverse @ directions.T @ small[:, ~kept],
        constant=inverse @ directions[-1] if has_constant else None,
        orthonormal_mean=directions[-1],
    )


def whitening(products: Float[np.ndarray, "columns columns"]) -> Float[np.ndarray, "columns rank"]:
    """Given X'X, return the W for which X W is an orthonormal basis of X's columns."""
    values, vectors = np.linalg.eigh(products)
    kept = values > 1e-12 * values.max(initial=0)
    return vectors[:, kept] / np.sqrt(values[kept])


def _residual(directions: np.ndarray, column: np.ndarray) -> np.ndarray:
    # Projecting twice removes what rounding leaves after the first time.
    for _ in range(2):
        column = column - directions @ (directions.T @ column)
    return column
