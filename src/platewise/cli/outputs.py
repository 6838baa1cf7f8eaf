"""What the commands print, and what they write in the format that a file's name says."""

import contextlib
import itertools
import json
import logging
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

lazy import numpy as np
lazy import pyarrow as pa
lazy from matplotlib.figure import Figure
lazy from pyarrow import csv, parquet

from platewise.errors import FileError
from platewise.io import files
lazy from platewise.io.tables import sources
lazy from platewise.io.tables.parquet import ENDINGS as PARQUET
lazy from platewise.report.summary import json_ready

NUMBERS = ".npy", ".csv", ".parquet"
PICTURES = ".png", ".pdf", ".svg"


def check(out: Path | None, endings: tuple[str, ...], *inputs: Path | None) -> None:
    """Refuse, before any work, an output that cannot be written."""
    if out is None:
        return
    if out.suffix.lower() not in endings:
        raise FileError(f"Cannot write {str(out)!r}. Its name must end in {', '.join(endings)}.")
    files.check_output(out, *inputs)


def check_table(out: Path | None, *inputs: Path) -> None:
    """Do the same for CSV, which may have any name that does not promise another format."""
    if out is None:
        return
    if out.suffix.lower() in (*sources.OTHER_ENDINGS, ".tsv", ".json"):
        raise FileError(f"Cannot write {str(out)!r}. Choose a name that ends in .csv or .parquet.")
    files.check_output(out, *inputs)


def show(result: Any, as_json: bool) -> None:
    """Print a result, or its `to_dict`."""
    print(json_text(result.to_dict()) if as_json else result, flush=True)


def json_text(content: dict[Any, Any]) -> str:
    return json.dumps(json_ready(content), indent=2)


def show_reading_notes() -> None:
    """Say what the reading of a file assumes, where no summary will."""
    logger = logging.getLogger("platewise.io.tables.sources")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("Note: %(message)s"))
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)


def warn_of_verdict(fit: Any) -> None:
    if fit.verdict != "ok":
        print(f"This fit's verdict is {fit.verdict}. See 'platewise summary'.", file=sys.stderr)


def draw(figure: Figure, out: Path) -> None:
    with files.replacing(out) as scratch:
        figure.savefig(scratch, format=out.suffix[1:].lower(), dpi=120)


def write(
    values: Any,
    names: list[str] | None,
    out: Path | None,
    stack: tuple[str, Iterable[int]] | None = None,
) -> None:
    """Write an array as it is, or as a table with a row for each example.

    If its first axis is a `stack` of results, the table has each in turn, with its label.
    """
    values = np.asarray(values)
    if out is not None and out.suffix.lower() == ".npy":
        with files.replacing(out) as scratch, scratch.open("wb") as file:
            np.save(file, values, allow_pickle=False)
        return

    layers = values[None] if stack is None else values
    table = layers.reshape(layers.shape[0] * layers.shape[1], -1)
    columns = dict(zip(names or map(str, range(table.shape[1])), table.T, strict=True))
    if stack is not None:
        name = stack[0]
        while name in columns:
            name += "_"
        columns = {name: np.repeat(list(stack[1]), layers.shape[1])} | columns
    write_table([columns], out)


def write_table(batches: Iterable[Any], out: Path | None) -> None:
    """Write frames or dictionaries of columns as CSV or Parquet, or print them as CSV."""
    tables = (
        pa.table({str(name): pa.array(each, from_pandas=True) for name, each in columns.items()})
        for columns in batches
    )
    tables = itertools.chain([first := next(tables)], tables)
    with contextlib.ExitStack() as stack:
        if out is None:
            stream = sys.stdout.buffer
        else:
            stream = stack.enter_context(stack.enter_context(files.replacing(out)).open("wb"))
        if out is not None and out.suffix.lower() in PARQUET:
            writer = parquet.ParquetWriter(stream, first.schema)
        else:
            stream.write((",".join(map(_header_cell, first.column_names)) + "\n").encode())
            options = csv.WriteOptions(include_header=False)
            writer = csv.CSVWriter(stream, first.schema, write_options=options)
            tables = map(_with_inert_text, tables)
        with writer:
            for table in tables:
                writer.write_table(table)
        stream.flush()


def _with_inert_text(table: pa.Table) -> pa.Table:
    for index, field in enumerate(table.schema):
        if field.type in (pa.string(), pa.large_string()):
            cells = [each and _inert(each) for each in table[index].to_pylist()]
            table = table.set_column(index, field, pa.array(cells, field.type))
    return table


def _inert(text: str) -> str:
    """Keep a spreadsheet from running a cell, and a terminal from obeying it."""
    text = "".join(c if c.isprintable() else " " for c in text)
    # Where lists are separated by semicolons, a spreadsheet starts a cell after one, quoted or not.
    return re.sub(r'(^|;)(?=[\s"]*[-=+@])', r"\1'", text)


def _header_cell(name: str) -> str:
    name = _inert(name)
    return '"' + name.replace('"', '""') + '"' if re.search('[",;|]', name) else name
