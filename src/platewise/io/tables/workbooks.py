"""Excel and OpenDocument workbooks, which calamine reads, as the text that CSV would hold."""

import io
from typing import Any

import pyarrow as pa
import python_calamine as calamine

from platewise.errors import DataError, FileError, listed, nearest
from platewise.io.tables import numerals, sheets
from platewise.io.tables.sheets import MARGIN, Row, Source
from platewise.io.tables.table_file import TableFile

# A spreadsheet keeps 15 digits of a number.
_LARGEST_EXACT = 1e15
_MISSING = frozenset([*numerals.MISSING, "#N/A"])


def read(content: bytes, file: TableFile, formula: str | None, *, merges: bool) -> Source:
    """Read the wanted columns of the named sheet, or of the one visible sheet that has them."""
    with calamine.load_workbook(io.BytesIO(content)) as book:
        every = [x for x in book.sheets_metadata if x.typ == calamine.SheetTypeEnum.WorkSheet]
        names = [x.name for x in every if x.visible == calamine.SheetVisibleEnum.Visible]
        if file.sheet is not None:
            names = [x.name for x in every if x.name.lower() == file.sheet.lower()]
            if not names:
                hint = nearest(file.sheet, book.sheet_names)
                raise FileError(f"{str(file)!r} has no sheet {file.sheet!r}. {hint}")
        found = [book.get_sheet_by_name(name, load_merged_cells=merges) for name in names]
        sheet = _chosen(found, file, formula)
        cells = _cells(sheet, merges=merges)

    head = sheets.header(_rows(cells[:MARGIN]), formula)
    named = {head.names[j]: j for j in head.wanted if head.names[j]}
    # A header that is merged over several rows now stands in each of them.
    above, cells = cells[head.start - 1], cells[head.start :]
    while head.start and cells and _is_header(cells[0], above):
        del cells[0]
    # Where a deep model's gaps are empty cells, a row of them is an example with nothing observed.
    filled = list(filter(_is_filled, cells))
    if formula is None and all(row[j] != "" for row in filled for j in named.values()):
        cells = filled
    while formula is not None and cells and not _is_filled(cells[-1]):
        cells.pop()
    columns = [
        pa.array([None if (x := _text(row[j])) in _MISSING else x for row in cells], pa.string())
        for j in head.wanted
    ]
    source = sheets.source(head, columns, len(cells), _rows(cells[:MARGIN]), _rows(cells[-MARGIN:]))
    numeric = {name for name, j in named.items() if all(_is_number_or_gap(x[j]) for x in cells)}
    # A stored fraction among text gains a point, which then cannot separate thousands.
    mixed = [row[named[name]] for name in named.keys() - numeric for row in cells]
    has_points = any(isinstance(x, float) and x % 1 for x in mixed)
    has_commas = any(isinstance(x, str) and numerals.has_decimal_comma(x) for x in mixed)
    is_chosen = sum(bool(each.height) for each in found) > 1
    return source._replace(
        decimal="." if has_points else "," if has_commas else None,
        stored_as_numbers=frozenset(numeric),
        notes=(f"The data are the sheet {sheet.name!r}.",) * is_chosen,
    )


def _chosen(
    found: list[calamine.CalamineSheet], file: TableFile, formula: str | None
) -> calamine.CalamineSheet:
    openings = {x.name: _rows(x.to_python(nrows=MARGIN, preserve_errors=True)) for x in found}
    scores = {x: sheets.relevance(y, formula) for x, y in openings.items() if any(map(any, y))}
    if not scores:
        raise DataError(f"{str(file)!r} is empty.")
    # A sheet of rows to predict lacks the response, so a candidate need not have every name.
    # A sheet of notes may hold a number or two.
    least = min(max(scores.values()) / 2, 4)
    if len(likely := [name for name, score in scores.items() if score >= least]) > 1:
        raise DataError(
            f"In {str(file)!r}, the table could be any of the sheets {listed(likely)}. Name one "
            "as the `sheet`."
        )
    return next(sheet for sheet in found if sheet.name in likely)


def _cells(sheet: calamine.CalamineSheet, *, merges: bool) -> list[list[Any]]:
    """Return a sheet's values. One that is merged over several rows belongs to each of them."""
    cells: list[list[Any]] = sheet.to_python(preserve_errors=True)
    top, left = sheet.start or (0, 0)
    for (first, column), (last, _) in sheet.merged_cell_ranges if merges else []:
        if first >= top and 0 <= column - left < sheet.width:
            for row in cells[first - top + 1 : last - top + 1]:
                row[column - left] = cells[first - top][column - left]
    return cells


def _is_header(row: list[Any], header: list[Any]) -> bool:
    repeats = any(cell == name != "" for cell, name in zip(row, header, strict=True))
    return repeats and not any(map(numerals.is_value, map(_text, row)))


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
    return type(cell) in (int, float) or _text(cell) in _MISSING
