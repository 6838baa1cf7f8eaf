"""The Gaussian of all the effects u, with precision H = I + A' T A for a diagonal T.

With R D R' = I for the local part D of H, and C = R times the part that couples it to the rest,

    shared = root' x        local = R' (e - C shared)

has covariance inverse to H, for standard normal x and e.

A and T may have a leading axis, for a batch of such Gaussians. Vectors may have one more before it.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from platewise.integrate.ep.indexing import add_at, flattened, sparse_product, totals
from platewise.integrate.ep.pattern import Pattern
from platewise.runtime.threads import in_parallel

_SMALLEST_HALVED = 40
# LAPACK takes a microsecond for the least of matrices, so many tiny ones are halved as well.
_TINY, _MANY = 4, 100
# A product with a triangle skips most of its zeros by taking this many rows at a time.
_PANEL, _MIN_PANELS_FOR_THREADS = 96, 5


class _DenseCoupling:
    """C as a matrix, from its values as (local effect, cell)."""

    def __init__(self, pattern: Pattern, values: np.ndarray) -> None:
        rows, columns = pattern.coupled
        self._filled, batch = rows * pattern.num_shared + columns, values.shape[:-2]
        self._matrix = np.zeros((*batch, pattern.num_local, pattern.num_shared))
        flattened(self._matrix)[..., self._filled], self._shape = flattened(values), values.shape

    def times(self, shared: np.ndarray) -> np.ndarray:
        return _times(self._matrix, shared)

    def transposed_times(self, local: np.ndarray) -> np.ndarray:
        return _times(self._matrix.mT, local)

    def subtract_square(self, entries: np.ndarray) -> None:
        entries -= flattened(self._matrix.mT @ self._matrix)

    def product(self, entries: np.ndarray) -> np.ndarray:
        """Return C times a symmetric matrix, at C's own cells."""
        size = self._matrix.shape[-1]
        found = self._matrix @ entries.reshape(*entries.shape[:-1], size, size)
        return flattened(found).take(self._filled, -1).reshape(self._shape)


class _SparseCoupling:
    """The same, by way of the pairs of shared effects that each local group touches."""

    def __init__(self, pattern: Pattern, values: np.ndarray) -> None:
        self._pattern, self._values, self._cliques = pattern, values, pattern.cliques or []

    def times(self, shared: np.ndarray) -> np.ndarray:
        (rows, columns), count = self._pattern.coupled, self._pattern.num_local
        return sparse_product(flattened(self._values), rows, columns, shared, count)

    def transposed_times(self, local: np.ndarray) -> np.ndarray:
        (columns, rows), count = self._pattern.coupled, self._pattern.num_shared
        return sparse_product(flattened(self._values), rows, columns, local, count)

    def subtract_square(self, entries: np.ndarray) -> None:
        for cells, starts, columns in self._cliques:
            values = self._values.take(cells, -1)
            add_at(entries, starts + columns, np.einsum("...egi,...egj->...gij", -values, values))

    def product(self, entries: np.ndarray) -> np.ndarray:
        found = np.empty_like(self._values)
        for cells, starts, columns in self._cliques:
            values = self._values.take(cells, -1).swapaxes(-2, -3)
            found[..., cells] = (values @ entries.take(starts + columns, -1)).swapaxes(-2, -3)
        return found


