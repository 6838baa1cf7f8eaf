"""What inference needs of log p(theta) + log p(y | theta), however the effects are integrated."""

import abc
import enum
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
lazy from jaxtyping import Float

from platewise.runtime.pytrees import PyTree

type Vector = Float[np.ndarray, " theta"]
type Matrix = Float[np.ndarray, "theta theta"]
type Positions = Float[np.ndarray, "points theta"]
type Evaluations = tuple[Float[np.ndarray, " points"], Positions]
Seeds = Sequence[int] | np.ndarray

BLOCK = 16
"""Particles are visited this many at a time, so their number is no part of a program."""


class Particles(NamedTuple):
    """Which particles to use: `number` of them for each group, as a function of `seed`."""

    number: int
    seed: int
    calibrated: bool = True

    @staticmethod
    def fresh(rng: np.random.Generator, number: int) -> Particles:
        return Particles(number, int(rng.integers(2**32)))

    @property
    def num_blocks(self) -> int:
        return -(-self.number // BLOCK)


class Status(enum.Enum):
    """A density whose own iteration has failed too often is minus infinity from then on."""

    OK = enum.auto()
    NOT_CONVERGED = enum.auto()


class Sweep(NamedTuple):
    """One pass over the data.

    Attributes:
        position: Theta, unconstrained.
        value: The log density there, or minus infinity if it could not be computed.
        gradient: Its gradient.
        outer: The sum of the outer products of the groups' scores, if they are independent.
        support: The effective number of groups behind the least supported part of that sum.
        state: What `warm_start` reads: the groups' modes, or the rows' sites.
    """

    position: Vector
    value: float
    gradient: Vector
    outer: Matrix = np.empty((0, 0))
    support: float = 0.0
    state: PyTree = None

    @staticmethod
    def failed(position: Vector) -> Sweep:
        return Sweep(position=position, value=-np.inf, gradient=np.zeros(len(position)))

    @staticmethod
    def checked(position: Vector, value: float, gradient: Vector) -> Sweep:
        """Count anything that is not finite as a failure."""
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            return Sweep.failed(position)
        return Sweep(position=position, value=float(value), gradient=gradient)


class MarginalDensity(Protocol):
    """A smooth function of theta: a Monte Carlo estimate holds its particles fixed."""

    @property
    def num_rows(self) -> int: ...

    @property
    def dtype(self) -> np.dtype:
        """The precision of the arithmetic on rows."""
        ...

    @property
    def cost(self) -> float:
        """The work of one sweep, as a number of rows of a model with a few effects."""
        ...

    @property
    def num_particles(self) -> int:
        """For each group, or 0 if the density is deterministic."""
        ...

    @property
    def status(self) -> Status: ...

    def with_particles(self, number: int, seed: int | None = None) -> Self:
        """Use other particles, by default from the same seed."""
        ...

    def during(self, stage: str) -> Self:
        """Name the stage that the work is reported under."""
        ...

    def warm_start(self, sweep: Sweep) -> None:
        """Start later inner iterations from where this sweep's ended, in every view."""
        ...

    def sweep(self, position: Vector, *, gradient: bool = True) -> Sweep: ...

    def evaluate(
        self, positions: Positions, *, gradient: bool, seeds: Seeds | None = None
    ) -> Evaluations:
        """Return the values, and the gradients if asked for. `seeds` gives each its particles."""
        ...


class DeterministicDensity(abc.ABC):
    """The part of a `MarginalDensity` that follows from its having no particles."""

    num_particles = 0

    @property
    def status(self) -> Status:
        return Status.OK

    def with_particles(self, number: int, seed: int | None = None) -> Self:
        return self

    def during(self, stage: str) -> Self:
        return self

    def warm_start(self, sweep: Sweep) -> None:
        return

    @abc.abstractmethod
    def sweep(self, position: Vector, *, gradient: bool = True) -> Sweep: ...

    def evaluate(
        self, positions: Positions, *, gradient: bool, seeds: Seeds | None = None
    ) -> Evaluations:
        return stacked([self.sweep(position, gradient=gradient) for position in positions])


def stacked(sweeps: list[Sweep]) -> Evaluations:
    return np.array([each.value for each in sweeps]), np.array([each.gradient for each in sweeps])
