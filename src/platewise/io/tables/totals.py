"""The refusal of a row of totals or a footnote, which must not be fitted as data."""

import itertools
import math
import re

import numpy as np
import pyarrow as pa

from platewise.errors import DataError, excerpt
from platewise.io.tables import numerals

Row = list[str]

_SUMMARY = re.compile(
    r"((.+ )?(sub)?totaa?l[est]?|sum|mean|average|avg|median|overall|summe|somme|gesamt\w*"
    r"|mittelwert|moyenne|promedio|razem|итого|всего|合計|合计|总计|합계)\W*(\(.*\))?",
    re.IGNORECASE,
)
# A sentence is longer than a name such as Saint Vincent and the Grenadines.
_NOTE = re.compile(r"[*†‡#]\D|(notes?|sources?)$|.*\w: |\S+( \S+){5}", re.IGNORECASE)
_LAST_ROWS = 8
# No spreadsheet has more, and it is spreadsheets that add totals.
_SHEET_ROWS = 2**20


def refuse_suspect_row(
    columns: list[pa.Array],
    plain: list[np.ndarray | None],
    num_rows: int,
    width: int,
    opening: list[Row],
    closing: list[Row],
) -> None:
    """Check the first row and the last few. `opening` and `closing` have all their cells.

    `plain` has the `numerals.plain` of each column.
    """
    closing = closing[max(len(closing) - num_rows, 0) :]
    last = [(j, row) for j, row in enumerate(closing, num_rows - len(closing)) if any(row)]
    rows = [*last[-_LAST_ROWS:], *enumerate(opening[: min(num_rows, 1)])]
    numbers = [
        _numbers(text, parsed)
        for text, parsed in zip(columns, plain, strict=True)
        if num_rows <= _SHEET_ROWS
        and any(numerals.is_number(text[j].as_py() or "") for j, _ in rows)
    ]
    for index, row in rows:
        label = next(filter(numerals.is_word, row), "")
        is_one_off = sum(label in each for each in (closing if index else opening)) == 1
        is_named = _is_note(row, label, width) or _SUMMARY.fullmatch(label)
        cells = [(x[index], x[:index] if index else x[1:]) for x in numbers]
        is_sum = any(itertools.starmap(_adds_up, cells))
        filled = [(cell, others) for cell, others in cells if cell != 0]
        is_mean = len(filled) > 1 and all(itertools.starmap(_is_mean, filled))
        if is_sum or is_mean or (is_one_off and is_named and not _recurs(label, columns)):
            raise DataError(
                f"Row {index + 1} ({excerpt(', '.join(filter(None, row)))}) looks like a total, an "
                "average or a note. Remove it or, if it is data, move it to the table's middle."
            )


def _recurs(label: str, columns: list[pa.Array]) -> bool:
    return any(numerals.pc.equal(column, label).true_count > 1 for column in columns)


def _is_note(row: Row, label: str, width: int) -> bool:
    """A note starts its row, and stands alone there or gives the row another width."""
    if not label or label != row[0] or len(row) == 1 == width:
        return False
    is_apart = not any(row[1:]) or len(row) < width or any(row[width:])
    return len(row) == 1 or (is_apart and _NOTE.match(label) is not None)


def _numbers(text: pa.Array, numbers: np.ndarray | None) -> np.ndarray:
    """Read a column as well as it can be, since a total's label may stand among its numbers."""
    if numbers is None:
        text = numerals.pc.replace_substring(numerals.ungrouped(text, continental=True), ",", ".")
        is_number = numerals.pc.match_substring_regex(text, numerals.NUMBER)
        numbers = numerals.plain(numerals.pc.if_else(is_number, text, None))
    assert numbers is not None
    return numbers if (is_finite := np.isfinite(numbers)).all() else np.where(is_finite, numbers, 0)


@np.errstate(over="ignore")
def _adds_up(cell: float, others: np.ndarray) -> bool:
    """Tell whether a cell is the sum or the count of the others."""
    # Among a few values, or sparse or signed ones, a cell often equals the sum by chance.
    stands_out = all(abs(cell) > 2 * np.abs(x).max(initial=0) for x in (others[:256], others))
    return bool(stands_out and np.count_nonzero(others) > 5) and (
        cell == len(others) or math.isclose(cell, others.sum(), rel_tol=1e-3)
    )


@np.errstate(over="ignore", invalid="ignore")
def _is_mean(cell: float, others: np.ndarray) -> bool:
    """Tell whether a cell is the mean of the others, and not a design's centre, which recurs."""
    is_new = len(others) > 20 and cell not in others
    return is_new and abs(cell - others.mean()) < others.std() / 200
