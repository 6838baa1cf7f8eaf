"""How programs are compiled, and the two that every sweep runs."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from platewise.local import importance
from platewise.model.hierarchy import Densities, GlobalDensity
from platewise.model.layout import Chunk
from platewise.model.space import Packing, PyTree, Space

_BLOCK = 1024
_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
_SMALL_ARRAYS = {
    # Library calls for small sums cost more than they save, and stop fusion around them.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # Each core has a chunk of its own, so splitting one operation only adds waiting.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}


class Programs(NamedTuple):
    """`for_theta(position)` is `_for_theta`, and `for_chunk` is `importance.estimate`."""

    for_theta: Callable[..., Array]
    for_chunk: Callable[..., importance.Estimate]


def compile_programs(model: Densities, chunk: Chunk, guess: PyTree, estimate: Callable) -> Programs:
    """Compile both programs side by side. JAX remembers them for data of the same shapes.

    A chunk of another shape, or on another device, is compiled for when it is first seen.
    """
    theta = np.zeros(model.local_density.theta_packing.size)
    start = model.local_start.astype(jax.tree.leaves(guess)[0].dtype)
    settings = importance.request(importance.Particles(1, 0), start, gradient=False)
    local_density = jax.device_put(model.local_density)
    lowered = jit(estimate).lower(local_density, chunk, theta, guess, settings)
    with ThreadPoolExecutor(1) as thread:
        pending = thread.submit(lowered.compile)
        small = compile_for_theta(model.global_density, model.global_start)
        pending.result()
    return Programs(small, functools.partial(jit(estimate), local_density))


def compile_for_theta(density: GlobalDensity, start: np.ndarray) -> Callable[..., Array]:
    """This program does so little that optimising it would cost more than it saves."""
    density = jax.device_put(density)
    program = jit(_for_theta, optimise=False).lower(density, start).compile()
    return functools.partial(program, density)


def _for_theta(density: GlobalDensity, position: Array) -> Array:
    """Stack the log prior on the flat theta. Values are column 0, and the Jacobian the rest."""

    def flat(position: Array) -> tuple[Array, Array]:
        theta, log_prior = density(position)
        values = jnp.concatenate([log_prior[None], Packing.of(theta).ravel(theta)])
        return values, values

    jacobian, values = jax.jacfwd(flat, has_aux=True)(position)
    return jnp.concatenate([values[:, None], jacobian], axis=1)


def constrained(space: Space, positions: np.ndarray) -> np.ndarray:
    """Map draws of theta to its support, in blocks of one size so that one program serves."""
    if all(transform is None for transform in space.transforms):
        return positions
    count = len(positions)
    blocks = np.resize(positions, (-(-count // _BLOCK), _BLOCK, positions.shape[1]))
    return np.concatenate([jit(_constrained, optimise=False)(space, x) for x in blocks])[:count]


def _constrained(space: Space, positions: Array) -> Array:
    def flat(position: Array) -> Array:
        theta = space.constrain(space.packing.unravel(position))[0]
        return Packing.of(theta).ravel(theta)

    return jax.vmap(flat)(positions)


def jit(
    function: Callable[..., Any], *, optimise: bool = True, large: bool = False, **options: Any
) -> Any:
    """Wrap `jax.jit` with the compiler's options that suit small arrays, or `large` products."""
    return _jit(function, optimise, large, tuple(options.items()))


@functools.cache
def _jit(function: Callable[..., Any], optimise: bool, large: bool, options: tuple) -> Any:
    @functools.wraps(function)
    def precise(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"), jax.numpy_dtype_promotion("standard"):
            return function(*arguments)

    level = {} if optimise else {"xla_backend_optimization_level": 0}
    return jax.jit(precise, compiler_options=_accepted_options(large) | level, **dict(options))


@functools.cache
def _accepted_options(large: bool) -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        return {}
    options = _WIDE_VECTORS | ({} if large else _SMALL_ARRAYS)
    try:
        jax.jit(lambda: None, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        # The options only affect speed, and XLA does not promise to keep them.
        return {}
    return options
