"""Files and data frames as Arrow columns."""

import io
import logging
from collections.abc import Iterable, Mapping, Set, Sized
from typing import Any

import numpy as np
import pyarrow as pa
lazy import pandas as pd
lazy import pyreadstat
lazy from pyarrow import feather, parquet

from platewise.errors import DataError
from platewise.io.tables.parquet import ENDINGS, Parquet
from platewise.io.tables.sheets import Header, Source
from platewise.io.tables.table_file import COMPRESSED, WORKBOOKS, TableFile, explaining, unpacked
lazy from platewise.io.tables import delimited, workbooks

_FEATHER = ".feather", ".arrow"
_READSTAT = {".dta": "dta", ".sav": "sav", ".zsav": "sav", ".sas7bdat": "sas7bdat", ".xpt": "xport"}
OTHER_ENDINGS = *WORKBOOKS, *COMPRESSED, *_FEATHER, *_READSTAT
"""Those that stand for neither plain text nor Parquet."""


def load(table: Any, formula: str | None) -> Source:
    """Read a path, a pandas, Polars or Arrow table, or a mapping of names to columns.

    The wanted columns are those whose names appear in the formula's text. With None, every column
    is wanted, and a file of numbers needs no header.
    """
    if (dataset := Parquet.named_by(table)) is not None:
        return from_arrow(dataset.read(formula), formula, dataset)
    if isinstance(table, str) or hasattr(table, "__fspath__"):
        source = _from_file(table if isinstance(table, TableFile) else TableFile(table), formula)
        for note in source.notes:
            logging.getLogger(__name__).info(note)
        return source
    if isinstance(table, Mapping) or (hasattr(table, "iloc") and hasattr(table, "columns")):
        source = _from_columns([(str(name), column) for name, column in table.items()], formula)
        # A data frame has rows even with no columns.
        return source if source.names else source._replace(num_rows=len(table))
    if hasattr(table, "__arrow_c_stream__") and hasattr(table, "schema"):
        arrow = table.to_arrow() if hasattr(table, "to_arrow") else pa.table(table)
        return from_arrow(arrow, formula)
    raise DataError(
        "The data must be a pandas, Polars or Arrow table, a dictionary of columns, or the "
        f"path of a file, not {type(table).__name__}."
    )


def _from_file(file: TableFile, formula: str | None) -> Source:
    with explaining(file):
        content, ending = unpacked(file)
    if ending in WORKBOOKS:
        with explaining(file, " as a workbook"):
            return workbooks.read(content, file, formula, merges=ending != ".ods")
    if ending not in (*ENDINGS, *_FEATHER, *_READSTAT):
        return delimited.read(content, file, formula)
    with explaining(file, f" as a {ending} file"):
        if ending not in _READSTAT:
            reader = feather if ending in _FEATHER else parquet
            return from_arrow(reader.read_table(pa.BufferReader(content)), formula)
        read = getattr(pyreadstat, f"read_{_READSTAT[ending]}")
        frame, described = read(io.BytesIO(content), encoding=file.encoding)
    # Codes that all have labels are a factor. A scale that labels only its ends is a number.
    for name, labels in described.variable_value_labels.items():
        if labels.keys() >= set(codes := sorted(frame[name].dropna().unique())):
            levels = list(dict.fromkeys(labels[code] for code in codes))
            frame[name] = pd.Categorical(frame[name].map(labels), levels)
    return load(frame, formula)


def from_arrow(table: pa.Table, formula: str | None, dataset: Parquet | None = None) -> Source:
    """Take the wanted columns of a table, which may be some of those of a `dataset`."""
    stored, keys = (dataset.names, dataset.keys) if dataset else (table.column_names, [])
    head = Header.of(stored, formula)
    described = (table.schema.pandas_metadata or {}).get("columns", [])
    declared = {each["field_name"] for each in described if each["pandas_type"] == "categorical"}
    found = dict(zip(table.column_names, table.columns, strict=True))
    columns, unordered = {}, set()
    for place in head.wanted:
        name, is_declared = head.names[place], stored[place] in declared
        columns[name] = _whole(found[stored[place]], declared=is_declared)
        # Parquet keeps the categories of text only. For others, it records that there were some.
        if is_declared and not pa.types.is_dictionary(columns[name].type):
            columns[name] = columns[name].dictionary_encode()
            unordered.add(name)
    written = frozenset(head.names[j] for j in head.wanted if stored[j] in keys)
    return Source(head.names, columns, table.num_rows, written, unordered=frozenset(unordered))


def _from_columns(items: list[tuple[str, Any]], formula: str | None) -> Source:
    """A single value stands for a column that has it in every row."""
    items = [(name, pd.Series(x) if isinstance(x, Mapping) else x) for name, x in items]
    several = [(name, column) for name, column in items if not _is_single(column)]
    for name in (name for name, x in several if isinstance(x, Set) or not isinstance(x, Sized)):
        raise DataError(f"Column {name!r} must be a sequence, such as a list or an array.")
    lengths = {name: len(column) for name, column in several}
    count = next(iter(lengths.values()), 1 if items else 0)
    for name in (name for name, length in lengths.items() if length != count):
        raise DataError(
            f"The columns must have one length, but {next(iter(lengths))!r} has {count} values "
            f"and {name!r} has {lengths[name]}."
        )
    head = Header.of([name for name, _ in items], formula)
    wanted = {head.names[j]: items[j][1] for j in head.wanted}
    indexes = [(name, x.index) for name, x in wanted.items() if hasattr(x, "iloc")]
    for name in (name for name, index in indexes if not index.equals(indexes[0][1])):
        raise DataError(
            f"The Series {indexes[0][0]!r} and {name!r} have different indexes. Align them with "
            "pd.DataFrame(data), or pair them by position with .to_numpy()."
        )

    columns = {
        name: _convert([np.asarray(x, object).item()] * count if _is_single(x) else x)
        for name, x in wanted.items()
    }
    series = (x for x in [*wanted.values(), *dict(several).values()] if isinstance(x, pd.Series))
    return Source(head.names, columns, count, index=next((x.index.copy() for x in series), None))


def _is_single(column: Any) -> bool:
    is_iterable = isinstance(column, Iterable | Sized) and getattr(column, "ndim", 1) > 0
    return isinstance(column, str | bytes) or not is_iterable


def _convert(column: Any) -> pa.Array:
    declared = isinstance(getattr(column, "dtype", None), pd.CategoricalDtype)
    if declared and isinstance(column.dtype.categories, pd.IntervalIndex):
        column = pd.Series(column).cat.rename_categories(str)
    if isinstance(column, np.ndarray) and column.dtype.kind in "mM":
        column = pd.Series(column)  # Arrow has no unit for hours or months.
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
    if values == pa.uuid():
        return pa.array([x and str(x) for x in array.to_pylist()], pa.string())
    if isinstance(values, pa.ExtensionType):
        # Intervals and periods are stored as numbers, and mean what pandas prints.
        labels = array.to_pandas().astype("category").cat.rename_categories(str)
        array, declared = pa.array(labels), True
    elif isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_dictionary(array.type) and not (declared or array.type.ordered):
        array = array.dictionary_decode()
    return array.cast(pa.large_string()) if pa.types.is_string_view(array.type) else array
