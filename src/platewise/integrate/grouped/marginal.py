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

from platewise.integrate.grouped import importance, mixture
from platewise.integrate.grouped.importance import Estimate
from platewise.integrate.grouped.programs import Programs, compile_programs
from platewise.integrate.marginal_density import Matrix, Particles, Positions, Status, Sweep, Vector  # noqa: F401
from platewise.model import layout
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities
from platewise.model.layout import Part
from platewise.model.shards import Shards
from platewise.montecarlo.weights import log_mean_exp
from platewise.runtime.cluster import ALONE, Cluster
from platewise.runtime.executor import Executor
from platewise.runtime.journal import Journal
from platewise.runtime.progress import Progress
from platewise.runtime.pytrees import PyTree
from platewise.runtime.threads import in_parallel

CHEAP_ROWS = 20_000
_POSITIONS_AT_ONCE = 256


class Replicated(NamedTuple):
    """A log density, its Monte Carlo error, and how the groups' weights fared."""

    value: float
    error: float
    effective_size: float
    num_poor: int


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
    executor: Executor
    journal: Journal | None = None
    particles: Particles = Particles(16, 0)  # noqa: RUF009
    status: Status = Status.OK
    weight: float = 1.0
    tail: float = 0.0

    @staticmethod
    def of(
        model: Densities,
        data: Groups | Shards,
        executor: Executor | Progress | None = None,
        pilot: tuple[np.random.Generator, int] | None = None,
    ) -> Marginal:
        """Lay the data out, and compile. A `pilot` of that many groups gets chunks of its own."""
        executor = executor if isinstance(executor, Executor) else Executor(progress=executor)
        executor.during("Compiling").report(0, 1)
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
        rest = modes, start.dtype, dataclasses.replace(executor, cluster=shards.cluster)  # type: ignore[unbound]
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
        alone = {
            "executor": self.executor.alone(),
            "journal": None,
            "totals": Totals.of(parts, ALONE),
        }
        return dataclasses.replace(self, parts=parts, weight=1.0, **alone)

    def by_shard(self) -> list[Marginal]:
        """Split this process's parts into those whose rows are fetched together."""
        return [self.on(list(parts)) for _, parts in itertools.groupby(self.parts, _fetch_of)]

    def during(self, stage: str) -> Marginal:
        """Name the stage that progress is reported under."""
        return dataclasses.replace(self, executor=self.executor.during(stage))

    @property
    def cluster(self) -> Cluster:
        return self.executor.cluster

    @property
    def stage(self) -> str:
        return self.executor.stage

    @property
    def num_particles(self) -> int:
        return self.particles.number

    @property
    def cost(self) -> float:
        return self.num_rows * max(len(self.model.local_start) / 4, 1) ** 2

    def with_particles(self, number: int, seed: int | None = None) -> Marginal:
        seed = self.particles.seed if seed is None else seed
        return dataclasses.replace(self, particles=Particles(number, seed))

    def alone(self) -> Marginal:
        return self.on(self.parts)

    def sampled(self, count: int) -> Marginal:
        chosen = np.unique(np.linspace(0, len(self.parts) - 1, count).round().astype(int))
        return self.on([self.parts[index] for index in chosen])

    def forked(self, *, mirrored: bool = False) -> Marginal:
        modes = dict(self.modes)
        if mirrored:
            modes = {key: jax.device_put(-np.asarray(x), x.sharding) for key, x in modes.items()}
        return dataclasses.replace(self, modes=modes)

    def with_mixture(self, anchors: mixture.Anchors) -> Marginal:
        return self.with_estimate(mixture.estimate, self.by_lane(anchors))

    def by_lane(self, by_group: PyTree) -> dict[int, PyTree]:
        order, found = np.argsort(self.groups), {}
        for part in self.parts:
            places = order[np.searchsorted(self.groups, np.asarray(part.chunk.group), sorter=order)]
            lanes = layout.lanes_last(by_group, places, self.dtype.type)
            found[part.number] = jax.device_put(lanes, part.device)
        return found

    def replicate(
        self, position: Vector, seeds: tuple[int, int], min_effective_size: float
    ) -> Replicated:
        sets = [Particles(self.num_particles, seed) for seed in seeds]

        def of_shard(shard: Marginal) -> list[float]:
            (first, sizes), (second, more) = (shard.by_group(position, each) for each in sets)
            variance, sizes = (
                np.sum(np.tanh((second - first) / 2) ** 2),
                np.nan_to_num(sizes + more),
            )
            value = np.sum(log_mean_exp(np.array([first, second]))) + variance / 2
            return [value, variance, np.sum(sizes < min_effective_size), sizes.min()]

        def own() -> np.ndarray:
            found, cluster = np.array([of_shard(each) for each in self.by_shard()]), self.cluster
            least = found[:, 3].min() * (np.arange(cluster.processes) == cluster.process_id)
            return np.r_[found[:, :3].sum(axis=0), least]

        with np.errstate(invalid="ignore"):
            value, variance, poor, *least = self.summed((2, position, sets), own)
        value += np.asarray(self.programs.for_theta(position))[0, 0]
        value = float(value) if np.isfinite(value) else -math.inf
        return Replicated(value, math.sqrt(variance), float(min(least)), int(poor))

    def warm_start(self, sweep: Sweep) -> None:
        self.settle(sweep)

    def settle(self, sweep: Sweep) -> None:
        """Start later searches from this sweep's modes. Those of a recalled one are found again."""
        if not sweep.state:
            request = self.request(Particles(1, 0), False, range(0))
            [(_, modes)] = self.visit(sweep.position[None], [request], lambda _, x: x.mode)
            sweep.state.update(zip((part.number for part in self.parts), modes, strict=True))
        self.modes.update(sweep.state)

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

    def sweep(
        self, position: Vector, particles: Particles | None = None, *, gradient: bool = True
    ) -> Sweep:
        """Evaluate one theta in full."""
        particles = particles or self.particles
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

    def by_group(
        self, position: Vector, particles: Particles | None = None
    ) -> Float[np.ndarray, "2 groups"]:
        """Return the log evidence and the effective number of particles of each of `groups`."""

        def read(part: Part, estimate: Estimate) -> np.ndarray:
            return np.array([estimate.log_evidence, estimate.effective_size])[:, part.leaders]

        [(_, outcomes)] = self.visit(
            position[None], [self.request(particles or self.particles, False)], read
        )
        return np.hstack(outcomes)

    def evaluate(
        self,
        positions: Positions,
        particles: Particles | list[Particles] | None = None,
        *,
        gradient: bool,
        seeds: Any = None,
    ) -> tuple[Float[np.ndarray, " points"], Positions]:
        """Return the log density at many values of theta, and the gradients if asked for.

        They share their particles, unless a list gives each its own.
        """
        particles = particles or self.particles
        if seeds is not None:
            particles = [Particles(self.num_particles, int(seed)) for seed in seeds]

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
        executor = dataclasses.replace(self.executor, journal=self.journal or self.executor.journal)
        return executor.total((*question, self.weight), own)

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
                    self.executor.report(next(done), total)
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
