"""What a table's cells mean: which are missing, which are numbers and which are labels."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from platewise.errors import DataError, nearest
from platewise.io.pieces import Pieces
from platewise.io.tables import dates, factors, numerals, sources
from platewise.io.tables.numerals import BOOLEAN, NUMBER, TRUE, all_match, any_match, pc
from platewise.io.tables.sheets import Source

# Spreadsheets translate their errors, and write them in capitals.
_NOT_AVAILABLE = ["#N/A", "#NV", "#N/D", "#N/B", "#I/T", "#SAKNAS!", "#PUUTTUU!", "#Н/Д"]  # noqa: RUF001
_ERROR = r"^(#[¡¿]?[\p{Lu}/0]{3,}[!?]|#{4,})$"
# A spreadsheet shortens an id to 6 digits, and a program's float to 16.
_ROUNDED_ID = r"^(\d([.,]\d+)?(E\+(1[1-9]|[2-9]\d)|e\+(1[6-9]|[2-9]\d))|(9\d{15}|\d{17,})\.0+)$"
_MAX_LEVELS = 200
_matches = pc.match_substring_regex
_INVISIBLE = "\0\u200b\ufeff"


class Labels(NamedTuple):
    """A column as codes into the levels in use, in their declared order or else sorted.

    It is `numeric` if the column's own type was a number.
    """

    codes: np.ndarray
    levels: list[str]
    numeric: bool


@dataclasses.dataclass(frozen=True)
class Table:
    """Some rows of a source. Every value that it returns is for those rows only.

    If it stands for a table that is too large to hold, that is `whole`.
    """

    source: Source
    rows: np.ndarray
    advice: str = "Correct it, or write C({name}) if the column is a factor."
    _cells: dict[str, pa.Array] = dataclasses.field(default_factory=dict)
    _parsed: dict[str, np.ndarray | None] = dataclasses.field(default_factory=dict)
    whole: Pieces[Table] | None = None

    @staticmethod
    def read(data: Any, formula: str) -> Table:
        """Read the columns of a file or data frame whose names appear in a formula's text."""
        source = sources.load(data, formula)
        rows = np.arange(source.num_rows)
        return Table(source._replace(parsed={}), rows, _parsed=dict(source.parsed))

    def release(self) -> None:
        """Give the cells' memory back, whoever still holds the table."""
        for cache in (self.source.columns, self._cells, self._parsed):
            cache.clear()
        pa.default_memory_pool().release_unused()

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, keep: np.ndarray) -> Table:
        return self if keep.all() else dataclasses.replace(self, rows=self.rows[keep])

    def over[Outcome](self, function: Callable[[Table], Outcome]) -> list[Outcome]:
        """Apply a function to each batch of the whole table, to learn something of all its rows."""
        return [function(self)] if self.whole is None else self.whole.over(function)

    def keys(self, name: str) -> np.ndarray:
        """Return values that are equal exactly where the `labels` are, and far sooner."""
        column = self._taken(name)
        return (column.dictionary_decode() if self.declares_order(name) else column).to_numpy(False)

    def detached(self) -> Table:
        """Copy the cells, which may be the memory of an array that its owner goes on to change."""
        columns = {name: pa.concat_arrays([each]) for name, each in self.source.columns.items()}
        return Table(self.source._replace(columns=columns), self.rows)

    def assigned(self, name: str, values: Any) -> Table:
        """Give a column one value throughout, or one for each of the table's rows."""
        given = np.broadcast_to(np.asarray(values), len(self))
        whole = np.full(self.source.num_rows, given[0], given.dtype)
        whole[self.rows] = given
        self._column(name)
        columns = self.source.columns | {name: pa.array(whole)}
        source = self.source._replace(columns=columns, assigned=self.source.assigned | {name})
        cells, parsed = dict(self._cells), dict(self._parsed)
        cells.pop(name)
        parsed.pop(name, None)
        return dataclasses.replace(self, source=source, _cells=cells, _parsed=parsed, whole=None)

    def including(self, name: str, cells: pa.Array) -> Table:
        """Add a column, with a cell for each row of the source, to a copy."""
        names = self.source.names + [name] * (name not in self.source.names)
        source = self.source._replace(names=names, columns=self.source.columns | {name: cells})
        return Table(source, self.rows, _cells=dict(self._cells), _parsed=dict(self._parsed))

    def place(self, position: int | np.integer) -> str:
        """Name a row as the user would count it, from 1 and without the header."""
        return f"row {self.source.number(self.rows[position]) + 1}"

    def missing(self, name: str) -> np.ndarray:
        numbers = self._plain_numbers(name)
        if numbers is not None:
            return self._chosen(np.isnan(numbers))
        return self._chosen(self._column(name).is_null().to_numpy(zero_copy_only=False))

    def is_boolean(self, name: str) -> bool:
        column = self._column(name)
        if self._is_written(name):
            return all(all_match(cells, BOOLEAN) for cells in (column.drop_null()[:64], column))
        return pa.types.is_boolean(column.type)

    def kind(self, name: str) -> str:
        """Tell whether a column's `numbers` come from dates, durations or numbers."""
        return dates.kind(self._column(name))

    def declares_order(self, name: str) -> bool:
        return pa.types.is_dictionary(self._column(name).type)

    def is_factor(self, name: str) -> bool:
        """Decide whether a column holds labels, and refuse one that may be spoilt numbers."""
        column = self._column(name)
        if self.declares_order(name):
            return True
        if not _is_text(column) or self._plain_numbers(name) is not None:
            return False
        counts = self._counts(name)
        if len(counts) <= _MAX_LEVELS:
            counts = sum(self.over(lambda batch: batch._counts(name)), Counter())
        if not factors.is_factor(counts, is_written=self._is_written(name)):
            return False
        if len(counts) > _MAX_LEVELS:
            raise DataError(
                f"Column {name!r} is text with {len(counts)} different values, such as "
                f"{next(iter(counts))!r}. If it really is a fixed factor, write C({quoted(name)})."
            )
        return True

    def numbers(self, name: str) -> np.ndarray:
        """Return a column as finite numbers. Dates and durations are in days."""
        numbers = self._plain_numbers(name)
        if numbers is not None and self._is_written(name):
            self._refuse_points(name, self._column(name))
        numbers = self._chosen(self._local_numbers(name) if numbers is None else numbers)
        if not np.isfinite(numbers).all():
            position = np.argmin(np.isfinite(numbers))
            raise DataError(f"Column {name!r} is {numbers[position]} in {self.place(position)}.")
        return numbers

    def labels(self, name: str) -> Labels:
        """Return a column as labels, exactly as they are written."""
        found, column = self._levels(name), self._column(name)
        why = "a long id that a spreadsheet or a float has rounded. Import the ids as text."
        if pa.types.is_floating(column.type):
            values = column.to_numpy(zero_copy_only=False)
            # Beyond this, neighbouring whole numbers are one float.
            limit = 2.0 ** (np.finfo(values.dtype).nmant + 1)
            self._refuse(name, pa.array(np.abs(values) >= limit), why)
        elif _is_text(column) and any_match(pa.array(found.levels, pa.string()), _ROUNDED_ID):
            self._refuse(name, _matches(column, _ROUNDED_ID), why)
        return found

    def _is_written(self, name: str) -> bool:
        return _is_text(self._column(name)) and name in self.source.written

    def _counts(self, name: str) -> Counter[str]:
        codes, levels, _ = self._levels(name)
        return Counter(dict(zip(levels, np.bincount(codes).tolist(), strict=True)))

    def _levels(self, name: str) -> Labels:
        column = self._taken(name)
        if pa.types.is_float16(column.type):
            # Arrow cannot sort these. By way of text, 0.1 stays 0.1.
            column = pa.array(column.to_numpy(zero_copy_only=False).astype(str).astype(float))
        encoded = column if self.declares_order(name) else column.dictionary_encode()
        codes, values = encoded.indices.to_numpy(zero_copy_only=False), encoded.dictionary
        order = np.arange(len(values))
        if name in self.source.unordered or not self.declares_order(name):
            keys = {"exact": values}
            if _is_text(values):
                keys = {"caseless": pc.utf8_lower(values), **keys}
            if name in self.source.written and (numbers := numerals.plain(values)) is not None:
                keys = {"number": numbers, **keys}
            order = pc.sort_indices(pa.table(keys), [(key, "ascending") for key in keys]).to_numpy()
        if self.declares_order(name):
            order = order[np.bincount(codes, minlength=len(values))[order] > 0]
        rank = np.zeros(len(values), np.intp)
        rank[order] = np.arange(len(order))
        values = values.take(order)
        floating = pa.types.is_floating(values.type)
        levels = list(map(str, values.to_numpy() if floating else values.to_pylist()))
        typed = floating or pa.types.is_integer(values.type)
        numeric = typed or name in self.source.stored_as_numbers
        return Labels(codes=rank[codes], levels=levels, numeric=numeric)

    def _taken(self, name: str) -> pa.Array:
        column = self._column(name)
        return column if len(self) == len(column) else column.take(self.rows)

    def _chosen(self, values: np.ndarray) -> np.ndarray:
        return values if len(self) == len(values) else values[self.rows]

    def _column(self, name: str) -> pa.Array:
        """Return a column, with its text trimmed and its blank cells missing."""
        if name not in self._cells:
            if name not in self.source.columns:
                hint = nearest(name, self.source.names)
                raise DataError(f"The formula uses {name!r}, which is not in the data. {hint}")
            if self.source.names.count(name) > 1:
                raise DataError(f"The data have more than one column called {name!r}.")
            column = self.source.columns[name]
            kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
            if pa.types.is_nested(kind):
                raise DataError(f"Column {name!r} holds {column.type}, not single values.")
            is_written = _is_text(column) and name in self.source.written
            if (
                is_written
                and name not in self._parsed
                and (x := numerals.plain(column)) is not None
            ):
                self._parsed[name] = x
            if _is_text(column) and name not in self._parsed:
                # Systems differ in how they compose an accent, and the two look the same.
                padded = pc.utf8_normalize(column, "NFC")
                column = pc.utf8_trim_whitespace(pc.utf8_trim(padded, _INVISIBLE))
                blank = pc.equal(pc.binary_length(column), 0)
                if is_written:
                    # The reader knows a bare mark from a quoted one, but not one beside spaces.
                    marks = pc.is_in(column, pa.array(numerals.MISSING, column.type))
                    blank = pc.or_(blank, pc.and_(marks, pc.not_equal(column, padded)))
                if is_written and pc.any(pc.starts_with(column, "#")).as_py():
                    blank = pc.or_(blank, pc.is_in(column, pa.array(_NOT_AVAILABLE, column.type)))
                    why = "which is a spreadsheet's error. Correct the cell, or empty it."
                    self._refuse(name, pc.and_not(_matches(column, _ERROR), blank), why)
                column = pc.if_else(blank, None, column) if pc.any(blank).as_py() else column
            self._cells[name] = column
        return self._cells[name]

    def _plain_numbers(self, name: str) -> np.ndarray | None:
        """Return the whole column as numbers, if it is written in the usual way."""
        column, numbers = self._column(name), None
        if name not in self._parsed:
            if self._is_written(name):
                numbers = numerals.plain(column)
                if numbers is None and self.is_boolean(name):
                    numbers = numerals.plain(_matches(column, f"^({TRUE})$"))
            elif pa.types.is_temporal(column.type) and not pa.types.is_interval(column.type):
                numbers = dates.typed(column)
            elif not (_is_text(column) or pa.types.is_dictionary(column.type)):
                numbers = numerals.plain(column)
            self._parsed[name] = numbers
        return self._parsed[name]

    def _local_numbers(self, name: str) -> np.ndarray:
        """Read text with decimal commas or dates, or say which cell is not a number."""
        column = self._column(name)
        advice = self.advice.format(name=quoted(name))
        if not (_is_text(column) or self.declares_order(name)):
            raise DataError(f"Column {name!r} holds {column.type}, not numbers. {advice}")
        text = column = column.cast(pa.large_string())
        if any_match(text.drop_null()[:8], dates.WRITTEN):
            stray = pc.invert(_matches(text, dates.WRITTEN))
            self._refuse(name, stray, f"which is not a date or a duration. {advice}")
            if (days := dates.written(text)) is not None:
                return days
            why = "and its dates could be read in several ways, or in none, unlike 2024-12-31."
            self._refuse(name, text.is_valid(), f"{why} {advice}")
        if not all_match(text, NUMBER):
            text = numerals.ungrouped(text, continental=self.source.decimal == ",")
            stray = pc.invert(_matches(text, NUMBER))
            self._refuse(name, stray, f"which is not a plain number. {advice}")
        has_points, has_commas = (pc.any(pc.match_substring(text, x)).as_py() for x in ".,")
        # A cell with both marks has shown which of them is the decimal one.
        is_shown = text is not column and any_match(column, r"[.,]\d{3}[.,]")
        if not is_shown or (has_points and has_commas):
            self._refuse_grouped(name, text, ",", always=has_points)
            self._refuse_points(name, text)
        numbers = numerals.plain(pc.replace_substring(text, ",", "."))
        assert numbers is not None
        return numbers

    def _refuse_points(self, name: str, text: pa.Array) -> None:
        """Refuse points that may separate thousands, as in 1.250 beside 950 or a decimal comma."""
        if self.source.decimal == "." or name in self.source.stored_as_numbers:
            return
        if self.source.decimal == "," or any_match(text, r"^[-+]?[1-9]\d{0,2}$"):
            self._refuse_grouped(name, text, ".")

    def _refuse_grouped(
        self, name: str, column: pa.Array, mark: str, *, always: bool = False
    ) -> None:
        """Refuse a column in which every use of a mark, as in 1,250, could separate thousands."""
        marked = pc.match_substring(column, mark)
        grouped, cells = rf"^[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$", column.filter(marked)
        if len(cells) and (always or all(all_match(x, grouped) for x in (cells[:64], cells))):
            advice = "Save it as CSV with commas, decimal points and no thousands separator."
            self._refuse(name, marked, f"where {mark!r} could mark decimals or thousands. {advice}")

    def _refuse(self, name: str, flags: pa.Array, why: str) -> None:
        """Refuse the first of a whole column's cells that is flagged, if any is."""
        if (row := pc.index(flags, True).as_py()) >= 0:
            cell, number = self.source.columns[name][row].as_py(), self.source.number(row) + 1
            raise DataError(f"Column {name!r} has {cell!r} in row {number}, {why}")


def quoted(name: str) -> str:
    """Write a column's name as a formula needs it."""
    return name if name.isidentifier() else f"`{name}`"


def _is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
