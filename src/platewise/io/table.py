"""What a table's cells mean: which are missing, which are numbers and which are labels."""

import contextlib
import dataclasses
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from platewise.errors import DataError, nearest
from platewise.io import dates, numerals, sources
from platewise.io.numerals import BOOLEAN, NUMBER, TRUE, pc
from platewise.io.pieces import Pieces
from platewise.io.sheets import Source

# Numbers dressed as currency, percentages, thousands or dates.
_DRESSED = re.compile(r"[-+−–(]?\s?[$€£¥]?\s?[-+−–]?\d[\d\s.,'’/:T-]*[%$€£¥)Z]?")  # noqa: RUF001
_BAND = re.compile(r"[<>≤≥]=?\s*\d+|\d+\s*\+|\d+\s*(-|to)\s*\d+|\d+ or (more|less|fewer)")
_WITH_UNIT = re.compile(r"[-+]?(\d[\d.,]* ?)([^\d\s.,_-]\S{0,9})|[A-Z]{3} ?-?\d[\d.,]*[.,]\d\d")
_GAP = re.compile(r"\W+|n\W?[ad]\W?|nan|null|missing", re.IGNORECASE)
# Spreadsheets translate their errors, and write them in capitals.
_NOT_AVAILABLE = ["#N/A", "#NV", "#N/D", "#N/B", "#I/T", "#SAKNAS!", "#PUUTTUU!", "#Н/Д"]  # noqa: RUF001
_ERROR = r"^(#[¡¿]?[\p{Lu}/0]{3,}[!?]|#{4,})$"
# A spreadsheet shortens an id to 6 digits, and a program's float to 16.
_ROUNDED_ID = r"^(\d([.,]\d+)?(E\+(1[1-9]|[2-9]\d)|e\+(1[6-9]|[2-9]\d))|(9\d{15}|\d{17,})\.0+)$"
_FEW_NUMBERS, _FEW_LEVELS = 12, 15
_MOST_LEVELS = 200
_INVISIBLE = "\0\u200b\ufeff"
_RARE = 0.03


