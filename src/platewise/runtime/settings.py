"""Settings of the whole process that the work depends on, held only for as long as it lasts."""

import contextlib
import functools
import gc
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator

lazy import numpy as np
lazy from threadpoolctl import ThreadpoolController

_PATIENT_THRESHOLD = 200_000
_LARGEST_KEPT_BYTES = 2**25 - 2**16


def _until_the_last_ends(
    setting: Callable[[], contextlib.AbstractContextManager],
) -> Callable[[], contextlib._GeneratorContextManager[None]]:
    """Fits in two threads can end in either order, so only the last to end undoes a setting."""
    lock, holders, held = threading.Lock(), [], contextlib.ExitStack()
    if hasattr(os, "register_at_fork"):
        # In a forked process, a lock that another thread held would never be released.
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )

    @functools.wraps(setting)
    def shared() -> Iterator[None]:
        with lock:
            held.enter_context(setting())
            holders.append(None)
        try:
            yield
        finally:
            with lock:
                holders.pop()
                if not holders:
                    held.close()

    return contextlib.contextmanager(shared)


@functools.lru_cache(1)
def _thread_pools(_num_modules: int) -> ThreadpoolController:
    """Looking for them takes milliseconds, and a new one comes only with an import."""
    return ThreadpoolController()


@_until_the_last_ends
def one_blas_thread() -> contextlib.AbstractContextManager:
    """After each small product on the host, BLAS's threads would spin on the sweeps' cores."""
    return _thread_pools(len(sys.modules)).limit(limits=1, user_api="blas")


@_until_the_last_ends
@contextlib.contextmanager
def patient_collector() -> Iterator[None]:
    """Importing JAX and tracing make millions of objects, which would be scanned over and over."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], _PATIENT_THRESHOLD))
    try:
        yield
    finally:
        gc.set_threshold(*before)


def keep_freed_memory() -> None:
    """Have glibc reuse NumPy's temporaries, whose page faults would otherwise double a sweep.

    It keeps freed blocks up to the size of the largest that it has unmapped, so unmap a large one.
    """
    np.empty(_LARGEST_KEPT_BYTES, np.uint8)


@contextlib.contextmanager
def usual_arithmetic() -> Iterator[None]:
    """Use NumPy's defaults, whatever `seterr` was told. Small weights underflow by design."""
    with np.errstate(all="warn", under="ignore"):
        yield


def with_usual_arithmetic[Class: type](cls: Class) -> Class:
    """Run each of a class's public methods under `usual_arithmetic`."""
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not name.startswith("_"):
            setattr(cls, name, usual_arithmetic()(member))
    return cls
