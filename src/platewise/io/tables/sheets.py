"""The table on a sheet of text cells: its header, and its names as a formula spells them.

A `formula` of None stands for a model of every column, whose table needs no header.
"""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
lazy import pandas as pd

from platewise.errors import DataError
from platewise.io.tables import numerals, totals
from platewise.io.tables.numerals import is_number, is_value, is_word
from platewise.io.tables.totals import Row

MARGIN = 100
"""The number of rows at each end of a sheet that are looked at whole."""


class Source(NamedTuple):
    """The wanted columns of a table.

    Attributes:
        names: The names of all its columns, wanted or not.
        written: The columns that are the text of a file, so that their type is ours to decide.
        decimal: The decimal mark that the file's style implies, if it implies one.
        stored_as_numbers: The columns of text that a workbook held as numbers, with no spelling.
        unordered: The categorical columns whose file has lost the order of their levels.
        assigned: The columns that were set for a question, in which a date is already days.
        notes: What the reading assumed.
        row_numbers: If these are only some of a table's rows, their numbers there, from 0.
        index: That of a pandas frame, or of a dictionary's Series, for results by row.
        parsed: The written columns that reading has already found to be plain numbers.
    """

    names: list[str]
    columns: dict[str, pa.Array]
    num_rows: int
    written: frozenset[str] = frozenset()
    decimal: Literal[".", ","] | None = "."
    stored_as_numbers: frozenset[str] = frozenset()
    unordered: frozenset[str] = frozenset()
    assigned: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()
    row_numbers: np.ndarray | None = None
    index: pd.Index | None = None  # pyright: ignore[reportIncompatibleMethodOverride]
    parsed: Mapping[str, np.ndarray] = frozendict()

    def number(self, rows: Any) -> Any:
        """Return the numbers, from 0, that some rows have in the whole table."""
        return rows if self.row_numbers is None else self.row_numbers[rows]


class Header(NamedTuple):
    """The names of a table's columns, the places of the wanted ones, and its first row of data."""

    names: list[str]
    wanted: list[int]
    start: int = 0

    @staticmethod
    def of(cells: Row, formula: str | None, start: int = 0) -> Header:
        """Spell names as the formula does. Their case gives way where only one can be meant."""
        if formula is None:
            return Header(cells, list(range(len(cells))), start)
        names = [cell if cell in formula else _typed(cell) for cell in cells]
        counts = Counter(name.lower() for name in names)
        for place, name in enumerate(names):
            spellings = _spellings(name, formula)
            # Unless a column is spelt just so, pi is the number.
            if counts[name.lower()] == 1 == len(spellings) and spellings != {"pi"}:
                [names[place]] = spellings
        return Header(names, [j for j, x in enumerate(names) if x and x in formula], start)


def relevance(opening: list[Row], formula: str | None) -> int:
    """Count the formula's names in the row that has most or, with no formula, the numbers."""
    if formula is None:
        return sum(is_value(cell) for row in opening for cell in row)
    return max((_mentions(row, formula) for row in opening), default=0)


def header(opening: list[Row], formula: str | None) -> Header:
    """Find the header among a sheet's first rows, of which some must have a cell."""
    if formula is not None and relevance(opening, formula):
        index = max(range(len(opening)), key=lambda j: _mentions(opening[j], formula))
    else:
        index = _below_titles(opening)
    cells = opening[index] if formula else list(map(_typed, opening[index]))
    if formula is None and _is_data(cells):
        return Header.of(list(map(str, range(len(cells)))), formula, index)
    return Header.of(cells, formula, index + 1)


def source(
    head: Header, columns: list[pa.Array], num_rows: int, opening: list[Row], closing: list[Row]
) -> Source:
    """Name the wanted columns, whose first and last rows are also given with all their cells."""
    plain = list(map(numerals.plain, columns))
    totals.refuse_suspect_row(columns, plain, num_rows, len(head.names), opening, closing)
    wanted = dict(zip(head.wanted, columns, strict=True))
    named = {head.names[j]: x for j, x in wanted.items() if head.names[j]}
    # Only the first column, a saved index, may have cells and no name.
    for j in (j for j, x in wanted.items() if j and not head.names[j] and x.null_count < len(x)):
        raise DataError(f"Column {j + 1} of the data has no name.")
    parsed = {head.names[j]: x for j, x in zip(head.wanted, plain, strict=True) if x is not None}
    return Source(head.names, named, num_rows=num_rows, written=frozenset(named), parsed=parsed)


def _typed(cell: str) -> str:
    """Spell a name as it is typed: with composed accents and plain spaces, on one line."""
    return " ".join(unicodedata.normalize("NFC", cell).split())


def _spellings(name: str, formula: str) -> set[str]:
    """Find a name in a formula, in any case, where it is not a call or a quoted label."""
    if not name or name.lower() not in formula.lower():
        return set()
    edges = ("(?<=`)", "(?=`)") if is_number(name) else (r"(?<![\w.'\"])", r"(?![\w.('\"])")
    return set(re.findall(re.escape(name).join(edges), formula, re.IGNORECASE))


def _mentions(row: Row, formula: str) -> int:
    return len({x.lower() for x in map(_typed, set(row)) if _spellings(x, formula)})


def _below_titles(opening: list[Row]) -> int:
    """Find the fullest row above the first that is plainly data, or else that one."""
    filled = [sum(map(bool, row)) for row in opening]
    heads = []
    for index, row in enumerate(opening):
        if any(map(is_value, row)) and (filled[index] == max(filled) or not any(map(is_word, row))):
            return max(heads, key=filled.__getitem__, default=index)
        # A saved index has no name, and so leaves the header's first cell empty.
        follows_index = len(row) == 2 and bool(row[1])
        if filled[index] >= min(max(filled), 2) or follows_index:
            heads.append(index)
    return max(heads, key=filled.__getitem__)


def _is_data(cells: Row) -> bool:
    """Tell a first row of numbers from a header, which may be the columns' positions."""
    if any(map(is_word, cells)) or not any(map(is_value, cells)):
        return False
    written = [cell for cell in cells if re.match(numerals.NUMBER, cell)]
    numbers = [float(cell.replace(",", ".")) for cell in written]
    positions = list(map(str, range(len(numbers))))
    if len(numbers) > 2 and positions in (cells, cells[1:]):
        return False
    rising = all(before < after for before, after in itertools.pairwise(numbers))
    whole = len(numbers) == len(cells) - (not cells[0])
    if rising and whole and (len(numbers) > 5 or all(map(str.isdigit, written))):
        raise DataError(
            f"The first row ({', '.join(cells[:3])}, ...) could be a header or data. Give the "
            "columns names that are not numbers."
        )
    return True
