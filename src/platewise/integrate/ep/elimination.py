"""The Gaussian of all the effects u, with precision H = I + A' T A for a diagonal T.

The factor with the most effects is *local*: its part of H is block diagonal, and is eliminated.
The Schur complement that remains for the *shared* effects is dense under crossing. Under nesting it
falls apart into a block for each outermost group.

With R D R' = I for the local part D, and C = R times the part that couples the two,

    shared = root' x        local = R' (e - C shared)

has covariance inverse to H, for standard normal x and e.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from platewise.errors import ModelError
from platewise.model.latent_gaussian import Factor

MAX_COUPLED = 6000
_ALWAYS_DENSE, _SMALLEST_HALVED = 128, 40
_NUMBERS_AT_ONCE = 2**19
# Up to this many entries, a dense C takes less time than SciPy's checks of a sparse one.
_SMALL_COUPLING = 2**15


class Pattern:
    """Where each row's terms fall in H. The local effects come first in u.

    Attributes:
        spans: For each factor, its rows of A, which has a column for each row of data.
        places: For each factor, its part of u, which holds one effect of all levels at a time.
        index: For each entry of A, the effect that it multiplies.
    """

    def __init__(self, factors: Sequence[Factor]) -> None:
        widths = [len(each.columns) for each in factors]
        self.counts = [int(each.level.max()) + 1 for each in factors]
        sizes = np.multiply(widths, self.counts)
        order = np.argsort(-sizes, kind="stable")
        ends = np.cumsum(sizes[order])[np.argsort(order)]
        self.places = [slice(end - size, end) for end, size in zip(ends, sizes, strict=True)]
        self.spans = [range(e - w, e) for e, w in zip(np.cumsum(widths), widths, strict=True)]
        self.index = np.array(
            [
                place.start + effect * count + factor.level
                for factor, place, count in zip(factors, self.places, self.counts, strict=True)
                for effect in range(len(factor.columns))
            ]
        )
        self.order = order.tolist()
        self.group, self.groups = factors[order[0]].level, self.counts[order[0]]
        self.local = list(self.spans[order[0]])
        self.shared = [row for row in range(sum(widths)) if row not in self.local]
        # An idle shared effect saves a lone factor from being a special case.
        self.num_local, self.num_shared = int(sizes.max()), max(int(sizes.sum() - sizes.max()), 1)
        self.size = self.num_local + self.num_shared

        columns, size = self.index[self.shared] - self.num_local, self.num_shared
        self.cells, self.cell_of = _pairs(self.group[None], columns, size)
        self.entries, self.entry_of = _pairs(columns[:, None], columns[None], size)
        # Every row of a group's C has the same columns.
        lengths = np.tile(np.bincount(self.cells[0], minlength=self.groups), len(self.local))
        indices = np.tile(self.cells[1], len(self.local))
        self._compressed = indices.astype(np.int32), np.r_[0, np.cumsum(lengths)].astype(np.int32)
        self.blocks = self._blocks()
        self._filled = None
        if self.blocks is None and self.num_local * size <= _SMALL_COUPLING:
            self._filled = np.repeat(np.arange(self.num_local), lengths), indices

    @property
    def cost(self) -> float:
        """The work of one factorisation, as a number of rows."""
        return len(self.group) + self.num_shared**2 / 10

    def design(self, a: np.ndarray) -> sparse.csr_array:
        """Spread each row's entries of A out to the effects of its groups."""
        pointers = np.arange(len(self.group) + 1) * len(a)
        compressed = a.T.ravel(), self.index.T.ravel(), pointers
        return sparse.csr_array(compressed, (len(self.group), self.size))

    def coupling(self, values: np.ndarray) -> Any:
        """Lay values, given as (local effect, cell), out as C."""
        shape = self.num_local, self.num_shared
        if self._filled is None:
            return sparse.csr_array((values.ravel(), *self._compressed), shape)
        matrix = np.zeros(shape)
        matrix[self._filled] = values.ravel()
        return matrix

    def product(self, coupling: Any, right: Any) -> np.ndarray:
        """Return the entries of C times a matrix, wherever C has one."""
        if self._filled is not None:
            return (coupling @ right)[self._filled]
        count = coupling.shape[0]
        stride = count if sparse.issparse(right) else max(_NUMBERS_AT_ONCE // len(right), 1)
        found = []
        for first in range(0, count, stride):
            part = coupling if stride >= count else coupling[first : first + stride]
            rows = np.repeat(np.arange(part.shape[0]), np.diff(part.indptr))
            found.append((part @ right)[rows, part.indices])
        return np.concatenate(found)

    def _blocks(self) -> list[np.ndarray] | None:
        """Return the Schur complement's blocks, stacked by size, or None if it is best dense."""
        group, column = self.cells
        neighbours = np.flatnonzero(group[1:] == group[:-1])
        edges = np.ones(len(neighbours)), (column[neighbours], column[neighbours + 1])
        graph = sparse.coo_array(edges, (self.num_shared,) * 2)
        block = connected_components(graph, directed=False)[1]
        sizes = np.bincount(block)
        if sizes.max() > MAX_COUPLED:
            raise ModelError(
                f"Apart from the largest factor's, {sizes.max():,} effects are tied together by "
                f"the rows, and the limit is {MAX_COUPLED:,}. Merge or drop some levels."
            )
        small = self.num_shared <= MAX_COUPLED and 8 * np.sum(sizes**2) > self.num_shared**2
        if small or self.num_shared <= _ALWAYS_DENSE:
            return None
        order = np.argsort(block, kind="stable")
        return [order[sizes[block[order]] == size].reshape(-1, size) for size in np.unique(sizes)]


def _pairs(
    first: np.ndarray, second: np.ndarray, size: int
) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    """Return the distinct pairs in order, and the number of each given one."""
    keys = first.astype(np.int64) * size + second
    distinct, numbers = np.unique(keys, return_inverse=True)
    return np.divmod(distinct, size), numbers.reshape(keys.shape)


def _totals(numbers: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(numbers.ravel(), values.ravel(), count)


class Factorisation:
    """A factorisation of H. It raises `LinAlgError` if H is not positive definite.

    Attributes:
        local_root: R, as (group, effect, effect).
        log_pivots: For each effect, its term of half the log determinant of the covariance.
    """

    def __init__(self, pattern: Pattern, a: np.ndarray, precision: np.ndarray) -> None:
        self.pattern, self.a = pattern, a
        local, shared, width = a[pattern.local], a[pattern.shared], len(pattern.local)
        weighted, blocks = local * precision, np.empty((pattern.groups, width, width))
        for i, j in itertools.combinations_with_replacement(range(width), 2):
            total = _totals(pattern.group, weighted[i] * local[j], pattern.groups)
            blocks[:, i, j] = blocks[:, j, i] = total + (i == j)
        self.local_root = inverse_root(blocks)

        cells, entries = len(pattern.cells[0]), len(pattern.entries[0])
        raw = np.array([_totals(pattern.cell_of, each * shared, cells) for each in weighted])
        self._cell_roots = self.local_root[pattern.cells[0]]
        self._values = np.einsum("cij,jc->ic", self._cell_roots, raw)
        self._coupling = pattern.coupling(self._values)
        direct = _totals(pattern.entry_of, shared[:, None] * (shared * precision), entries)
        self._roots = _inverse_roots(pattern, direct, self._coupling)
        self._root = self._assembled(self._roots)
        pivots = np.einsum("gii->ig", self.local_root).ravel(), self._root.diagonal()
        self.log_pivots = np.log(np.concatenate(pivots))

    def spread(self, u: np.ndarray) -> np.ndarray:
        """Return A u."""
        return np.einsum("en,en...->n...", self.a, u[self.pattern.index])

    def gather(self, by_row: np.ndarray) -> np.ndarray:
        """Return A' times one number for each row."""
        return _totals(self.pattern.index, self.a * by_row, self.pattern.size)

    def solve(self, right: np.ndarray) -> np.ndarray:
        """Return the inverse of H times a vector, or times columns."""
        local, shared = np.split(right, [self.pattern.num_local])
        local = self._by_group("gij,jg...->ig...", local)
        return self.place(np.concatenate([local, self._root @ (shared - self._coupling.T @ local)]))

    def regress(
        self, x: np.ndarray, precision: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the u that best fit some columns X, what they leave of X, and X' V^-1 X.

        V = A A' + T^-1 is the covariance of the rows, whose `precision` is T.
        """
        design = self.pattern.design(self.a)
        u = self.solve(design.T @ (precision[:, None] * x))
        rest = x - design @ u
        return u, rest, rest.T * precision @ rest + u.T @ u

    def place(self, standard: np.ndarray) -> np.ndarray:
        """Turn standard normal numbers into deviations of u from its mean."""
        local, shared = np.split(standard, [self.pattern.num_local])
        shared = self._root.T @ shared
        local = self._by_group("gji,jg...->ig...", local - self._coupling @ shared)
        return np.concatenate([local, shared])

    def covariance(self, first: int, second: int) -> np.ndarray:
        """Return, for every row of data, the covariance of two of its effects."""
        pattern, (local, mixed, shared) = self.pattern, self._selected
        if first in pattern.shared and second in pattern.shared:
            return shared[pattern.entry_of[*map(pattern.shared.index, (first, second))]]
        if first in pattern.shared:
            return self.covariance(second, first)
        row = pattern.local.index(first)
        if second in pattern.shared:
            return mixed[row][pattern.cell_of[pattern.shared.index(second)]]
        return local[:, row, pattern.local.index(second)][pattern.group]

    def with_eta(self) -> np.ndarray:
        """Return the covariance of each row's effects with its A u, in the shape of A."""
        found = np.zeros_like(self.a)
        for i, j in itertools.combinations_with_replacement(range(len(found)), 2):
            covariance = self.covariance(i, j)
            found[i] += covariance * self.a[j]
            if i != j:
                found[j] += covariance * self.a[i]
        return found

    @functools.cached_property
    def _selected(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Work out the inverse of H wherever H itself is not zero."""
        pattern, width = self.pattern, len(self.pattern.local)
        shared = self._assembled([root.mT @ root for root in self._roots])
        products = pattern.product(self._coupling, shared).reshape(width, -1)
        sums = [
            [_totals(pattern.cells[0], left * right, pattern.groups) for right in self._values]
            for left in products
        ]
        inner = np.eye(width) + np.moveaxis(np.array(sums), -1, 0)
        local = self.local_root.mT @ inner @ self.local_root
        return local, -np.einsum("cji,jc->ic", self._cell_roots, products), shared[pattern.entries]

    def _by_group(self, product: str, local: np.ndarray) -> np.ndarray:
        shape = len(self.pattern.local), self.pattern.groups, *local.shape[1:]
        return np.einsum(product, self.local_root, local.reshape(shape)).reshape(local.shape)

    def _assembled(self, blocks: list[np.ndarray]) -> Any:
        if self.pattern.blocks is None:
            return blocks[0]
        places = np.hstack([_squares(members) for members in self.pattern.blocks])
        return sparse.csr_array((np.concatenate([each.ravel() for each in blocks]), tuple(places)))


def inverse_root(matrices: np.ndarray) -> np.ndarray:
    """Invert the Cholesky factors of a stack of matrices, by halves.

    Products are faster than LAPACK's triangular inverse, and let other threads run.
    """
    if matrices.shape[-1] <= _SMALLEST_HALVED:
        return np.linalg.inv(np.linalg.cholesky(matrices))
    half, root = matrices.shape[-1] // 2, np.zeros_like(matrices)
    root[..., :half, :half] = first = inverse_root(matrices[..., :half, :half])
    below = matrices[..., half:, :half] @ first.mT
    root[..., half:, half:] = second = inverse_root(matrices[..., half:, half:] - below @ below.mT)
    root[..., half:, :half] = -second @ (below @ first)
    return root


def _squares(members: np.ndarray) -> np.ndarray:
    """Return the row and the column of every entry of some blocks."""
    return np.reshape(np.broadcast_arrays(members[:, :, None], members[:, None]), (2, -1))


def _inverse_roots(pattern: Pattern, direct: np.ndarray, coupling: Any) -> list[np.ndarray]:
    """Invert the Cholesky factor of the Schur complement, or those of its blocks."""
    is_sparse = sparse.issparse(coupling)
    eliminated = (coupling.T.tocsr() if is_sparse else coupling.T) @ coupling
    if pattern.blocks is None:
        matrix = (-eliminated).toarray() if is_sparse else -eliminated
        matrix[pattern.entries] += direct
        matrix.flat[:: len(matrix) + 1] += 1
        return [inverse_root(matrix)]
    matrix, roots = sparse.csr_array((direct, pattern.entries), eliminated.shape) - eliminated, []
    for members in pattern.blocks:
        size = members.shape[1]
        blocks = matrix[*_squares(members)].reshape(-1, size, size) + np.eye(size)
        roots.append(inverse_root(blocks))
    return roots
