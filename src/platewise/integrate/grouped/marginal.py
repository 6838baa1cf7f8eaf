"""The log density of theta with every z integrated out, as a sum over chunks."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from platewise.integrate.grouped import importance
from platewise.integrate.grouped.importance import Estimate, Particles
from platewise.integrate.grouped.programs import Programs, compile_programs
from platewise.model import layout
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities
from platewise.model.layout import Part
from platewise.model.shards import Shards
from platewise.runtime.cluster import ALONE, Cluster
from platewise.runtime.journal import Journal
from platewise.runtime.progress import Progress
from platewise.runtime.pytrees import PyTree
from platewise.runtime.threads import in_parallel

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
        modes: This process's groups' modes, by the number of their chunk.
    """

    position: Vector
    value: float
    gradient: Vector
    outer: Matrix
    support: float
    modes: dict[int, PyTree]


class Totals(NamedTuple):
    """The numbers of groups and of rows, and the size of a typical row's group."""

    groups: int
    rows: int
    typical_size: float

    @staticmethod
    def of(parts: list[Part], cluster: Cluster) -> Totals:
        sizes = [part.sizes.astype(float) for part in parts]
        own = sum((np.array([len(x), x.sum(), x @ x]) for x in sizes), np.zeros(3))
        [(groups, rows, squares)] = cluster.total(own)
        return Totals(int(groups), int(rows), squares / max(rows, 1))


