"""The log density of theta with every z integrated out: an executor's sum of a `ChunkDensity`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy from jaxtyping import Float

from platewise.integrate.grouped.contract import ChunkDensity, Contribution, Part
from platewise.integrate.grouped.linear import density as linear
from platewise.integrate.marginal_density import (
    BLOCK,
    Evaluations,
    Particles,
    Positions,
    Seeds,
    Status,
    Sweep,
    Vector,
)
from platewise.model.derived import Derive
from platewise.model.latent_gaussian import LatentGaussian
from platewise.montecarlo.weights import log_mean_exp
from platewise.runtime.backend import Array
from platewise.runtime.executor import Executor, by_fetch
from platewise.runtime.pytrees import PyTree, map_arrays
lazy from platewise.integrate.grouped.traced import density as traced
lazy from platewise.integrate.grouped.traced import mixture
lazy from platewise.model.groups import Groups
lazy from platewise.model.hierarchy import Densities
lazy from platewise.model.shards import Shards

Pilot = tuple[np.random.Generator, int]
"""How many groups get chunks of their own, and what chooses them."""

# Each has a Jacobian, which is kept until its sum is known.
_POSITIONS_AT_ONCE = 256
# These tell the journal's questions apart.
_SWEEP, _REPLICATE, _EVALUATE = 0, 2, 3


class Totals(NamedTuple):
    """The numbers of groups and of rows, and the size of a typical row's group."""

    groups: int
    rows: int
    typical_size: float

    @staticmethod
    def of(parts: list[Part], executor: Executor) -> Totals:
        sizes = [part.sizes.astype(float) for part in parts]
        local = sum((np.array([len(x), x.sum(), x @ x]) for x in sizes), np.zeros(3))
        groups, rows, squares = np.sum(executor.gather(local), axis=0)
        return Totals(groups=int(groups), rows=int(rows), typical_size=squares / max(rows, 1))


class Replicated(NamedTuple):
    """A log density, its Monte Carlo error, and the effective particles of the worst groups."""

    value: float
    error: float
    effective_size: float
    num_poor: int


