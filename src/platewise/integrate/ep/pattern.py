"""Where the rows' terms fall in the precision H = I + A' T A of all the effects u.

The factor with the most effects is *local*: its part of H is block diagonal, and is eliminated.
The Schur complement that remains for the *shared* effects is dense under crossing. Under nesting it
falls apart into a block for each outermost group.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from platewise.errors import ModelError
from platewise.integrate.ep import indexing
from platewise.model.latent_gaussian import Factor

MAX_COUPLED = 6000
_NUMBERS_AT_ONCE = 2**17
_MAX_DENSE_COUPLING = 2**24


class Cliques(NamedTuple):
    """Some local groups that each touch the same number of shared effects.

    Attributes:
        cells: Their cells, as (group, cell).
        starts, columns: These add up to the entry of each pair of a group's shared effects.
    """

    cells: np.ndarray
    starts: np.ndarray
    columns: np.ndarray


class Pattern:
    """The layout of H. The local effects come first in u.

    Attributes:
        spans: For each factor, its rows of A, which has a column for each row of data.
        places: For each factor, its part of u, which holds one effect of all levels at a time.
        index: For each entry of A, the effect that it multiplies.
        cells: The pairs of a local group and a shared effect that occur in some row.
        coupled: The same for each local effect, as rows and columns of the part of H between them.
        blocks: The shared effects of each block of the Schur complement, stacked by size. Its
            *entries* are those of all these blocks in turn.
        cliques: The local groups, or None if the coupling is best dense. There is then one block.
    """

    def __init__(self, factors: Sequence[Factor]) -> None:
        widths = [len(each.columns) for each in factors]
        self.counts = [int(each.level.max()) + 1 for each in factors]
        sizes = np.multiply(widths, self.counts)
        order = np.argsort(-sizes, kind="stable")
        ends = np.cumsum(sizes[order])[np.argsort(order)]
        self.places = [slice(end - size, end) for end, size in zip(ends, sizes, strict=True)]
        self.spans = [range(e - w, e) for e, w in zip(np.cumsum(widths), widths, strict=True)]
        self.index: np.ndarray = np.array(
            [
                place.start + effect * count + factor.level
                for factor, place, count in zip(factors, self.places, self.counts, strict=True)
                for effect in range(len(factor.columns))
            ],
            np.intp,
        )
        self.order = order.tolist()
        self.local = list(self.spans[order[0]])
        self.group, self.groups = self.index[self.local[0]], self.counts[order[0]]
        self.shared = [row for row in range(sum(widths)) if row not in self.local]
        # An idle shared effect saves a lone factor from being a special case.
        self.num_local, self.num_shared = int(sizes.max()), max(int(sizes.sum() - sizes.max()), 1)
        self.size = self.num_local + self.num_shared

        columns, width = self.index[self.shared] - self.num_local, len(self.local)
        keys, numbers = np.unique(self.group * self.num_shared + columns, return_inverse=True)
        self.cells, self.cell_of = np.divmod(keys, self.num_shared), numbers.reshape(columns.shape)
        rows = self.groups * np.arange(width)[:, None] + self.cells[0]
        self.coupled = rows.ravel(), np.tile(self.cells[1], width)
        lengths, block = np.bincount(self.cells[0], minlength=self.groups), self._block_of_each()
        is_dense = self._is_best_dense(lengths, np.bincount(block))
        self.blocks = _stacked(0 * block if is_dense else block)
        start, column = _entries(self.blocks, self.num_shared)
        self.num_entries = sum(each.size * each.shape[1] for each in self.blocks)
        self.entry_of, self.diagonal = start[columns][:, None] + column[columns], start + column
        by_cell = start[self.cells[1]], column[self.cells[1]]
        self.cliques = None if is_dense else _cliques(lengths, *by_cell)

    def cost(self, num_rows: int) -> float:
        """Return the work of one factorisation, as a number of rows."""
        return num_rows + self.num_shared**2 / 10

    @property
    def batch_size(self) -> int:
        """How many factorisations at a time stay in the processor's cache."""
        coupling = self.num_local * self.num_shared if self.cliques is None else 0
        return max(_NUMBERS_AT_ONCE // (self.index.size + self.num_entries + coupling), 1)

    def spread(self, a: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Return A u."""
        found = a[..., 0, :] * u.take(self.index[0], -1)
        for row in range(1, len(self.index)):
            found += a[..., row, :] * u.take(self.index[row], -1)
        return found

    def gather(self, a: np.ndarray, by_row: np.ndarray) -> np.ndarray:
        """Return A' times one number for each row."""
        found = indexing.totals(self.index[0], a[..., 0, :] * by_row, self.size)
        for row in range(1, len(self.index)):
            indexing.add_at(found, self.index[row], a[..., row, :] * by_row)
        return found

    def _block_of_each(self) -> np.ndarray:
        group, column = self.cells
        neighbours = np.flatnonzero(group[1:] == group[:-1])
        block = indexing.components(column[neighbours], column[neighbours + 1], self.num_shared)
        if (largest := np.bincount(block).max()) > MAX_COUPLED:
            raise ModelError(
                f"Apart from the largest factor's, {largest:,} effects are tied together by "
                f"the rows, and the limit is {MAX_COUPLED:,}. Merge or drop some levels."
            )
        return block

    def _is_best_dense(self, lengths: np.ndarray, sizes: np.ndarray) -> bool:
        """Compare rough times, in nanoseconds."""

        def inversion(size: np.ndarray | int) -> float:
            return float(np.sum(size**2 * (15 + size / 15)))

        size, coupling = self.num_shared, self.num_local * self.num_shared
        calls = np.count_nonzero(np.bincount(lengths)) + np.count_nonzero(np.bincount(sizes))
        by_pairs = (8 + 2 * len(self.local)) * (lengths @ lengths) + 2000 * calls + inversion(sizes)
        fits = size <= MAX_COUPLED and coupling <= _MAX_DENSE_COUPLING
        return fits and coupling * (3 + size / 15) + inversion(size) < by_pairs


def _stacked(block: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(block, kind="stable")
    sizes = np.bincount(block)[block[order]]
    return [order[sizes == size].reshape(-1, size) for size in np.flatnonzero(np.bincount(sizes))]


def _entries(blocks: list[np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first entry in each effect's row, and its column within its block."""
    (start, column), first = np.empty((2, count), np.intp), 0
    for members in blocks:
        size = members.shape[1]
        start[members.ravel()] = first + size * np.arange(members.size)
        column[members], first = np.arange(size), first + size * members.size
    return start, column


def _cliques(lengths: np.ndarray, start: np.ndarray, column: np.ndarray) -> list[Cliques]:
    firsts, found = np.cumsum(lengths) - lengths, []
    for length in np.flatnonzero(np.bincount(lengths)[1:]) + 1:
        every = firsts[lengths == length, None] + np.arange(length)
        stride = max(_NUMBERS_AT_ONCE // length**2, 1)
        for cells in np.split(every, range(stride, len(every), stride)):
            starts, columns = start[cells][:, :, None], column[cells][:, None]
            found.append(Cliques(cells=cells, starts=starts, columns=columns))
    return found
