"""Excel and OpenDocument workbooks, which calamine reads, as the text that CSV would hold."""

import io
from typing import Any, Literal

import pyarrow as pa
import python_calamine as calamine

from platewise.errors import DataError, FileError, listed, nearest
from platewise.io import numerals, sheets
from platewise.io.sheets import MARGIN, Row, Source
from platewise.io.table_file import TableFile

# A spreadsheet keeps 15 digits of a number.
_LARGEST_EXACT = 1e15
_MISSING = frozenset(numerals.MISSING)

Span = tuple[int, int, int]
"""The first row, the last row and the column of a merged cell."""


def read(content: bytes, file: TableFile, formula: str | None, *, merges: bool) -> Source:
    """Read the wanted columns of the named sheet, or of the one visible sheet that has them."""
    path = str(file)
    try:
        with calamine.load_workbook(io.BytesIO(content)) as book:
            every = [x for x in book.sheets_metadata if x.typ == calamine.SheetTypeEnum.WorkSheet]
            names = [x.name for x in every if x.visible == calamine.SheetVisibleEnum.Visible]
            if file.sheet is not None:
                names = [x.name for x in every if x.name.lower() == file.sheet.lower()]
                if not names:
                    hint = nearest(file.sheet, book.sheet_names)
                    raise FileError(f"{path!r} has no sheet {file.sheet!r}. {hint}")
            visible = [book.get_sheet_by_name(name, load_merged_cells=merges) for name in names]
            sheet = _chosen(visible, path, formula)
            spans = _spans(sheet) if merges else []
            cells = _cells(sheet, spans)
    except calamine.PasswordError as error:
        raise FileError(f"{path!r} has a password. Save a copy without one.") from error
    except OverflowError as error:
        raise FileError(
            f"In {path!r}, a cell that is formatted as a date or a duration is too large to "
            "be one. Format it as a number."
        ) from error
    except (calamine.CalamineError, OSError) as error:
        raise FileError(f"Cannot read {path!r} as a workbook: {error}") from error

    head = sheets.header(_rows(cells[:MARGIN]), formula)
    named = [j for j in head.wanted if head.names[j]]
    cells = cells[_below_header(cells, head.start, [x for x in spans if x[2] in named]) :]
    # Where a deep model's gaps are empty cells, a row of them is an example with nothing observed.
    if formula is None and all(row[j] != "" for row in filter(_is_filled, cells) for j in named):
        cells = list(filter(_is_filled, cells))
    while formula is not None and cells and not _is_filled(cells[-1]):
        cells.pop()
    columns = [
        pa.array([None if (x := _text(row[j])) in _MISSING else x for row in cells], pa.string())
        for j in head.wanted
    ]
    result = sheets.source(head, columns, len(cells), _rows(cells[:MARGIN]), _rows(cells[-MARGIN:]))
    values = {head.names[j]: [row[j] for row in cells] for j in named}
    numeric = {name for name, each in values.items() if all(map(_is_number_or_gap, each))}
    written = [cell for name in values.keys() - numeric for cell in values[name]]
    is_chosen = sum(bool(each.height) for each in visible) > 1
    return result._replace(
        decimal=_decimal(written),
        stored_as_numbers=frozenset(numeric),
        notes=(f"The data are the sheet {sheet.name!r}.",) * is_chosen,
    )


def _decimal(cells: list[Any]) -> Literal[".", ","] | None:
    """Find the decimal mark of columns that have text. A stored fraction among it gains a point."""
    if any(isinstance(cell, float) and cell % 1 for cell in cells):
        return "."
    has_commas = any(isinstance(cell, str) and numerals.has_decimal_comma(cell) for cell in cells)
    return "," if has_commas else None


def _chosen(
    visible: list[calamine.CalamineSheet], path: str, formula: str | None
) -> calamine.CalamineSheet:
    openings = [(x, _rows(x.to_python(nrows=MARGIN, preserve_errors=True))) for x in visible]
    openings = [(sheet, rows) for sheet, rows in openings if any(map(any, rows))]
    if not openings:
        raise DataError(f"{path!r} is empty.")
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
            f"In {path!r}, the table could be any of the sheets "
            f"{listed(each.name for each in rivals)}. Name one as the `sheet`."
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
    return cell.value if isinstance(cell, calamine.CellError) else str(cell).strip()


def _is_number_or_gap(cell: Any) -> bool:
    return type(cell) in (int, float) or _text(cell) in _MISSING or _text(cell) == "#N/A"
