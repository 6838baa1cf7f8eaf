"""How a pure function is run over chunks of data: on which threads and in which processes."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from platewise.runtime.cluster import ALONE, Cluster
from platewise.runtime.journal import Journal
from platewise.runtime.progress import Progress
from platewise.runtime.threads import in_parallel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Executor:
    """All that a fit knows of threads, other processes, its checkpoint and its progress."""

    cluster: Cluster = dataclasses.field(default_factory=lambda: ALONE)
    journal: Journal | None = None
    progress: Progress | None = None
    stage: str = ""

    def during(self, stage: str) -> Self:
        """Name the stage that progress is reported under."""
        return dataclasses.replace(self, stage=stage)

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
        for done, outcome in enumerate((in_parallel if threads else map)(function, tasks), 1):
            self.report(done, len(tasks))
            yield outcome

    def total(self, question: tuple[Any, ...], own: Callable[[], np.ndarray]) -> np.ndarray:
        """Add up a vector over the processes. This is all that a sweep exchanges or records."""

        def answer() -> np.ndarray:
            return self.cluster.total(own())[0]

        return answer() if self.journal is None else self.journal.recall(question, answer)
