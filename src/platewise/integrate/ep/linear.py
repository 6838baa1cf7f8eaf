"""The likelihood of a Gaussian response, in closed form.

With V = Z L L' Z' + diag(1 / t), where t is a row's precision, and r = y - X beta, it is
-(log|V| + r' V^-1 r) / 2. The restricted likelihood adds -log|X' V^-1 X| / 2.

Theta may have a leading axis, for a batch.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy from jaxtyping import Float, Int

from platewise.integrate.ep.elimination import Factorisation, inverse_root
from platewise.integrate.ep.indexing import flattened, totals
from platewise.integrate.ep.pattern import Pattern
from platewise.model.latent_gaussian import Factor, Observed, Theta


class ScaledRows(NamedTuple):
    """Rows, scaled so that each one's precision is exp(-2 e' side) for the free coefficients e.

    Attributes:
        values: X, and then what some coefficients leave of the response.
        log_sigma: The original rows' weighted sum of each column of `side`, and of the offset.
    """

    levels: Int[np.ndarray, "factors rows"]
    z: Float[np.ndarray, "effects rows"]
    values: Float[np.ndarray, "columns rows"]
    side: Float[np.ndarray, "free rows"]
    log_sigma: np.ndarray

    @staticmethod
    def of(
        levels: Sequence[np.ndarray],
        z: np.ndarray,
        x: np.ndarray,
        observed: Observed,
        eta: np.ndarray,
        held: np.ndarray | None = None,
    ) -> ScaledRows:
        """Return few rows with the same likelihood. Log sigma's coefficients may be `held`.

        The response loses fewer digits once a rough `eta` is taken from it.
        """
        weight = np.ones(len(x)) if observed.weight is None else observed.weight
        side, offset = observed.sides[0] or (np.ones((len(x), 1)), np.zeros(len(x)))
        if held is not None:
            side, offset = side[:, :0], offset + side @ held
        scale, values = np.sqrt(weight) * np.exp(-offset), np.empty((x.shape[1] + 1, len(x)))
        values[:-1], values[-1] = x.T, observed.y - eta
        values *= scale
        found = ScaledRows(
            levels=np.array(levels),
            z=np.multiply(scale, z, order="C"),
            values=values,
            side=side.T,
            log_sigma=np.r_[weight @ side, weight @ offset],
        )
        return found._merged() if found.has_one_sigma else found

    @property
    def has_one_sigma(self) -> bool:
        return np.array_equal(self.side[:, 1:], self.side[:, :-1])

    def _merged(self) -> ScaledRows:
        """Replace the rows that share all their groups by a root of their cross-products.

        That is a row for each effect that they tell apart. What the effects leave is pooled.
        """
        cell = functools.reduce(_cells, self.levels)
        if 2 * (count := cell.max() + 1) > len(cell):
            return self

        def crossproducts(right: np.ndarray) -> np.ndarray:
            return np.array([totals(cell, x * right, count) for x in self.z]).transpose(2, 0, 1)

        values, vectors = np.linalg.eigh(crossproducts(self.z))
        lengths = np.sqrt(np.where(values > 1e-13 * values[:, -1:], values, 0))[..., None]
        inverse = vectors.mT / np.where(lengths > 0, lengths, np.inf)
        between, within = inverse @ crossproducts(self.values), self.values.copy()
        for column, slopes in zip(self.z, (inverse.mT @ between).transpose(1, 2, 0), strict=True):
            within -= column * slopes.take(cell, -1)
        squares, axes = np.linalg.eigh(within @ within.T)
        # A cell keeps its last row even if that is empty, so that no level is lost.
        kept, member = lengths[..., 0] > 0, np.empty(count, np.intp)
        kept[:, -1], member[cell] = True, np.arange(len(cell))
        like = np.r_[member[kept.nonzero()[0]], np.zeros(len(axes), int)]
        z = np.vstack([(lengths * vectors.mT)[kept], np.zeros((len(axes), len(self.z)))])
        values = np.hstack([between[kept].T, axes * np.sqrt(np.maximum(squares, 0))])
        return self._replace(
            levels=self.levels[:, like], z=z.T.copy(), values=values, side=self.side[:, like]
        )


def _cells(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    keys = np.ravel_multi_index((first, second), (first.max() + 1, second.max() + 1))
    return np.unique(keys, return_inverse=True)[1]


def _regress(
    gaussian: Factorisation, precision: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the u that best fit some columns X, what they leave of X, and X' V^-1 X."""
    u = gaussian.solve(gaussian.gather(precision * columns))
    u, rest = u.swapaxes(0, -2), (columns - gaussian.spread(u)).swapaxes(0, -2)
    return u, rest, rest * precision[..., None, :] @ rest.mT + u @ u.mT


