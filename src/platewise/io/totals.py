"""Rows of totals and means at either end of a table, which must not be fitted as data."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from platewise.errors import DataError
from platewise.io import numerals
from platewise.io.numerals import is_number, is_word

Row = list[str]

_NAMES = (
    r"(grand |overall )?(total[es]?|totaal|totalt|sum|summe|somme|suma|summa|gesamt\w*|razem|mean"
    r"|average|avg|median|mittelwert|moyenne|promedio|итого|всего|合計|合计|总计|합계)"
)
_PLAINLY = re.compile(rf"{_NAMES}\W*", re.IGNORECASE)
# These may well name a group, so only their numbers can show them to be summaries.
_PERHAPS = re.compile(rf"({_NAMES}|media)\b.{{0,20}}", re.IGNORECASE)
_ALL = re.compile(r"(all|overall)\b.{0,20}", re.IGNORECASE)
_COUNT = re.compile(r"(n|count)\W*", re.IGNORECASE)
_SPREAD = re.compile(
    r"(s\.?[de]|sem|st(an)?d\w*|var\w*|min\w*|max\w*|range)\b.{0,20}", re.IGNORECASE
)
_MOST_SUMMARIES = 8
_SHEET_ROWS = 2**20


def count(columns: list[pa.Array], num_rows: int, opening: list[Row], closing: list[Row]) -> int:
    """Count the last rows, from one that is called a total or a mean and that adds up.

    `opening` and `closing` are the first and last rows of the columns, with all their cells.
    """
    end = _end(columns, num_rows, closing)
    opening = opening[:end]
    if end > 2 and opening and _is_one_off(opening[0], opening, columns):
        label = _label(opening[0])
        found = list(_others_and_cell([x[:end] for x in columns], 0))
        # The first rows of a small grid, such as 2, 1, 3, agree with a mean by chance.
        agrees = end > _MOST_SUMMARIES and _agrees(label, found, opening)
        if agrees or (_PLAINLY.fullmatch(label) and _repeats(label, opening)):
            raise _doubt(0, label)
    return num_rows - end


def _end(columns: list[pa.Array], num_rows: int, closing: list[Row]) -> int:
    closing = closing[max(len(closing) - num_rows, 0) :]
    filled = [(j, row) for j, row in enumerate(closing, num_rows - len(closing)) if any(row)]
    last = filled[-_MOST_SUMMARIES:]
    for place, (end, row) in enumerate(last, 1):
        if end < 2 or not _is_one_off(row, closing, columns):
            continue
        label, found = _label(row), list(_others_and_cell([x[: end + 1] for x in columns], end))
        below = [each for _, each in last[place:] if any(map(is_number, each))]
        is_last = all(_may_summarise(_label(x)) or _SPREAD.fullmatch(_label(x)) for x in below)
        if _agrees(label, found, closing):
            if not is_last:
                raise _doubt(end, label)
            return max((j + 1 for j, _ in filled if j < end), default=end)
        if _PERHAPS.fullmatch(label) and any(_is_rounding(y, x.sum() / 2) for x, y in found):
            raise DataError(f"The table ends in {label!r} and has subtotals. Remove those rows.")
        has_numbers = any(map(is_number, row))
        if is_last and has_numbers and _PLAINLY.fullmatch(label) and _repeats(label, closing):
            raise _doubt(end, label)
    if _MOST_SUMMARIES < num_rows <= _SHEET_ROWS and _are_sums(columns, num_rows - 1):
        raise DataError(
            f"Row {num_rows}, the last, is the sum of the rows above it. Remove it, or move it up "
            "if it is data."
        )
    return num_rows


def _doubt(row: int, label: str) -> DataError:
    return DataError(
        f"Row {row + 1} is called {label!r}, and may summarise the other rows. Remove it or, if it "
        "is data, move it to the middle of the table."
    )


def _label(row: Row) -> str:
    return next(filter(is_word, row), "")


def _may_summarise(label: str) -> bool:
    return any(each.fullmatch(label) for each in (_PERHAPS, _ALL, _COUNT))


def _is_one_off(row: Row, rows: list[Row], columns: list[pa.Array]) -> bool:
    """Tell whether a row has a summary's name, and no other row has it."""
    label = _label(row)
    if not _may_summarise(label) or sum(label in each for each in rows) > 1:
        return False
    return all(numerals.pc.equal(x, label).true_count < 2 for x in columns)


def _repeats(label: str, rows: list[Row]) -> bool:
    """Tell whether the other labels in a label's column have several rows each."""
    place = next(row.index(label) for row in rows if label in row)
    others = [row[place] for row in rows if len(row) > place and row[place] not in ("", label)]
    return 0 < len(set(others)) <= 0.75 * len(others)


def _agrees(label: str, found: list[tuple[np.ndarray, str]], rows: list[Row]) -> bool:
    """Tell whether a row's cells are what its label says of the other rows."""
    if not found:
        return False
    if _COUNT.fullmatch(label):
        return _repeats(label, rows) and all(cell == str(len(x)) for x, cell in found)
    if _ALL.fullmatch(label) and len(found[0][0]) < _MOST_SUMMARIES:
        return False
    centre = np.median if label.lower().startswith("median") else np.mean
    # One column can be near its mean by chance, but hardly near its sum.
    is_centre = all(_is_rounding(cell, float(centre(x))) for x, cell in found)
    return is_centre or any(_is_rounding(cell, x.sum()) for x, cell in found)


def _are_sums(columns: list[pa.Array], row: int) -> bool:
    count = 0
    for above, cell in _others_and_cell(columns, row):
        if not _is_rounding(cell, above.sum()):
            return False
        # In sparse counts, a cell often equals the sum of the one or two above it.
        count += int(np.count_nonzero(above) > 3)
    return count > 1


def _others_and_cell(columns: list[pa.Array], row: int) -> Iterable[tuple[np.ndarray, str]]:
    """Yield each numeric column's values in the other rows, and its cell unless that is 0."""
    for text in columns:
        if is_number(text[row].as_py() or ""):
            if (values := numerals.plain(text)) is None:
                text = numerals.ungrouped(text, continental=True)
                text = numerals.pc.replace_substring(text, ",", ".")
                values = numerals.plain(text)
            if values is not None and values[row] and np.isfinite(values[row]):
                others = np.delete(values, row)
                if np.isfinite(others).any():
                    yield others[np.isfinite(others)], text[row].as_py()


def _is_rounding(shown: str, exact: float) -> bool:
    decimals = shown.partition(".")[2]
    slack = 0.5 * 10.0 ** -len(decimals) if decimals.isdigit() else 0
    return abs(float(shown) - exact) <= max(1e-3 * abs(exact), slack)
