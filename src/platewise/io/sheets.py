"""The table on a sheet of text cells: below its titles, and above its totals and footnotes.

A `formula` of None stands for a model of every column, whose table needs no header.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

import pyarrow as pa

from platewise.errors import DataError
from platewise.io import numerals, totals
from platewise.io.numerals import is_number, is_value, is_word
from platewise.io.totals import Row

MARGIN = 100
"""The number of rows at each end of a sheet that may be something other than the table."""

_NOTE = re.compile(r"[*†‡]|(notes?|sources?)$|.*\w: ", re.IGNORECASE)


class Source(NamedTuple):
    """The wanted columns of a table.

    Attributes:
        names: The names of all its columns, wanted or not.
        columns: The wanted ones.
        num_rows: Its number of rows.
        untyped: Whether every cell is the text of a file, so that its type is ours to decide.
        continental: Whether the file is in a style that groups thousands with points.
        stored_as_numbers: The columns of text that a workbook held as numbers, with no spelling.
        unnamed: The place of a file's column, other than the first, that has cells but no name.
        notes: What the reading assumed or left out.
        row_numbers: If these are only some of a table's rows, their numbers there, from 0.
        index: That of a pandas frame, or of a dictionary's Series, for results by row.
    """

    names: list[str]
    columns: dict[str, pa.Array]
    num_rows: int
    untyped: bool
    continental: bool = False
    stored_as_numbers: frozenset[str] = frozenset()
    unnamed: int | None = None
    notes: tuple[str, ...] = ()
    row_numbers: Any = None
    index: Any = None

    def number(self, rows: Any) -> Any:
        """Return the numbers, from 0, that some rows have in the whole table."""
        return rows if self.row_numbers is None else self.row_numbers[rows]


class Header(NamedTuple):
    """The names of a sheet's columns, the places of the wanted ones, and its first row of data."""

    names: list[str]
    wanted: list[int]
    start: int


def is_wanted(name: str, formula: str | None) -> bool:
    return formula is None or name in formula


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
    names, start = [_name(cell, formula) for cell in opening[index]], index + 1
    if formula is None and _is_data(names):
        names, start = list(map(str, range(len(names)))), index
    return Header(names, [j for j, name in enumerate(names) if is_wanted(name, formula)], start)


def margin(filled: Iterable[bool]) -> int:
    """Count the rows, from one end of a sheet, among which `MARGIN` are not empty."""
    return sum(1 for _ in itertools.takewhile(MARGIN.__ge__, itertools.accumulate(filled)))


def footnotes(closing: list[Row], head: Header, formula: str | None) -> int:
    """Count the notes and the empty rows that end the last rows of a table."""
    width = _filled(head.names)
    end = num_rows = len(closing)
    while end and _filled(closing[end - 1]) < width and not any(map(is_number, closing[end - 1])):
        end -= 1
    above = itertools.zip_longest(*closing[:end], fillvalue="")
    numeric = [sum(map(is_number, cells)) > 0.7 * _filled(cells) for cells in above]
    # Where gaps are written as empty cells, a row of them is an example with nothing observed.
    has_gaps = formula is None and any(0 < _filled(row) < width for row in closing[:end])
    has_gaps |= len(head.names) == 1
    for index, row in enumerate(closing[end:], end):
        follows_gap = index > 0 and not any(closing[index - 1])
        if any(row) and _is_note(row, width, numeric, follows_gap=follows_gap):
            closing, has_gaps = closing[:index], False
            break
    kept = len(closing)
    while kept and not any(closing[kept - 1]):
        if has_gaps and len(closing[kept - 1]) >= width:
            break
        kept -= 1
    return num_rows - kept


def _is_note(row: Row, width: int, numeric: list[bool], *, follows_gap: bool) -> bool:
    """Tell a note from a row with gaps, such as a new group's id, which may be any word."""
    displaces_number = any(itertools.compress(row, numeric))
    if len(row) < width:
        return displaces_number or (len(row) == 1 and not row[0].isalnum())
    text = "".join(row)
    if _filled(row) > 1:
        return False
    if _NOTE.match(text):
        return displaces_number or follows_gap
    return displaces_number and len(text.split()) > 2


def source(
    head: Header,
    columns: list[pa.Array],
    num_rows: int,
    ends: tuple[list[Row], list[Row]],
    notes: list[Row],
) -> Source:
    """Name the wanted columns, and leave out any totals. `ends` are their first and last rows."""
    opening, closing = ends
    count = totals.count(columns, num_rows, opening, closing)
    left_out = list(filter(any, [*closing[len(closing) - count :], *notes]))
    wanted = {j: x[: num_rows - count] for j, x in zip(head.wanted, columns, strict=True)}
    named = {head.names[j]: x for j, x in wanted.items() if head.names[j]}
    unnamed = (j for j, x in wanted.items() if j and not head.names[j] and x.null_count < len(x))
    remarks = ()
    if left_out:
        first = max(left_out[0], key=lambda cell: (is_word(cell), bool(cell)))[:40]
        remarks = (f"The rows from {first!r} on are totals or footnotes, and were left out.",)
    return Source(
        head.names, named, num_rows - count, True, unnamed=next(unnamed, None), notes=remarks
    )


def _filled(row: Iterable[str]) -> int:
    return sum(map(bool, row))


def _name(cell: str, formula: str | None) -> str:
    """Spell a name as it is typed: with composed accents and plain spaces, on one line."""
    return (
        cell if is_wanted(cell, formula) else " ".join(unicodedata.normalize("NFC", cell).split())
    )


def _mentions(row: Row, formula: str) -> int:
    def is_mentioned(name: str) -> bool:
        if is_number(name):
            return f"`{name}`" in formula
        return re.search(rf"(?<![\w.'\"]){re.escape(name)}(?![\w.('\"])", formula) is not None

    names = {_name(cell, formula) for cell in row}
    return sum(is_mentioned(name) for name in names if name and name in formula)


def _below_titles(opening: list[Row]) -> int:
    """Find the fullest row above the first that is plainly data, or else that one."""
    filled = list(map(_filled, opening))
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