class Solution(NamedTuple):
    """The effects that best fit some columns, of which the last is r.

    Attributes:
        u: Those effects, as (column, effect).
        rest: What they leave, as (column, row).
        root: If the likelihood is restricted, R with R R' = (X' V^-1 X)^-1. X R then precedes r.
        value: The log-likelihood, without its powers of 2 pi.
    """

    theta: Theta
    gaussian: Factorisation
    precision: np.ndarray
    u: np.ndarray
    rest: np.ndarray
    root: np.ndarray
    value: np.ndarray


class LinearModel:
    """Scaled rows, laid out for many values of theta, whose beta adds to the rough eta."""

    def __init__(self, rows: ScaledRows, widths: Sequence[int], *, restricted: bool) -> None:
        self.rows, self.restricted = rows, restricted
        columns = np.split(rows.z, list(itertools.accumulate(widths[:-1])))
        self.pattern = Pattern(list(map(Factor, rows.levels, columns, strict=True)))
        self._side = rows.side[:, :1] if rows.has_one_sigma else rows.side

    @np.errstate(all="ignore")
    def solve(self, theta: Theta, known: Solution | None = None) -> Solution:
        """Use the factorisation that is `known`, if it differs only in beta.

        A restricted likelihood may be given no beta, and then takes the best.
        """
        precision, values = np.exp(-2 * theta.extras @ self._side), self.rows.values
        if known is not None and all(map(np.array_equal, theta[1:], known.theta[1:], strict=True)):
            gaussian = known.gaussian
        else:
            gaussian = Factorisation(self.pattern, theta.loadings.mT @ self.rows.z, precision)
        if self.restricted:
            columns = np.expand_dims(values, tuple(range(1, precision.ndim)))
            u, rest, products = _regress(gaussian, precision, columns)
            root, change = inverse_root(products[..., :-1, :-1]).mT, np.zeros(products.shape)
            best = np.matvec(root, np.vecmat(products[..., -1, :-1], root))
            change[..., :-1, :-1], change[..., -1, -1] = root.mT, 1
            change[..., -1, :-1] -= best if theta.fixed is None else theta.fixed
            u, rest = change @ u, change @ rest
        else:
            residual = values[-1] - theta.fixed @ values[:-1]
            u, root = gaussian.solve(gaussian.gather(precision * residual)), np.empty((0, 0))
            u, rest = u[..., None, :], (residual - gaussian.spread(u))[..., None, :]
        value = gaussian.log_pivots.sum(-1) + np.log(root.diagonal(0, -2, -1)).sum(-1)
        value -= theta.extras @ self.rows.log_sigma[:-1] + self.rows.log_sigma[-1]
        effects, left = u[..., -1, :], rest[..., -1, :]
        value -= (np.vecdot(effects, effects) + np.vecdot(precision * left, left)) / 2
        return Solution(
            theta=theta,
            gaussian=gaussian,
            precision=precision,
            u=u,
            rest=rest,
            root=root,
            value=value,
        )

    @np.errstate(all="ignore")
    def gradient(self, at: Solution) -> Theta:
        precision, with_eta, rows = at.precision[..., None, :], at.gaussian.with_eta(), self.rows
        weighted, by_a = precision * at.rest, -precision * with_eta
        by_row = (weighted * at.rest).sum(-2) - (at.gaussian.a * by_a).sum(-2)
        for row, index in enumerate(self.pattern.index):
            by_a[..., row, :] += np.einsum("...kn,...kn->...n", weighted, at.u.take(index, -1))
        return Theta(
            fixed=weighted[..., -1, :] @ rows.values[:-1].T,
            loadings=rows.z @ by_a.mT,
            extras=by_row @ rows.side.T - rows.log_sigma[:-1],
        )

    def information(self, at: Solution, changes: Theta) -> np.ndarray:
        """Return the average information (Gilmour et al., 1995) along a batch of changes in theta.

        It is near minus the Hessian, and needs no more factorisations. For changes D and E of V it
        is r' V^-1 D V^-1 E V^-1 r / 2.
        """
        gaussian, rows, rest = at.gaussian, self.rows, at.rest[-1]
        scales = np.flatnonzero(np.hstack([flattened(changes.loadings), changes.extras]).any(1))
        moved = 2 * changes.extras[scales] @ rows.side * rest
        for column, loadings in zip(moved, changes.loadings[scales], strict=True):
            column += self.pattern.spread(in_a := loadings.T @ rows.z, at.u[-1])
            column += gaussian.spread(self.pattern.gather(in_a, at.precision * rest))
        of_fixed = _regress(gaussian, at.precision, rows.values[:-1])[2]
        found = changes.fixed @ of_fixed @ changes.fixed.T
        found[np.ix_(scales, scales)] += _regress(gaussian, at.precision, moved)[2] / 2
        return found
