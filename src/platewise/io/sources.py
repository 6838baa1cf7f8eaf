"""Files and data frames as Arrow columns, and results back out to files."""

import glob
import itertools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

from platewise.errors import DataError, FileError
from platewise.io.files import existing, replacing

Wanted = Callable[[str], bool]

_PARQUET = (".parquet", ".pq")
_SPREADSHEETS = (".xlsx", ".xls", ".ods")
_CSV_OPTIONS: dict[str, Any] = {
    # The header is read as a row, because DuckDB would rename names that differ only in case.
    "header": False,
    "all_varchar": True,
    "quotechar": '"',
    "escapechar": '"',
    "comment": "",
    "na_values": ["", "NA", " NA"],
    "allow_quoted_nulls": False,
    "hive_partitioning": False,
}


class Source(NamedTuple):
    """The wanted columns of a table.

    Attributes:
        names: The names of all its columns, wanted or not.
        columns: The wanted ones.
        num_rows: Its number of rows.
        untyped: Whether every cell is the text of a file, so that its type is ours to decide.
        continental: Whether the file is in a style that groups thousands with points.
    """

    names: list[str]
    columns: dict[str, pa.Array]
    num_rows: int
    untyped: bool
    continental: bool = False


def _every(_: str) -> bool:
    return True


def load(table: Any, wanted: Wanted | None) -> Source:
    """Read a path, a pandas, Polars or Arrow table, or a mapping of names to columns.

    With None, every column is wanted, and a file of numbers needs no header.
    """
    wanted = wanted or _every
    if isinstance(table, str) or hasattr(table, "__fspath__"):
        path = existing(table)
        if path.suffix.lower() in _SPREADSHEETS:
            raise FileError(f"{str(path)!r} is a spreadsheet. Save it as CSV or Parquet.")
        return (_parquet if path.suffix.lower() in _PARQUET else _csv)(path, wanted)
    if isinstance(table, Mapping) or (hasattr(table, "iloc") and hasattr(table, "columns")):
        source = _from_columns([(str(name), column) for name, column in table.items()], wanted)
        # A data frame has rows even with no columns.
        return source if source.names else source._replace(num_rows=len(table))
    if hasattr(table, "__arrow_c_stream__") and hasattr(table, "schema"):
        arrow = table.to_arrow() if hasattr(table, "to_arrow") else pa.table(table)
        return _from_arrow(arrow, arrow.column_names, wanted)
    raise DataError(
        "The data must be a pandas, Polars or Arrow table, a dictionary of columns, or the "
        f"path of a CSV or Parquet file, not {type(table).__name__}."
    )


def _csv(path: Path, wanted: Wanted) -> Source:
    import duckdb

    if path.stat().st_size == 0:
        raise DataError(f"{str(path)!r} is empty.")
    with path.open("rb") as file:
        opening = file.read(2048)
    # Where every cell has a decimal comma, commas would also cut each row into equal parts.
    decimals = re.search(rb"\d,\d+([;\t])-?\d+,\d", opening) if wanted is _every else None
    options: Any = _CSV_OPTIONS | ({"sep": decimals[1].decode()} if decimals else {})
    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
            connection.execute("set enable_progress_bar = false")
            relation = connection.read_csv(glob.escape(str(path.absolute())), **options)
            cells = _wanted_cells(relation.to_arrow_reader(), wanted)
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        reason = " ".join(str(error).split("Possible")[0].split("The search space")[0].split())
        raise FileError(
            f"Cannot read {str(path)!r} as CSV. It must be UTF-8 text with one kind of line "
            f"ending and the same number of cells in every row. The reader said: {reason[:400]}"
        ) from error
    if len(cells.names) == 1 and (wanted is _every or not cells.columns):
        _explain_single_column(path, cells.names[0])
    return cells._replace(continental=bool(re.search(rb"\d;|;\d|\t-?\d+,\d", opening)))


def _explain_single_column(path: Path, header: str) -> None:
    """DuckDB reads a ragged file as one column. Arrow's reader can say which row is at fault."""
    from pyarrow import csv

    dialect = csv.ParseOptions(delimiter=max(",;\t|", key=header.count))
    try:
        csv.read_csv(path, csv.ReadOptions(use_threads=False), dialect)
    except pa.ArrowInvalid as error:
        raise FileError(
            f"Cannot read {str(path)!r}, counting its header as row 1. {error}"
        ) from error


def _wanted_cells(batches: pa.RecordBatchReader, wanted: Wanted) -> Source:
    """Name the columns by the first row that is not empty or a title, and keep the wanted ones."""
    names, kept, num_rows = [], [], 0
    for batch in batches:
        while batch.num_rows and not any(names):
            names = [(column[0].as_py() or "").strip() for column in batch.columns]
            if wanted is _every and _is_data(names):
                names = list(map(str, range(len(names))))
                break
            filled, batch = list(filter(None, names)), batch.slice(1)
            if len(filled) == 1 < len(names) and (
                names[0] if wanted is _every else not wanted(filled[0])
            ):
                names = []
        if any(names):
            kept.append(batch.select([index for index, name in enumerate(names) if wanted(name)]))
            num_rows += batch.num_rows
    columns = pa.Table.from_batches(kept).columns if kept else []
    chosen = dict(zip(filter(wanted, names), columns, strict=True))
    return Source(names, {name: _whole(each) for name, each in chosen.items()}, num_rows, True)


