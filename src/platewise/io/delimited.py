"""CSV and its kin. chardet finds the encoding, and DuckDB finds the separator and reads."""

import csv
import glob
import io
import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import chardet
import duckdb
import pyarrow as pa

from platewise.errors import DataError, FileError
from platewise.io import numerals, sheets
from platewise.io.sheets import MARGIN, Row, Source

# A few accents cannot tell one code page from another, and a guess that varied from file to file
# would read a group's id in two ways. So there is one: that of Western Windows.
_ENCODINGS = "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"
_COMPRESSED = ".gz", ".zst", ".bz2"
_LONGEST_LINE = 2_000_000
_RESAVE = "Save it as CSV UTF-8 or as .xlsx."
_OPTIONS: dict[str, Any] = {
    "auto_detect": False,
    # The header is skipped, because DuckDB would rename names that differ only in case.
    "header": False,
    "quotechar": '"',
    "escapechar": '"',
    "comment": "",
    "na_values": ["", "NA", " NA"],
    "allow_quoted_nulls": False,
    "hive_partitioning": False,
    "compression": "none",
}
_SNIFF = """select Delimiter from sniff_csv(?, header = false, all_varchar = true, quote = '"',
    escape = '"', comment = '', {} = true)"""
# The one comma of a cell such as 1,5 in a line that has another separator.
_DECIMAL_COMMA = re.compile(
    r"(?m)(?:(?<=[;\t|])|^(?=.*[;\t|]))([^,;\t|\n]*\d),(?=\d[^,;\t|\n]*(?:[;\t|]|$))"
)


def read(path: Path, formula: str | None) -> Source:
    """Read the wanted columns of a text file, as text."""
    # Python's reader looks at the first and last rows, and must take any cell that DuckDB does.
    usual_limit = csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            duckdb.connect(config={"autoinstall_known_extensions": False}) as connection,
        ):
            connection.execute("set enable_progress_bar = false")
            return _read(connection, path, formula, Path(folder, "table.csv"))
    except UnicodeError as error:
        raise FileError(
            f"Cannot read {str(path)!r}: it is not text in UTF-8, UTF-16 or Windows-1252. {_RESAVE}"
        ) from error
    except (duckdb.Error, csv.Error, pa.ArrowException, OSError) as error:
        reason = " ".join(str(error).split("Possible")[0].split("The search space")[0].split())
        raise FileError(
            f"Cannot read {str(path)!r} as CSV. Every row needs as many cells as the header, and "
            f"every quote needs closing. The reader said: {reason[:400]}"
        ) from error
    finally:
        csv.field_size_limit(usual_limit)


def _read(
    connection: duckdb.DuckDBPyConnection, path: Path, formula: str | None, scratch: Path
) -> Source:
    is_compressed = path.suffix in _COMPRESSED
    with pa.input_stream(path) if is_compressed else path.open("rb") as stream:
        content = stream.read()
    encoding = _encoding(content)
    is_utf8 = encoding in ("ascii", "utf-8", "utf-8-sig")
    if not is_utf8:
        content = content.decode(encoding).encode()

    lines = list(itertools.islice(_lines(content), 2 * MARGIN))
    separator = _separator(connection, lines, formula, scratch)
    opening = _rows(lines, separator)[:MARGIN]
    if not any(map(any, opening)):
        raise DataError(f"{str(path)!r} is empty.")
    head = _trimmed(sheets.header(opening, formula), opening)
    above = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    list(itertools.islice(above, head.start))
    last = _last_lines(content, above.line_num, separator)
    closing = [_rows([line], separator)[0] for line in last]
    end = len(closing) - sheets.footnotes(closing, head, formula)

    spacing = _spacing(separator, len(head.names))
    has_notes = any(line.strip("\n") for line in last[end:])
    if is_compressed or not is_utf8 or has_notes or _is_untidy(content, spacing):
        _write_tidy(content, spacing, len(last) - end, scratch)
        path = scratch
    del content

    columns, num_rows = _columns(connection, path, separator, head)
    first = lines[above.line_num :]
    # The two ends must match the columns row for row. In one column, an empty line is a row.
    skipped = re.compile(rf"({spacing})?\n?" if len(head.names) > 1 else "(?!)").fullmatch
    ends = (
        _rows(itertools.filterfalse(skipped, first), separator),
        [row for row, line in zip(closing[:end], last, strict=False) if not skipped(line)],
    )
    result = sheets.source(head, columns, num_rows, ends, closing[end:])
    notes = [f"The file was read as Windows-1252. Do its labels look wrong? {_RESAVE}"]
    return result._replace(
        continental=separator == ";"
        or any(numerals.has_decimal_comma(x) for row in opening for x in row),
        notes=(*notes * (encoding == "windows-1252"), *result.notes),
    )


