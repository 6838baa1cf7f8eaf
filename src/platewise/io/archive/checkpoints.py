"""The file that keeps a run: whose it is, and when it is written. Only process 0 touches it."""

import dataclasses
import hashlib
import json
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
lazy import jax

from platewise.errors import FileError
from platewise.io import files
from platewise.io.archive import container
from platewise.io.archive.container import Arrays, Contents
from platewise.io.files import PathLike
from platewise.runtime.cluster import Cluster

_MIN_SECONDS = 5.0
_SHARE_OF_TIME = 0.01


def fingerprint(settings: dict[str, Any], arrays: Any) -> str:
    """Identify a run by its options, its data and its first parameters."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    for leaf in jax.tree.leaves(arrays):
        digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


@dataclasses.dataclass
class Checkpoint:
    """The file of one run. It is written often enough to lose little, for 1% of the time.

    `found` is what it held at the start, until the run has taken that over.
    """

    path: Path
    cluster: Cluster
    found: Contents | None
    fingerprint: str = ""
    due: float = 0.0
    _has_warned: bool = False

    @staticmethod
    def open(path: PathLike, cluster: Cluster, *inputs: PathLike) -> Checkpoint:
        """Refuse a path that cannot be written, or that holds anything but a checkpoint."""
        found = cluster.agreed(_read(path, inputs) if cluster.leads else None)
        return Checkpoint(path=files.real(path), cluster=cluster, found=found and Contents(*found))

    def claim(self, fingerprint: str) -> Contents | None:
        """Return what the file held, if it is of this run."""
        found, self.found, self.due = self.found, None, time.monotonic() + _MIN_SECONDS
        self.fingerprint = fingerprint
        if found is not None and found.document.get("fingerprint") != fingerprint:
            raise self.refusal()
        return found

    def refusal(self, cause: object = "") -> FileError:
        other = f"{str(self.path)!r} is not a checkpoint of a run with these data and options."
        advice = "Repeat that run to finish it, or delete the file to start afresh."
        return FileError(" ".join(filter(None, [other, str(cause), advice])))

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.due

    def write(self, contents: Callable[[], tuple[dict[str, Any], Arrays]]) -> None:
        """Keep the run. If it cannot be kept, it is still worth finishing."""
        started, (document, arrays) = time.monotonic(), contents()
        try:
            if self.cluster.leads:
                header = {"kind": "checkpoint", "fingerprint": self.fingerprint}
                container.write(self.path, header | document, arrays)
        except FileError as error:
            if not self._has_warned:
                warnings.warn(f"{error} Training goes on without it.", RuntimeWarning, stacklevel=2)
            self._has_warned = True
        self.due = started + max(_MIN_SECONDS, (time.monotonic() - started) / _SHARE_OF_TIME)


def _read(path: PathLike, inputs: tuple[PathLike, ...]) -> Contents | None:
    files.check_output(path, *inputs)
    try:
        found = container.read(path) if os.path.exists(files.real(path)) else None
    except FileError as error:
        raise FileError(f"Cannot use the checkpoint. {error} Move it to start afresh.") from error
    if found is not None and found.document["kind"] != "checkpoint":
        raise FileError(f"{str(path)!r} is a saved fit, and not a checkpoint. Name another.")
    return found
