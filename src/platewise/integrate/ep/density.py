"""The log density of theta with all the effects integrated out, as a `MarginalDensity`."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from platewise.errors import ModelError
from platewise.integrate.ep.elimination import inverse_root
from platewise.integrate.ep.propagation import Approximation, Propagation, Start, Tolerance
from platewise.integrate.ep.rows import Sites
from platewise.integrate.grouped.marginal import CHEAP_ROWS, Particles, Positions, Sweep, Vector
from platewise.integrate.marginal_density import DeterministicDensity, Status
from platewise.integrate.programs import compile_for_theta
from platewise.model.crossed import Crossed, Theta
from platewise.model.hierarchy import GlobalDensity
from platewise.runtime.executor import Executor
from platewise.runtime.progress import Progress
from platewise.runtime.threads import in_parallel

UNUSED = Particles(1, 0)
# In standard deviations. Further out the remainder was not measured, and is taken to level off.
_REACH = 8.0
_MAX_SLOPES = 2**24
_MAX_FAILURES, _MAX_FAILED_SHARE = 6, 0.1


class UnsettledError(ModelError):
    """The sites have failed to settle at too many values of theta to go on."""

    def __init__(self) -> None:
        super().__init__(
            "The effects are too far from Gaussian to be integrated out, as happens where a short "
            "group's rows conflict under a heavy-tailed family. Fit the posterior of at most "
            "20,000 rows, which can turn to MCMC, or use one grouping factor."
        )


class QuadraticCorrection(NamedTuple):
    """The remainder near `origin`, as a parabola in the one direction in which it changes."""

    origin: Vector
    direction: Vector
    value: float = 0.0
    slope: float = 0.0
    curvature: float = 0.0

    def __call__(self, position: Vector) -> tuple[float, Vector]:
        share = math.tanh((position - self.origin) @ self.direction / _REACH)
        distance = _REACH * share
        value = self.value + distance * (self.slope + self.curvature * distance / 2)
        return value, (self.slope + self.curvature * distance) * (1 - share**2) * self.direction


@dataclasses.dataclass
class Memory:
    """Where the sites start from: where they settled at `origin`, moved along any `slopes`.

    Attributes:
        slopes: The derivatives of their forces and precisions in theta.
        visited: While those are being measured, each position with its sites.
        tries: How many approximations have been tried, of which `failures` did not settle.
    """

    origin: Vector | None = None
    start: Start | None = None
    slopes: np.ndarray | None = None
    visited: list[tuple[Vector, Sites]] | None = None
    tries: int = 0
    failures: int = 0
    status: Status = Status.OK

    def start_for(self, position: Vector) -> Start | None:
        if self.start is None or self.slopes is None:
            return self.start
        (at, force, precision), step = self.start.sites, position - self.origin
        push, stiffening = np.tensordot(step.astype(np.float32), self.slopes, 1)
        # A long step would take a precision through zero, so it is shortened for that row.
        share = 1 / np.maximum(np.abs(stiffening) / (0.7 * np.abs(precision) + 1e-300), 1)
        sites = Sites(at, force + share * push, precision + share * stiffening)
        return self.start._replace(sites=sites)

    def learn_slopes(self) -> None:
        """Regress the visited sites on their positions."""
        visited, self.visited = self.visited or [], None
        if self.start is None or self.origin is None or len(visited) <= len(self.origin):
            return
        positions, own = np.array([position for position, _ in visited]), self.start.sites
        changes = [np.subtract(sites.moved(own.at)[1:], own[1:]) for _, sites in visited]
        weights = np.linalg.pinv(positions - positions.mean(axis=0))
        self.slopes = np.tensordot(weights, changes, 1).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Density(DeterministicDensity):
    """It has no noise, so it ignores particles. Its views share one `memory`.

    Attributes:
        for_theta: As `Programs.for_theta`.
        restricted: Whether the fixed effects are integrated out too, under a flat prior. The
            response must then be Gaussian, and their part of theta only finds their mode.
    """

    propagation: Propagation
    for_theta: Callable[[Vector], jax.Array]
    ridge: QuadraticCorrection
    restricted: bool
    progress: Progress | None
    memory: Memory = dataclasses.field(default_factory=Memory)
    tolerance: Tolerance = Tolerance()  # noqa: RUF009
    stage: str = ""
    # Its values are about as exact as those of rows in single precision.
    dtype: np.dtype = dataclasses.field(default_factory=lambda: np.dtype(np.float32))

    executor: Executor | None = None

    @staticmethod
    def of(
        model: Crossed, prior: GlobalDensity, start: Vector, *, restricted: bool, executor: Executor
    ) -> Density:
        none = QuadraticCorrection(start, 0 * start)
        own = Propagation(model), compile_for_theta(prior, start), none, restricted
        return Density(*own, executor.progress, executor=executor)

    @property
    def cost(self) -> float:
        return self.propagation.pattern.cost

    @property
    def status(self) -> Status:
        return self.memory.status

    @property
    def correction(self) -> QuadraticCorrection:
        return self.ridge

    def corrected(self, correction: QuadraticCorrection) -> Density:
        return dataclasses.replace(self, ridge=correction)

    def warm_start(self, sweep: Sweep) -> None:
        self.settle(sweep)

    @contextlib.contextmanager
    def learning_site_slopes(self) -> Iterator[None]:
        is_worthwhile = self.num_rows * len(self.ridge.origin) <= _MAX_SLOPES
        if is_worthwhile and not self.propagation.model.is_gaussian:
            self.memory.visited, self.memory.slopes = [], None
        yield
        self.memory.learn_slopes()

    @property
    def num_rows(self) -> int:
        return len(self.propagation.model.fixed)

    @property
    def is_cheap(self) -> bool:
        return self.num_rows + self.propagation.pattern.num_shared**2 / 10 <= CHEAP_ROWS

    def during(self, stage: str) -> Density:
        return dataclasses.replace(self, stage=stage)

    def settle(self, sweep: Sweep) -> None:
        self.memory.origin, self.memory.start = sweep.position, sweep.state

    def to_within(self, move: float, share: float = 0.0) -> Density:
        return dataclasses.replace(self, tolerance=Tolerance(move, share))

    def theta(self, position: Vector) -> tuple[np.ndarray, Theta]:
        """Return the output of `for_theta`, and the parameters in it."""
        with jax.enable_x64():
            table = np.asarray(self.for_theta(position))
        size, width = self.propagation.model.fixed.shape[1], len(self.propagation.columns)
        fixed, loadings, extras = np.split(table[1:, 0], [size, size + width**2])
        return table, Theta(fixed, loadings.reshape(width, width), extras)

    def approximate(self, position: Vector) -> tuple[np.ndarray, Approximation | None]:
        """Return the output of `for_theta`, and the Gaussian if it could be found."""
        table, theta = self.theta(position)
        if self.executor and self.status is not Status.OK:
            return table, None
        found = self.propagation.approximate(theta, self.memory.start_for(position), self.tolerance)
        self.memory.tries += 1
        if found is None or not found.converged:
            self.memory.failures += 1
            if self.memory.failures > _MAX_FAILURES + _MAX_FAILED_SHARE * self.memory.tries:
                self.memory.status = Status.NOT_CONVERGED
                if not self.executor:
                    raise UnsettledError
            return table, None
        if self.memory.visited is not None:
            self.memory.visited.append((position, found.following.sites))
        return table, found

    def sweep(
        self, position: Vector, particles: Particles | None = None, *, gradient: bool = True
    ) -> Sweep:
        self._report(0, 1)
        return self._sweep(position, gradient)

    def evaluate(
        self,
        positions: Positions,
        particles: object = None,
        *,
        gradient: bool,
        seeds: object = None,
    ) -> tuple[np.ndarray, Positions]:
        def run(position: Vector) -> tuple[float, Vector]:
            return self._sweep(position, gradient)[1:3]

        values, slopes = zip(*self.over(run, positions), strict=True)
        return np.array(values), np.array(slopes)

    def over(self, function: Callable[[Vector], object], positions: Positions) -> list:
        """Map over positions. Small arrays hold the interpreter, so threads would only wait."""
        found = []
        for each in (map if self.is_cheap else in_parallel)(function, list(positions)):
            found.append(each)
            self._report(len(found), len(positions))
        return found

    def _report(self, done: int, total: int) -> None:
        if self.progress is not None:
            self.progress(self.stage, done, total)

    def _sweep(self, position: Vector, gradient: bool) -> Sweep:
        (table, at), none = self.approximate(position), np.empty(0)
        failed = Sweep(position, -np.inf, 0 * position, none, 0, {})
        if at is None:
            return failed
        value, slope = self.ridge(position)
        value, slope = value + table[0, 0] + at.value, slope + table[0, 1:]
        if self.restricted:
            at, log_volume = _without_fixed(self.propagation, at)
            value += log_volume
        if gradient:
            slope += (
                np.concatenate(list(map(np.ravel, self.propagation.gradient(at)))) @ table[1:, 1:]
            )
        if not np.isfinite([value, *slope]).all():
            return failed
        return failed._replace(value=float(value), gradient=slope, state=at.following)


def _without_fixed(propagation: Propagation, at: Approximation) -> tuple[Approximation, float]:
    """Add the fixed effects' uncertainty to the Gaussian, and return their log volume."""
    x, gaussian, precision = propagation.model.fixed, at.gaussian, at.sites.precision
    if not x.size:
        return at, 0.0
    absorbed = gaussian.solve(np.column_stack([gaussian.gather(precision * each) for each in x.T]))
    rest = x - gaussian.spread(absorbed)
    root = inverse_root(rest.T * precision @ rest + absorbed.T @ absorbed)
    absorbed, rest = absorbed @ root.T, rest @ root.T
    with_eta = at.with_eta - np.einsum("enp,np->en", absorbed[propagation.pattern.index], rest)
    sd = np.sqrt(at.sd**2 + np.sum(rest**2, axis=1))
    log_volume = np.log(np.diag(root)).sum() + len(root) / 2 * math.log(2 * math.pi)
    return at._replace(sd=sd, with_eta=with_eta), float(log_volume)
