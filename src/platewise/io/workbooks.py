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

Span = tuple[int, int, int]
"""The first row, the last row and the column of a merged cell."""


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
            spans = _spans(sheet) if merges else []
            cells = _cells(sheet, spans)
    except calamine.PasswordError as error:
        raise FileError(f"{str(path)!r} has a password. Save a copy without one.") from error
    except OverflowError as error:
        raise FileError(
            f"In {str(path)!r}, a cell that is formatted as a date or a duration is too large to "
            "be one. Format it as a number."
        ) from error
    except (calamine.CalamineError, OSError) as error:
        raise FileError(f"Cannot read {str(path)!r} as a workbook: {error}") from error

    head = sheets.header(_rows(cells[:MARGIN]), formula)
    named = [j for j in head.wanted if head.names[j]]
    cells = cells[_below_header(cells, head.start, [x for x in spans if x[2] in named]) :]
    closing = _rows(cells[len(cells) - sheets.margin(map(_is_filled, reversed(cells))) :])
    end = len(closing) - sheets.footnotes(closing, head, formula)
    cells = cells[: len(cells) - len(closing) + end]
    closing, footnotes = closing[:end], closing[end:]
    # Where a deep model's gaps are empty cells, a row of them is an example with nothing observed.
    if formula is None and all(row[j] != "" for row in filter(_is_filled, cells) for j in named):
        cells, closing = list(filter(_is_filled, cells)), list(filter(any, closing))
    columns = [
        pa.array([None if (x := _text(row[j])) in ("", "NA") else x for row in cells], pa.string())
        for j in head.wanted
    ]
    result = sheets.source(head, columns, len(cells), (_rows(cells[:MARGIN]), closing), footnotes)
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
    openings = [(sheet, rows) for sheet, rows in openings if any(map(any, rows))]
    if not openings:
        raise DataError(f"{str(path)!r} is empty.")
    scores = [sheets.relevance(rows, formula) for _, rows in openings]
    best = max(scores)
    # A sheet of rows to predict lacks the response, so a rival need not have every name. A sheet
    # of notes may hold a number or two.
    least = best / 2 if formula is not None else min(best / 2, 3)
    right_side = (formula or "").partition("~")[2]
    predictors = [sheets.relevance(rows, right_side) for _, rows in openings]
    rivals = [
        sheet
        for (sheet, _), score, count in zip(openings, scores, predictors, strict=True)
        if score > least or not best or count == max(predictors) > 0
    ]
    if len(rivals) > 1:
        raise DataError(
            f"In {str(path)!r}, the table could be any of the sheets "
            f"{listed(each.name for each in rivals)}. Hide or delete the others."
        )
    return rivals[0]


def _spans(sheet: calamine.CalamineSheet) -> list[Span]:
    top, left = sheet.start or (0, 0)
    return [
        (first - top, last - top, column - left)
        for (first, column), (last, _) in sheet.merged_cell_ranges
        if first >= top and 0 <= column - left < sheet.width
    ]


def _cells(sheet: calamine.CalamineSheet, spans: list[Span]) -> list[list[Any]]:
    """Return a sheet's values. One that is merged over several rows belongs to each of them."""
    cells: list[list[Any]] = sheet.to_python(preserve_errors=True)
    for first, last, column in spans:
        for row in cells[first + 1 : last + 1]:
            row[column] = cells[first][column]
    return cells


def _below_header(cells: list[list[Any]], start: int, spans: list[Span]) -> int:
    """Pass the further rows that the header's names are merged over."""
    end = max((last + 1 for first, last, _ in spans if first < start), default=start)
    while start < min(end, len(cells)) and not any(
        map(numerals.is_value, map(_text, cells[start]))
    ):
        start += 1
    return start


def _is_filled(row: list[Any]) -> bool:
    return any(map(_text, row))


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
