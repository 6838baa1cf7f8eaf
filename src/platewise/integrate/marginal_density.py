"""What the global step needs of a log density of theta."""

from typing import Protocol, Self

import numpy as np

from platewise.integrate.grouped.marginal import Particles, Positions, Sweep, Vector


class MarginalDensity(Protocol):
    """`Marginal` is one, and describes each of these."""

    @property
    def num_rows(self) -> int: ...

    @property
    def is_cheap(self) -> bool: ...

    @property
    def dtype(self) -> np.dtype: ...

    def during(self, stage: str) -> Self: ...

    def settle(self, sweep: Sweep) -> None: ...

    def sweep(self, position: Vector, particles: Particles, *, gradient: bool = True) -> Sweep: ...

    def evaluate(
        self, positions: Positions, particles: Particles | list[Particles], *, gradient: bool
    ) -> tuple[np.ndarray, Positions]: ...
