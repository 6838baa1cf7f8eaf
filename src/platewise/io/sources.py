"""Files and data frames as Arrow columns, and results back out to files."""

import itertools
import logging
import re
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
lazy import pandas as pd
lazy from pyarrow import csv, parquet

from platewise.errors import DataError, FileError
from platewise.io.files import existing, replacing
from platewise.io.parquet import ENDINGS, Parquet
from platewise.io.sheets import Source, is_wanted
lazy from platewise.io import delimited, workbooks

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def load(table: Any, formula: str | None) -> Source:
    """Read a path, a pandas, Polars or Arrow table, or a mapping of names to columns.

    The wanted columns are those whose names appear in the formula's text. With None, every column
    is wanted, and a file of numbers needs no header.
    """
    if (dataset := Parquet.named_by(table)) is not None:
        source = from_arrow(dataset.read(formula), dataset.names, formula)
        return source._replace(num_rows=dataset.num_rows)
    if isinstance(table, str) or hasattr(table, "__fspath__"):
        return _from_file(existing(table), formula)
    if isinstance(table, Mapping) or (hasattr(table, "iloc") and hasattr(table, "columns")):
        source = _from_columns([(str(name), column) for name, column in table.items()], formula)
        # A data frame has rows even with no columns.
        return source if source.names else source._replace(num_rows=len(table))
    if hasattr(table, "__arrow_c_stream__") and hasattr(table, "schema"):
        arrow = table.to_arrow() if hasattr(table, "to_arrow") else pa.table(table)
        return from_arrow(arrow, arrow.column_names, formula)
    raise DataError(
        "The data must be a pandas, Polars or Arrow table, a dictionary of columns, or the "
        f"path of a CSV, Excel or Parquet file, not {type(table).__name__}."
    )


def _from_file(path: Path, formula: str | None) -> Source:
    reader = workbooks if path.suffix.lower() in _WORKBOOKS else delimited
    source = reader.read(path, formula)
    for note in source.notes:
        logging.getLogger(__name__).info(note)
    return source


def from_arrow(table: pa.Table, names: list[str], formula: str | None) -> Source:
    described = (table.schema.pandas_metadata or {}).get("columns", [])
    declared = {each["field_name"] for each in described if each["pandas_type"] == "categorical"}
    columns = {
        name: _whole(column, declared=name in declared)
        for name, column in zip(table.column_names, table.columns, strict=True)
        if is_wanted(name, formula)
    }
    return Source(names, columns, table.num_rows, False)


def _from_columns(items: list[tuple[str, Any]], formula: str | None) -> Source:
    """A single value stands for a column that has it in every row."""
    several = [(name, column) for name, column in items if not _is_single(column)]
    for name in (name for name, column in several if not isinstance(column, Sized)):
        raise DataError(f"Column {name!r} must be a sequence, such as a list or an array.")
    lengths = {name: len(column) for name, column in several}
    count = next(iter(lengths.values()), 1 if items else 0)
    for name in (name for name, length in lengths.items() if length != count):
        raise DataError(
            f"The columns must have one length, but {next(iter(lengths))!r} has {count} values "
            f"and {name!r} has {lengths[name]}."
        )

    def filled(column: Any) -> Any:
        if not _is_single(column):
            return column
        return [column.item() if getattr(column, "ndim", None) == 0 else column] * count

    columns = {name: _convert(filled(x)) for name, x in items if is_wanted(name, formula)}
    index = next((x.index.copy() for _, x in several if isinstance(x, pd.Series)), None)
    return Source([name for name, _ in items], columns, count, False, index=index)


def _is_single(column: Any) -> bool:
    is_iterable = isinstance(column, Iterable | Sized) and getattr(column, "ndim", 1) > 0
    return isinstance(column, str | bytes) or not is_iterable


def _convert(column: Any) -> pa.Array:
    declared = isinstance(getattr(column, "dtype", None), pd.CategoricalDtype)
    if declared and isinstance(column.dtype.categories, pd.IntervalIndex):
        column = pd.Series(column).cat.rename_categories(str)
    try:
        array = pa.array(column, from_pandas=True)
    except pa.ArrowException, TypeError, OverflowError:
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
    if path.suffix.lower() in (*_WORKBOOKS, ".tsv", ".json", ".gz", ".zip", ".zst", ".bz2"):
        raise FileError(f"Cannot write {str(path)!r}. Choose a name that ends in .csv or .parquet.")


def _header_cell(name: str) -> str:
    """Quote a name, and keep a spreadsheet from running it and a terminal from obeying it."""
    name = "".join(c if c.isprintable() else " " for c in name)
    # Where lists are separated by semicolons, a spreadsheet starts a cell after one, quoted or not.
    name = re.sub(r'(^|;)(?=[\s"]*[-=+@])', r"\1'", name)
    return '"' + name.replace('"', '""') + '"' if re.search('[",;|]', name) else name


def write_table(batches: Iterable[Mapping[str, Any]], destination: Path | BinaryIO) -> None:
    """Write batches of numeric columns to a binary stream as CSV, or to a CSV or Parquet file."""
    tables = (
        pa.table({name: pa.array(each, from_pandas=True) for name, each in columns.items()})
        for columns in batches
    )
    first = next(tables)

    def write(stream: BinaryIO, *, as_parquet: bool) -> None:
        if as_parquet:
            writer = parquet.ParquetWriter(stream, first.schema)
        else:
            stream.write((",".join(map(_header_cell, first.column_names)) + "\n").encode())
            options = csv.WriteOptions(include_header=False)
            writer = csv.CSVWriter(stream, first.schema, write_options=options)
        with writer:
            for table in itertools.chain([first], tables):
                writer.write_table(table)

    if not isinstance(destination, Path):
        write(destination, as_parquet=False)
        destination.flush()
        return
    with replacing(destination) as scratch, scratch.open("wb") as stream:
        write(stream, as_parquet=destination.suffix.lower() in ENDINGS)
