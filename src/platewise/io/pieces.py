"""Data that are worked on a piece at a time, perhaps by several processes.

Data that fit in memory are one piece, so there is one way to write each step.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from platewise.runtime.cluster import ALONE, Cluster
from platewise.runtime.spill import Spill
from platewise.runtime.threads import in_parallel

AT_ONCE = 2


@dataclasses.dataclass(frozen=True)
class Pieces[Piece]:
    """This process's pieces, which can be gone through any number of times.

    `each` makes or reads them, in order. If it `is_resident`, there is one, which stays in memory.
    """

    each: Callable[[], Iterator[Piece]]
    is_resident: bool = False
    cluster: Cluster = dataclasses.field(default_factory=lambda: ALONE)

    @staticmethod
    def of[Outcome](piece: Outcome, cluster: Cluster = ALONE) -> Pieces[Outcome]:
        return Pieces(lambda: iter([piece]), is_resident=True, cluster=cluster)

    @property
    def is_whole(self) -> bool:
        """Whether `first` is all the data."""
        return self.is_resident and self.cluster.processes == 1

    @property
    def first(self) -> Piece:
        return next(self.each())

    def map[Outcome](self, function: Callable[..., Outcome], *others: list[Any]) -> Pieces[Outcome]:
        """Apply a function to each piece, and its entry in any `others`, whenever it is read."""

        def each() -> Iterator[Outcome]:
            arguments = zip(self.each(), *others, strict=True)
            while some := list(itertools.islice(arguments, AT_ONCE)):
                yield from in_parallel(lambda each: function(*each), some)

        if self.is_resident:
            return Pieces.of(next(each()), self.cluster)
        return Pieces(each, cluster=self.cluster)

    def over[Outcome](self, function: Callable[[Piece], Outcome]) -> list[Outcome]:
        """Apply a function to the pieces of all processes, and `Cluster.gather` the results."""
        return self.gathered(list(self.map(function).each()))

    def gathered[Outcome](self, local: list[Outcome]) -> list[Outcome]:
        return list(itertools.chain.from_iterable(self.cluster.gather(local)))

    def total(self, function: Callable[[Piece], Any]) -> Any:
        first, *others = self.over(function)
        return sum(others, first)

    def stored(self) -> Pieces[Piece]:
        """Work out pieces that are pytrees once, and keep them on disk."""
        if self.is_resident:
            return self
        fetches = list(self.map(Spill().keep).each())
        return Pieces(lambda: (fetch() for fetch in fetches), cluster=self.cluster)
