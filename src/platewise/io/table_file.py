"""A table's file: how to read it, and its bytes once they are decompressed."""

import dataclasses
import functools
import io
import os
import sys
from pathlib import Path
lazy import zipfile
lazy from compression import bz2, gzip, lzma, zlib, zstd

from platewise.errors import FileError, ModelError, listed
from platewise.io import files

WORKBOOKS = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"
COMPRESSED = ".gz", ".bz2", ".xz", ".zst", ".zip"


@dataclasses.dataclass(frozen=True)
class TableFile:
    """A path with the options that its file needs. It can stand wherever a table's path can.

    Attributes:
        path: The file, or `-` for standard input.
        encoding: That of its text, such as `cp1251`. By default it is detected.
        sheet: The name of a workbook's sheet. By default, the one that has the model's columns.
    """

    path: files.PathLike
    _: dataclasses.KW_ONLY
    encoding: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        endings = [each.lower() for each in files.expanded(self.path).suffixes]
        if self.sheet is not None and not isinstance(self.sheet, str):
            raise ModelError(f"sheet must be a sheet's name, not {self.sheet!r:.80}.")
        if self.sheet is not None and {*WORKBOOKS, ".zip"}.isdisjoint(endings):
            raise FileError(f"Only a workbook has a sheet, and {str(self)!r} is not one.")
        try:
            b"a".decode("ascii" if self.encoding is None else self.encoding, "ignore")
        except (LookupError, TypeError, ValueError) as error:
            raise ModelError(
                f"encoding must be a name such as 'utf-8' or 'cp1251', not {self.encoding!r:.80}."
            ) from error

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    __str__ = __fspath__

    def read(self) -> tuple[bytes, str]:
        """Return the decompressed bytes, and the ending that names their format, in lower case."""
        name = Path(Path(self).name.lower())
        try:
            content = _standard_input() if str(self) == "-" else files.expanded(self).read_bytes()
            if name.suffix == ".zip":
                return self._unzipped(content)
            if name.suffix in COMPRESSED:
                codec = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}[name.suffix]
                return codec.decompress(content), Path(name.stem).suffix
            return content, name.suffix
        except FileError:
            raise
        except (
            *(OSError, EOFError, RuntimeError, ValueError),
            *(zipfile.BadZipFile, lzma.LZMAError, zlib.error, zstd.ZstdError),
        ) as error:
            reason = getattr(error, "strerror", None) or error
            raise FileError(f"Cannot read {str(self)!r}: {reason}.") from error

    def _unzipped(self, content: bytes) -> tuple[bytes, str]:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            # macOS adds a hidden companion to each file.
            names = [x for x in archive.namelist() if x[-1:] != "/" and Path(x).name[:1] != "."]
            if len(names) != 1:
                raise FileError(f"{str(self)!r} must hold one file, but holds [{listed(names)}].")
            return archive.read(names[0]), Path(names[0]).suffix.lower()


@functools.cache
def _standard_input() -> bytes:
    """A comparison reads its table once for each fit."""
    return sys.stdin.buffer.read() if sys.stdin else b""
