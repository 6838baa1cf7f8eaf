"""Paths checked before work starts, and files that are written whole or not at all."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from platewise.errors import FileError

PathLike = str | os.PathLike[str]

_unfinished: set[Path] = set()


def existing(path: PathLike, *, or_folder: bool = False) -> Path:
    """Return the path of a file that can be read."""
    path = expanded(path)
    try:
        if or_folder and path.is_dir():
            return path
        if path.exists() and not path.is_file():
            raise FileError(f"Cannot read {str(path)!r}: it is a folder or a pipe, not a file.")
        with path.open("rb"):
            return path
    except OSError as error:
        raise FileError(f"Cannot read {str(path)!r}: {error.strerror}.") from error


def real(path: PathLike) -> Path:
    """Return the absolute path of the file itself, through any links, whether or not it exists."""
    return Path(os.path.realpath(expanded(path)))


def paths_among(*sources: object) -> tuple[Path, ...]:
    """Return the files that some arguments name."""
    return tuple(real(each) for each in sources if isinstance(each, str | os.PathLike))


def check_output(path: PathLike, *inputs: PathLike | None) -> None:
    """Refuse an output that cannot be written, or that would replace an input."""
    target = real(path)
    for each in paths_among(*inputs):
        if each in target.parents:
            raise FileError(f"{str(path)!r} is inside an input. Choose another place for it.")
        if target == each or (all(map(os.path.exists, (target, each))) and target.samefile(each)):
            raise FileError(f"{str(path)!r} is an input. Choose another name for the output.")
    with _scratch(path) as scratch:
        # A full disk still has room for an empty file.
        scratch.write_bytes(b"\0")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch file, which takes the place of `path` once it is safely written."""
    with _scratch(path) as scratch:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(real(path))


def discard_unfinished() -> None:
    """Delete the scratch files, for a process that is about to end without unwinding."""
    for scratch in list(_unfinished):
        with contextlib.suppress(OSError):
            scratch.unlink()


def expanded(path: PathLike) -> Path:
    """Return a path with any `~` replaced, and refuse what is not a path."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise FileError(f"A file's path is needed, not {path!r:.80}.")
    return Path(os.path.expanduser(path))


@contextlib.contextmanager
def _scratch(path: PathLike) -> Iterator[Path]:
    target = real(path)
    scratch = target.parent / f".platewise-{secrets.token_hex(8)}"
    try:
        _unfinished.add(scratch)
        scratch.touch(_mode_for(expanded(path), target), exist_ok=False)
        yield scratch
    except OSError as error:
        raise FileError(f"Cannot write {str(path)!r}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()
        _unfinished.discard(scratch)


def _mode_for(path: Path, target: Path) -> int:
    """Return the permissions of the file to be replaced, if it may be."""
    if any(each.exists() and not each.is_file() for each in (path, target)):
        raise OSError("it is not an ordinary file")
    try:
        mode = target.stat().st_mode & 0o777
    except FileNotFoundError:
        return 0o666
    if not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only")
    return mode | 0o600