class Labels(NamedTuple):
    """A column as codes into its levels.

    Attributes:
        codes: Each row's level.
        levels: The levels in use, in their declared order or else sorted.
        numeric: Whether the column's own type was a number.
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
        return Table(source, np.arange(source.num_rows))

    def prepared(self) -> Table:
        """Parse every column now, so that a thread can do it ahead of need."""
        for name in self.source.columns:
            # The formula may not use the column. If it does, the error is raised again.
            with contextlib.suppress(DataError):
                self._plain_numbers(name)
        return self

    def release(self) -> None:
        """Give the cells' memory back, whoever still holds the table."""
        for cache in (self.source.columns, *self._caches):
            cache.clear()
        pa.default_memory_pool().release_unused()

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, keep: np.ndarray) -> Table:
        return dataclasses.replace(self, rows=self.rows[keep])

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
        source = self.source._replace(columns=self.source.columns | {name: pa.array(whole)})
        cells, parsed = (
            {key: x for key, x in each.items() if key != name} for each in self._caches
        )
        return Table(source, self.rows, self.advice, cells, parsed)

    @property
    def _caches(self) -> tuple[dict, dict]:
        return self._cells, self._parsed

    def place(self, position: int | np.integer) -> str:
        """Name a row as the user would count it, from 1 and without the header."""
        return f"row {self.source.number(self.rows[position]) + 1}"

    def suggestion(self, name: str) -> str:
        """Say why a column may be absent."""
        if len(self.source.names) == 1 and re.search(r"[\s,;|]", self.source.names[0]):
            return (
                f"The data read as the one column {self.source.names[0]!r}. In a file, every line "
                "needs the same number of cells, separated by commas, semicolons, tabs, bars or "
                "spaces, and every quote needs closing."
            )
        return nearest(name, self.source.names)

    def missing(self, name: str) -> np.ndarray:
        numbers = self._plain_numbers(name)
        if numbers is not None:
            return self._chosen(np.isnan(numbers))
        return self._chosen(self._column(name).is_null().to_numpy(zero_copy_only=False))

    def is_boolean(self, name: str) -> bool:
        column = self._column(name)
        if self._is_written(name):
            return all(_all_match(cells, BOOLEAN) for cells in (column.drop_null()[:64], column))
        return pa.types.is_boolean(column.type)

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
        if len(counts) <= _MOST_LEVELS:
            counts = sum(self.over(lambda batch: batch._counts(name)), Counter())
        if _are_numbers(counts, is_written=self._is_written(name)):
            return False
        if len(counts) > _MOST_LEVELS:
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
        values = column.dictionary_decode() if self.declares_order(name) else column
        if pa.types.is_floating(values.type):
            numbers = values.to_numpy(zero_copy_only=False)
            # Beyond this, neighbouring whole numbers are one float.
            rounded = np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
        elif _is_text(values) and _any_match(pa.array(found.levels, pa.string()), _ROUNDED_ID):
            rounded = pc.match_substring_regex(values, _ROUNDED_ID)
        else:
            return found
        if pc.any(rounded := pa.array(rounded)).as_py():
            raise DataError(
                f"{self._first(name, values, rounded)}, a long id that a spreadsheet or a "
                "floating-point type has rounded. Import the original ids as text."
            )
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
        return Labels(rank[codes], levels, typed or name in self.source.stored_as_numbers)

    def _taken(self, name: str) -> pa.Array:
        column = self._column(name)
        return column if len(self) == len(column) else column.take(self.rows)

    def _chosen(self, values: np.ndarray) -> np.ndarray:
        return values if len(self) == len(values) else values[self.rows]

    def _column(self, name: str) -> pa.Array:
        """Return a column, with its text trimmed and its blank cells missing."""
        if name not in self._cells:
            if name not in self.source.columns:
                hint = self.suggestion(name)
                raise DataError(f"The formula uses {name!r}, which is not in the data. {hint}")
            if self.source.names.count(name) > 1:
                raise DataError(f"The data have more than one column called {name!r}.")
            column = self.source.columns[name]
            if pa.types.is_nested(
                getattr(column.type, "value_type", column.type)
            ) or pa.types.is_nested(column.type):
                raise DataError(f"Column {name!r} holds {column.type}, not single values.")
            is_written = _is_text(column) and name in self.source.written
            if is_written and (numbers := numerals.plain(column)) is not None:
                self._parsed[name] = numbers
            elif _is_text(column):
                padded = _composed(column)
                column = pc.utf8_trim_whitespace(pc.utf8_trim(padded, _INVISIBLE))
                blank = pc.equal(pc.binary_length(column), 0)
                if is_written:
                    # The reader knows a bare mark from a quoted one, but not one beside spaces.
                    marks = pc.is_in(column, pa.array(numerals.MISSING, column.type))
                    blank = pc.or_(blank, pc.and_(marks, pc.not_equal(column, padded)))
                if is_written and pc.any(pc.starts_with(column, "#")).as_py():
                    blank = pc.or_(blank, self._not_available(name, column))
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
                    numbers = numerals.plain(pc.match_substring_regex(column, f"^({TRUE})$"))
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
        if not _all_match(text, NUMBER):
            if _any_match(text.drop_null()[:8], dates.WRITTEN):
                return self._days(name, column, advice)
            text = numerals.ungrouped(text, continental=self.source.decimal == ",")
            self._require(name, column, text, NUMBER, f"a plain number. {advice}")
        has_points, has_commas = (pc.any(pc.match_substring(text, x)).as_py() for x in ".,")
        # A cell with both marks has shown which of them is the decimal one.
        is_shown = text is not column and _any_match(column, r"[.,]\d{3}[.,]")
        if not is_shown or (has_points and has_commas):
            self._refuse_grouped(name, text, ",", always=has_points)
            self._refuse_points(name, text)
        numbers = numerals.plain(pc.replace_substring(text, ",", "."))
        assert numbers is not None
        return numbers

    def _days(self, name: str, text: pa.Array, advice: str) -> np.ndarray:
        self._require(name, text, text, dates.WRITTEN, f"a date or a duration. {advice}")
        if (days := dates.written(text)) is None:
            raise DataError(
                f"{self._first(name, text, text.is_valid())}, and its dates could be read in "
                "several ways, or in none. Write them all as year-month-day, like 2024-02-01."
            )
        return days

    def _require(self, name: str, shown: pa.Array, text: pa.Array, pattern: str, kind: str) -> None:
        stray = pc.invert(pc.match_substring_regex(text, pattern))
        if pc.any(stray).as_py():
            raise DataError(f"{self._first(name, shown, stray)}, which is not {kind}")

    def _refuse_points(self, name: str, text: pa.Array) -> None:
        """Refuse points that may separate thousands, as in 1.250 beside 950 or a decimal comma."""
        if self.source.decimal == "." or name in self.source.stored_as_numbers:
            return
        if self.source.decimal == "," or _any_match(text, r"^[-+]?[1-9]\d{0,2}$"):
            self._refuse_grouped(name, text, ".")

    def _refuse_grouped(
        self, name: str, column: pa.Array, mark: str, *, always: bool = False
    ) -> None:
        """Refuse a column in which every use of a mark, as in 1,250, could separate thousands."""
        marked = pc.match_substring(column, mark)
        grouped, cells = rf"^[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$", column.filter(marked)
        if len(cells) and (always or all(_all_match(x, grouped) for x in (cells[:64], cells))):
            raise DataError(
                f"{self._first(name, column, marked)}, where {mark!r} could mark decimals or "
                "thousands. Save the table as CSV with commas, decimal points and no thousands "
                "separator."
            )

    def _not_available(self, name: str, column: pa.Array) -> pa.Array:
        """Flag a spreadsheet's own mark for a missing value, and refuse its other errors."""
        gaps = pc.is_in(column, pa.array(_NOT_AVAILABLE, column.type))
        errors = pc.and_not(pc.match_substring_regex(column, _ERROR), gaps)
        if pc.any(errors).as_py():
            raise DataError(
                f"{self._first(name, column, errors)}, which is a spreadsheet's error. Correct the "
                "cell, or empty it if the value is missing."
            )
        return gaps

    def _first(self, name: str, column: pa.Array, flags: pa.Array) -> str:
        row = pc.index(flags, True).as_py()
        return f"Column {name!r} has {column[row].as_py()!r} in row {self.source.number(row) + 1}"


