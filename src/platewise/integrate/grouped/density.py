"""What one chunk of groups adds to log p(y | theta), given particles and starting modes.

This is a pure function of arrays. It and the global part are the two programs of a fit.
"""

import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from platewise.integrate import programs
from platewise.integrate.grouped import importance
from platewise.integrate.grouped.importance import Estimate, Request
from platewise.model.derived import Derive
from platewise.model.hierarchy import Densities, LocalDensity
from platewise.model.layout import Chunk, Part
from platewise.runtime.compilation import jit
from platewise.runtime.pytrees import PyTree

# A chunk of this many lanes is work enough for a call.
_LANES_IN_A_CALL = 2048

Estimator = Callable[..., Estimate]
"""`importance.estimate`, or another function of the same arguments."""


class Contribution(NamedTuple):
    """A chunk's results, with the value of theta as the first axis.

    Attributes:
        total: The sum over its groups of the log evidence, and then of the score.
        by_lane: What was summed, and the rest. It stays on the device unless it is read.
    """

    total: Float[Array, "block terms"]
    by_lane: Estimate


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChunkDensity:
    """A model, compiled for chunks that take up to `block` values of theta in a call.

    Attributes:
        derive: The global part of the model.
        fallback: The model's first z, to which a search backs off if its start overflows.
    """

    derive: Derive
    local_density: LocalDensity
    fallback: Array
    estimator: Estimator
    block: int

    def __call__(
        self, chunk: Chunk, thetas: np.ndarray, seeds: np.ndarray, modes: PyTree, request: Request
    ) -> Contribution:
        block = np.int32(len(thetas)), *(programs.padded(x, self.block) for x in (thetas, seeds))
        constants = self.estimator, self.local_density, self.fallback
        with jax.enable_x64():
            return _program()(*constants, chunk, *block, modes, request)

    @staticmethod
    def compile(model: Densities, part: Part, modes: PyTree, estimator: Estimator) -> ChunkDensity:
        """Compile both programs side by side. JAX remembers them for data of the same shapes.

        A chunk of another shape, or on another device, is compiled for when it is first seen.
        """
        chunk = part.loaded(part.fetch and part.fetch()).chunk
        start = model.local_start.astype(jax.tree.leaves(modes)[0].dtype)
        local, fallback = jax.device_put((model.local_density, start))
        block = min(max(_LANES_IN_A_CALL // len(chunk.group), 1), programs.MAX_BLOCK)
        thetas, seeds = np.zeros((block, local.theta_packing.size)), np.zeros(block, np.uint32)
        example = chunk, np.int32(0), thetas, seeds, modes, importance.request(1, len(start))
        lowered = _program().lower(estimator, local, fallback, *example)
        with ThreadPoolExecutor(1) as thread:
            pending = thread.submit(lowered.compile)
            derive = programs.compile_global(model.global_density)
            pending.result()
        return ChunkDensity(
            derive=derive, local_density=local, fallback=fallback, estimator=estimator, block=block
        )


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
