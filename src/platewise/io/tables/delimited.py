"""CSV and its kin. chardet finds the encoding, and Arrow reads the rows below the header."""

import codecs
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable

import pyarrow as pa
from pyarrow import csv as arrow_csv
lazy import chardet

from platewise.errors import DataError, FileError
from platewise.io.tables import numerals, sheets, totals
from platewise.io.tables.sheets import MARGIN, Header, Row, Source
from platewise.io.tables.table_file import TableFile, explaining

# What spreadsheets write. Among all code pages, a few accents would pass for a rare alphabet.
_ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"),
    *(f"cp{page}" for page in (*range(1250, 1258), 932, 949)),
    *("gb18030", "big5"),
]
# The commonest code page wins a close call, such as that between Spanish ñ and Polish ń.
_PRIOR: dict[str | None, float] = {"Windows-1252": 1.6}
_LONGEST_LINE = 2_000_000
_MANY_ROWS = 100_000
_AS_CSV = " as CSV, whose rows are as wide as the header, with no notes and no quote left open"
_PRINTABLE = b"\t\n\r" + bytes(range(32, 256))
_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'


def read(content: bytes, file: TableFile, formula: str | None) -> Source:
    """Read the wanted columns of a text file, as text."""
    if (encoding := file.encoding or _likeliest_encoding(content)) is None:
        raise FileError(
            f"Cannot read {str(file)!r}: it is not text, and its name gives no format. If it is "
            "text with control characters, give its `encoding`."
        )
    with explaining(file, f" as text in {encoding}. Give its `encoding`"):
        text = content.decode(encoding)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Python's reader looks at the first and last rows, and must take any cell that Arrow does.
    usual_limit = csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))
    try:
        with explaining(file, _AS_CSV):
            source = _read(text.removeprefix("\ufeff").removesuffix("\x1a"), str(file), formula)
    finally:
        csv.field_size_limit(usual_limit)
    if file.encoding or content.isascii() or codecs.lookup(encoding).name.startswith("utf"):
        return source
    note = f"The file was read as {encoding}. If its labels look wrong, give its `encoding`."
    return source._replace(notes=(note,))


def _likeliest_encoding(content: bytes) -> str | None:
    if not content.translate(None, _PRINTABLE) and (content.isascii() or _is_utf8(content)):
        return "utf-8"
    # The first accent may be anywhere, so all of the file is evidence.
    found = chardet.detect_all(
        content, ignore_threshold=True, max_bytes=len(content) + 1, include_encodings=_ENCODINGS
    )
    return max(found, key=lambda x: x["confidence"] * _PRIOR.get(x["encoding"], 1))["encoding"]


def _is_utf8(content: bytes) -> bool:
    return content.decode(errors="ignore").encode() == content


def _read(text: str, name: str, formula: str | None) -> Source:
    if not re.search(r"[^\s,;|]", text):
        raise DataError(f"{name!r} is empty.")
    separator = _separator(_first_lines(text), formula)
    if separator == " ":
        text = re.sub(r'("[^"]*")|(?<![^\n]) +| +(?=[ \n]|\Z)', r"\1", text)
    lines = _first_lines(text)
    opening = _rows(lines, separator)[:MARGIN]
    head = _aligned(sheets.header(opening, formula), opening, lines[-1], separator, formula)
    width, opening = len(head.names), opening[head.start :]

    # With all its separators, an empty line is a row of gaps. With fewer, it is only spacing.
    if width > 1:
        space = "[{}]*+".format(" \t".replace(separator, ""))
        spacing = rf"{space}(?:[{separator}]{space}){{0,{width - 2}}}"
        text = re.sub(rf"\n(?=[ \t{separator}]){spacing}(?=\n|\Z)", "\n", text)
        opening = [row for row in opening if any(row) or len(row) >= width]
    # Where a deep model's gaps are empty cells, a last row of them is an example too.
    has_gaps = formula is None and any(any(x) and not all(x[1:width]) for x in opening)
    end = text.find("\n", len(text.rstrip(" \t\n`" + separator * (not has_gaps))))
    text = text[: end + 1] if end >= 0 else text

    try:
        columns, num_rows = _columns(text, separator, head)
    except ValueError:
        # A note is the likeliest cause of a ragged row near the end.
        rows = list(filter(None, _rows(io.StringIO(text), separator)[head.start :]))
        totals.refuse_suspect_row([], [], len(rows), width, [], rows)
        raise
    if '"' in text and text.count("\n", 0, -1) >= head.start + num_rows:
        _refuse_lone_quotes(text, separator, width, name)
    last = text[-_LONGEST_LINE:].split("\n")[-MARGIN:]
    whole = itertools.takewhile(lambda x: x.count('"') % 2 == 0, filter(None, reversed(last)))
    closing = [_rows([line], separator)[0] for line in whole][::-1]
    has_commas = any(numerals.has_decimal_comma(cell) for row in opening for cell in row)
    decimal = "," if separator == ";" or has_commas else "." if separator == "," else None
    return sheets.source(head, columns, num_rows, opening, closing)._replace(decimal=decimal)


def _first_lines(text: str) -> list[str]:
    return [x[0] for x in itertools.islice(re.finditer(r".*\n|.+", text), 2 * MARGIN)]


