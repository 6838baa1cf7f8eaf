"""Sort rows that come in any order into pieces that each hold whole groups."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from platewise.errors import DataError
from platewise.io.pieces import Pieces
from platewise.io.tables.sheets import Source
from platewise.io.tables.table import Table
from platewise.runtime.cluster import Cluster
from platewise.runtime.spill import Spill

# No formula can name this column.
_ROW_NUMBER = "`"


def by_group(
    batches: Pieces[Table], keys: Sequence[str], count: int, cluster: Cluster
) -> Pieces[Table]:
    """Deal the groups into `count` pieces for each process, at random, and keep this one's.

    Every process reads all the batches, so no row is sent anywhere. With no `keys`, each row is a
    group.
    """
    total, first = count * cluster.processes, count * cluster.process_id
    if total == 1 and batches.is_resident:
        return batches
    spill, first_batch = Spill(), batches.first
    like = first_batch.source._replace(columns={}, row_numbers=None)
    categorical = list(filter(first_batch.declares_order, keys))

    def deal(batch: Table) -> list[Callable[[], np.ndarray] | None]:
        piece = (_hashes(batch, keys) % total).astype(np.min_scalar_type(total))
        order = np.argsort(piece, kind="stable")
        cuts = np.searchsorted(piece[order], np.arange(first, first + count + 1))
        rows = to_arrow(batch, order[cuts[0] : cuts[-1]], categorical)
        return [
            spill.put(_to_bytes(rows[start:stop])) if stop > start else None
            for start, stop in itertools.pairwise((cuts - cuts[0]).tolist())
        ]

    dealt = [list(filter(None, each)) for each in zip(*batches.map(deal).each(), strict=True)]
    if not any(dealt):
        raise DataError(f"There are too few groups to share among {cluster.processes} processes.")

    def each() -> Iterator[Table]:
        for fetches in filter(None, dealt):
            parts = (pa.ipc.open_stream(pa.py_buffer(fetch())).read_all() for fetch in fetches)
            yield from_arrow(list(parts), like, categorical)

    return Pieces.of(next(each()), cluster) if count == 1 else Pieces(each, cluster=cluster)


def to_arrow(table: Table, positions: np.ndarray, plain: Sequence[str] = ()) -> pa.Table:
    """Take some rows, with their numbers. The `plain` columns leave their categories behind."""
    rows = table.rows[positions]
    columns = {name: column.take(rows) for name, column in table.source.columns.items()}
    for name in plain:
        columns[name] = columns[name].dictionary_decode()
    return pa.table(columns | {_ROW_NUMBER: table.source.number(rows)})


def from_arrow(parts: list[pa.Table], like: Source, plain: Sequence[str] = ()) -> Table:
    """Join what `to_arrow` took from the batches of one table."""
    joined = pa.concat_tables(parts)
    columns = {name: joined[name].combine_chunks() for name in joined.column_names}
    columns |= {name: columns[name].dictionary_encode() for name in plain}
    numbers = columns.pop(_ROW_NUMBER).to_numpy()
    source = like._replace(columns=columns, row_numbers=numbers, num_rows=len(joined))
    return Table(source, np.arange(len(joined)))


def _hashes(table: Table, keys: Sequence[str]) -> np.ndarray:
    """Hash each row's cells in some columns or, given none, its number."""
    found = np.zeros(len(table), np.uint64)
    for values in [table.keys(name) for name in keys] or [table.source.number(table.rows)]:
        found = found * np.uint64(3) + _hashed(values)
    return found


def checksum(table: Table, columns: Sequence[str]) -> int:
    """Digest the cells of some columns, in order."""
    found = 0
    for values in map(table.keys, columns):
        plain = _hashed(values) if values.dtype == object else values
        found = zlib.crc32(plain.view(np.uint8).data, found)
    return found


def _hashed(values: np.ndarray) -> np.ndarray:
    return pd.util.hash_array(values, categorize=False)  # type: ignore[attr-defined]


def _to_bytes(rows: pa.Table) -> np.ndarray:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as stream:
        stream.write_table(rows)
    return np.frombuffer(sink.getvalue(), np.uint8)
