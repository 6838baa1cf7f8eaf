"""A table's file: how to read it, and its bytes once they are decompressed."""

import contextlib
import dataclasses
import functools
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
lazy import zipfile
lazy from compression import bz2, gzip, lzma, zstd

from platewise.errors import FileError, ModelError, PlatewiseError, listed
from platewise.io import files

WORKBOOKS = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"
COMPRESSED = ".gz", ".bz2", ".xz", ".zst", ".zip"


@dataclasses.dataclass(frozen=True)
class TableFile:
    """A path, or `-` for standard input, with its text's `encoding` or its workbook's `sheet`."""

    path: files.PathLike
    _: dataclasses.KW_ONLY
    encoding: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        is_workbook = files.expanded(self.path).suffix.lower() in WORKBOOKS + COMPRESSED
        if self.sheet is not None and not (isinstance(self.sheet, str) and is_workbook):
            raise ModelError(f"sheet must be a name in a workbook, not {self.sheet!r} in '{self}'.")
        try:
            b"a".decode("ascii" if self.encoding is None else self.encoding, "ignore")
        except (LookupError, TypeError, ValueError) as error:
            raise ModelError(f"encoding must be like 'cp1251', not {self.encoding!r}.") from error

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    __str__ = __fspath__


def unpacked(file: TableFile) -> tuple[bytes, str]:
    """Return a file's decompressed bytes, and the ending that names their format, in lower case."""
    content = _standard_input() if str(file) == "-" else files.expanded(file).read_bytes()
    name = Path(Path(file).name.lower())
    if name.suffix == ".zip":
        archive = zipfile.ZipFile(io.BytesIO(content))
        # macOS adds a hidden companion to each file.
        names = [x for x in archive.namelist() if x[-1:] != "/" and Path(x).name[:1] != "."]
        if len(names) != 1:
            raise FileError(f"{str(file)!r} must hold one file, but holds [{listed(names)}].")
        return archive.read(names[0]), Path(names[0].lower()).suffix
    if name.suffix in COMPRESSED:
        codec = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}[name.suffix]
        return codec.decompress(content), Path(name.stem).suffix
    return content, name.suffix


@contextlib.contextmanager
def explaining(path: files.PathLike, kind: str = "") -> Iterator[None]:
    """Name the file in whatever a library raises, which for a damaged one may be anything."""
    try:
        yield
    except PlatewiseError, MemoryError:
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error)
        reason = " ".join(reason.split())[:400].rstrip(".")
        raise FileError(f"Cannot read {str(path)!r}{kind}: {reason}.") from error


@functools.cache
def _standard_input() -> bytes:
    """A comparison reads its table once for each fit."""
    return sys.stdin.buffer.read()
