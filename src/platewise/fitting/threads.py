"""Work spread over the processor's cores."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

# Beyond this the threads mostly wait for the interpreter.
_MOST_THREADS = 16


def in_parallel[Task, Outcome](
    function: Callable[[Task], Outcome], tasks: Sequence[Task]
) -> Iterator[Outcome]:
    """Map over tasks, in order. This pays when they release the interpreter, as XLA does."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = min(cores or 1, len(tasks), _MOST_THREADS)
    if workers <= 1:
        yield from map(function, tasks)
        return
    size = min(max(len(tasks) // (8 * workers), 1), 32)

    def run(start: int) -> list[Outcome]:
        return [function(task) for task in tasks[start : start + size]]

    with ThreadPoolExecutor(workers) as threads:
        for outcomes in threads.map(run, range(0, len(tasks), size)):
            yield from outcomes
