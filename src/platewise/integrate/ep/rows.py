"""The work on rows: derivatives, quadrature and ratios.

A row's *site* is a Gaussian stand-in for its likelihood, and its *ratio* is the one over the other.
Rows are the last axis of every array, and the axes before it may hold a batch of theta.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from platewise.model.latent_gaussian import Expansion, LatentGaussian, Observed
from platewise.runtime.pytrees import map_arrays
from platewise.runtime.threads import in_parallel

NUMBERS_AT_ONCE = 2**16
_MIN_ROWS_FOR_THREADS, _MIN_BLOCKS_FOR_THREADS = 20_000, 8
_MAX_LOG_RATIO = 70


class Sites(NamedTuple):
    """Each row's log site is shift * d - precision * d^2 / 2, where d = eta - centre."""

    centre: np.ndarray
    shift: np.ndarray
    precision: np.ndarray

    def moved(self, to: np.ndarray) -> Sites:
        """Describe the same sites from other centres."""
        return Sites(to, self.shift - self.precision * (to - self.centre), self.precision)


class _Block(NamedTuple):
    """Some rows' likelihood, at given extras."""

    expansion: Callable[[np.ndarray], Expansion]
    weight: np.ndarray | None

    def weighted(self, values: np.ndarray) -> np.ndarray:
        return values if self.weight is None else values * self.weight

    def values(self, eta: np.ndarray) -> np.ndarray:
        return self.weighted(self.expansion(eta).value)


class Likelihood:
    """The likelihood of a model's rows, worked out a block at a time.

    Every method takes the coefficients of the extras first.
    """

    def __init__(self, model: LatentGaussian, dtype: type) -> None:
        self.dtype, self._expansion, self._count = dtype, model.expansion, len(model.fixed)
        self._rows: Observed = map_arrays(self._cast, model.rows)

    def expand(self, extras: np.ndarray, eta: np.ndarray) -> np.ndarray:
        """Return the log-likelihoods, their slopes, and minus their curvatures."""

        def expanded(block: _Block, eta: np.ndarray) -> np.ndarray:
            at = block.expansion(eta)
            parts = np.broadcast_arrays(eta, at.value, at.slope(), -at.curvature())[1:]
            return block.weighted(np.array(parts))

        return self._map(expanded, extras, 1, eta)

    def log_ratios(self, extras: np.ndarray, sites: Sites, distances: np.ndarray) -> np.ndarray:
        """Return each row's log ratio, at `distances` from its centre."""

        def log_ratios(block: _Block, d: np.ndarray, *sites: np.ndarray) -> np.ndarray:
            centre, shift, precision = sites
            found = block.values(centre + d) - d * (shift - precision / 2 * d)
            return np.where(np.isnan(found), -np.inf, found) if np.isnan(found.max()) else found

        return self._map(log_ratios, extras, 1, distances, *sites)

    def tilt(self, extras: np.ndarray, sites: Sites, sd: np.ndarray, count: int) -> np.ndarray:
        """Weight a normal eta around `sites.centre` by the ratio, with `count` nodes.

        Returns:
            The log of the mean ratio, and the first four moments of the standardised eta.
        """
        nodes = _nodes(count, self.dtype)

        def tilted(block: _Block, sd: np.ndarray, *sites: np.ndarray) -> np.ndarray:
            at_centre, weights, _ = _weighted_nodes(block, nodes, Sites(*sites), sd)
            sums = _product(nodes[:, :5].T, weights)
            sums[1:] /= sums[0]
            sums[0] = at_centre + np.log(sums[0])
            return sums

        return self._map(tilted, extras, len(nodes), sd, *sites)

    def score(self, extras: np.ndarray, sites: Sites, sd: np.ndarray, count: int) -> np.ndarray:
        """Return the derivative of the sum of the log mean ratios in the extras' coefficients."""
        nodes = _nodes(count, self.dtype)

        def mean_slopes(block: _Block, sd: np.ndarray, *sites: np.ndarray) -> np.ndarray:
            _, weights, at = _weighted_nodes(block, nodes, Sites(*sites), sd)
            sums = [np.where(weights > 0, weights * x, 0).sum(axis=0) for x in at.extra_slopes()]
            return block.weighted(np.array(sums) / weights.sum(axis=0))

        by_row = self._map(mean_slopes, extras, len(nodes), sd, *sites)
        pairs = zip(by_row, self._rows.sides, strict=True)
        parts = [x.sum(-1, keepdims=True) if side is None else x @ side[0] for x, side in pairs]
        return np.concatenate(parts, -1)

    def _cast(self, array: np.ndarray) -> np.ndarray:
        return array.astype(self.dtype, copy=False) if array.dtype.kind == "f" else array

    def _map(
        self,
        function: Callable[..., np.ndarray],
        extras: np.ndarray,
        depth: int,
        *by_row: np.ndarray,
    ) -> np.ndarray:
        """Map over blocks of rows, for a function that makes `depth` numbers of each one."""
        count = math.ceil(depth * by_row[0].size / NUMBERS_AT_ONCE)
        stride, extras = math.ceil(self._count / count), self._cast(extras)

        @np.errstate(all="ignore")
        def run(first: int) -> np.ndarray:
            rows = slice(first, first + stride)
            return function(self._block(rows, extras), *(self._cast(x[..., rows]) for x in by_row))

        firsts = range(0, self._count, stride)
        is_long = self._count >= _MIN_ROWS_FOR_THREADS and count >= _MIN_BLOCKS_FOR_THREADS
        found = list(in_parallel(run, firsts) if is_long else map(run, firsts))
        return np.concatenate(found, -1, dtype=float)

    def _block(self, rows: slice, coefficients: np.ndarray) -> _Block:
        (y, weight, sides), extras, at = map_arrays(lambda x: x[rows], self._rows), [], 0
        for side in sides:
            own = coefficients[..., at : (at := at + (1 if side is None else side[0].shape[1]))]
            extras.append(own if side is None else own @ side[0].T + side[1])
        return _Block(lambda eta: self._expansion(y, eta, *extras), weight)


