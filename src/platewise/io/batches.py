"""A table as batches of rows. Only a large Parquet file or folder has more than one."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from platewise.io.pieces import Pieces
from platewise.io.tables import sources
from platewise.io.tables.parquet import Parquet
from platewise.io.tables.table import Table

MAX_WHOLE_ROWS = 2**20
ROWS = 2**18


def read(data: Any, formula: str, *, whole: bool = False) -> Pieces[Table]:
    """Read the columns whose names appear in a formula's text, now or as they are needed."""
    if whole or (dataset := Parquet.named_by(data)) is None or dataset.num_rows <= MAX_WHOLE_ROWS:
        return Pieces.of(Table.read(data, formula))
    return Pieces(functools.partial(_each, dataset, formula))


def _each(dataset: Parquet, formula: str) -> Iterator[Table]:
    before = 0
    for rows in dataset.batches(formula, ROWS):
        source = sources.from_arrow(rows, formula, dataset)
        places = np.arange(len(rows))
        yield Table(source._replace(row_numbers=before + places), places)
        before += len(rows)


def sample_of(batches: Pieces[Table]) -> Table:
    """Return the first batch, as a table whose `over` visits them all."""
    first = batches.first
    return first if batches.is_resident else dataclasses.replace(first, whole=batches)
