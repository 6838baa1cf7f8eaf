"""Settings of the whole process that the work depends on, held only for as long as it lasts."""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from typing import TypeVar

Class = TypeVar("Class", bound=type)

_lock = threading.Lock()
_holders: list[None] = []
_limits = contextlib.ExitStack()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """After each small product on the host, BLAS's threads would spin on the sweeps' cores.

    Fits in two threads can end in either order, so only the last to end restores the count.
    """
    from threadpoolctl import threadpool_limits

    with _lock:
        _limits.enter_context(threadpool_limits(1, "blas"))
        _holders.append(None)
    try:
        yield
    finally:
        with _lock:
            _holders.pop()
            if not _holders:
                _limits.close()


@contextlib.contextmanager
def usual_arithmetic() -> Iterator[None]:
    """Use NumPy's defaults, whatever `seterr` was told. Small weights underflow by design."""
    import numpy as np

    with np.errstate(all="warn", under="ignore"):
        yield


def with_usual_arithmetic(cls: Class) -> Class:
    """Run each of a class's public methods under `usual_arithmetic`."""
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not name.startswith("_"):
            setattr(cls, name, usual_arithmetic()(member))
    return cls
