"""The unconstrained vector of a mixed model, and the parameters that it stands for.

The vector holds the fixed effects of the orthonormal design, one diagonal entry for each
group effect, one entry for each correlation, and the family's extras. A group's effects are b = L z
with z standard normal, so that a variance can reach zero without a funnel.

For maximum likelihood the middle entries are those of L itself, for the orthonormal group
design: a zero variance is then an ordinary point. For the posterior they are the logs of
the standard deviations and the inverse tanh of the partial correlations, in which the
priors are simple.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from platewise.mixed.formula.design import spans
from platewise.model.latent_gaussian import Theta

Vector = Any
"""A NumPy or JAX array with the parameters on its last axis."""


def pairs(blocks: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column of every correlation, below the diagonal, column by column."""
    block = np.repeat(np.arange(len(blocks)), np.array(blocks, int))
    columns, rows = np.nonzero(np.triu(block[:, None] == block, 1))
    return rows, columns


def entries(blocks: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Do the same for every free entry of L, in the vector's order: the diagonal comes first."""
    diagonal, (rows, columns) = np.arange(sum(blocks)), pairs(blocks)
    return np.r_[diagonal, rows], np.r_[diagonal, columns]


def joined(vectors: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0), *vectors])


def block_diagonal(squares: Iterable[np.ndarray]) -> np.ndarray:
    sizes = list(map(len, squares := list(squares)))
    matrix = np.zeros((sum(sizes), sum(sizes)))
    for square, span in zip(squares, spans(sizes), strict=True):
        matrix[span, span] = square
    return matrix


def log_cosh(x: Vector) -> Vector:
    xp = x.__array_namespace__()
    size = xp.where(x.real < 0, -x, x)
    return size + xp.log1p(xp.exp(-2 * size)) - math.log(2)


