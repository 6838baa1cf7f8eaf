"""Numeric data in bulk: arrays in memory, .npy, .npz and IDX files, and whole tables."""

import dataclasses
import gzip
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from platewise.errors import DataError, FileError, listed, nearest
from platewise.io.files import PathLike, existing
from platewise.runtime import spill
lazy from platewise.io.tables import sources
lazy from platewise.io.tables.table import Table

_IDX_NAME = re.compile(r"(\.idx\d?|-ubyte)(\.gz)?$", re.IGNORECASE)
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_ROW_LABELS = re.compile(r"|Unnamed: 0|__index_level_\d+__")
_UNREADABLE = OSError, ValueError, EOFError, KeyError, struct.error, zipfile.BadZipFile, zlib.error


@dataclasses.dataclass(frozen=True)
class Columns:
    """A table whose columns are wanted as numbers. `names` leaves out a saved index."""

    table: Table
    names: list[str]

    @property
    def has_header(self) -> bool:
        """Tell whether the names are more than the columns' positions."""
        return self.names != list(map(str, range(len(self.names))))

    def require(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.names:
                raise DataError(f"The data have no column {name!r}. {nearest(name, self.names)}")

    def matrix(self, names: Sequence[str]) -> np.ndarray:
        """Return some columns side by side, with NaN where a cell is missing."""
        self.require(names)
        values = np.full((len(names), len(self.table)), np.nan)
        for column, name in zip(values, names, strict=True):
            present = ~self.table.missing(name)
            column[present] = self.table.where(present).numbers(name)
        return values.T


def read(data: Any, key: str | None = None) -> np.ndarray | Columns:
    """Read an array, a table or a path. `key` names one of the arrays in a .npz file."""
    is_path = isinstance(data, str | os.PathLike)
    name = Path(data).name.lower() if is_path else ""
    if key is not None and not name.endswith(".npz"):
        raise FileError(f"Only a .npz file has keys, and {str(data)!r} is not one.")
    if name.endswith((".npy", ".npz")) or _IDX_NAME.search(name):
        return _numbers(_from_file(data, key))
    if is_path or isinstance(data, Mapping) or hasattr(data, "columns"):
        return _columns(data)
    return _numbers(data)


def _from_file(path: PathLike, key: str | None) -> np.ndarray:
    path = existing(path)
    try:
        if _IDX_NAME.search(path.name):
            return _idx(path)
        if path.suffix.lower() == ".npy" and spill.is_large(path.stat().st_size, None):
            return np.lib.format.open_memmap(path, "r")
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return content
            keys = content.files
            if key in keys or (key is None and len(keys) == 1):
                return content[key or keys[0]]
    except _UNREADABLE as error:
        raise FileError(
            f"Cannot read {str(path)!r}: it is not a whole array of numbers in the format that its "
            "name says."
        ) from error
    raise FileError(f"{str(path)!r} holds the arrays {listed(keys)}. Choose one with --key.")


def _idx(path: Path) -> np.ndarray:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        zeros, kind, rank = struct.unpack(">HBB", file.read(4))
        dtype = np.dtype(_IDX_TYPES[None if zeros else kind])  # type: ignore[index]
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        return np.frombuffer(file.read(), dtype).reshape(shape).astype(dtype.newbyteorder("="))


def _numbers(data: Any) -> np.ndarray:
    try:
        masked = isinstance(data, np.ma.MaskedArray)
        array = np.ma.filled(data.astype(float), np.nan) if masked else np.asarray(data)
    except (ValueError, TypeError) as error:
        raise DataError("The examples must all be numbers, and all of one shape.") from error
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        found = array.dtype if array.ndim else type(data).__name__
        raise DataError(f"The data must be a dense array of real numbers, or a table, not {found}.")
    if array.size == 0:
        raise DataError(f"The data are empty: their shape is {array.shape}.")
    return array


def _columns(data: Any) -> Columns:
    source = sources.load(data, None)
    table = Table(source, np.arange(source.num_rows), "Correct it, or leave it out with --drop.")
    if not len(table):
        raise DataError("The data have no rows.")
    if "" in source.columns and "" in source.names[1:]:
        raise DataError(f"Column {source.names.index('', 1) + 1} of the data has no name.")
    return Columns(table, [name for name in source.names if not _ROW_LABELS.fullmatch(name)])
