"""The groups of a grouping factor, and the matching of new rows to them."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
lazy from jaxtyping import Float, Int

from platewise.errors import DataError
from platewise.io.tables.labels import Known, compact
from platewise.io.tables.table import Labels, Table
from platewise.mixed.formula import spellings

type Levels = Int[np.ndarray, " rows"]


@dataclasses.dataclass(frozen=True)
class Grouping:
    """The known groups. Group i has level `codes[i, j]` of grouping column j."""

    columns: tuple[str, ...]
    levels: list[np.ndarray]
    numeric: list[bool]
    codes: np.ndarray

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def name(self) -> str:
        return ":".join(self.columns)

    def labels(self) -> list[np.ndarray]:
        """Return each grouping column's label for every group."""
        return [each.astype(object)[self.codes[:, j]] for j, each in enumerate(self.levels)]

    def find(self, table: Table) -> np.ndarray:
        """Return each row's group, or -1 if it is not known."""
        return self.match([table.labels(name) for name in self.columns])

    def match(self, new: list[Labels]) -> np.ndarray:
        """Do the same, given the rows' labels in each column."""
        known, groups = self._indexes
        found = list(map(_level_of_each_row, self.columns, known, new, strict=True))
        return groups.get_indexer(pd.MultiIndex.from_arrays(found))

    @functools.cached_property
    def _indexes(self) -> tuple[list[Known], pd.MultiIndex]:
        known = list(map(Known, map(np.ndarray.tolist, self.levels), self.numeric, strict=False))
        return known, pd.MultiIndex.from_arrays(list(self.codes.T))

    @staticmethod
    def joined(columns: tuple[str, ...], pieces: list[Sequence[Any]]) -> Grouping:
        """Put the levels, `numeric` and codes of some pieces' groups one after another."""
        levels, codes = [], []
        for j in range(len(columns)):
            starts = itertools.accumulate((len(piece[0][j]) for piece in pieces), initial=0)
            code = np.concatenate([x[2][:, j] + at for x, at in zip(pieces, starts, strict=False)])
            every = np.concatenate([compact(piece[0][j]) for piece in pieces])
            if len(columns) > 1 < len(pieces):
                distinct, places = np.unique(every.astype(object), return_inverse=True)
                every, code = compact(distinct), places[code]
            levels.append(every)
            codes.append(code)
        numeric, codes = pieces[0][1], np.column_stack(codes)
        return Grouping(columns=columns, levels=levels, numeric=numeric, codes=codes)


def _level_of_each_row(column: str, known: Known, new: Labels) -> np.ndarray:
    """Refuse a label that would count as a new group only because of how it is spelt."""
    found = known.match(new._replace(codes=np.arange(len(new.levels))))
    unseen = list(itertools.compress(new.levels, found < 0))
    pair = unseen and spellings.respelt(unseen, known.labels)
    # Ids that the fit kept apart by their spelling may well be told apart by it here too.
    if pair and (found.max() < 0 or not spellings.lookalikes(known.labels)):
        raise DataError(
            f"Column {column!r} has {pair[0]!r}, which looks like the fit's {pair[1]!r}. Spell the "
            "ids as they were fitted or, if these groups are new, set groups to 'new'."
        )
    return found[new.codes]


def groups_in(columns: tuple[str, ...], table: Table) -> tuple[Grouping, np.ndarray]:
    """Number the groups in the order of their labels, so that the rows' order is irrelevant."""
    return groups_of(columns, [table.labels(name) for name in columns])


def groups_of(columns: tuple[str, ...], found: list[Labels]) -> tuple[Grouping, np.ndarray]:
    """Do the same, given the rows' labels in each column."""
    group = functools.reduce(cells, [each.codes for each in found])
    member = members(group)
    codes = np.column_stack([each.codes[member] for each in found]).astype(np.int64)
    levels, numeric = [compact(each.levels) for each in found], [each.numeric for each in found]
    return Grouping(columns=columns, levels=levels, numeric=numeric, codes=codes), group


def cells(first: Levels, second: Levels) -> Levels:
    """Number the pairs of levels that occur."""
    return np.unique(first.astype(np.int64) * (second.max() + 1) + second, return_inverse=True)[1]


def members(level: Levels) -> Int[np.ndarray, " levels"]:
    """Return one row of each level."""
    found = np.zeros(level.max() + 1, np.intp)
    found[level] = np.arange(len(level))
    return found


def is_constant_within(level: Levels, values: np.ndarray) -> bool:
    """Tell whether each level's rows share a value. If those are levels too, they enclose it."""
    return np.array_equal(values[members(level)][level], values)


def crossproducts(
    level: Levels, left: Float[np.ndarray, "rows left"], right: Float[np.ndarray, "rows right"]
) -> Float[np.ndarray, "levels left right"]:
    """Return left' right over the rows of each level."""
    level, count = level.astype(np.intp, copy=False), level.max() + 1
    sums, columns = np.empty((count, left.shape[1], right.shape[1])), np.ascontiguousarray(right.T)
    for i, j in np.ndindex(sums.shape[1:]):
        sums[:, i, j] = np.bincount(level, left[:, i] * columns[j])
    return sums