def _encoding(content: bytes) -> str:
    # The first accent may be anywhere, and as the last byte it would pass for UTF-8 cut short.
    evidence = content[: chardet.DEFAULT_MAX_BYTES] if content.isascii() else content * 2
    found = chardet.detect(evidence, max_bytes=len(evidence) + 1, include_encodings=_ENCODINGS)
    return (found["encoding"] or "utf-8").lower()


def _columns(
    connection: duckdb.DuckDBPyConnection, path: Path, separator: str, head: sheets.Header
) -> tuple[list[pa.Array], int]:
    names = [f"column{place}" for place in range(len(head.names))]
    layout = {"sep": separator, "skiprows": head.start, "columns": dict.fromkeys(names, "varchar")}
    relation = connection.read_csv(glob.escape(str(path.absolute())), **_OPTIONS | layout)
    # With no column wanted, the first still counts the rows.
    chosen = relation.select(", ".join(names[place] for place in head.wanted or [0]))
    table = chosen.to_arrow_reader().read_all()
    return [each.combine_chunks() for each in table.columns[: len(head.wanted)]], table.num_rows


def _lines(content: bytes) -> io.TextIOWrapper:
    """Open UTF-8 text so that every kind of line ending reads as one."""
    return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig")


def _rows(lines: Iterable[str], separator: str) -> list[Row]:
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in rows]


def _separator(
    connection: duckdb.DuckDBPyConnection, lines: list[str], formula: str | None, scratch: Path
) -> str:
    """Ask DuckDB, which would be misled by decimal commas or by a sample that ends in a quote."""
    quotes = itertools.accumulate(line.count('"') for line in lines)
    end = max((j for j, count in enumerate(quotes, 1) if count % 2 == 0), default=len(lines))
    sample = "".join(lines[:end])
    if not sample.strip():
        return ","
    scratch.write_bytes(_DECIMAL_COMMA.sub(r"\1.", sample).encode())
    # It either trusts the first line, which may be a title, or looks for the most columns.
    answers = [
        connection.execute(_SNIFF.format(way), [glob.escape(str(scratch))]).fetchall()[0][0]
        for way in ("ignore_errors", "null_padding")
    ]
    if answers[0] == answers[1]:
        return answers[0]
    return max(answers, key=lambda each: sheets.relevance(_rows(lines, each), formula))


def _trimmed(head: sheets.Header, opening: list[Row]) -> sheets.Header:
    """Drop the header's spare separators, if some rows lack them."""
    names = list(head.names)
    shortest = min((len(row) for row in opening[head.start :] if len(row) > 1), default=len(names))
    while len(names) > shortest and not names[-1]:
        names.pop()
    return head._replace(names=names, wanted=[j for j in head.wanted if j < len(names)])


def _spacing(separator: str, width: int) -> str:
    """Match the lines that are not rows. With all its separators, a line is a row of gaps."""
    space = "[{}]".format(" \t".replace(separator, ""))
    if width <= 2:
        return f"{space}+" if width == 2 else "[\t]+"
    return f"(?:{space}+|{space}*(?:[{separator}]{space}*){{1,{min(width - 2, MARGIN)}}})"


def _last_lines(content: bytes, num_above: int, separator: str) -> list[str]:
    """Return the last lines that are below the header, and not part of a cell of several lines."""
    start, count, filler = len(content), 0, " \t\r\n" + separator
    while start > 0 and count < MARGIN + num_above + 2:
        start, end = content.rfind(b"\n", 0, start), start
        count += bool(content[start + 1 : end].strip(filler.encode()))
    lines = list(_lines(content[start + 1 :] if start > 0 else content))[num_above:]
    lines = lines[len(lines) - sheets.margin(bool(x.strip(filler)) for x in reversed(lines)) :]
    return [*itertools.takewhile(lambda line: line.count('"') % 2 == 0, reversed(lines))][::-1]


def _is_untidy(content: bytes, spacing: str) -> bool:
    """Look for mixed line endings and lines of spacing, so that a clean file needs no copy."""
    offsets = pa.array([0, len(content)], pa.int64()).buffers()[1]
    whole = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(content)])
    mixed = r"\r[^\n]|\r$|[^\r]\n|^\n|" if b"\r" in content else ""
    return numerals.pc.match_substring_regex(whole, rf"{mixed}\n{spacing}\r?(\n|$)")[0].as_py()


def _write_tidy(content: bytes, spacing: str, num_notes: int, scratch: Path) -> None:
    """Write the text without its last lines. Spacing stays as empty lines, for their numbers."""

    def blocks() -> Iterator[str]:
        text, held = _lines(content), []
        while lines := text.readlines(1 << 20):
            held += lines
            yield "".join(held[: max(len(held) - num_notes, 0)])
            held = held[max(len(held) - num_notes, 0) :]

    with scratch.open("w", encoding="utf-8", newline="") as file:
        file.writelines(re.sub(rf"(?m)^{spacing}$", "", block) for block in blocks())
