"""The restricted likelihood of a Gaussian response, and Satterthwaite's approximation from it.

With V = Z L L' Z' + diag(1 / t), where t is a row's precision, and r the residual of generalised
least squares, it is -(log|V| + log|X' V^-1 X| + r' V^-1 r) / 2. The coefficients' covariance is
(X' V^-1 X)^-1. It is all NumPy, so it adds no compilation to a fit.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from platewise.integrate.ep.elimination import Factorisation, Pattern, inverse_root
from platewise.integrate.marginal_density import DeterministicDensity, Sweep, Vector
from platewise.mixed.build.likelihood import ModelRows
from platewise.mixed.build.model import MixedModel
from platewise.mixed.build.parameters import entries
from platewise.mixed.formula.design import spans
from platewise.mixed.formula.groupings import cells, crossproducts, members
from platewise.model.latent_gaussian import Factor


class _ScaledRows(NamedTuple):
    """Rows, scaled so that each one's precision is exp(-2 side e) for the free coefficients e.

    Attributes:
        values: X, and then the response.
    """

    levels: Int[np.ndarray, "rows factors"]
    z: Float[np.ndarray, "rows effects"]
    values: Float[np.ndarray, "rows columns"]
    side: Float[np.ndarray, "rows free"]


def _read(
    model: MixedModel, start: Vector, holds: bool, rows: ModelRows
) -> tuple[_ScaledRows, np.ndarray]:
    """Return few rows with the likelihood of `rows`, and the side's weighted totals."""
    x, observed, weight = rows.x, rows.observed, rows.weights
    fixed, *_, extras = model.parameters.split(start)
    offset = 0 if rows.offset is None else rows.offset
    side, log_sigma = observed.sides[0] or (np.ones((len(x), 1)), 0)
    if holds:
        side, log_sigma = side[:, :0], log_sigma + side @ extras
    scale = (np.sqrt(weight) * np.exp(-log_sigma))[:, None]
    # Without a factor, an effect whose column is zero stands in for one.
    z = scale * (rows.z if rows.groups else np.zeros((len(x), 1)))
    levels = np.column_stack(rows.groups or [np.zeros(len(x), int)])
    # The likelihood is the same for the residual, which loses fewer digits.
    values = scale * np.column_stack([x, observed.y - offset - x @ fixed])
    found = _ScaledRows(levels=levels, z=z, values=values, side=side)
    is_uniform = np.array_equal(side[1:], side[:-1])
    return _merged(found) if is_uniform else found, weight @ side


def _merged(rows: _ScaledRows) -> _ScaledRows:
    """Replace the rows that share all their groups by one for each effect, and pool the rest."""
    cell, width = functools.reduce(cells, rows.levels.T), rows.z.shape[1]
    if 2 * width * (cell.max() + 1) > len(cell):
        return rows
    values, vectors = np.linalg.eigh(crossproducts(cell, rows.z, rows.z))
    lengths = np.sqrt(np.where(values > 1e-13 * values[:, -1:], values, 0))[..., None]
    inverse = vectors.mT / np.where(lengths > 0, lengths, np.inf)
    between = inverse @ crossproducts(cell, rows.z, rows.values)
    within = rows.values.copy()
    for column, slopes in zip(rows.z.T, (inverse.mT @ between).swapaxes(0, 1), strict=True):
        within -= column[:, None] * slopes[cell]
    squares, axes = np.linalg.eigh(within.T @ within)
    pooled = np.sqrt(np.maximum(squares, 0))[:, None] * axes.T
    like = np.r_[np.repeat(members(cell), width), np.zeros(len(pooled), int)]
    z = np.vstack([*(lengths * vectors.mT), np.zeros((len(pooled), width))])
    values = np.vstack([*between, pooled])
    return _ScaledRows(levels=rows.levels[like], z=z, values=values, side=rows.side[like])


