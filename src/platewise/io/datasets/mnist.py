"""MNIST's handwritten digits (LeCun, Cortes and Burges), from a folder or a checked download."""

import hashlib
import os
from pathlib import Path
from typing import Literal
lazy import http.client
lazy import urllib.request

lazy import numpy as np

from platewise.errors import FileError, require_choice
from platewise.io.files import PathLike, replacing
lazy from platewise.io import arrays

MIRROR = "https://storage.googleapis.com/cvdf-datasets/mnist/"
FILES = {
    "train": (
        "train-images-idx3-ubyte.gz",
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    ),
    "test": (
        "t10k-images-idx3-ubyte.gz",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    ),
}
_MAX_BYTES = 2**24


def mnist(
    folder: PathLike, split: Literal["train", "test"] = "train", *, mirror: str = MIRROR
) -> np.ndarray:
    """Return MNIST's images, as N x 28 x 28 grey levels from 0 to 255.

    If `folder` lacks the original file, it is downloaded from `mirror` and kept there. Either way,
    its SHA-256 checksum must be the original's.
    """
    require_choice("split", split, FILES)
    name, checksum = FILES[split]
    path = Path(folder).expanduser() / name
    present, address = os.path.exists(path), f"{mirror.rstrip('/')}/{name}"
    content = path.read_bytes() if present else _download(address)
    if hashlib.sha256(content).hexdigest() != checksum:
        origin = str(path) if present else address
        raise FileError(f"{origin!r} is not MNIST's original file: its checksum does not match.")
    if not present:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            scratch.write_bytes(content)
    return arrays.read(path)  # type: ignore[return-value]


def _download(address: str) -> bytes:
    try:
        with urllib.request.urlopen(address, timeout=60) as response:
            return response.read(_MAX_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise FileError(
            f"Cannot download {address!r}: {error}. Put the file in the folder yourself."
        ) from error
