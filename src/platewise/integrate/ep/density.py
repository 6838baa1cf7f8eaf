"""The log density of theta with all the effects integrated out, as a `MarginalDensity`."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from platewise.integrate.ep.elimination import inverse_root
from platewise.integrate.ep.propagation import Approximation, Propagation, SiteStart, Tolerance
from platewise.integrate.ep.rows import Sites
from platewise.integrate.marginal_density import (
    DeterministicDensity,
    Evaluations,
    Positions,
    Seeds,
    Status,
    Sweep,
    Vector,
    stacked,
)
from platewise.model.derived import Derive, Derived
from platewise.model.latent_gaussian import LatentGaussian, Theta
from platewise.runtime.executor import Executor

# In standard deviations. Further out the correction was not measured, and is taken to level off.
_REACH = 8.0
_MAX_SLOPES = 2**24
_MAX_FAILURES, _MAX_FAILED_SHARE = 6, 0.1
# Smaller arrays hold the interpreter, so threads would only wait.
_MAX_SERIAL_COST = 20_000


class QuadraticCorrection(NamedTuple):
    """The correction near `origin`, as a parabola in the one direction in which it changes."""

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


@dataclasses.dataclass(kw_only=True)
class _WarmStarts:
    """Where the sites start from: where they converged at `origin`, moved along any `slopes`.

    Attributes:
        slopes: The derivatives of their shifts and precisions in theta.
        visited: While those are being measured, each position with its sites.
        tries: How many approximations have been tried, of which `failures` did not converge.
    """

    origin: Vector | None = None
    start: SiteStart | None = None
    slopes: np.ndarray | None = None
    visited: list[tuple[Vector, Sites]] | None = None
    tries: int = 0
    failures: int = 0
    status: Status = Status.OK

    def start_for(self, position: Vector) -> SiteStart | None:
        if self.start is None or self.slopes is None:
            return self.start
        (centre, shift, precision), step = self.start.sites, position - self.origin
        in_shift, in_precision = np.tensordot(step.astype(np.float32), self.slopes, 1)
        # A long step would take a precision through zero, so it is shortened for that row.
        share = 1 / np.maximum(np.abs(in_precision) / (0.7 * np.abs(precision) + 1e-300), 1)
        sites = Sites(centre, shift + share * in_shift, precision + share * in_precision)
        return self.start._replace(sites=sites)

    def learn_slopes(self) -> None:
        """Regress the visited sites on their positions."""
        visited, self.visited = self.visited or [], None
        if self.start is None or self.origin is None or len(visited) <= len(self.origin):
            return
        positions, base = np.array([position for position, _ in visited]), self.start.sites
        changes = [np.subtract(sites.moved(base.centre)[1:], base[1:]) for _, sites in visited]
        weights = np.linalg.pinv(positions - positions.mean(axis=0))
        self.slopes = np.tensordot(weights, changes, 1).astype(np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EPDensity(DeterministicDensity):
    """Expectation propagation's estimate, plus a `correction`. Its views share their warm starts.

    Attributes:
        restricted: Whether the fixed effects are integrated out too, under a flat prior. The
            response must then be Gaussian, and their part of theta only finds their mode.
    """

    propagation: Propagation
    derive: Derive
    correction: QuadraticCorrection
    restricted: bool
    executor: Executor
    tolerance: Tolerance = Tolerance()  # noqa: RUF009
    _starts: _WarmStarts = dataclasses.field(default_factory=_WarmStarts)
    # Its values are about as exact as those of rows in single precision.
    dtype = np.dtype(np.float32)

    @staticmethod
    def of(
        model: LatentGaussian,
        derive: Derive,
        start: Vector,
        *,
        restricted: bool,
        executor: Executor,
    ) -> EPDensity:
        return EPDensity(
            propagation=Propagation(model),
            derive=derive,
            correction=QuadraticCorrection(origin=start, direction=0 * start),
            restricted=restricted,
            executor=executor,
        )

    @property
    def num_rows(self) -> int:
        return len(self.propagation.model.fixed)

    @property
    def cost(self) -> float:
        return self.propagation.pattern.cost

    @property
    def status(self) -> Status:
        return self._starts.status

    def during(self, stage: str) -> EPDensity:
        return dataclasses.replace(self, executor=self.executor.during(stage))

    def to_within(self, move: float, share: float = 0.0) -> EPDensity:
        return dataclasses.replace(self, tolerance=Tolerance(move, share))

    def corrected(self, correction: QuadraticCorrection) -> EPDensity:
        return dataclasses.replace(self, correction=correction)

    def warm_start(self, sweep: Sweep) -> None:
        self._starts.origin, self._starts.start = sweep.position, sweep.state

    @contextlib.contextmanager
    def learning_site_slopes(self) -> Iterator[None]:
        """Learn how the sites follow theta, from the block's sweeps around the warm start."""
        is_worthwhile = self.num_rows * len(self.correction.origin) <= _MAX_SLOPES
        if is_worthwhile and not self.propagation.model.is_gaussian:
            self._starts.visited, self._starts.slopes = [], None
        yield
        self._starts.learn_slopes()

    def theta(self, position: Vector) -> tuple[Derived, Theta]:
        """Return the global part of the model at one position, and the parameters in it."""
        derived = self.derive(position[None])
        size, width = self.propagation.model.fixed.shape[1], len(self.propagation.columns)
        fixed, loadings, extras = np.split(derived.theta[0], [size, size + width**2])
        return derived, Theta(fixed=fixed, loadings=loadings.reshape(width, width), extras=extras)

    def approximate(self, position: Vector) -> tuple[Derived, Approximation | None]:
        """Return the global part, and the Gaussian if it could be found."""
        (derived, theta), starts = self.theta(position), self._starts
        if starts.status is not Status.OK:
            return derived, None
        found = self.propagation.approximate(theta, starts.start_for(position), self.tolerance)
        starts.tries += 1
        if found is None or not found.converged:
            starts.failures += 1
            if starts.failures > _MAX_FAILURES + _MAX_FAILED_SHARE * starts.tries:
                starts.status = Status.NOT_CONVERGED
            return derived, None
        if starts.visited is not None:
            starts.visited.append((position, found.following.sites))
        return derived, found

    def sweep(self, position: Vector, *, gradient: bool = True) -> Sweep:
        self.executor.report(0, 1)
        return self._sweep(position, gradient=gradient)

    def evaluate(
        self, positions: Positions, *, gradient: bool, seeds: Seeds | None = None
    ) -> Evaluations:
        def stateless(position: Vector) -> Sweep:
            return self._sweep(position, gradient=gradient)._replace(state=None)

        return stacked(self.over(stateless, positions))

    def over[Outcome](
        self, function: Callable[[Vector], Outcome], positions: Positions
    ) -> list[Outcome]:
        threads = self.cost > _MAX_SERIAL_COST
        return list(self.executor.map(function, list(positions), threads=threads))

    def _sweep(self, position: Vector, *, gradient: bool) -> Sweep:
        derived, at = self.approximate(position)
        if at is None:
            return Sweep.failed(position)
        value, slope = self.correction(position)
        value, score = value + at.value, None
        if self.restricted:
            at, log_volume = _without_fixed(self.propagation, at)
            value += log_volume
        if gradient:
            score = np.concatenate(list(map(np.ravel, self.propagation.gradient(at))))[None]
        [value], [rest] = derived.log_density(np.array([value]), score)
        return Sweep.checked(position, value, slope + rest)._replace(state=at.following)


def _without_fixed(propagation: Propagation, at: Approximation) -> tuple[Approximation, float]:
    """Add the fixed effects' uncertainty to the Gaussian, and return their log volume."""
    if not (x := propagation.model.fixed).size:
        return at, 0.0
    absorbed, rest, products = at.gaussian.regress(x, at.sites.precision)
    root = inverse_root(products)
    absorbed, rest = absorbed @ root.T, rest @ root.T
    with_eta = at.with_eta - np.einsum("enp,np->en", absorbed[propagation.pattern.index], rest)
    sd = np.sqrt(at.sd**2 + np.sum(rest**2, axis=1))
    log_volume = np.log(np.diag(root)).sum() + len(root) / 2 * math.log(2 * math.pi)
    return at._replace(sd=sd, with_eta=with_eta), float(log_volume)