class Factorisation:
    """A factorisation of H. It raises `LinAlgError` if H is not positive definite.

    Attributes:
        log_pivots: For each effect, its term of half the log determinant of the covariance.
    """

    def __init__(self, pattern: Pattern, a: np.ndarray, precision: np.ndarray) -> None:
        self.pattern, self.a = pattern, a
        weighted, shared = a * precision[..., None, :], a.take(pattern.shared, -2)
        batch, width = weighted.shape[:-2], len(pattern.local)
        blocks = np.empty((*batch, width, width, pattern.groups))
        for (i, row), (j, other) in itertools.combinations_with_replacement(
            enumerate(pattern.local), 2
        ):
            total = totals(pattern.group, weighted[..., row, :] * a[..., other, :], pattern.groups)
            blocks[..., i, j, :] = blocks[..., j, i, :] = total + (i == j)
        # This is R, as (effect, effect, group).
        self._local_root = inverse_root(blocks.swapaxes(-1, -3)).swapaxes(-1, -3).swapaxes(-2, -3)

        raw = np.empty((*batch, width, count := len(pattern.cells[0])))
        for i, row in enumerate(pattern.local):
            raw[..., i, :] = totals(pattern.cell_of, weighted[..., row, None, :] * shared, count)
        self._cell_roots = self._local_root.take(pattern.cells[0], -1)
        self._values = np.einsum("...ijc,...jc->...ic", self._cell_roots, raw)
        layout = _DenseCoupling if pattern.cliques is None else _SparseCoupling
        self._coupling = layout(pattern, self._values)

        entries = np.zeros((*batch, pattern.num_entries))
        entries[..., pattern.diagonal] = 1
        for row, numbers in zip(pattern.shared, pattern.entry_of, strict=True):
            add_at(entries, numbers, weighted[..., row, None, :] * shared)
        self._coupling.subtract_square(entries)
        self._roots, first, pivots = [], 0, np.empty((*batch, pattern.size))
        pivots[..., : pattern.num_local] = flattened(self._local_root.diagonal(0, -3, -2).mT)
        for members in pattern.blocks:
            size = members.shape[1]
            stack = entries[..., first : (first := first + size * members.size)]
            self._roots.append(root := inverse_root(stack.reshape(*batch, -1, size, size)))
            pivots[..., pattern.num_local + members] = root.diagonal(0, -2, -1)
        self.log_pivots = np.log(pivots)

    def spread(self, u: np.ndarray) -> np.ndarray:
        return self.pattern.spread(self.a, u)

    def gather(self, by_row: np.ndarray) -> np.ndarray:
        return self.pattern.gather(self.a, by_row)

    def solve(self, right: np.ndarray) -> np.ndarray:
        """Return the inverse of H times vectors."""
        cut = self.pattern.num_local
        local = self._by_group("...ijg,...jg->...ig", right[..., :cut])
        shared = right[..., cut:] - self._coupling.transposed_times(local)
        return self._placed(local, self._by_block(self._roots, shared))

    def place(self, standard: np.ndarray) -> np.ndarray:
        """Turn standard normal numbers into deviations of u from its mean."""
        cut = self.pattern.num_local
        return self._placed(standard[..., :cut], standard[..., cut:])

    def covariance(self, span: range) -> np.ndarray:
        """Return that of a shared factor's effects, as (effect, effect, row of data)."""
        first = self.pattern.shared.index(span[0])
        own = slice(first, first + len(span))
        return self._selected[2][own, own]

    def with_eta(self) -> np.ndarray:
        """Return the covariance of each row's effects with its A u, in the shape of A."""
        pattern, (local, mixed, shared) = self.pattern, self._selected
        of_shared, found = self.a.take(pattern.shared, -2), np.empty(self.a.shape)
        to_shared = np.einsum("...ijn,...jn->...in", shared, of_shared)
        of_local = self.a[..., pattern.local[0] : pattern.local[-1] + 1, :]
        for i, row in enumerate(pattern.local):
            within = local[..., i, :, :].take(pattern.group, -1)
            between = mixed[..., i, :].take(pattern.cell_of, -1)
            found[..., row, :] = np.einsum("...jn,...jn->...n", within, of_local)
            found[..., row, :] += np.einsum("...jn,...jn->...n", between, of_shared)
            to_shared += between * self.a[..., row, None, :]
        found[..., pattern.shared, :] = to_shared
        return found

    @functools.cached_property
    def _selected(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Work out the inverse of H wherever H itself is not zero."""
        pattern, root = self.pattern, self._local_root
        stacks = [flattened(_square(each), 3) for each in self._roots]
        shared = stacks[0] if len(stacks) == 1 else np.concatenate(stacks, -1)
        products = self._coupling.product(shared)
        by_cell = products[..., None, :] * self._values[..., None, :, :]
        inner = totals(pattern.cells[0], by_cell, pattern.groups)
        inner += np.eye(len(pattern.local))[..., None]
        half = np.einsum("...ijg,...jkg->...ikg", inner, root)
        local = np.einsum("...jig,...jkg->...ikg", root, half)
        mixed = -np.einsum("...jic,...jc->...ic", self._cell_roots, products)
        return local, mixed, shared.take(pattern.entry_of, -1)

    def _placed(self, local: np.ndarray, shared: np.ndarray) -> np.ndarray:
        shared = self._by_block([each.mT for each in self._roots], shared)
        local = self._by_group("...jig,...jg->...ig", local - self._coupling.times(shared))
        return np.concatenate([local, shared], -1)

    def _by_group(self, product: str, local: np.ndarray) -> np.ndarray:
        by_effect = local.reshape(*local.shape[:-1], len(self.pattern.local), self.pattern.groups)
        return flattened(np.einsum(product, self._local_root, by_effect))

    def _by_block(self, stacks: list[np.ndarray], shared: np.ndarray) -> np.ndarray:
        found = np.empty(shared.shape)
        for members, matrices in zip(self.pattern.blocks, stacks, strict=True):
            found[..., members] = _times(matrices, shared.take(members, -1))
        return found


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    if vectors.ndim < matrices.ndim:
        return np.matvec(matrices, vectors)
    return np.moveaxis(np.moveaxis(vectors, 0, -2) @ matrices.mT, -2, 0)


def _by_panels(fill: Callable[[int, int], None], size: int) -> None:
    ends = np.linspace(0, size, size // _PANEL + 1, dtype=int)
    run = in_parallel if len(ends) > _MIN_PANELS_FOR_THREADS else map
    list(run(lambda panel: fill(*panel), list(itertools.pairwise(ends))))


def _triangle_times(triangle: np.ndarray, right: np.ndarray, *, is_lower: bool) -> np.ndarray:
    if (size := triangle.shape[-1]) < 2 * _PANEL:
        return triangle @ right
    found = np.empty(right.shape)

    def fill(first: int, end: int) -> None:
        used = slice(end) if is_lower else slice(first, size)
        np.matmul(triangle[..., first:end, used], right[..., used, :], found[..., first:end, :])

    _by_panels(fill, size)
    return found


def _square(root: np.ndarray) -> np.ndarray:
    """Return root' root, for a lower triangle."""
    if (size := root.shape[-1]) < 2 * _PANEL:
        return root.mT @ root
    found = np.empty(root.shape)

    def fill(first: int, end: int) -> None:
        rows = found[..., first:end, :end]
        np.matmul(root[..., first:, first:end].mT, root[..., first:, :end], rows)
        found[..., :first, first:end] = rows[..., :first].mT

    _by_panels(fill, size)
    return found


def inverse_root(matrices: np.ndarray) -> np.ndarray:
    """Invert the Cholesky factors of a stack of matrices, by halves.

    Products are faster than LAPACK's triangular inverse, and let other threads run.
    """
    root = np.zeros_like(matrices)
    _fill_inverse_root(root, matrices)
    return root


def _fill_inverse_root(root: np.ndarray, matrices: np.ndarray) -> None:
    size = matrices.shape[-1]
    if size == 1:
        if not (matrices > 0).all():
            raise np.linalg.LinAlgError("Matrix is not positive definite")
        root[...] = 1 / np.sqrt(matrices)
    elif size <= _SMALLEST_HALVED and not (size <= _TINY and matrices.size > _MANY * size**2):
        root[...] = np.linalg.inv(np.linalg.cholesky(matrices))
    else:
        half = size // 2
        first, second = root[..., :half, :half], root[..., half:, half:]
        _fill_inverse_root(first, matrices[..., :half, :half])
        right = _triangle_times(first, matrices[..., :half, half:], is_lower=True)
        _fill_inverse_root(second, matrices[..., half:, half:] - right.mT @ right)
        below = _triangle_times(first.mT, right, is_lower=False).mT
        np.negative(_triangle_times(second, below, is_lower=True), root[..., half:, :half])