@dataclasses.dataclass(frozen=True)
class Marginal:
    """log p(theta) + weight * sum_i log p(y_i | theta), over the groups in `parts`.

    `modes` is the one piece of mutable state: where each group's search starts. It is shared
    with the views that the methods return, and only `settle` changes it. `tail` is the weight
    of the particles' heavy tails. The sum is over the parts of all the processes in `cluster`.
    """

    model: Densities
    programs: Programs
    parts: list[Part]
    pilot_parts: list[Part]
    totals: Totals
    modes: dict[int, PyTree]
    dtype: np.dtype
    progress: Progress | None
    cluster: Cluster
    journal: Journal | None = None
    stage: str = ""
    weight: float = 1.0
    tail: float = 0.0

    @staticmethod
    def of(
        model: Densities,
        data: Groups | Shards,
        progress: Progress | None = None,
        pilot: tuple[np.random.Generator, int] | None = None,
    ) -> Marginal:
        """Lay the data out, and compile. A `pilot` of that many groups gets chunks of its own."""
        if progress is not None:
            progress("Compiling", 0, 1)
        shards, parts, pilot_parts, lanes = Shards.of(data), [], [], None
        first, wanted = shards.first, -(-pilot[1] // shards.cluster.processes) if pilot else 0
        rng = pilot and pilot[0].spawn(1)[0]
        for shard in shards.own:
            every = np.arange(len(shard.sizes))
            batches = np.split(rng.permutation(every) if rng and wanted else every, [wanted])
            sample, rest = layout.pack(
                shard.whole() if model.local_density.whole_groups else shard,
                batches,
                local_size=len(model.local_start),
                num_lanes=lanes,
                first_group=first,
                first_number=len(parts),
                keep=shards.keep,
            )
            first, wanted = first + len(every), wanted - len(batches[0])
            parts, pilot_parts = parts + sample + rest, pilot_parts + sample
            lanes, start = len(parts[0].chunk.group), model.local_start.astype(shard.dtype)
        guess = functools.cache(functools.partial(jax.device_put, np.tile(start[:, None], lanes)))  # type: ignore[arg-type]
        modes = {part.number: guess(part.device) for part in parts}
        programs = _compile(model, parts[0], modes[0], importance.estimate)
        totals = Totals.of(parts, shards.cluster)
        rest = modes, start.dtype, progress, shards.cluster  # type: ignore[unbound]
        return Marginal(model, programs, parts, pilot_parts, totals, *rest)

    def with_estimate(self, estimate: Callable, modes: dict[int, PyTree]) -> Marginal:
        """Take another local step, which starts from `modes`."""
        programs = _compile(self.model, self.parts[0], modes[self.parts[0].number], estimate)
        return dataclasses.replace(self, programs=programs, modes=modes)

    def pilot(self) -> Marginal:
        """Estimate the sum from the pilot groups. The weight stays outside every logarithm."""
        if not self.pilot_parts:
            return self
        own = Totals.of(self.pilot_parts, self.cluster)
        weight = math.sqrt(self.totals.rows / own.rows * self.totals.groups / own.groups)
        return dataclasses.replace(self, parts=self.pilot_parts, totals=own, weight=weight)

    def on(self, parts: list[Part]) -> Marginal:
        """Keep to some of this process's parts, apart from the other processes and the journal."""
        alone = {"cluster": ALONE, "journal": None, "totals": Totals.of(parts, ALONE)}
        return dataclasses.replace(self, parts=parts, weight=1.0, **alone)

    def by_shard(self) -> list[Marginal]:
        """Split this process's parts into those whose rows are fetched together."""
        return [self.on(list(parts)) for _, parts in itertools.groupby(self.parts, _fetch_of)]

    def during(self, stage: str) -> Marginal:
        """Name the stage that progress is reported under."""
        return dataclasses.replace(self, stage=stage)

    def settle(self, sweep: Sweep) -> None:
        """Start later searches from this sweep's modes. Those of a recalled one are found again."""
        if not sweep.modes:
            request = self.request(Particles(1, 0), False, range(0))
            [(_, modes)] = self.visit(sweep.position[None], [request], lambda _, x: x.mode)
            sweep.modes.update(zip((part.number for part in self.parts), modes, strict=True))
        self.modes.update(sweep.modes)

    @functools.cached_property
    def groups(self) -> np.ndarray:
        """This process's groups, in the order of the layout."""
        return np.concatenate([part.groups for part in self.parts])

    @property
    def num_rows(self) -> int:
        return self.totals.rows

    @property
    def is_cheap(self) -> bool:
        """Whether a sweep is so quick that thousands of them hardly matter."""
        return self.num_rows * max(len(self.model.local_start) / 4, 1) ** 2 <= CHEAP_ROWS

    @property
    def is_split(self) -> bool:
        """Whether some group has several modes, each with a proposal of its own."""
        return any(self.cluster.gather(isinstance(self.modes[self.parts[0].number], tuple)))

    def sweep(self, position: Vector, particles: Particles, *, gradient: bool = True) -> Sweep:
        """Evaluate one theta in full."""
        modes, table = {}, np.asarray(self.programs.for_theta(position))
        jacobian, size = table[1:, 1:], len(table) - 1

        def read(part: Part, estimate: Estimate) -> np.ndarray:
            modes[part.number] = estimate.mode
            scores = np.asarray(estimate.score).take(part.leaders, axis=1).astype(np.float64)
            value = np.asarray(estimate.log_evidence)[part.leaders].sum()
            fourth = np.square(np.square(scores)).sum(axis=1)
            return np.concatenate(
                [[value], scores.sum(axis=1), fourth, (scores @ scores.T).ravel()]
            )

        def sums() -> np.ndarray:
            [(_, outcomes)] = self.visit(position[None], [self.request(particles, gradient)], read)
            return np.stack(outcomes).sum(axis=0)

        with np.errstate(all="ignore"):
            totals = self.summed((0, position, particles, gradient), sums)
            [value], score, fourths, outer = np.split(totals, [1, 1 + size, 1 + 2 * size])
            value, slope = self._total(table, value, score)
            supports = np.nan_to_num(np.diag(outer := outer.reshape(size, size)) ** 2 / fourths)
            outer = self.weight * jacobian.T @ outer @ jacobian
        support = float(supports[jacobian.any(axis=1)].min(initial=self.totals.groups))
        return Sweep(position, value, slope, outer, support, modes)

    def by_group(self, position: Vector, particles: Particles) -> Float[np.ndarray, "2 groups"]:
        """Return the log evidence and the effective number of particles of each of `groups`."""

        def read(part: Part, estimate: Estimate) -> np.ndarray:
            return np.array([estimate.log_evidence, estimate.effective_size])[:, part.leaders]

        [(_, outcomes)] = self.visit(position[None], [self.request(particles, False)], read)
        return np.hstack(outcomes)

    def evaluate(
        self, positions: Positions, particles: Particles | list[Particles], *, gradient: bool
    ) -> tuple[Float[np.ndarray, " points"], Positions]:
        """Return the log density at many values of theta, and the gradients if asked for.

        They share their particles, unless a list gives each its own.
        """

        def read(part: Part, estimate: Estimate) -> np.ndarray:
            value = np.asarray(estimate.log_evidence)[part.leaders].sum(keepdims=True)
            if not gradient:
                return value
            scores = np.asarray(estimate.score).take(part.leaders, axis=1)
            return np.concatenate([value, scores.sum(axis=1, dtype=np.float64)])

        def sums() -> np.ndarray:
            if isinstance(particles, list):
                requests = [self.request(each, gradient) for each in particles]
            else:
                requests = [self.request(particles, gradient)] * len(positions)
            found = []
            for table, outcomes in self.visit(positions, requests, read):
                total = sum(outcomes[1:], outcomes[0])
                score, share = total[1:] if gradient else None, 1 / self.cluster.processes
                value, slope = self._total(table, total[0], score, share)
                found.append([value, *slope])
            return np.ravel(found)

        with np.errstate(all="ignore"):
            totals = self.summed((1, positions, particles, gradient), sums)
        totals = totals.reshape(len(positions), -1)
        return totals[:, 0], np.where(totals[:, :1] > -np.inf, totals[:, 1:], 0)

    def summed(self, question: tuple[Any, ...], own: Callable[[], np.ndarray]) -> np.ndarray:
        """Add up a vector over the processes. This is all that a sweep exchanges or records."""

        def answer() -> np.ndarray:
            return self.cluster.total(own())[0]

        if self.journal is None:
            return answer()
        return self.journal.recall((*question, self.weight), answer)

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

    def visit[Outcome](
        self,
        positions: Positions,
        requests: list[importance.Request],
        read: Callable[[Part, Estimate], Outcome],
    ) -> Iterator[tuple[np.ndarray, list[Outcome]]]:
        """Run the local step on every chunk at every position, and `read` each result.

        Yields:
            For each position, the output of `Programs.for_theta` and what was read.
        """

        def run(rows: Any, task: tuple[int, np.ndarray, Part]) -> tuple[int, Outcome]:
            index, theta, part = task
            arguments = part.loaded(rows), theta, self.modes[part.number], requests[index]
            with jax.enable_x64(), np.errstate(all="ignore"):
                return index, read(part, self.programs.for_chunk(*arguments))

        done, total = itertools.count(1), len(positions) * len(self.parts)
        for start in range(0, len(positions), _POSITIONS_AT_ONCE):
            window = positions[start : start + _POSITIONS_AT_ONCE]
            tables = [np.asarray(self.programs.for_theta(position)) for position in window]
            thetas = list(enumerate((table[1:, 0].copy() for table in tables), start))
            outcomes = collections.defaultdict(list)
            for fetch, [*parts] in itertools.groupby(self.parts, _fetch_of):
                tasks = [(*each, part) for each in thetas for part in parts]
                for index, outcome in in_parallel(functools.partial(run, fetch and fetch()), tasks):
                    if self.progress is not None:
                        self.progress(self.stage, next(done), total)
                    outcomes[index].append(outcome)
                    if len(outcomes[index]) == len(self.parts):
                        yield tables[index - start], outcomes.pop(index)

    def _total(
        self, table: np.ndarray, value: float, score: np.ndarray | None, prior: float = 1.0
    ) -> tuple[float, Vector]:
        value = float(prior * table[0, 0] + self.weight * value)
        slope = np.zeros(table.shape[1] - 1)
        if score is not None:
            slope = prior * table[0, 1:] + self.weight * (score @ table[1:, 1:])
        if not (np.isfinite(value) and np.isfinite(slope).all()):
            return -np.inf, np.zeros(len(slope))
        return value, slope


def _fetch_of(part: Part) -> Any:
    return part.fetch


def _compile(model: Densities, part: Part, guess: PyTree, estimate: Callable) -> Programs:
    return compile_programs(model, part.loaded(part.fetch and part.fetch()), guess, estimate)
