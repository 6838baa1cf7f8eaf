"""A `ChunkDensity` for any `Hierarchy`. It and the global part are a fit's two programs."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from platewise.integrate import programs
from platewise.integrate.grouped.contract import Contribution, Estimate, Request
from platewise.integrate.grouped.traced import model as traced_model
from platewise.model.derived import Derive
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities, LocalDensity
from platewise.model.layout import Chunk, Part
from platewise.model.shards import Shards
from platewise.runtime.compilation import jit
from platewise.runtime.pytrees import PyTree

# A chunk of this many lanes is work enough for a call.
_LANES_IN_A_CALL = 2048

Estimator = Callable[..., Estimate]
"""`model.estimate`, or another function of the same arguments."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompiledDensity:
    """A model, compiled for chunks that take up to `block` values of theta in a call."""

    model: Densities
    derive: Derive
    local_density: LocalDensity
    fallback: Array
    estimator: Estimator
    block: int
    min_threaded_rows = 0
    is_quadratic = False

    def request(self, number: int, **options: Any) -> Request:
        return _request(number, len(self.fallback), **options)

    def __call__(
        self, chunk: Chunk, thetas: np.ndarray, seeds: np.ndarray, modes: PyTree, request: Request
    ) -> Contribution:
        block = np.int32(len(thetas)), *(programs.padded(x, self.block) for x in (thetas, seeds))
        constants = self.estimator, self.local_density, self.fallback
        with jax.enable_x64():
            return _program()(*constants, chunk, *block, modes, request)

    @staticmethod
    @jax.enable_x64()
    def compile(
        model: Densities, part: Part, modes: PyTree, estimator: Estimator
    ) -> CompiledDensity:
        """Compile both programs side by side. JAX remembers them for data of the same shapes.

        A chunk of another shape, or on another device, is compiled for when it is first seen.
        """
        chunk = part.loaded(part.fetch and part.fetch()).chunk
        start = model.local_start.astype(jax.tree.leaves(modes)[0].dtype)
        local, fallback = jax.device_put((model.local_density, start))
        block = min(max(_LANES_IN_A_CALL // len(chunk.group), 1), programs.MAX_BLOCK)
        thetas, seeds = np.zeros((block, local.theta_packing.size)), np.zeros(block, np.uint32)
        example = chunk, np.int32(0), thetas, seeds, modes, _request(1, len(start))
        lowered = _program().lower(estimator, local, fallback, *example)
        with ThreadPoolExecutor(1) as thread:
            pending = thread.submit(lowered.compile)
            derive = programs.compile_global(model.global_density)
            pending.result()
        return CompiledDensity(
            model=model,
            derive=derive,
            local_density=local,
            fallback=fallback,
            estimator=estimator,
            block=block,
        )


def lay_out(
    model: Densities, data: Groups | Shards, rng: np.random.Generator | None, pilot_size: int
) -> tuple[CompiledDensity, list[Part], list[Part]]:
    """Return the density, all the chunks, and those of a random sample of `pilot_size` groups."""
    with jax.enable_x64():
        parts, pilot, dtype = Shards.of(data).pack(model, rng, pilot_size)
    start = np.tile(model.local_start[:, None], len(parts[0].chunk.group)).astype(dtype)
    return CompiledDensity.compile(model, parts[0], start, traced_model.estimate), parts, pilot


@functools.lru_cache(maxsize=2048)
def _request(number: int, size: int, **options: Any) -> Request:
    """Copying these small arrays to the device takes longer than a small sweep."""
    return jax.device_put(Request.of(number, size, **options))


def _program() -> jax.stages.Wrapped:
    return jit(_contribution, static_argnums=0)


def _contribution(
    estimator: Estimator,
    density: LocalDensity,
    fallback: Array,
    chunk: Chunk,
    count: Array,
    thetas: Array,
    seeds: Array,
    modes: PyTree,
    request: Request,
) -> Contribution:
    def at(theta: Array, seed: Array) -> Contribution:
        found = estimator(density, chunk, theta, seed, modes, fallback, request)
        terms = jnp.concatenate([found.log_evidence[None], found.score.astype(np.float64)])
        # XLA would compile a long sum as three kernels, and a product as one.
        total = jnp.where(chunk.leads[None], terms, 0) @ np.ones(len(chunk.leads))
        return Contribution(total=total, by_lane=found)

    return programs.map_first(at, count, thetas, seeds)