@dataclasses.dataclass(frozen=True)
class RestrictedLikelihood(DeterministicDensity):
    """A `MarginalDensity` over the entries of L, and then the free coefficients of log sigma.

    Attributes:
        entries: The row and the column of each of those entries.
        counts: The slope of the rows' summed log sigma in each free coefficient.
    """

    rows: _ScaledRows
    pattern: Pattern
    entries: tuple[np.ndarray, np.ndarray]
    counts: np.ndarray
    dtype: np.dtype = dataclasses.field(default_factory=lambda: np.dtype(float))

    @staticmethod
    def of(model: MixedModel, start: Vector, holds_dispersion: bool) -> RestrictedLikelihood:
        """`start` is the fit's whole vector. If the dispersion is held there, rows can merge."""
        found = model.rows.over(functools.partial(_read, model, start, holds_dispersion))
        pieces, first = [], 0
        # Another process's rows come as a plain list, and each piece numbers its groups from 0.
        for (levels, z, values, side), _ in found:
            pieces.append(_ScaledRows(levels=first + levels, z=z, values=values, side=side))
            first += levels.max() + 1
        rows = jax.tree.map(lambda *each: np.concatenate(each), *pieces)
        factors = zip(rows.levels.T, spans(model.widths or [1]), strict=True)
        return RestrictedLikelihood(
            rows=rows,
            pattern=Pattern([Factor(level, rows.z.T[span]) for level, span in factors]),
            entries=entries(model.parameters.blocks),
            counts=np.sum([each for _, each in found], axis=0),
        )

    @property
    def num_rows(self) -> int:
        return len(self.rows.z)

    @property
    def cost(self) -> float:
        return self.pattern.cost

    def sweep(self, position: Vector, *, gradient: bool = True) -> Sweep:
        try:
            return Sweep.checked(position, *self.at(position, with_slopes=False)[:2])
        except np.linalg.LinAlgError:
            return Sweep.failed(position)

    @np.errstate(all="ignore")
    def at(
        self, position: Vector, *, with_slopes: bool = True
    ) -> tuple[float, Vector, np.ndarray, np.ndarray]:
        """Return the value, its gradient, the covariance's root, and its slope in each parameter.

        For a change D of V, and Q = V^-1 X R, the covariance R R' changes by R Q' D Q R'.
        """
        (_, z, values, side), pattern, count = self.rows, self.pattern, len(self.entries[0])
        loadings, extras = np.zeros((z.shape[1],) * 2), position[count:]
        loadings[self.entries] = position[:count]
        a, precision = z @ loadings, np.exp(-2 * side @ extras)[:, None]
        gaussian = Factorisation(pattern, a.T, precision[:, 0])
        effects, rest, products = gaussian.regress(values, precision[:, 0])
        root = inverse_root(products[:-1, :-1]).T
        # These columns become the whitened X and the residual r.
        change = np.eye(len(products))
        change[:-1] = np.column_stack([root, -root @ (root.T @ products[:-1, -1])])
        effects, rest = effects @ change, rest @ change
        value = gaussian.log_pivots.sum() + np.log(np.diag(root)).sum() - self.counts @ extras
        value -= (np.sum(effects[:, -1] ** 2) + precision[:, 0] @ rest[:, -1] ** 2) / 2

        weighted, with_eta = precision * rest, precision * gaussian.with_eta().T
        scores, effects = map(self._by_effect, (pattern.design(z.T).T @ weighted, effects))
        # Each Q' D Q is left' right, plus its transpose.
        halves = [(scores[i], effects[j]) for i, j in zip(*self.entries, strict=True)]
        of_loadings = [np.vdot(*each) for each in halves] - (z.T @ with_eta)[self.entries]
        of_extras = np.sum(weighted * rest, axis=1) + np.sum(a * with_eta, axis=1)
        gradient = np.r_[of_loadings, of_extras @ side - self.counts]
        if not with_slopes:
            return float(value), gradient, root, np.empty(0)
        slopes = [left.T @ right for left, right in halves]
        slopes = np.array([*slopes, *(weighted.T * column @ rest for column in side.T)])
        return float(value), gradient, root, (slopes + slopes.mT)[:, :-1, :-1]

    def _by_effect(self, stacked: np.ndarray) -> list[np.ndarray]:
        parts = zip(self.pattern.places, self.pattern.spans, strict=True)
        return [each for place, span in parts for each in np.split(stacked[place], len(span))]
