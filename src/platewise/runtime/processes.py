"""Work that holds the interpreter, spread over processes once it proves long enough."""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

lazy import joblib

from platewise.runtime.threads import in_parallel, num_cores

# The pace of less work than this is mostly that of its imports.
_TRIAL_SECONDS = 1.0
# A worker takes about a second to start.
_MIN_SECONDS_LEFT = 3.0
# More would only wait for the interpreter.
_THREADS = 2
_IDLE_SECONDS = 10


def spread[Task, Outcome](
    function: Callable[[Task], Outcome], tasks: Iterable[Task], count: int, *, threads: bool
) -> Iterator[Outcome]:
    """Map over `count` tasks, in order. They begin in this process, in `threads` if those help."""
    tasks, start, done, cores = iter(tasks), time.monotonic(), 0, num_cores()
    for some in itertools.batched(tasks, _THREADS if threads else 1, strict=False):
        yield from in_parallel(function, some)
        done, seconds = done + len(some), time.monotonic() - start
        is_long = seconds > _TRIAL_SECONDS and seconds / done * (count - done) > _MIN_SECONDS_LEFT
        if is_long and (workers := min(cores, count - done)) > 1:
            yield from _in_processes(function, tasks, workers)


def _in_processes[Task, Outcome](
    function: Callable[[Task], Outcome], tasks: Iterable[Task], workers: int
) -> Iterator[Outcome]:
    """joblib's workers neither fork nor run the user's script again, so that needs no guard."""
    settings = {"initializer": _leave_the_gpu, "idle_worker_timeout": _IDLE_SECONDS}
    with joblib.parallel_config("loky", inner_max_num_threads=1, **settings):
        pool: Any = joblib.Parallel(workers, return_as="generator", max_nbytes=None)
    yield from pool(map(joblib.delayed(function), tasks))


def _leave_the_gpu() -> None:
    """Each worker that used it would claim most of its memory."""
    os.environ["JAX_PLATFORMS"] = "cpu"
