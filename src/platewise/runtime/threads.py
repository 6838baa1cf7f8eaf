"""Work spread over the processor's cores."""

import math
import os
import sys
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
lazy import multiprocessing

from platewise.runtime import cgroups

# Beyond this the threads mostly wait for the interpreter.
_MAX_THREADS = 16
_threads_of_each_map: list[int] = []


def num_cores() -> int:
    """Return how many cores this process can keep busy, within its affinity and its quota.

    A pool's worker cannot tell how many others there are. It takes one core, unless
    OMP_NUM_THREADS gives its share, as joblib has it do.
    """
    cores = math.ceil(min(os.process_cpu_count() or 1, cgroups.cpu_quota()))
    if "multiprocessing" not in sys.modules or multiprocessing.parent_process() is None:
        return cores
    share = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, max(int(share), 1)) if share.isdecimal() else 1


def in_parallel[Task, Outcome](
    function: Callable[[Task], Outcome], tasks: Sequence[Task]
) -> Generator[Outcome]:
    """Map over tasks, in order. This pays when they release the interpreter, as XLA does.

    It takes only the cores that other maps leave, be they around it or in another thread's fit.
    """
    free = num_cores() - sum(_threads_of_each_map) if len(tasks) > 1 else 1
    workers = min(free, len(tasks), _MAX_THREADS)
    if workers <= 1:
        yield from map(function, tasks)
        return
    size = min(max(len(tasks) // (8 * workers), 1), 32)

    def run(start: int) -> list[Outcome]:
        return [function(task) for task in tasks[start : start + size]]

    _threads_of_each_map.append(workers)
    try:
        with ThreadPoolExecutor(workers) as threads:
            for outcomes in threads.map(run, range(0, len(tasks), size)):
                yield from outcomes
    finally:
        _threads_of_each_map.remove(workers)
