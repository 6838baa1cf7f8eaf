"""How long, and how fast, a point estimate is trained."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import SupportsFloat

from platewise.errors import ModelError, require_positive, require_whole_number

type LearningRate = float | Callable[[int], SupportsFloat]


@dataclasses.dataclass(frozen=True)
class Budget:
    """The options of `platewise.fit` with these names. `minutes` count from `started`."""

    epochs: int | None = None
    minutes: float | None = None
    learning_rate: LearningRate | None = None
    started: float = dataclasses.field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.epochs is not None and self.minutes is not None:
            raise ModelError("Give a budget in epochs or in minutes, not both.")
        if self.epochs is not None:
            require_whole_number("epochs", self.epochs, least=1)
        if self.minutes is not None:
            require_positive("minutes", self.minutes)
        if not (self.learning_rate is None or callable(self.learning_rate)):
            require_positive("learning_rate", self.learning_rate)

    @property
    def is_given(self) -> bool:
        return any(each is not None for each in (self.epochs, self.minutes, self.learning_rate))

    @property
    def deadline(self) -> float:
        return math.inf if self.minutes is None else self.started + 60 * self.minutes

    def steps(self, epoch: int, usual: int) -> int | None:
        """Return the length of a run with `epoch` steps in an epoch, or None under a deadline."""
        if self.minutes is not None:
            return None
        return usual if self.epochs is None else int(self.epochs) * epoch
