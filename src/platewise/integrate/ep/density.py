"""The log density of theta with all the effects integrated out, as a `MarginalDensity`."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from platewise.integrate.ep.indexing import flattened
from platewise.integrate.ep.linear import LinearModel, ScaledRows, Solution
from platewise.integrate.ep.pattern import Pattern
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

    def __call__(self, positions: np.ndarray) -> tuple[np.ndarray | float, np.ndarray]:
        share = np.tanh((positions - self.origin) @ self.direction / _REACH)
        distance = _REACH * share
        value = self.value + distance * (self.slope + self.curvature * distance / 2)
        slope = (self.slope + self.curvature * distance) * (1 - share**2)
        return value, np.multiply.outer(slope, self.direction)


@dataclasses.dataclass(kw_only=True)
class _WarmStarts:
    """Where the sites start from: where they converged at `origin`, moved along any `slopes`.

    Attributes:
        slopes: The derivatives of their shifts and precisions in theta.
        solved: For a Gaussian response, the solution at `origin` in place of sites.
        visited: While those are being measured, each position with its sites.
        tries: How many approximations have been tried, of which `failures` did not converge.
    """

    origin: Vector | None = None
    start: SiteStart | None = None
    slopes: np.ndarray | None = None
    solved: Solution | None = None
    visited: list[tuple[Vector, Sites]] | None = None
    tries: int = 0
    failures: int = 0
    status: Status = Status.OK

    def start_for(self, positions: np.ndarray) -> SiteStart | None:
        if self.start is None or self.slopes is None:
            return self.start
        (centre, shift, precision), step = self.start.sites, positions - self.origin
        in_shift, in_precision = step.astype(np.float32) @ self.slopes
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
        self.slopes = np.tensordot(weights, changes, 1).swapaxes(0, 1).astype(np.float32)

    def record(self, positions: np.ndarray, at: Approximation) -> None:
        """Count the approximations that converged, and keep their sites if those are wanted."""
        self.tries += int(at.converged.sum())
        if self.visited is not None and at.following:
            by_position = (each[at.converged] for each in (positions, *at.following.sites))
            self.visited += [(x, Sites(*sites)) for x, *sites in zip(*by_position, strict=True)]


class _Integrals:
    """A model's layouts, each made when it is first needed.

    Attributes:
        linear: The closed form, if the response is Gaussian. Its beta is measured from `origin`.
    """

    def __init__(self, model: LatentGaussian, origin: np.ndarray, *, restricted: bool) -> None:
        self.model, self.origin, self.linear = model, origin, None
        levels, columns = zip(*model.factors, strict=True)
        self.widths = list(map(len, columns))
        if model.is_gaussian:
            eta = model.fixed @ origin + model.offset
            rows = ScaledRows.of(levels, np.concatenate(columns), model.fixed, model.rows, eta)
            self.linear = LinearModel(rows, self.widths, restricted=restricted)

    @functools.cached_property
    def propagation(self) -> Propagation:
        return Propagation(self.model)


class _Found(NamedTuple):
    """The log density, where it `converged`, and what a warm start would read."""

    value: np.ndarray
    gradient: np.ndarray
    converged: np.ndarray
    state: SiteStart | Solution | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class EPDensity(DeterministicDensity):
    """Expectation propagation's estimate, plus a `correction`. Its views share their warm starts.

    For a Gaussian response it is exact. It can then be `restricted`: the fixed effects are
    integrated out too, under a flat prior, and their part of theta only finds their mode.
    """

    integrals: _Integrals
    derive: Derive
    correction: QuadraticCorrection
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
        origin = derive(start[None]).theta[0, : model.fixed.shape[1]]
        return EPDensity(
            integrals=_Integrals(model, origin, restricted=restricted),
            derive=derive,
            correction=QuadraticCorrection(origin=start, direction=0 * start),
            executor=executor,
        )

    @property
    def propagation(self) -> Propagation:
        return self.integrals.propagation

    @property
    def pattern(self) -> Pattern:
        """The layout of a sweep."""
        return (self.integrals.linear or self.propagation).pattern

    @property
    def num_rows(self) -> int:
        return len(self.integrals.model.fixed)

    @property
    def cost(self) -> float:
        return self.pattern.cost(self.num_rows)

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
        if isinstance(sweep.state, Solution):
            self._starts.solved = sweep.state
        else:
            self._starts.origin, self._starts.start = sweep.position, sweep.state

    @contextlib.contextmanager
    def learning_site_slopes(self) -> Iterator[None]:
        """Learn how the sites follow theta, from the block's sweeps around the warm start."""
        is_worthwhile = self.num_rows * len(self.correction.origin) <= _MAX_SLOPES
        if is_worthwhile and not self.integrals.linear:
            self._starts.visited, self._starts.slopes = [], None
        yield
        self._starts.learn_slopes()

    def theta(self, positions: np.ndarray) -> tuple[Derived, Theta]:
        """Return the global part of the model at a position or a batch, and its parameters."""
        derived = self.derive(np.atleast_2d(positions))
        return derived, self._split(derived.theta.reshape(*positions.shape[:-1], -1))

    def information(self, sweep: Sweep) -> np.ndarray:
        """Return a rough Hessian of minus a Gaussian response's log-likelihood."""
        assert self.integrals.linear is not None
        derived = self.derive(sweep.position[None])
        jacobian = derived.pull_back(np.eye(derived.theta.shape[1])[None])[0]
        return self.integrals.linear.information(sweep.state, self._split(jacobian.T))

    def approximate(self, positions: np.ndarray) -> tuple[Derived, Approximation | None]:
        """Return the global part, and the Gaussian if it could be found.

        The members of a batch that did not converge are not counted as failures.
        """
        (derived, theta), starts = self.theta(positions), self._starts
        if starts.status is not Status.OK:
            return derived, None
        found = self.propagation.approximate(theta, starts.start_for(positions), self.tolerance)
        if found is not None and found.converged.any():
            starts.record(positions, found)
            return derived, found
        if positions.ndim == 1:
            starts.tries, starts.failures = starts.tries + 1, starts.failures + 1
            if starts.failures > _MAX_FAILURES + _MAX_FAILED_SHARE * starts.tries:
                starts.status = Status.NOT_CONVERGED
        return derived, None

    def sweep(self, position: Vector, *, gradient: bool = True) -> Sweep:
        self.executor.report(0, 1)
        if (found := self._find(position, gradient=gradient)) is None:
            return Sweep.failed(position)
        checked = Sweep.checked(position, float(found.value[0]), found.gradient[0])
        return checked._replace(state=found.state)

    def evaluate(
        self, positions: Positions, *, gradient: bool, seeds: Seeds | None = None
    ) -> Evaluations:
        values, slopes = np.full(len(positions), -np.inf), np.zeros(positions.shape)

        def fill(some: np.ndarray) -> None:
            found = self._find(positions[some if len(some) > 1 else some[0]], gradient=gradient)
            if found is not None:
                done = found.converged
                values[some[done]], slopes[some[done]] = found.value[done], found.gradient[done]
                some = some[~done]
            elif len(some) == 1:
                return
            # Halving finds the positions that spoil a batch, which are then tried alone.
            for half in filter(len, np.array_split(some, 2)):
                fill(half)

        has_start = self.integrals.linear or self._starts.start
        count = math.ceil(len(positions) / (self.pattern.batch_size if has_start else 1))
        self.over(fill, np.array_split(np.arange(len(positions)), count) if count else [])
        return values, slopes

    def over[Outcome](
        self, function: Callable[[np.ndarray], Outcome], tasks: np.ndarray | Sequence[np.ndarray]
    ) -> list[Outcome]:
        threads = self.cost > _MAX_SERIAL_COST
        return list(self.executor.map(function, list(tasks), threads=threads))

    def _split(self, flat: np.ndarray) -> Theta:
        size, width = len(self.integrals.origin), sum(self.integrals.widths)
        loadings = flat[..., size : (end := size + width**2)].reshape(*flat.shape[:-1], -1, width)
        return Theta(fixed=flat[..., :size], loadings=loadings, extras=flat[..., end:])

    @np.errstate(all="ignore")
    def _find(self, positions: np.ndarray, *, gradient: bool) -> _Found | None:
        value, slope = self.correction(positions)
        if linear := self.integrals.linear:
            derived, theta = self.theta(positions)
            theta = theta._replace(fixed=theta.fixed - self.integrals.origin)
            try:
                state = linear.solve(theta, self._starts.solved)
            except np.linalg.LinAlgError:
                return None
            value += state.value + state.root.shape[-1] / 2 * math.log(2 * math.pi)
            score, converged = gradient and linear.gradient(state), np.ones(value.shape, bool)
        else:
            derived, at = self.approximate(positions)
            if at is None:
                return None
            value, state, converged = value + at.value, at.following, at.converged
            score = gradient and self.propagation.gradient(at)
        flat = np.hstack([score[0], flattened(score[1]), score[2]]) if score else None
        flat = flat if flat is None else np.atleast_2d(flat)
        value, rest = derived.log_density(np.ravel(value), flat)
        rest = np.where(np.isfinite(value)[:, None], slope + rest, 0)
        return _Found(value=value, gradient=rest, converged=np.ravel(converged), state=state)
