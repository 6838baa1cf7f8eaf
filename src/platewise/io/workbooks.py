"""Excel and OpenDocument workbooks, which calamine reads, as the text that CSV would hold."""

import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import python_calamine as calamine

from platewise.errors import DataError, FileError, listed
from platewise.io import numerals, sheets
from platewise.io.sheets import MARGIN, Row, Source

# A spreadsheet keeps 15 digits of a number.
_LARGEST_EXACT = 1e15


def read(path: Path, formula: str | None) -> Source:
    """Read the wanted columns of the one visible sheet that holds the table."""
    try:
        with path.open("rb") as file, calamine.load_workbook(file) as book:
            merges = path.suffix.lower() != ".ods"
            visible = [
                book.get_sheet_by_name(each.name, load_merged_cells=merges)
                for each in book.sheets_metadata
                if each.typ == calamine.SheetTypeEnum.WorkSheet
                and each.visible == calamine.SheetVisibleEnum.Visible
            ]
            sheet = _chosen(visible, path, formula)
            cells = _cells(sheet, merges)
    except calamine.PasswordError as error:
        raise FileError(f"{str(path)!r} has a password. Save a copy without one.") from error
    except (calamine.CalamineError, OSError) as error:
        raise FileError(f"Cannot read {str(path)!r} as a workbook: {error}") from error

    head = sheets.header(_rows(cells[:MARGIN]), formula)
    cells = cells[head.start :]
    closing = _rows(cells[-MARGIN:])
    end = len(closing) - sheets.footnotes(closing, head, formula)
    cells = cells[: len(cells) - len(closing) + end]
    filled = [row for row in cells if any(map(_text, row))]
    # Where a deep model's gaps are empty cells, a row of them is an example with nothing observed.
    named = [j for j in head.wanted if head.names[j]]
    if formula is not None or all(row[j] != "" for row in filled for j in named):
        cells = filled
    columns = [
        pa.array([None if (x := _text(row[j])) in ("", "NA") else x for row in cells], pa.string())
        for j in head.wanted
    ]
    result = sheets.source(head, columns, len(cells), closing[:end], closing[end:])
    values = {head.names[j]: [row[j] for row in cells[: result.num_rows]] for j in named}
    numeric = {name for name, each in values.items() if all(map(_is_number_or_gap, each))}
    written = [cell for name in values.keys() - numeric for cell in values[name]]
    notes = [f"The data are the sheet {sheet.name!r}."] * (sum(bool(x.height) for x in visible) > 1)
    return result._replace(
        continental=_is_continental(written),
        stored_as_numbers=frozenset(numeric),
        notes=(*notes, *result.notes),
    )


def _is_continental(cells: list[Any]) -> bool:
    """Tell whether text has decimal commas, with no stored fraction among it to gain a point."""
    has_commas = any(isinstance(cell, str) and numerals.has_decimal_comma(cell) for cell in cells)
    return has_commas and not any(isinstance(cell, float) and cell % 1 for cell in cells)


def _chosen(
    visible: list[calamine.CalamineSheet], path: Path, formula: str | None
) -> calamine.CalamineSheet:
    openings = [(x, _rows(x.to_python(nrows=MARGIN, preserve_errors=True))) for x in visible]
    scores = [(x, sheets.relevance(rows, formula)) for x, rows in openings if any(map(any, rows))]
    if not scores:
        raise DataError(f"{str(path)!r} is empty.")
    best = max(score for _, score in scores)
    # A sheet of rows to predict lacks the response, so a rival need not have every name. A sheet
    # of notes may hold a number or two.
    least = best / 2 if formula is not None else min(best / 2, 3)
    rivals = [sheet for sheet, score in scores if score > least or not best]
    if len(rivals) > 1:
        raise DataError(
            f"In {str(path)!r}, the table could be any of the sheets "
            f"{listed(each.name for each in rivals)}. Hide or delete the others."
        )
    return rivals[0]


def _cells(sheet: calamine.CalamineSheet, merges: bool) -> list[list[Any]]:
    """Return a sheet's values. One that is merged over several rows belongs to each of them."""
    cells: list[list[Any]] = sheet.to_python(preserve_errors=True)
    top, left = sheet.start or (0, 0)
    for (first, column), (last, _) in sheet.merged_cell_ranges if merges else []:
        if 0 <= first - top < len(cells) and 0 <= column - left < sheet.width:
            for row in cells[first - top + 1 : last - top + 1]:
                row[column - left] = cells[first - top][column - left]
    return cells


def _rows(cells: list[list[Any]]) -> list[Row]:
    return [list(map(_text, row)) for row in cells]


def _text(cell: Any) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0") if abs(cell) < _LARGEST_EXACT else f"{cell:.16E}"
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, datetime.timedelta):
        return str(cell).replace(" days, ", " ").replace(" day, ", " ")
    return cell.value if isinstance(cell, calamine.CellError) else str(cell).strip()


def _is_number_or_gap(cell: Any) -> bool:
    return type(cell) in (int, float) or _text(cell) in ("", "NA", "#N/A")