class Visit(NamedTuple):
    """One call's results: those of a `part` at some `points` of a batch of theta."""

    part: Part
    points: slice
    found: Contribution

    def on_host(self, array: Array) -> np.ndarray:
        return np.asarray(array)[: self.points.stop - self.points.start]

    def by_group(self, by_lane: Array) -> np.ndarray:
        """Read a field of the estimate, as (point, ..., group)."""
        return self.on_host(by_lane).take(self.part.leaders, axis=-1)

    def keep_modes(self, modes: dict[int, PyTree]) -> None:
        modes[self.part.number] = map_arrays(lambda x: np.asarray(x)[0], self.found.by_lane.mode)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Marginal:
    """log p(theta) + weight * sum_i log p(y_i | theta), over all processes' `parts`.

    Attributes:
        modes: Where each lane's search starts, by the number of its chunk. This is the one piece
            of mutable state. The views share it, and only `warm_start` changes it.
        tail: The weight of the particles' heavy tails.
        compiled: For a formula in NumPy, returns the same in JAX, if that may be wanted.
    """

    density: ChunkDensity
    executor: Executor
    parts: list[Part]
    pilot_parts: list[Part]
    totals: Totals
    modes: dict[int, PyTree]
    particles: Particles = Particles(BLOCK, 0)  # noqa: RUF009
    weight: float = 1.0
    tail: float = 0.0
    has_mixture: bool = False
    compiled: "Callable[[], Marginal] | None" = None
    status = Status.OK

    @staticmethod
    def of(
        model: Densities,
        data: Groups | Shards,
        executor: Executor = Executor(),  # noqa: B008
        pilot: Pilot | None = None,
    ) -> Marginal:
        """Lay a `Hierarchy`'s data out, and compile."""
        executor.during("Compiling").report(0, 1)
        return Marginal._over(functools.partial(traced.lay_out, model, data), executor, pilot)

    @staticmethod
    def of_formula(
        model: LatentGaussian,
        derive: Derive,
        executor: Executor = Executor(),  # noqa: B008
        pilot: Pilot | None = None,
        compiled: Callable[[], Marginal] | None = None,
    ) -> Marginal:
        """Lay out rows of at most one factor, for NumPy."""
        found = Marginal._over(functools.partial(linear.lay_out, model, derive), executor, pilot)
        return dataclasses.replace(found, compiled=compiled)

    @staticmethod
    def _over(lay_out: Callable[..., tuple], executor: Executor, pilot: Pilot | None) -> Marginal:
        wanted = -(-pilot[1] // executor.num_processes) if pilot else 0
        density, parts, pilot_parts = lay_out(pilot and pilot[0].spawn(1)[0], wanted)
        start = functools.cache(lambda lanes: np.tile(np.asarray(density.fallback)[:, None], lanes))
        return Marginal(
            density=density,
            executor=executor,
            parts=parts,
            pilot_parts=pilot_parts,
            totals=Totals.of(parts, executor),
            modes={part.number: start(len(part.chunk.group)) for part in parts},
        )

    @functools.cached_property
    def groups(self) -> np.ndarray:
        """This process's groups, in the order of the layout."""
        return np.concatenate([part.groups for part in self.parts])

    @property
    def num_rows(self) -> int:
        return self.totals.rows

    @property
    def dtype(self) -> np.dtype:
        return self.density.fallback.dtype

    @property
    def local_size(self) -> int:
        return len(self.density.fallback)

    @property
    def cost(self) -> float:
        return self.num_rows * max(self.local_size / 4, 1) ** 2

    @property
    def num_particles(self) -> int:
        return self.particles.number

    @property
    def is_exact(self) -> bool:
        return self.density.is_quadratic

    @property
    def is_split(self) -> bool:
        """Whether some group has several modes, each with a proposal of its own."""
        return any(self.executor.gather(self.has_mixture))

    def with_particles(self, number: int, seed: int | None = None) -> Marginal:
        seed = self.particles.seed if seed is None else seed
        return dataclasses.replace(self, particles=Particles(number, seed))

    def during(self, stage: str) -> Marginal:
        return dataclasses.replace(self, executor=self.executor.during(stage))

    def starting_from(self, by_group: PyTree, groups: np.ndarray | None = None) -> Marginal:
        """Start the searches elsewhere. The first axis is in the order of `groups`."""
        groups = self.groups if groups is None else groups
        order = np.argsort(groups)

        def of_part(part: Part) -> PyTree:
            places = order[np.searchsorted(groups, np.asarray(part.chunk.group), sorter=order)]
            return map_arrays(
                lambda x: np.ascontiguousarray(np.moveaxis(x[places], 0, -1), self.dtype), by_group
            )

        return dataclasses.replace(self, modes={part.number: of_part(part) for part in self.parts})

    def with_mixture(self, anchors: mixture.Anchors) -> Marginal:
        """Give each of `groups` a Laplace proposal at each of its anchors."""
        split = self.in_jax().starting_from(anchors, self.groups)
        part: Any = split.parts[0]
        plain = split.density
        assert isinstance(plain, traced.CompiledDensity)
        density = plain.compile(plain.model, part, split.modes[part.number], mixture.estimate)
        return dataclasses.replace(split, density=density, has_mixture=True)

    def in_jax(self) -> Marginal:
        """Return the same estimate, from the same particles and modes, as a compiled program."""
        if self.compiled is None:
            return self
        modes = np.hstack([self.modes[part.number] for part in self.parts]).T
        kept = {"executor": self.executor, "particles": self.particles, "tail": self.tail}
        return dataclasses.replace(self.compiled().starting_from(modes, self.groups), **kept)

    def forked(self, *, mirrored: bool = False) -> Marginal:
        """Take a copy of the starting modes, or of their negatives."""
        modes = {number: -mode if mirrored else mode for number, mode in self.modes.items()}
        return dataclasses.replace(self, modes=modes)

    def pilot(self) -> Marginal:
        """Estimate the sum from the pilot groups. The weight stays outside every logarithm."""
        if not self.pilot_parts:
            return self
        pilot = Totals.of(self.pilot_parts, self.executor)
        weight = math.sqrt(self.totals.rows / pilot.rows * self.totals.groups / pilot.groups)
        return dataclasses.replace(self, parts=self.pilot_parts, totals=pilot, weight=weight)

    def alone(self, parts: list[Part] | None = None) -> Marginal:
        """Keep to this process's parts, or some of them, and work apart from the others."""
        parts, executor = parts or self.parts, self.executor.alone()
        totals = Totals.of(parts, executor)
        return dataclasses.replace(self, parts=parts, executor=executor, totals=totals, weight=1.0)

    def sampled(self, count: int) -> Marginal:
        """Take chunks from across the layout, which is sorted by the groups' size."""
        chosen = np.unique(np.linspace(0, len(self.parts) - 1, count).round().astype(int))
        return self.alone([self.parts[index] for index in chosen])

    def by_shard(self) -> list[Marginal]:
        """Split this process's parts into those whose rows are fetched together."""
        return list(map(self.alone, by_fetch(self.parts)))

    def thetas(self, positions: Positions) -> Float[np.ndarray, "points derived"]:
        """Return what the groups see of each position."""
        windows = np.split(positions, range(_POSITIONS_AT_ONCE, len(positions), _POSITIONS_AT_ONCE))
        return np.concatenate([self.density.derive(each).theta.copy() for each in windows])

    def warm_start(self, sweep: Sweep) -> None:
        """A sweep that was recalled from the journal has no modes, so they are found again."""
        if not sweep.state:
            thetas = self.thetas(sweep.position[None])
            self.visit(thetas, lambda visit: visit.keep_modes(sweep.state), blocks=range(0))
        self.modes.update(sweep.state)

    @np.errstate(all="ignore")
    def sweep(self, position: Vector, *, gradient: bool = True) -> Sweep:
        modes, derived = {}, self.density.derive(position[None])
        size = derived.theta.shape[1]
        [jacobian] = derived.pull_back(np.eye(size)[None])

        def read(visit: Visit) -> np.ndarray:
            visit.keep_modes(modes)
            [scores] = visit.by_group(visit.found.by_lane.score).astype(np.float64)
            fourth = np.square(np.square(scores)).sum(axis=1)
            return np.r_[visit.on_host(visit.found.total)[0], fourth, (scores @ scores.T).ravel()]

        total = self.executor.reduce(
            (_SWEEP, position, self.particles, gradient, self.weight),
            lambda: self.visit(derived.theta, read, gradient=gradient),
        )
        value, score, fourths, outer = np.split(total, [1, 1 + size, 1 + 2 * size])
        [value], [slope] = derived.log_density(self.weight * value, self.weight * score[None])
        supports = np.nan_to_num(np.diag(outer := outer.reshape(size, size)) ** 2 / fourths)
        return Sweep(
            position=position,
            value=float(value),
            gradient=slope,
            outer=self.weight * jacobian.T @ outer @ jacobian,
            support=float(supports[jacobian.any(axis=1)].min(initial=self.totals.groups)),
            state=modes,
        )

    @np.errstate(all="ignore")
    def evaluate(
        self, positions: Positions, *, gradient: bool, seeds: Seeds | None = None
    ) -> Evaluations:
        each = np.full(len(positions), self.particles.seed if seeds is None else seeds)

        def read(visit: Visit) -> np.ndarray:
            return visit.on_host(visit.found.total)[:, : None if gradient else 1]

        def window(start: int) -> Evaluations:
            some = slice(start, start + _POSITIONS_AT_ONCE)
            derived = self.density.derive(positions[some])
            question = _EVALUATE, positions[some], self.particles, each[some], gradient, self.weight
            total = self.weight * self.executor.reduce(
                question,
                lambda: self.visit(derived.theta, read, seeds=each[some], gradient=gradient),
            ).reshape(len(derived.theta), -1)
            return derived.log_density(total[:, 0], total[:, 1:] if gradient else None)

        values, slopes = zip(
            *map(window, range(0, len(positions), _POSITIONS_AT_ONCE)), strict=True
        )
        return np.concatenate(values), np.concatenate(slopes)

    def by_group(self, position: Vector) -> Float[np.ndarray, "2 groups"]:
        """Return the log evidence and the effective number of particles of each of `groups`."""

        def read(visit: Visit) -> np.ndarray:
            found = visit.found.by_lane
            return np.vstack([*map(visit.by_group, (found.log_evidence, found.effective_size))])

        return np.hstack(self.visit(self.thetas(position[None]), read))

    @np.errstate(invalid="ignore")
    def replicate(
        self, position: Vector, seeds: tuple[int, int], min_effective_size: float
    ) -> Replicated:
        """Estimate the log density from two sets of particles, and its error from their gap.

        The logarithm of a mean is too low by half its relative variance, group by group. The same
        gap estimates that variance, so the bias is added back.
        """
        derived = self.density.derive(position[None])

        def of_shard(shard: Marginal) -> np.ndarray:
            sets = (shard.with_particles(self.num_particles, seed) for seed in seeds)
            first, sizes = one = next(sets).by_group(position)
            second, more = one if self.is_exact else next(sets).by_group(position)
            variance = np.sum(np.tanh((second - first) / 2) ** 2)
            value = np.sum(log_mean_exp(np.array([first, second]))) + variance / 2
            sizes = np.nan_to_num(sizes + more)
            return np.array([value, variance, np.sum(sizes < min_effective_size), sizes.min()])

        value, variance, num_poor, least = self.executor.reduce(
            (_REPLICATE, position, self.num_particles, seeds),
            lambda: map(of_shard, self.by_shard()),
            lambda a, b: np.r_[a[:-1] + b[:-1], min(a[-1], b[-1])],
        )
        return Replicated(
            value=float(derived.log_density(np.array([value]), None)[0][0]),
            error=math.sqrt(variance),
            effective_size=float(least),
            num_poor=int(num_poor),
        )

    def visit[Outcome](
        self,
        thetas: Float[np.ndarray, "points derived"],
        read: Callable[[Visit], Outcome],
        *,
        seeds: Seeds | None = None,
        gradient: bool = False,
        blocks: range | None = None,
        keep: bool = False,
    ) -> list[Outcome]:
        """Run the density on this process's parts at every theta, and `read` each result.

        The options are those of `Request.of`.

        Returns:
            For each part, the arrays that were read, joined along the first axis.
        """
        number, seed, calibrated = self.particles
        options = {"gradient": gradient, "blocks": blocks, "keep": keep, "tail": self.tail}
        request = self.density.request(number, calibrated=calibrated, **options)
        each = np.full(len(thetas), seed if seeds is None else seeds, np.uint32)

        @np.errstate(all="ignore")
        def run(part: Part, points: slice) -> Outcome:
            modes = self.modes[part.number]
            found = self.density(part.chunk, thetas[points], each[points], modes, request)
            return read(Visit(part=part, points=points, found=found))

        threads = len(thetas) * self.num_rows >= self.density.min_threaded_rows
        by_part = self.executor.over_chunks(
            run, self.parts, len(thetas), self.density.block, threads=threads
        )
        return [map_arrays(lambda *x: np.concatenate(x), *blocks) for blocks in by_part]
