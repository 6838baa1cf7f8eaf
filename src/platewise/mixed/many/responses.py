"""The responses that go with a table: some of its columns, another table, or a matrix."""

import dataclasses
import fnmatch
import numbers
import os
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from platewise.errors import DataError, listed
from platewise.io import arrays
from platewise.io.arrays import Columns
from platewise.io.tables.table import Table
from platewise.mixed.formula.design import repeated


class Column(NamedTuple):
    """One response's place and label, and its cells or why they cannot be read."""

    number: int
    label: Hashable
    cells: pa.Array | DataError


class Responses(NamedTuple):
    """Their labels, and what reads the cells of one. That refuses a response that is spoilt."""

    labels: list[Hashable]
    cells: Callable[[int], pa.Array]
    num_rows: int

    def column(self, number: int) -> Column:
        try:
            cells = self.cells(number)
        except DataError as error:
            cells = error
        return Column(number=number, label=self.labels[number], cells=cells)


def read(responses: Any, data: Any, table: Table) -> Responses:
    """`table` has the columns that the formula reads of the `data`."""
    responses = _in_usual_form(responses, table)
    if hasattr(responses, "tocsc") and responses.ndim == 2:
        found = _of_sparse(responses.tocsc())
    elif (names := _as_names(responses)) is not None:
        columns = _columns(data)
        found = _of_columns(columns, _matching(names, columns))
    elif isinstance(given := arrays.read(responses), Columns):
        found = _of_table(given, responses, data, table)
    else:
        found = _of_array(given)
    if not found.labels:
        raise DataError("There are no responses.")
    if twice := repeated(map(str, found.labels)):
        raise DataError(f"More than one response is called {listed(twice)}.")
    if found.num_rows != len(table):
        hint = " Transpose them." * (len(found.labels) == len(table))
        raise DataError(
            f"The data have {len(table):,} rows and the responses have {found.num_rows:,}. Each "
            f"response must be a column, with a cell for each row of the data.{hint}"
        )
    return found


def _in_usual_form(responses: Any, table: Table) -> Any:
    """Make a list of one column's name, and a table of a Series or of an array of objects."""
    if isinstance(responses, str):
        return [responses] if responses in table.source.names else responses
    if isinstance(responses, np.ndarray):
        is_table = responses.ndim == 2 and responses.dtype == object
        return dict(enumerate(responses.T)) if is_table else responses
    return responses.to_frame() if isinstance(responses, pd.Series) else responses


def _as_names(responses: Any) -> list[str] | None:
    """Return the items of a sequence of text, such as a list or a frame's `columns`."""
    is_flat = isinstance(responses, list | tuple) or getattr(responses, "ndim", None) == 1
    if is_flat and all(isinstance(each, str) for each in responses):
        return list(map(str, responses))
    return None


def _columns(data: Any) -> Columns:
    found = arrays.read(data)
    assert isinstance(found, Columns)
    return found


def _matching(names: list[str], columns: Columns) -> list[str]:
    """A name that no column has may be a pattern, or be in another case."""
    known, found = set(columns.names), []
    for name in names:
        matches = [name] if name in known else fnmatch.filter(columns.names, name)
        matches = matches or [x for x in columns.names if fnmatch.fnmatch(x.lower(), name.lower())]
        if not matches:
            columns.require([name])
        found += matches
    return found


def _of_table(columns: Columns, responses: Any, data: Any, table: Table) -> Responses:
    index, other = table.source.index, columns.table.source.index
    is_as_long = len(columns.table) == len(table)
    if is_as_long and index is not None and other is not None and not index.equals(other):
        raise DataError(
            "The data and the responses have different indexes. Align them with "
            "responses.loc[data.index], or pair them by position with .to_numpy()."
        )
    names = columns.names
    if is_as_long and isinstance(responses, str | os.PathLike):
        keys = _keys(columns, data, table)
        names = [name for name in names if name not in keys]
    given = responses if isinstance(responses, Mapping) else getattr(responses, "columns", ())
    labels = {str(each): each for each in given if isinstance(each, numbers.Number)}
    return _of_columns(columns, names)._replace(labels=[labels.get(x, x) for x in names])


def _keys(responses: Columns, data: Any, table: Table) -> set[str]:
    """A file has no index, so any column that the data also have must be the same there.

    Return those of them that are text.
    """
    known, keys = {name.lower() for name in table.source.names}, set()
    if not (shared := [name for name in responses.names if name.lower() in known]):
        return keys
    design = _columns(data)
    spellings = {name.lower(): name for name in design.names} | {x: x for x in design.names}
    for name in shared:
        ours = _comparable(name, responses)
        theirs = _comparable(spellings.get(name) or spellings[name.lower()], design)
        if (differs := ours != theirs).any():
            row = differs.argmax()
            raise DataError(
                f"In {table.place(row)}, {name!r} is {ours[row]!r} in the responses but "
                f"{theirs[row]!r} in the data. Put their rows in the same order."
            )
        if isinstance(next(filter(None, ours), None), str):
            keys.add(name)
    return keys


def _comparable(name: str, columns: Columns) -> np.ndarray:
    """Return a column's numbers or else its labels, with None where it is missing."""
    found, present = np.full(len(columns.table), None), ~columns.table.missing(name)
    table = columns.table.where(present)
    try:
        found[present] = table.numbers(name)
    except DataError:
        codes, levels, _ = table.labels(name)
        found[present] = np.array(levels, object)[codes]
    return found


def _of_columns(columns: Columns, names: list[str]) -> Responses:
    table = dataclasses.replace(columns.table, advice="Correct it, or empty the cell.")

    def cells(index: int) -> pa.Array:
        """Text is read by the conventions of its own file, which need not be the data's."""
        name, is_written = names[index], names[index] in table.source.written
        if not is_written or table.where(~table.missing(name)).is_factor(name):
            return table.source.columns[name]
        values = Columns(table, [name]).matrix([name])[:, 0]
        is_whole = not np.any(values % 1 > 0) and not np.any(np.abs(values) > 2**53)
        return pa.array(values, from_pandas=True).cast(pa.int64() if is_whole else pa.float64())

    return Responses(labels=list(names), cells=cells, num_rows=len(table))


def _of_array(matrix: np.ndarray) -> Responses:
    if matrix.ndim != 2:
        raise DataError(
            f"The responses must have rows and columns, but their shape is {matrix.shape}."
        )

    def cells(index: int) -> pa.Array:
        return pa.array(matrix[:, index].astype(matrix.dtype.newbyteorder("=")))

    return Responses(labels=list(range(matrix.shape[1])), cells=cells, num_rows=len(matrix))


def _of_sparse(matrix: Any) -> Responses:
    """A cell that is not stored is zero, and one that is stored twice is the sum."""
    num_rows, count = matrix.shape

    def cells(index: int) -> pa.Array:
        column, stored = np.zeros(num_rows, matrix.dtype), slice(*matrix.indptr[index : index + 2])
        np.add.at(column, matrix.indices[stored], matrix.data[stored])
        return pa.array(column)

    return Responses(labels=list(range(count)), cells=cells, num_rows=num_rows)