def _is_data(cells: list[str]) -> bool:
    """Tell a first row of numbers from a header, which may be the columns' positions."""
    try:
        # No column is named by a mark alone, such as the ? that some use for a gap.
        numbers = [float(cell.replace(",", ".")) for cell in cells if any(map(str.isalnum, cell))]
    except ValueError:
        return False
    positions = list(map(str, range(len(numbers))))
    if not numbers or (len(numbers) > 2 and positions in (cells, cells[1:])):
        return False
    rising = all(before < after for before, after in itertools.pairwise(numbers))
    whole = len(numbers) == len(cells) - (not cells[0])
    if rising and whole and (len(numbers) > 5 or all(cell.isdigit() for cell in cells if cell)):
        raise DataError(
            f"The first row ({', '.join(cells[:3])}, ...) could be a header or data. Give the "
            "columns names that are not numbers."
        )
    return True


def _parquet(path: Path, wanted: Wanted) -> Source:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            source = _from_arrow(file.read(list(filter(wanted, names))), names, wanted)
            return source._replace(num_rows=file.metadata.num_rows)
    except (pa.ArrowException, OSError) as error:
        raise FileError(f"Cannot read {str(path)!r} as Parquet: {error}") from error


def _from_arrow(table: pa.Table, names: list[str], wanted: Wanted) -> Source:
    described = (table.schema.pandas_metadata or {}).get("columns", [])
    declared = {each["field_name"] for each in described if each["pandas_type"] == "categorical"}
    columns = {
        name: _whole(column, declared=name in declared)
        for name, column in zip(table.column_names, table.columns, strict=True)
        if wanted(name)
    }
    return Source(names, columns, table.num_rows, False)


def _from_columns(items: list[tuple[str, Any]], wanted: Wanted) -> Source:
    lengths = {len(column) if hasattr(column, "__len__") else None for _, column in items}
    if len(lengths) > 1 or None in lengths:
        raise DataError("Every column must be a sequence, and all must have one length.")
    columns = {name: _convert(column) for name, column in items if wanted(name)}
    return Source([name for name, _ in items], columns, max(lengths, default=0) or 0, False)  # type: ignore[type-var]


def _convert(column: Any) -> pa.Array:
    import pandas as pd

    declared = isinstance(getattr(column, "dtype", None), pd.CategoricalDtype)
    if declared and isinstance(column.dtype.categories, pd.IntervalIndex):
        column = pd.Series(column).cat.rename_categories(str)
    try:
        array = pa.array(column, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError):
        # Mixed types: as text, a stray word can be found and its row named.
        array = pa.array(pd.Series(list(column), dtype=object).astype("string"))
    return _whole(array, declared=declared)


def _whole(column: pa.Array | pa.ChunkedArray, *, declared: bool = False) -> pa.Array:
    """Return one array, which is a dictionary only if the column declares its levels' order."""
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    values = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    if isinstance(values, pa.ExtensionType):
        # Intervals and periods are stored as numbers, and mean what pandas prints.
        labels = array.to_pandas().astype("category").cat.rename_categories(str)
        array, declared = pa.array(labels), True
    if pa.types.is_dictionary(array.type) and not (declared or array.type.ordered):
        array = array.dictionary_decode()
    return array.cast(pa.large_string()) if pa.types.is_string_view(array.type) else array


def check_table_name(path: Path) -> None:
    """Refuse a name that promises a format which `write_table` does not write."""
    if path.suffix.lower() in (*_SPREADSHEETS, ".tsv", ".json", ".gz", ".zip", ".zst", ".bz2"):
        raise FileError(f"Cannot write {str(path)!r}. Choose a name that ends in .csv or .parquet.")


def _header_cell(name: str) -> str:
    """Quote a name, and keep a spreadsheet from running it and a terminal from obeying it."""
    name = "".join(c if c.isprintable() else " " for c in name)
    name = "'" + name if name.lstrip().startswith(("=", "+", "-", "@")) else name
    return '"' + name.replace('"', '""') + '"' if re.search('[",;|]', name) else name


def write_table(columns: Mapping[str, Any], destination: Path | BinaryIO) -> None:
    """Write numeric columns to a binary stream as CSV, or to a CSV or Parquet file."""
    from pyarrow import csv, parquet

    table = pa.table({name: pa.array(each, from_pandas=True) for name, each in columns.items()})

    def write_csv(stream: BinaryIO) -> None:
        stream.write((",".join(map(_header_cell, columns)) + "\n").encode())
        csv.write_csv(table, stream, csv.WriteOptions(include_header=False))

    if not isinstance(destination, Path):
        write_csv(destination)
        destination.flush()
        return
    with replacing(destination) as scratch, scratch.open("wb") as stream:
        if destination.suffix.lower() in _PARQUET:
            parquet.write_table(table, stream)
        else:
            write_csv(stream)
