"""A `LocalModel` of a formula, from the derivatives of each row's log-likelihood l.

A row has eta = c + a'z, where c = offset + x'beta and a is L' times its columns of the group
design. So a derivative in theta is held as derivatives in each row's c, a and extras, stacked, and
only the score itself meets the design.

In the subscripts below, n is a row of a segment, k a particle and l a lane or a segment of one.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from platewise.integrate.grouped import matrices
from platewise.integrate.grouped.contract import Gradients, Laplace, Request, StandardPoints
from platewise.integrate.grouped.linear.layout import Chunk
from platewise.integrate.grouped.matrices import Matrices, Vectors
from platewise.integrate.marginal_density import BLOCK
from platewise.model.latent_gaussian import Expansion
from platewise.montecarlo import logistic
from platewise.runtime.backend import Array
from platewise.runtime.pytrees import map_arrays

_MAX_KEPT_POINTS = 2**20


def as_lanes(array: np.ndarray, count: int) -> np.ndarray:
    """Repeat an array for `count` values of theta, unless a middle axis has one for each."""
    if array.ndim == 3:
        return array.reshape(len(array), -1)
    return array if count == 1 else np.tile(array, count)


class FormulaModel:
    """A chunk at several values of theta. The lanes have all its groups for each in turn."""

    leads = np.True_

    def __init__(
        self,
        expansion: Callable[..., Expansion],
        chunk: Chunk,
        thetas: np.ndarray,
        seeds: np.ndarray,
        *,
        is_quadratic: bool,
    ) -> None:
        self._expansion, self._chunk, self._seeds = expansion, chunk, seeds
        self.is_quadratic, self._count = is_quadratic, len(thetas)
        (depth, at, segments), width = chunk.fixed.shape, len(chunk.columns)
        thetas, size = thetas.astype(chunk.fixed.dtype), max(width, 1)

        def linear(coefficients: np.ndarray, columns: np.ndarray, offset: Array) -> np.ndarray:
            found = coefficients @ columns
            return (found if offset is None else found + offset[:, None]).reshape(depth, -1)

        self._c = linear(thetas[:, :at], chunk.fixed, chunk.offset)
        loadings = thetas[:, at : (at := at + width**2)].reshape(len(thetas), width, size)
        self._a = np.einsum("pij,ins->jnps", loadings, chunk.columns).reshape(size, depth, -1)
        self._extras = []
        for side in chunk.rows.sides:
            own = thetas[:, at : (at := at + (1 if side is None else side[0].shape[1]))]
            self._extras.append(own.repeat(segments)[None] if side is None else linear(own, *side))
        self._y, self._weight = map_arrays(lambda x: as_lanes(x, self._count), chunk.rows[:2])
        self._widths = None if chunk.widths is None else self._for_each_theta(chunk.widths)
        self._firsts = None if self._widths is None else self._widths.cumsum() - self._widths
        self._at_mode: tuple[Expansion, np.ndarray] | None = None

    def _for_each_theta(self, array: np.ndarray) -> np.ndarray:
        return array if self._count == 1 else np.tile(array, self._count)

    def _spread(self, by_lane: np.ndarray) -> np.ndarray:
        return by_lane if self._widths is None else by_lane.repeat(self._widths, axis=-1)

    def _totals(self, by_segment: np.ndarray) -> np.ndarray:
        if self._firsts is None:
            return by_segment
        return np.add.reduceat(by_segment, self._firsts, axis=-1)

    def _along(self, vectors: Vectors) -> np.ndarray:
        """Return a'v for each row."""
        return np.einsum("inl,il->nl", self._a, self._spread(vectors))

    def _rows(self, eta: np.ndarray) -> Expansion:
        """Expand the rows at several values of each one's eta, given as (row, value, segment)."""
        y, *extras = map_arrays(lambda x: x[:, None], (self._y, *self._extras))
        return self._expansion(y, eta, *extras)

    def _log_density(self, rows: Expansion, z: np.ndarray) -> np.ndarray:
        """A long group's total is large beside its particles' differences, so it is in double."""
        likelihood = self._totals(np.einsum("nkl,nl->kl", rows.value, self._weight).astype(float))
        prior = (np.einsum("ikl,ikl->kl", z, z) + len(z) * math.log(2 * math.pi)) / 2
        # These families give NaN only by overflowing.
        return np.fmax(likelihood - prior, -np.inf)

    def pooled(self, shares: np.ndarray) -> np.ndarray:
        return shares

    def expand(self, z: Vectors) -> tuple[np.ndarray, Vectors, Matrices]:
        a, rows = self._a, self._rows((self._c + self._along(z))[:, None])
        slope, curvature = (self._weight * x()[:, 0] for x in (rows.slope, rows.curvature))
        gradient = self._totals(np.einsum("inl,nl->il", a, slope)) - z
        hessian = self._totals(np.einsum("inl,jnl->ijl", a * curvature, a))
        hessian -= np.eye(len(z), dtype=z.dtype)[:, :, None]
        return self._log_density(rows, z[:, None])[0], gradient, hessian

    def _shifts(self, seeds: np.ndarray, count: int) -> np.ndarray:
        group = self._chunk.group.astype(np.uint32)
        return logistic.random_shifts(seeds.repeat(len(group)), np.tile(group, len(seeds)), count)

    def standard_points(self, settings: Request, block: int) -> StandardPoints:
        def drawn(seeds: np.ndarray) -> StandardPoints:
            shifts = self._shifts(seeds, len(self._a))
            return StandardPoints.of(settings, block, shifts, self._a.dtype)

        if (self._seeds != self._seeds[0]).any():
            return drawn(self._seeds)
        kept = self._chunk.points
        key = self._chunk.group[0], self._seeds[0], settings.number, settings.tail, block
        if (found := kept.get(key)) is None:
            found = drawn(self._seeds[:1])
            if found.points.size * (len(kept) + 1) > _MAX_KEPT_POINTS:
                kept.clear()
            kept[key] = found
        return map_arrays(self._for_each_theta, found)

    def uniforms(self, block: int) -> np.ndarray:
        return self._shifts(~self._seeds - np.uint32(block), BLOCK) / 2.0**32

    def log_joint(
        self, proposal: Laplace, points: np.ndarray
    ) -> tuple[np.ndarray, Callable[[np.ndarray], Gradients]]:
        z = matrices.product(matrices.transpose(proposal.root), points)
        z += proposal.mode[:, None]
        eta = np.einsum("inl,ikl->nkl", self._a, self._spread(z))
        eta += self._c[:, None]
        rows = self._rows(eta)

        def gradients(weights: np.ndarray) -> Gradients:
            shares, slopes = self._spread(weights), [rows.slope(), *rows.extra_slopes()]
            summed = functools.partial(_weighted_sums, shares, eta.shape)
            by_c, *by_extras = (summed(each, None) for each in slopes)
            by_points = summed(slopes[0], self._spread(points)) * self._weight
            by_c *= self._weight
            by_a = np.einsum("jil,jnl->inl", self._spread(proposal.root), by_points)
            by_a += self._spread(proposal.mode)[:, None] * by_c
            by_z = z * weights
            return Gradients(
                by_theta=np.concatenate(
                    [by_c[None], by_a, *(x[None] * self._weight for x in by_extras)]
                ),
                by_mode=self._totals(np.einsum("inl,nl->il", self._a, by_c)) - by_z.sum(axis=1),
                by_root=self._totals(np.einsum("inl,jnl->ijl", by_points, self._a))
                - np.einsum("ikl,jkl->ijl", points, by_z),
            )

        return self._log_density(rows, z), gradients

    def zero_by_theta(self) -> float:
        return 0.0

    def scaled(self, by_theta: np.ndarray | float, factor: np.ndarray) -> np.ndarray:
        return by_theta * self._spread(factor)

    def _near_mode(self, proposal: Laplace) -> tuple[Expansion, np.ndarray]:
        """Expand the rows just below the mode, at it and just above, and also return that step.

        Differences give the derivatives that a family does not. Those only steer the proposal, so
        their error is multiplied by that of the particles.
        """
        if self._at_mode is None:
            dtype, root = self._a.dtype, self._spread(proposal.root)
            scaled = np.einsum("ijl,jnl->inl", root, self._a)
            sd = np.sqrt(np.einsum("inl,inl->nl", scaled, scaled))
            share = float(np.finfo(dtype).eps) ** 0.25
            step = (share * np.maximum(sd, 1e-2 * share))[:, None]
            centre = (self._c + self._along(proposal.mode))[:, None]
            self._at_mode = self._rows(centre + step * np.array([[-1], [0], [1]], dtype)), step
        return self._at_mode

    def _at(self, values: np.ndarray) -> np.ndarray:
        """Put the three points of `_near_mode` first."""
        return np.moveaxis(np.broadcast_to(values, (len(self._c), 3, self._c.shape[1])), 1, 0)

    def through_hessian(self, proposal: Laplace, weights: Matrices) -> tuple[np.ndarray, Vectors]:
        rows, step = self._near_mode(proposal)
        step, weights = step[:, 0], self._spread(weights + weights.swapaxes(0, 1))
        both = np.einsum("ijl,jnl->inl", weights, self._a) * self._weight
        square = np.einsum("inl,inl->nl", both, self._a) / 2
        below, curvature, above = self._at(rows.curvature())
        by_c = square * (above - below) / (2 * step)
        by_a = both * curvature + self._spread(proposal.mode)[:, None] * by_c
        seconds = (x[0] - 2 * x[1] + x[2] for x in map(self._at, rows.extra_slopes()))
        by_theta = np.concatenate(
            [by_c[None], by_a, *((x * square / step**2)[None] for x in seconds)]
        )
        return by_theta, self._totals(np.einsum("inl,nl->il", self._a, by_c))

    def through_gradient(self, proposal: Laplace, weights: Vectors) -> np.ndarray:
        (rows, step), along = self._near_mode(proposal), self._along(weights) * self._weight
        by_c = along * self._at(rows.curvature())[1]
        by_a = self._spread(weights)[:, None] * (self._at(rows.slope())[1] * self._weight)
        by_a += self._spread(proposal.mode)[:, None] * by_c
        firsts = ((x[2] - x[0]) / (2 * step[:, 0]) for x in map(self._at, rows.extra_slopes()))
        return np.concatenate([by_c[None], by_a, *((x * along)[None] for x in firsts)])

    def score(self, by_theta: np.ndarray) -> np.ndarray:
        chunk, size = self._chunk, len(self._a)
        by_theta = by_theta.reshape(*by_theta.shape[:2], self._count, -1)

        def of_linear(columns: np.ndarray, by_predictor: np.ndarray) -> np.ndarray:
            return np.einsum("ncs,nps->cps", columns, by_predictor)

        loadings = np.einsum("ins,jnps->ijps", chunk.columns, by_theta[1 : 1 + size])
        terms = [of_linear(chunk.fixed, by_theta[0]), *loadings]
        for side, each in zip(chunk.rows.sides, by_theta[1 + size :], strict=True):
            terms.append(each.sum(axis=0)[None] if side is None else of_linear(side[0], each))
        return self._totals(np.concatenate(terms).reshape(-1, self._c.shape[1]))


def _weighted_sums(
    weights: np.ndarray, shape: tuple[int, ...], slopes: np.ndarray, points: np.ndarray | None
) -> np.ndarray:
    """Sum over particles the weights times each row's slopes, and times any points."""

    def summed(slopes: np.ndarray) -> np.ndarray:
        if points is None:
            return np.einsum("nkl,kl->nl", slopes, weights)
        return np.einsum("nkl,ikl->inl", slopes, points * weights)

    found = summed(slopes := np.broadcast_to(slopes, shape))
    # A particle of no weight may have overflowed, and zero times infinity is NaN.
    return found if np.isfinite(found.sum()) else summed(np.where(weights > 0, slopes, 0))
