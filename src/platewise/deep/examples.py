"""A user's examples and covariates as plain matrices, matched to those of the fit."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from platewise.errors import DataError, listed, nearest
from platewise.io import arrays
from platewise.io.arrays import Columns
from platewise.model.alignment import require_same_order
from platewise.runtime.stacks import in_blocks


class Cells(NamedTuple):
    """Numbers with a row for each example, the shape of one example, and any columns' names.

    If they are only some of the examples, `before` counts the earlier ones.
    """

    values: np.ndarray
    shape: tuple[int, ...]
    names: list[str] | None
    before: int = 0

    def take(self, rows: slice) -> Cells:
        return self._replace(values=self.values[rows], before=rows.start)

    def find(self, flag: Callable[[slice], np.ndarray]) -> str | None:
        """Describe the first cell that is flagged, by a function of some rows, if there is one."""
        for rows in in_blocks(self.values):
            if (flags := flag(rows)).any():
                return self.take(rows).first(flags)
        return None

    def column(self, index: int | np.integer) -> str:
        if self.names is not None:
            return f"column {self.names[index]!r}"
        return f"cell {list(map(int, np.unravel_index(index, self.shape)))}"

    def first(self, flags: np.ndarray) -> str:
        """Describe the first flagged cell. A table's rows count from 1, and an array's from 0."""
        row, index = np.unravel_index(np.argmax(flags), flags.shape)
        number = self.before + row
        where = f"example {number}" if self.names is None else f"row {number + 1}"
        return f"{self.column(index)} is {float(self.values[row, index]):g} in {where}"


class Form(NamedTuple):
    """The shape and the names that the fitted cells had."""

    shape: tuple[int, ...]
    names: list[str] | None


def for_training(data: Any, covariates: Any, drop: Sequence[str] | str) -> tuple[Cells, Cells]:
    """Return the examples, and their covariates, which may be named columns of the same table."""
    source, drop = arrays.read(data), [drop] if isinstance(drop, str) else list(map(str, drop))
    named = _names(covariates)
    require_same_order({"data": data, "covariates": covariates})
    if not isinstance(source, Columns):
        if drop or named:
            raise DataError(f"The data are an array, with no column {listed(drop or named or [])}.")
        cells = _whole(source)
    else:
        source.require([*drop, *(named or [])])
        cells = _chosen(source, [x for x in source.names if x not in [*drop, *(named or [])]])
    if covariates is None:
        return cells, _none(len(cells.values))
    given = _chosen(source, named) if named else _whole(_as_matrix(arrays.read(covariates)))  # type: ignore[arg-type]
    return cells, _paired(given, len(cells.values))


def matched(data: Any, covariates: Any, form: Form, covariate_form: Form) -> tuple[Cells, Cells]:
    """Return new examples and covariates, with the columns in the fit's order."""
    require_same_order({"x": data, "covariates": covariates})
    source = _read(data)
    cells = _matching(source, form, "examples")
    in_table = isinstance(source, Columns) and covariate_form.names is not None
    if in_table and (covariates is None or _names(covariates) == covariate_form.names):
        return cells, _paired(_chosen(source, covariate_form.names), len(cells.values))  # type: ignore[arg-type]
    return cells, matched_covariates(covariates, covariate_form, len(cells.values))


def matched_covariates(covariates: Any, form: Form, count: int) -> Cells:
    """Return covariates for `count` examples, if the fit had any."""
    if form.shape == (0,):
        if covariates is not None:
            raise DataError("The model was fitted without covariates.")
        return _none(count)
    if covariates is None:
        raise DataError(f"The model needs each example's {form.shape[0]} covariates.")
    return _paired(_matching(_as_matrix(_read(covariates)), form, "covariates"), count)


def _read(data: Any) -> np.ndarray | Columns:
    return data if isinstance(data, Columns) else arrays.read(data)


def _names(covariates: Any) -> list[str] | None:
    named = isinstance(covariates, list | tuple) and all(isinstance(x, str) for x in covariates)
    return list(covariates) if named else None


def _none(count: int) -> Cells:
    return Cells(np.empty((count, 0), np.float32), (0,), None)


def _as_matrix(source: np.ndarray | Columns) -> np.ndarray | Columns:
    return source if isinstance(source, Columns) else source.reshape(len(source), -1)


def _chosen(source: Columns, names: list[str]) -> Cells:
    if not names:
        raise DataError("No column is left to model.")
    return Cells(source.matrix(names), (len(names),), names)


def _whole(source: np.ndarray | Columns) -> Cells:
    if isinstance(source, Columns):
        return _chosen(source, source.names)
    if source.ndim < 2:
        raise DataError(
            f"The data have shape {source.shape}. The first axis must count the examples, so pass "
            "x[None] for one example, or x[:, None] for one column."
        )
    cells = Cells(source.reshape(len(source), -1), source.shape[1:], None)
    if source.dtype.kind == "f" and (infinite := cells.find(lambda x: np.isinf(cells.values[x]))):
        raise DataError(f"In the data, {infinite}. Mark a missing cell with NaN.")
    return cells


def _matching(source: np.ndarray | Columns, form: Form, what: str) -> Cells:
    # Columns that are only numbered are taken in order, unless the fit used those numbers.
    if (
        isinstance(source, Columns)
        and form.names is not None
        and (source.has_header or set(form.names) <= set(source.names))
    ):
        for name in form.names:
            if name not in source.names:
                hint = nearest(name, source.names)
                raise DataError(f"The fit has a column {name!r}, which the data lack. {hint}")
        return _chosen(source, form.names)
    cells = _whole(source)
    found, wanted = ([size for size in each.shape if size > 1] for each in (cells, form))
    flat = min(len(found), len(wanted)) <= 1 and math.prod(found) == math.prod(wanted)
    if found != wanted and not flat:
        raise DataError(
            f"Each of these {what} has shape {cells.shape}, but the fitted ones had shape "
            f"{form.shape}. The first axis must count the examples."
        )
    return cells


def _paired(covariates: Cells, count: int) -> Cells:
    if len(covariates.values) != count:
        raise DataError(f"There are {count} examples, but covariates for {len(covariates.values)}.")
    if (missing := np.isnan(covariates.values)).any():
        raise DataError(f"Covariates cannot be missing, but {covariates.first(missing)}.")
    return covariates
