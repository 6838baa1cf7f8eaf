"""How long, and how fast, a point estimate is trained."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from platewise.errors import ModelError, require_positive, require_whole_number


@dataclasses.dataclass(frozen=True)
class Budget:
    """The options of `platewise.fit` with these names. `minutes` count from `started`."""

    epochs: int | None = None
    minutes: float | None = None
    learning_rate: float | Callable[[int], Any] | None = None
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

    def of_run(self, epoch: int, usual_steps: int) -> dict[str, Any]:
        """Return the length of an `Ascent` that has `epoch` steps in an epoch."""
        if self.minutes is not None:
            return {"steps": None, "deadline": self.started + 60 * self.minutes}
        return {"steps": usual_steps if self.epochs is None else int(self.epochs) * epoch}