class _Layout(NamedTuple):
    """Where the vector's middle entries are in L.

    Attributes:
        is_later: 1 above the diagonal.
        places: For each correlation, a flat L that is 1 at its entry.
        rows: With `columns`, the `entries`.
    """

    identity: np.ndarray
    is_later: np.ndarray
    places: np.ndarray
    rows: np.ndarray
    columns: np.ndarray

    @staticmethod
    def of(blocks: tuple[int, ...]) -> _Layout:
        size, (rows, columns) = sum(blocks), entries(blocks)
        return _Layout(
            identity=np.eye(size),
            is_later=1 - np.tri(size),
            places=1.0 * ((rows * size + columns)[size:, None] == np.arange(size**2)),
            rows=rows,
            columns=columns,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parameterisation:
    """The map from the unconstrained vector. It works on NumPy and JAX arrays alike.

    Attributes:
        origin: The coefficients when the vector is zero.
        to_coefficients: What the vector's first entries add to them.
        extra_origin: With `to_extras`, the same for the extras or their coefficients.
        group_triangle: Maps the orthonormal group design to the user's, block by block.
        unit: The response's scale inside the fit.
        centred_triangle: Like `group_triangle`, if a posterior's vector is for centred columns.
    """

    origin: np.ndarray
    to_coefficients: np.ndarray
    extra_origin: np.ndarray
    to_extras: np.ndarray
    group_triangle: np.ndarray
    unit: float
    blocks: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    ml: bool = dataclasses.field(metadata={"static": True})
    centred_triangle: np.ndarray | None = None

    @property
    def _vector_triangle(self) -> np.ndarray:
        return self.group_triangle if self.centred_triangle is None else self.centred_triangle

    @property
    def unit_triangle(self) -> np.ndarray:
        """Like `group_triangle`, with each of the user's columns scaled to a mean square of 1."""
        return self.group_triangle / np.linalg.norm(self.group_triangle, axis=0)

    @functools.cached_property
    def _parts(self) -> list[slice]:
        middle = sum(self.blocks), len(pairs(self.blocks)[0])
        return spans([len(self.origin), *middle, len(self.extra_origin)])

    @functools.cached_property
    def _layout(self) -> _Layout:
        return _Layout.of(self.blocks)

    @property
    def size(self) -> int:
        return self._parts[-1].stop

    def split(self, vector: Vector) -> list[Vector]:
        """Return the fixed effects, the diagonal, the correlations and the extras."""
        return [vector[..., part] for part in self._parts]

    def inner_loadings(self, vector: Vector) -> Vector:
        """Return L for the orthonormal group design, in the fit's `unit`."""
        return self.loadings_with_pull_back(vector)[0]

    def loadings_with_pull_back(self, vector: Vector) -> tuple[Vector, Callable[..., np.ndarray]]:
        """Also return what takes scores in L, (point, any, row, column), to the middle entries."""
        xp, (_, diagonal, below, _) = vector.__array_namespace__(), self.split(vector)
        identity, is_later, places, rows, columns = self._layout
        lower = (below @ places).reshape(*below.shape[:-1], *identity.shape)
        ones = identity[(None,) * (vector.ndim - 1)]
        if self.ml:
            return lower + ones * diagonal[..., None], lambda score: score[..., rows, columns]
        partial = xp.tanh(lower)
        remaining = xp.exp(diagonal[..., None] - log_cosh(lower) @ is_later)
        factor = (partial + ones) * remaining

        def pull_back(score: np.ndarray) -> np.ndarray:
            score = self._vector_triangle.T @ score
            in_logs = score * factor[:, None]
            in_lower = score * ((1 - partial**2) * remaining)[:, None]
            in_lower -= in_logs @ is_later.T * partial[:, None]
            return np.where(identity, in_logs.sum(-1, keepdims=True), in_lower)[..., rows, columns]

        return self._vector_triangle @ factor, pull_back

    def natural(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the coefficients, L and the links of the extras, in the user's units."""
        fixed, _, _, extras = self.split(vector)
        loadings = np.linalg.solve(self.group_triangle, self.inner_loadings(vector))
        coefficients = self.origin + fixed @ self.to_coefficients.T
        return coefficients, self.unit * loadings, self.extra_origin + extras @ self.to_extras.T

    def linear_map(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a matrix and an origin that put a posterior's vector in the user's units."""
        size, correlations = sum(self.blocks), len(pairs(self.blocks)[0])
        matrix = block_diagonal([self.to_coefficients, np.eye(size + correlations), self.to_extras])
        middle = np.repeat([math.log(self.unit), 0], [size, correlations])
        return matrix, np.concatenate([self.origin, middle, self.extra_origin])

    def for_factors(self, vector: Vector) -> Theta:
        fixed, _, _, extras = self.split(vector)
        return Theta(fixed=fixed, loadings=self.inner_loadings(vector), extras=extras)

    def for_groups(self, vector: Vector) -> dict[str, Any]:
        """Return what a row's likelihood reads. L comes as each block's columns."""
        fixed, loadings, extras = self.for_factors(vector)
        columns = tuple(
            tuple(loadings[span, j] for j in range(span.start, span.stop))
            for span in spans(self.blocks)
        )
        return {"fixed": fixed, "loadings": columns, "extras": extras if len(extras) else None}

    def starts(self, fixed: np.ndarray, stretch: float, extras: np.ndarray) -> list[np.ndarray]:
        """Return vectors to search from. They differ much only if a slope is far from zero.

        In the first, the effects of the orthonormal design are modest and independent. The
        second has them `stretch` times as large. For a posterior, the third
        has the modest, uncorrelated effects that the prior expects.
        """
        size, (rows, columns) = sum(self.blocks), pairs(self.blocks)
        modest, zeros = np.full(size, 0.7 / math.sqrt(size or 1)), np.zeros(len(rows))
        middles = [(modest, zeros), (modest * stretch, zeros)]
        if size and not self.ml:
            upper = np.linalg.qr((np.linalg.inv(self._vector_triangle) * modest).T).R
            factor = (upper * np.sign(np.diag(upper))[:, None]).T
            remaining = np.sqrt(np.cumsum(factor[:, ::-1] ** 2, axis=1)[:, ::-1])
            log_sd = np.log(remaining[:, 0])
            below = np.arcsinh(factor[rows, columns] / remaining[rows, columns + 1])
            expected = np.log(modest / np.linalg.norm(self._vector_triangle, axis=0))
            middles = [(log_sd, below), (log_sd + math.log(stretch), below), (expected, zeros)]
        vectors = [np.concatenate([fixed, *each, extras]) for each in middles]
        return [vectors[0], *(each for each in vectors[1:] if not np.allclose(each, vectors[0]))]
