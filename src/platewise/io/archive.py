"""The file of a saved fit: safetensors, with a versioned JSON document in its metadata."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from platewise.errors import FileError
from platewise.io.files import PathLike, existing, replacing

_VERSIONS = "1", "2"


def write(
    path: PathLike, document: Mapping[str, Any], arrays: Mapping[str, np.ndarray], version: int = 1
) -> None:
    """Write atomically. `version` is the first that could read such a document."""
    text = json.dumps(document, allow_nan=False)
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    metadata = {
        "format": "platewise",
        "version": str(version),
        "document": text,
        "sha256": _digest(text, arrays),
    }
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays, metadata))


def read(path: PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Read what `write` wrote, refusing a file that is foreign, damaged or newer."""
    name = repr(str(path))
    try:
        with safetensors.safe_open(existing(path), "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != "platewise":
                raise FileError(f"{name} is not a platewise fit.")
            if metadata.get("version") not in _VERSIONS:
                raise FileError(
                    f"{name} has format version {metadata.get('version')!r}, and this platewise "
                    f"reads up to version {_VERSIONS[-1]}. Upgrade platewise to open it."
                )
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise FileError(f"{name} is not a platewise fit, or has been cut short.") from error
    text = metadata.get("document", "")
    if metadata.get("sha256") != _digest(text, arrays):
        raise FileError(f"{name} has been damaged or altered: its checksum does not match.")
    return json.loads(text), arrays


def _digest(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
