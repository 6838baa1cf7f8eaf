"""A Parquet file, or a folder of them, read whole or a batch at a time."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
lazy from pyarrow import dataset

from platewise.errors import FileError
from platewise.io.files import existing, expanded
from platewise.io.tables.sheets import Header
from platewise.io.tables.table_file import explaining

ENDINGS = ".parquet", ".pq"


class Parquet:
    """A folder's files come in the order of their names, and `name=value` folders are `keys`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with explaining(path, " as Parquet"):
            found = dataset.dataset(path, partitioning="hive" if path.is_dir() else None)
            if not (schemas := [file.physical_schema for file in found.get_fragments()]):
                raise FileError(f"Cannot read {str(path)!r}: it is a folder with no Parquet files.")
            # One file may hold whole numbers where another has fractions, or nothing at all.
            stored = pa.unify_schemas(schemas, promote_options="permissive")
            # Arrow would take the keys 01 and 1 for one integer.
            self.keys = [name for name in found.schema.names if name not in stored.names]
            keys = pa.schema([(name, pa.string()) for name in self.keys])
            hive = dataset.partitioning(keys, flavor="hive")
            schema = pa.unify_schemas([stored, keys])
            self._dataset = dataset.dataset(path, schema, partitioning=hive)
            self.names, self.num_rows = schema.names, self._dataset.count_rows()

    @staticmethod
    def named_by(data: Any) -> Parquet | None:
        if not isinstance(data, str | os.PathLike):
            return None
        is_parquet = os.path.isdir(path := expanded(data)) or path.suffix.lower() in ENDINGS
        return Parquet(existing(path, or_folder=True)) if is_parquet else None

    def read(self, formula: str | None) -> pa.Table:
        with explaining(self.path, " as Parquet"):
            return self._dataset.to_table(self._wanted(formula))

    def batches(self, formula: str, size: int) -> Iterator[pa.Table]:
        """Yield about `size` rows at a time. Arrow would read far ahead across row groups."""
        waiting, count, wanted = [], 0, self._wanted(formula)
        with explaining(self.path, " as Parquet"):
            schema = self._dataset.schema
            for file in self._dataset.get_fragments():
                for row_group in file.split_by_row_group(schema=schema):
                    for batch in row_group.to_batches(schema, wanted, None, size, 1):
                        waiting.append(batch.replace_schema_metadata(schema.metadata))
                        if (count := count + len(batch)) > size / 2:
                            yield pa.Table.from_batches(waiting)
                            waiting, count = [], 0
        if count:
            yield pa.Table.from_batches(waiting)

    def _wanted(self, formula: str | None) -> list[str]:
        return [self.names[j] for j in Header.of(self.names, formula).wanted]
