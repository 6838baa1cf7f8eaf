"""Arrays and figures, written in the format that the file's name says."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

lazy import numpy as np
lazy from matplotlib.figure import Figure

from platewise.errors import FileError
from platewise.io import files
lazy from platewise.io.tables import sources

NUMBERS = ".npy", ".csv", ".parquet"
PICTURES = ".png", ".pdf", ".svg"


def check(out: Path | None, endings: tuple[str, ...], *inputs: Path | None) -> None:
    """Refuse, before any work, an output that cannot be written."""
    if out is None:
        return
    if out.suffix.lower() not in endings:
        raise FileError(f"Cannot write {str(out)!r}. Its name must end in {', '.join(endings)}.")
    files.check_output(out, *filter(None, inputs))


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
    sources.write_table([columns], out or sys.stdout.buffer)
