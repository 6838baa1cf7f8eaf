"""Paths checked before work starts, and files that are written whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from platewise.errors import FileError

PathLike = str | os.PathLike[str]


def existing(path: PathLike) -> Path:
    """Return the path of a file that can be read."""
    path = Path(path).expanduser()
    try:
        if path.exists() and not path.is_file():
            raise FileError(f"Cannot read {str(path)!r}: it is a folder or a pipe, not a file.")
        with path.open("rb"):
            return path
    except OSError as error:
        raise FileError(f"Cannot read {str(path)!r}: {error.strerror}.") from error


def check_output(path: PathLike, *inputs: PathLike) -> None:
    """Refuse an output that cannot be written, or that would replace an input."""
    path = Path(path).expanduser()
    if os.path.exists(path) and any(path.samefile(existing(each)) for each in inputs):
        raise FileError(f"{str(path)!r} is an input. Choose another name for the output.")
    with _scratch(path):
        pass


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch file, which takes the place of `path` once it is safely written."""
    path = Path(path).expanduser()
    with _scratch(path) as scratch:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path.resolve())


@contextlib.contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    try:
        target = path.resolve()
        if path.exists() and not path.is_file():
            raise FileError(f"Cannot write {str(path)!r}: it is not an ordinary file.")
        scratch = target.with_name(f".platewise-{secrets.token_hex(8)}")
        scratch.touch(target.stat().st_mode & 0o777 if target.exists() else 0o666, exist_ok=False)
        try:
            yield scratch
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"Cannot write {str(path)!r}: {error.strerror or error}.") from error
