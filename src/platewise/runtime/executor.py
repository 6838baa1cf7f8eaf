"""How a pure function is run over chunks of data: on which threads and in which processes."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Protocol, Self

import numpy as np

from platewise.runtime.cluster import ALONE, Cluster
from platewise.runtime.journal import Journal
from platewise.runtime.progress import Progress
from platewise.runtime.threads import in_parallel, num_cores


class Fetched(Protocol):
    """A chunk of data, whose rows may wait on disk with those of its neighbours."""

    @property
    def fetch(self) -> Callable[[], Any] | None: ...

    def loaded(self, rows: Any) -> Self: ...


def by_fetch[Chunk: Fetched](chunks: Sequence[Chunk]) -> list[list[Chunk]]:
    """Group the chunks whose rows are fetched together."""
    return [list(each) for _, each in itertools.groupby(chunks, lambda chunk: chunk.fetch)]


def _in_turn[Task, Outcome](
    function: Callable[[Task], Outcome], tasks: Sequence[Task]
) -> Generator[Outcome]:
    yield from map(function, tasks)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Executor:
    """All that a fit knows of threads, other processes, its checkpoint and its progress."""

    cluster: Cluster = dataclasses.field(default_factory=lambda: ALONE)
    journal: Journal | None = None
    progress: Progress | None = None
    stage: str = ""

    @property
    def num_processes(self) -> int:
        return self.cluster.processes

    @property
    def gathers_groups(self) -> bool:
        """Whether the fit must gather its groups' effects now, while the other processes can."""
        return self.num_processes > 1 and self.cluster.wants_groups

    def during(self, stage: str) -> Self:
        """Name the stage that progress is reported under."""
        return dataclasses.replace(self, stage=stage)

    def keeping(self, journal: Journal) -> Self:
        return dataclasses.replace(self, journal=journal)

    def alone(self) -> Self:
        """Work apart from the other processes, and keep no journal."""
        return dataclasses.replace(self, cluster=ALONE, journal=None)

    def report(self, done: int, total: int) -> None:
        if self.progress is not None:
            self.progress(self.stage, done, total)

    def gather[Shared](self, value: Shared) -> list[Shared]:
        """Return every process's value."""
        return self.cluster.gather(value)

    def map[Task, Outcome](
        self, function: Callable[[Task], Outcome], tasks: Sequence[Task], *, threads: bool = True
    ) -> Iterator[Outcome]:
        """Map over this process's tasks, in order."""
        outcomes = (in_parallel if threads else _in_turn)(function, tasks)
        return self._counted(outcomes, len(tasks))

    def over_chunks[Chunk: Fetched, Outcome](
        self,
        function: Callable[[Chunk, slice], Outcome],
        chunks: Sequence[Chunk],
        count: int,
        block: int,
        *,
        threads: bool = True,
    ) -> list[tuple[Outcome, ...]]:
        """Return each chunk's outcomes for `count` points, of which a call takes up to `block`."""
        # Smaller blocks are better than an idle core.
        block = min(block, -(-count * len(chunks) // (num_cores() if threads else 1)))
        blocks = [slice(first, min(first + block, count)) for first in range(0, count, block)]

        def run() -> Generator[Outcome]:
            for shard in by_fetch(chunks):
                rows = shard[0].fetch and shard[0].fetch()
                tasks = list(itertools.product([chunk.loaded(rows) for chunk in shard], blocks))
                yield from (in_parallel if threads else _in_turn)(lambda x: function(*x), tasks)
                # The next shard should not have to fit in memory beside this one.
                del rows, tasks

        outcomes = self._counted(run(), len(chunks) * len(blocks))
        return list(itertools.batched(outcomes, len(blocks), strict=True))

    def reduce(
        self,
        question: tuple[Any, ...],
        terms: Callable[[], Iterable[np.ndarray]],
        combine: Callable[[np.ndarray, np.ndarray], np.ndarray] = np.add,
    ) -> np.ndarray:
        """Add up all processes' terms as one vector, unless the journal has the answer.

        This is all that a sweep exchanges or records. Every process adds in the same order.
        """

        def answer() -> np.ndarray:
            local = functools.reduce(combine, terms()).ravel()
            return functools.reduce(combine, self.gather(local))

        return answer() if self.journal is None else self.journal.recall(question, answer)

    def _counted[Outcome](self, outcomes: Generator[Outcome], total: int) -> Iterator[Outcome]:
        """The user's callback may raise, and the threads must then drop the tasks that are left."""
        with contextlib.closing(outcomes):
            for done, outcome in enumerate(outcomes, 1):
                self.report(done, total)
                yield outcome