def _rows(lines: Iterable[str], separator: str) -> list[Row]:
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in rows]


def _separator(lines: list[str], formula: str | None) -> str:
    """Choose the one that shows the model's columns, and then the one that gives even rows."""

    def merit(separator: str) -> tuple[int, int]:
        rows = _rows(lines, separator)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return sheets.relevance(rows, formula), max(widths.values(), default=0)

    merits = {separator: merit(separator) for separator in "\t;|,"}
    best = max(merits, key=merits.__getitem__)
    # Titles and labels have spaces too, so spaces must win on both counts.
    relevance, even = merit(" ")
    if relevance > merits[best][0] and even >= max(merits[best][1], 1):
        return " "
    return best if merits[best][1] else ","


def _aligned(
    head: Header, opening: list[Row], line: str, separator: str, formula: str | None
) -> Header:
    """Give the header a cell for R's row names, or drop spare ones that some rows lack."""
    names, rows = head.names, [row for row in opening[head.start :] if len(row) > 1]
    is_one_short = all(len(row) == len(names) + 1 and row[-1] for row in rows)
    if rows and is_one_short and separator in " \t" and line.startswith('"'):
        return Header.of(["", *names], formula, head.start)
    while len(names) > min(map(len, rows), default=len(names)) and not names[-1]:
        names = names[:-1]
    return Header.of(names, formula, head.start)


def _columns(text: str, separator: str, head: Header) -> tuple[list[pa.Array], int]:
    names = [f"column{place}" for place in range(len(head.names))]
    # A title or a name may take several lines.
    above = csv.reader(lines := _first_lines(text), delimiter=separator, skipinitialspace=True)
    num_lines = max((above.line_num for _ in itertools.islice(above, head.start)), default=0)
    start = sum(map(len, lines[:num_lines]))
    if start == len(text):
        return [pa.array([], pa.string())] * len(head.wanted), 0
    text = _with_tight_quotes(text, start, separator)
    # Only a single thread can number a ragged row, and each further one would keep its own heap.
    layout = arrow_csv.ReadOptions(
        use_threads=False, block_size=2 * _LONGEST_LINE, skip_rows=num_lines, column_names=names
    )
    dialect = arrow_csv.ParseOptions(
        delimiter=separator, newlines_in_values='"' in text, ignore_empty_lines=len(names) > 1
    )
    cells = arrow_csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()),
        null_values=numerals.MISSING,
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
        # With no column wanted, the first still counts the rows.
        include_columns=[names[place] for place in head.wanted or [0]],
    )
    try:
        table = arrow_csv.read_csv(pa.py_buffer(text.encode()), layout, dialect, cells)
    except pa.ArrowInvalid:
        # Spare separators at the end of a row hide nothing.
        cell = rf"(?>{_QUOTED}|[^{separator}\n]*)"
        row = rf"(?m)^({cell}(?:[{separator}]{cell}){{{len(names) - 1}}})[{separator}]*$"
        text = text[:start] + re.sub(row, r"\1", text[start:])
        table = arrow_csv.read_csv(pa.py_buffer(text.encode()), layout, dialect, cells)
    chunked, columns, num_rows = table.columns[: len(head.wanted)], [], table.num_rows
    del table
    # The chunks' memory goes back as they are joined, so that the cells are never held twice.
    while chunked:
        columns.append(chunked.pop(0).combine_chunks())
        if num_rows > _MANY_ROWS:
            pa.default_memory_pool().release_unused()
    return columns, num_rows


def _with_tight_quotes(text: str, start: int, separator: str) -> str:
    """Take the spaces from around quoted cells, and refuse one left open, which Arrow would not."""
    opens, closes = rf"(?<![^{separator}\n])", rf"(?![^{separator}\n])"
    if re.compile(rf'(?:[^"]*+{opens}{_QUOTED}{closes})*+[^"]*+').fullmatch(text, start):
        return text

    def tight(found: re.Match[str]) -> str:
        if found[1] is None:
            line = text.count("\n", 0, start + found.start()) + 1
            raise ValueError(f"the quote that opens a cell on line {line} does not end it")
        return found[1]

    space = "" if separator == " " else " *+"
    return text[:start] + re.sub(
        rf'{opens}{space}(?:({_QUOTED}){space}{closes}|")', tight, text[start:]
    )


def _refuse_lone_quotes(text: str, separator: str, width: int, name: str) -> None:
    """Refuse a quoted cell whose lines are rows, as between two ditto or inch marks."""
    lines = [line + "\n" for line in text.split("\n")]
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    for _ in reader:
        if reader.line_num > start + 1:
            # Quoted cells are blanked, and the one quote that is left over is read as a letter.
            spanned = (x for x in lines[start : reader.line_num] if x.strip())
            bare = (re.sub(r'"[^"]*"', "", x).replace('"', "q") for x in spanned)
            first, *others = _rows(bare, separator)
            numeric = list(map(numerals.is_number, first))
            if len(first) >= width and any(
                len(row) == len(first)
                and not any(map(numerals.is_word, itertools.compress(row, numeric)))
                for row in others
            ):
                raise FileError(
                    f"In {name!r}, a quote opens a cell on line {start + 1} and closes it on line "
                    f"{reader.line_num}, which would hide rows. Remove the two quotes, or write "
                    'each as """".'
                )
        start = reader.line_num
