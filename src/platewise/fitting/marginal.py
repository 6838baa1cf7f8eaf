"""The log density of theta with every z integrated out, as a sum over chunks."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Float

from platewise.fitting.programs import Programs, compile_programs
from platewise.fitting.threads import in_parallel
from platewise.local import importance
from platewise.local.importance import Estimate, Particles
from platewise.model import layout
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities
from platewise.model.layout import Part
from platewise.model.space import PyTree

Progress = Callable[[str, int, int], None]
"""Called with the name of a stage, the work done in its current pass, and the total."""

Outcome = TypeVar("Outcome")
Vector = Float[np.ndarray, " theta"]
Matrix = Float[np.ndarray, "theta theta"]
Positions = Float[np.ndarray, "points theta"]

CHEAP_ROWS = 20_000
_POSITIONS_AT_ONCE = 256


class Sweep(NamedTuple):
    """One pass over the groups.

    Attributes:
        position: Theta, unconstrained.
        value: The log density there, or minus infinity if it could not be computed.
        gradient: Its gradient.
        outer: The sum of the outer products of the groups' scores.
        support: The effective number of groups behind the least supported part of that sum.
        group_values: Each group's log evidence, in the order of the layout.
        effective_sizes: Each group's effective number of particles, in the same order.
        modes: The groups' modes, by the number of their chunk.
    """

    position: Vector
    value: float
    gradient: Vector
    outer: Matrix
    support: float
    group_values: np.ndarray
    effective_sizes: np.ndarray
    modes: dict[int, PyTree]


@dataclasses.dataclass(frozen=True)
class Marginal:
    """log p(theta) + weight * sum_i log p(y_i | theta), over the groups in `parts`.

    `modes` is the one piece of mutable state: where each group's search starts. It is shared
    with the views that `on` and `during` return, and only `settle` changes it. `tail` is the weight
    of the particles' heavy tails.
    """

    model: Densities
    programs: Programs
    batches: list[list[Part]]
    parts: list[Part]
    modes: dict[int, PyTree]
    sizes: np.ndarray
    dtype: np.dtype
    progress: Progress | None
    stage: str = ""
    weight: float = 1.0
    tail: float = 0.0

    @staticmethod
    def of(
        model: Densities,
        data: Groups,
        batches: list[np.ndarray] | None = None,
        progress: Progress | None = None,
    ) -> "Marginal":
        """Lay the data out, a batch of groups at a time, and compile."""
        if progress is not None:
            progress("Compiling", 0, 1)
        rows = data.whole() if model.local_density.whole_groups else data
        packed = layout.pack(rows, batches, local_size=len(model.local_start))
        parts = [part for batch in packed for part in batch]
        start = model.local_start.astype(data.dtype)
        guess = jax.device_put(np.tile(start[:, None], len(parts[0].chunk.group)))
        programs = compile_programs(model, parts[0].chunk, guess)
        modes = {part.number: guess for part in parts}
        return Marginal(model, programs, packed, parts, modes, data.sizes, start.dtype, progress)

    def on(self, batch: list[Part], weight: float) -> "Marginal":
        """Estimate the sum from one batch. The weight stays outside every logarithm."""
        return dataclasses.replace(self, parts=batch, weight=weight)

    def during(self, stage: str) -> "Marginal":
        """Name the stage that progress is reported under."""
        return dataclasses.replace(self, stage=stage)

    def settle(self, sweep: Sweep) -> None:
        """Start later searches from this sweep's modes."""
        self.modes.update(sweep.modes)

    @functools.cached_property
    def groups(self) -> np.ndarray:
        return np.concatenate([part.groups for part in self.parts])

    @property
    def num_rows(self) -> int:
        return self._num_rows

    @functools.cached_property
    def _num_rows(self) -> int:
        return int(self.sizes[self.groups].sum())

    @property
    def is_cheap(self) -> bool:
        """Whether a sweep is so quick that thousands of them hardly matter."""
        return self.num_rows * max(len(self.model.local_start) / 4, 1) ** 2 <= CHEAP_ROWS

    @property
    def is_split(self) -> bool:
        """Whether some group has several modes, each with a proposal of its own."""
        return isinstance(self.modes[self.parts[0].number], tuple)

    def sweep(self, position: Vector, particles: Particles, *, gradient: bool = True) -> Sweep:
        """Evaluate one theta in full."""

        def read(part: Part, estimate: Estimate) -> tuple:
            scores = np.asarray(estimate.score).take(part.leaders, axis=1).astype(np.float64)
            values = np.asarray(estimate.log_evidence)[part.leaders]
            sizes = np.asarray(estimate.effective_size)[part.leaders]
            fourth = np.square(np.square(scores)).sum(axis=1)
            return values, sizes, scores.sum(axis=1), scores @ scores.T, fourth, estimate.mode

        [(table, outcomes)] = self.visit(position[None], [self.request(particles, gradient)], read)
        values, sizes, scores, outers, fourths, modes = zip(*outcomes, strict=True)
        values, jacobian = np.concatenate(values), table[1:, 1:]
        with np.errstate(all="ignore"):
            value, slope = self._total(table, values.sum(), sum(scores))
            outer = self.weight * jacobian.T @ sum(outers) @ jacobian
            supports = np.nan_to_num(np.diag(np.sum(outers, axis=0)) ** 2 / sum(fourths))
        support = float(supports[jacobian.any(axis=1)].min(initial=len(values)))
        modes = {part.number: mode for part, mode in zip(self.parts, modes, strict=True)}
        return Sweep(position, value, slope, outer, support, values, np.concatenate(sizes), modes)

    def evaluate(
        self, positions: Positions, particles: Particles | list[Particles], *, gradient: bool
    ) -> tuple[Float[np.ndarray, " points"], Positions]:
        """Return the log density at many values of theta, and the gradients if asked for.

        They share their particles, unless a list gives each its own.
        """

        def read(part: Part, estimate: Estimate) -> tuple:
            value = np.asarray(estimate.log_evidence)[part.leaders].sum()
            if not gradient:
                return value, None
            scores = np.asarray(estimate.score).take(part.leaders, axis=1)
            return value, scores.sum(axis=1, dtype=np.float64)

        if isinstance(particles, list):
            requests = [self.request(each, gradient) for each in particles]
        else:
            requests = [self.request(particles, gradient)] * len(positions)
        with np.errstate(all="ignore"):
            totals = [
                self._total(
                    table,
                    sum(value for value, _ in outcomes),
                    sum(score for _, score in outcomes) if gradient else None,
                )
                for table, outcomes in self.visit(positions, requests, read)
            ]
        values, slopes = zip(*totals, strict=True)
        return np.array(values), np.array(slopes)

    def request(
        self,
        particles: Particles,
        gradient: bool,
        blocks: range | None = None,
        *,
        keep: bool = False,
    ) -> importance.Request:
        start = self.model.local_start.astype(self.dtype)
        return importance.request(
            particles, start, gradient=gradient, blocks=blocks, keep=keep, tail=self.tail
        )

    def visit(
        self,
        positions: Positions,
        requests: list[importance.Request],
        read: Callable[[Part, Estimate], Outcome],
    ) -> Iterator[tuple[np.ndarray, list[Outcome]]]:
        """Run the local step on every chunk at every position, and `read` each result.

        Yields:
            For each position, the output of `Programs.for_theta` and what was read.
        """

        def run(task: tuple[np.ndarray, importance.Request, Part]) -> Outcome:
            theta, settings, part = task
            guess = self.modes[part.number]
            with jax.enable_x64(), np.errstate(all="ignore"):
                return read(part, self.programs.for_chunk(part.chunk, theta, guess, settings))

        done, total = itertools.count(1), len(positions) * len(self.parts)
        for start in range(0, len(positions), _POSITIONS_AT_ONCE):
            window = positions[start : start + _POSITIONS_AT_ONCE]
            tables = [np.asarray(self.programs.for_theta(position)) for position in window]
            thetas = [table[1:, 0].copy() for table in tables]
            pairs = zip(thetas, requests[start:], strict=False)
            outcomes = []
            for outcome in in_parallel(
                run, [(*pair, part) for pair in pairs for part in self.parts]
            ):
                if self.progress is not None:
                    self.progress(self.stage, next(done), total)
                outcomes.append(outcome)
                if len(outcomes) == len(self.parts):
                    yield tables.pop(0), outcomes
                    outcomes = []

    def _total(
        self, table: np.ndarray, value: float, score: np.ndarray | int | None
    ) -> tuple[float, Vector]:
        value = float(table[0, 0] + self.weight * value)
        slope = np.zeros(table.shape[1] - 1)
        if score is not None:
            slope = table[0, 1:] + self.weight * (score @ table[1:, 1:])
        if not (np.isfinite(value) and np.isfinite(slope).all()):
            return -np.inf, np.zeros(len(slope))
        return value, slope
