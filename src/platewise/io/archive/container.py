"""The file of a saved fit: safetensors, with a versioned JSON document in its metadata."""

import contextlib
import hashlib
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from platewise.errors import FileError, PlatewiseError
from platewise.io.archive import schema
from platewise.io.archive.schema import MalformedError, require
from platewise.io.files import PathLike, existing, replacing

VERSION = 4
MAX_HEADER_BYTES = 16 * 2**20
MAX_TEXT_BYTES = 2**20
# An array with an empty axis takes no room in the file, however long its other axes are.
MAX_EMPTY_AXIS = 2**24

_KINDS = {
    1: ("mixed", "deep", "checkpoint"),
    2: ("mixed",),
    3: ("mixed", "deep", "hierarchy", "numpyro", "checkpoint"),
    4: ("mixed", "deep", "hierarchy", "numpyro", "checkpoint"),
}

Arrays = dict[str, np.ndarray]
Destination = PathLike | io.BytesIO


class Contents(NamedTuple):
    """What a file holds. docs/file-format.md describes each kind of document."""

    document: dict[str, Any]
    arrays: Arrays
    version: int = VERSION


def write(
    path: Destination,
    document: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    reader: Callable[[Contents], object] | None = None,
) -> None:
    """Write atomically, but only what `read`, and then `reader`, would accept.

    The reader gets no probes, so that it does not run the user's code again.
    """
    with explaining(f"Cannot write {str(path)!r}"):
        text = json.dumps(document, allow_nan=False, default=np.generic.item)
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        metadata = {"format": "platewise", "version": str(VERSION), "document": text}
        metadata["sha256"] = digest(metadata, arrays)
        data = safetensors.numpy.save(arrays, metadata)
        _require_short_header(data)
        contents = _contents(metadata, arrays)
        if reader is not None:
            kept = {name: x for name, x in arrays.items() if not name.startswith("probe.")}
            reader(contents._replace(arrays=kept))
    if isinstance(path, io.BytesIO):
        path.write(data)
        return
    with replacing(path) as scratch:
        scratch.write_bytes(data)


def read(path: PathLike) -> Contents:
    """Read what `write` wrote, refusing a file that is foreign, damaged, newer or too large."""
    name, path = repr(str(path)), existing(path)
    foreign = f"{name} is not a platewise fit, or has been cut short."
    with explaining(f"Cannot open {name}"):
        with path.open("rb") as stream:
            opening = stream.read(9)
        if opening[8:] != b"{" or _header_size(opening) > os.path.getsize(path):
            raise FileError(foreign)
        _require_short_header(opening)
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                _require_known_version(name, metadata)
                arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise FileError(foreign) from error
        if metadata.get("sha256") != digest(metadata, arrays):
            raise FileError(f"{name} has been damaged or altered: its checksum does not match.")
        return _contents(metadata, arrays)


def from_bytes(data: bytes) -> Contents:
    """Read what `write` put in memory."""
    metadata = json.loads(data[8 : 8 + _header_size(data)])["__metadata__"]
    _require_known_version("The pickle", metadata)
    return _contents(metadata, safetensors.numpy.load(data))


def numbered(prefix: str, leaves: Iterable[Any]) -> Arrays:
    return {f"{prefix}.{number}": np.asarray(leaf) for number, leaf in enumerate(leaves)}


def in_order(prefix: str, arrays: Mapping[str, Any]) -> list[Any]:
    """Invert `numbered`."""
    count = sum(name.startswith(f"{prefix}.") for name in arrays)
    return [arrays[f"{prefix}.{number}"] for number in range(count)]


@contextlib.contextmanager
def explaining(failure: str) -> Iterator[None]:
    """Turn whatever a file's contents cause into one of the library's errors, after `failure`."""
    try:
        with np.errstate(all="ignore"):
            yield
    except FileError, ImportError:
        raise
    except PlatewiseError as error:
        raise type(error)(f"{failure}. {error}") from error
    except MalformedError as error:
        raise FileError(f"{failure}: {error}.") from error
    except MemoryError as error:
        raise FileError(f"{failure}: there is not enough memory.") from error
    except Exception as error:
        raise FileError(f"{failure}: it is not a whole fit ({error!r:.200}).") from error


def digest(metadata: Mapping[str, str], arrays: Mapping[str, np.ndarray]) -> str:
    """Return the checksum. Before version 3, it covered no metadata but the document."""
    covered = {key: text for key, text in metadata.items() if key != "sha256"}
    is_old = metadata.get("version") in ("1", "2")
    text = metadata.get("document", "") if is_old else json.dumps(covered, sort_keys=True)
    found = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        found.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        found.update(array.reshape(-1).view(np.uint8).data)
    return found.hexdigest()


def _header_size(opening: bytes) -> int:
    return int.from_bytes(opening[:8], "little")


def _require_short_header(opening: bytes) -> None:
    size = _header_size(opening)
    complaint = f"its header of {size:,} bytes is over the limit of {MAX_HEADER_BYTES:,}"
    require(size <= MAX_HEADER_BYTES, complaint)


def _require_known_version(name: str, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != "platewise":
        raise FileError(f"{name} is not a platewise fit.")
    if (version := metadata.get("version", "")) not in map(str, _KINDS):
        raise FileError(
            f"{name} has format version {version!r:.20}, and this platewise reads up to version "
            f"{VERSION}. Upgrade platewise to open it."
        )


def _contents(metadata: Mapping[str, str], arrays: Arrays) -> Contents:
    version = int(metadata["version"])
    document = schema.parsed(metadata["document"].encode(), MAX_TEXT_BYTES)
    kind = schema.conformed(document, {"kind": str})["kind"]
    require(kind in _KINDS[version], f"format version {version} has no kind {kind!r:.40}")
    for name, array in arrays.items():
        require(array.dtype.kind in "biuf", f"the array {name!r} does not hold real numbers")
        complaint = f"the empty array {name!r} has an axis over the limit of {MAX_EMPTY_AXIS:,}"
        require(array.size or max(array.shape) <= MAX_EMPTY_AXIS, complaint)
    return Contents(document, arrays, version)
