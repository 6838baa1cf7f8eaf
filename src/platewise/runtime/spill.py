"""Room on disk for what does not fit in memory.

Its files are in the temporary folder and have no names, so they go however the process ends.
"""

import contextlib
import functools
import math
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
lazy import jax

from platewise.errors import FileError, ModelError, require_positive

_USUAL_GIGABYTES = 2.0
_SHARE_OF_AN_ARRAY = 0.15
# Every mapping holds a file descriptor.
_MIN_MAPPED_BYTES = 2**16
# XLA copies an array that starts anywhere else.
_ALIGNMENT = 64


def budget(memory: float | None) -> float:
    """Return the option `memory` in bytes."""
    if memory is not None:
        require_positive("memory", memory)
        if memory > 1e6:
            raise ModelError(f"memory is in gigabytes, so it cannot be {memory:g}.")
    return 1e9 * (memory or _USUAL_GIGABYTES)


class Spill:
    """A file that only grows. It lasts as long as anything that fetches from it."""

    def __init__(self) -> None:
        with _naming_the_folder():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.raw.close)

    def put(self, array: np.ndarray) -> Callable[[], np.ndarray]:
        """Store an array, and return what reads it."""
        return functools.partial(self._read, self._write(array), array.shape, array.dtype)

    def keep(self, tree: Any) -> Callable[[], Any]:
        """Do the same for the arrays in a pytree, of which only a few may be in use at a time.

        The large ones come back mapped, so a step pays only for those that it looks at.
        """

        def kept(leaf: Any) -> Callable[[], Any]:
            if not isinstance(leaf, np.ndarray):
                return lambda: leaf
            if leaf.flags.fnc:
                transposed = kept(leaf.T)
                return lambda: transposed().T
            if leaf.nbytes < _MIN_MAPPED_BYTES:
                return self.put(leaf)
            return functools.partial(self._map, self._write(leaf), leaf.shape, leaf.dtype)

        leaves, structure = jax.tree.flatten(tree)
        fetches = list(map(kept, leaves))
        return lambda: structure.unflatten([fetch() for fetch in fetches])

    def _write(self, array: np.ndarray) -> int:
        with self._lock, _naming_the_folder():
            end = self._file.seek(0, 2)
            start = end + self._file.write(bytes(-end % _ALIGNMENT))
            self._file.write(np.ascontiguousarray(array).data)
            self._file.flush()
        return start

    def _read(self, start: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        array = np.empty(shape, dtype)
        with self._lock:
            self._file.seek(start)
            self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return array

    def _map(self, start: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        with self._lock:
            return np.asarray(np.memmap(self._file, dtype, "r", start, shape))


def is_large(num_bytes: int, memory: float | None) -> bool:
    return num_bytes > _SHARE_OF_AN_ARRAY * budget(memory)


def empty(shape: tuple[int, ...], memory: float | None) -> np.ndarray:
    """Return an array of float32, which is mapped from a file if it is large."""
    if not is_large(size := 4 * math.prod(shape), memory):
        return np.empty(shape, np.float32)
    with _naming_the_folder(), tempfile.TemporaryFile() as file:
        # A full disk would kill the process, if it were first found in a write to the mapping.
        for start in range(0, size, 2**24):
            file.write(bytes(min(size - start, 2**24)))
        file.flush()
        return np.asarray(np.memmap(file, np.float32, shape=shape))


@contextlib.contextmanager
def _naming_the_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(
            f"Cannot keep the data in the temporary folder: {error.strerror}. Set TMPDIR to a "
            "folder with room, or allow the fit more memory."
        ) from error