def quoted(name: str) -> str:
    """Write a column's name as a formula needs it."""
    return name if name.isidentifier() else f"`{name}`"


def _are_numbers(counts: Counter[str], *, is_written: bool) -> bool:
    """Tell numbers or dates, however dressed or spoilt, from labels, given each text's count."""

    def share(texts: Iterable[str]) -> float:
        return sum(counts[text] for text in texts) / counts.total()

    words = [text for text in counts if not re.match(NUMBER, text)]
    is_whole = not any(mark in text for text in counts for mark in ".,")
    if not words:
        return is_written or not is_whole or len(counts) > _FEW_NUMBERS
    is_few, unbanded = len(counts) <= _FEW_LEVELS, [x for x in words if not _BAND.fullmatch(x)]
    if is_few and is_whole and not unbanded:
        return False
    dressed = [x for x in unbanded if _DRESSED.fullmatch(x) or re.match(dates.WRITTEN, x)]
    if dressed and share(dressed) >= share(words) / 2:
        return True
    # Grades K, 1, 2 and 3 are few labels that all recur. A stray word is rare, or marks a gap.
    recurs = any(counts[x] > 1 and not _GAP.fullmatch(x) for x in words) and share(words) >= _RARE
    if is_few and len(counts) <= counts.total() / 2 and recurs:
        return False
    # Labels such as 1a and 2b end in several ways, with no space or decimals.
    measures = [found for text in words if (found := _WITH_UNIT.fullmatch(text))]
    if len({found[2] for found in measures}) > 1:
        measures = [found for found in measures if not (found[1] or "").isdigit()]
    numbers = counts.keys() - words | {found[0] for found in measures if len(counts) > 3}
    return share(numbers) >= 0.5 or len(numbers) > max(len(counts) - len(numbers), 2)


def _composed(text: pa.Array) -> pa.Array:
    """Spell accents one way. Systems differ in it, and the two look the same."""
    if pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        return text
    encoded = text.dictionary_encode()
    composed = [unicodedata.normalize("NFC", each) for each in encoded.dictionary.to_pylist()]
    return pa.array(composed, text.type).take(encoded.indices)


def _is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def _all_match(text: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(text, pattern)).as_py())


def _any_match(text: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())