@functools.cache
def _nodes(count: int, dtype: type) -> np.ndarray:
    """Return five powers of the Gauss-Hermite points, beside minus their log weights.

    The centre comes first, with no weight.
    """
    points, weights = np.polynomial.hermite_e.hermegauss(count)
    near = np.abs(points) < 10
    log_weights = np.r_[-1e4, np.log(weights[near] / weights.sum())]
    return np.column_stack([np.vander(np.r_[0, points[near]], 5, True), -log_weights]).astype(dtype)


def _weighted_nodes(
    block: _Block, nodes: np.ndarray, sites: Sites, sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Expansion]:
    """Return the ratio's log at the centre, and each node's weight times its ratio over that."""
    at = block.expansion(_product(nodes[:, :2], np.array([sites.centre, sd])))
    values = block.weighted(at.value)
    terms = values[0], sites.shift * sd, sites.precision * sd**2 / -2, np.ones_like(sd)
    log_weights = _product(nodes[:, [0, 1, 2, 5]], np.array(terms))
    return values[0], bounded_exp(np.subtract(values, log_weights, out=log_weights)), at


def _product(matrix: np.ndarray, stack: np.ndarray) -> np.ndarray:
    return (matrix @ stack.reshape(len(stack), -1)).reshape(-1, *stack.shape[1:])


def bounded_exp(log_ratio: np.ndarray) -> np.ndarray:
    """A likelihood that overflows far from its site counts as zero."""
    if not log_ratio.max() < _MAX_LOG_RATIO:
        log_ratio = np.where(np.isnan(log_ratio), -np.inf, np.minimum(log_ratio, _MAX_LOG_RATIO))
    return np.exp(log_ratio)
