"""Work spread over the processor's cores."""

import math
import os
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

from platewise.runtime import cgroups

# Beyond this the threads mostly wait for the interpreter.
_MAX_THREADS = 16
_this_thread = threading.local()


def num_cores() -> int:
    """Return how many cores this process can keep busy, within its affinity and its quota."""
    return math.ceil(min(os.process_cpu_count() or 1, cgroups.cpu_quota()))


def in_parallel[Task, Outcome](
    function: Callable[[Task], Outcome], tasks: Sequence[Task]
) -> Generator[Outcome]:
    """Map over tasks, in order. This pays when they release the interpreter, as XLA does.

    A task that maps in its turn does so alone, since the cores are already busy.
    """
    is_alone = len(tasks) <= 1 or hasattr(_this_thread, "is_worker")
    workers = 1 if is_alone else min(num_cores(), len(tasks), _MAX_THREADS)
    if workers <= 1:
        yield from map(function, tasks)
        return
    size = min(max(len(tasks) // (8 * workers), 1), 32)

    def run(start: int) -> list[Outcome]:
        _this_thread.is_worker = True
        return [function(task) for task in tasks[start : start + size]]

    with ThreadPoolExecutor(workers) as threads:
        for outcomes in threads.map(run, range(0, len(tasks), size)):
            yield from outcomes
