"""The two compiled programs of a fit."""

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
from platewise.model.space import Packing

_CPU_OPTIONS = {
    # Library calls for small sums cost more than they save, and stop fusion around them.
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_prefer_vector_width": 512,
    # Each core has a chunk of its own, so splitting one operation only adds waiting.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}


class Programs(NamedTuple):
    """`for_theta(position)` is `_for_theta`, and `for_chunk` is `importance.estimate`."""

    for_theta: Callable[..., Array]
    for_chunk: Callable[..., importance.Estimate]


def compile_programs(model: Densities, chunk: Chunk, guess: Array) -> Programs:
    """Compile both programs side by side. JAX remembers them for data of the same shapes."""
    for_theta, for_chunk = _jitted()
    theta = np.zeros(model.local_density.theta_packing.size)
    start = model.local_start.astype(guess.dtype)
    settings = importance.request(importance.Particles(1, 0), start, gradient=False)
    global_density, local_density = jax.device_put((model.global_density, model.local_density))
    with jax.default_matmul_precision("highest"):
        lowered = for_chunk.lower(local_density, chunk, theta, guess, settings)
        with ThreadPoolExecutor(1) as thread:
            pending = thread.submit(lowered.compile)
            small = for_theta.lower(global_density, model.global_start).compile()
            large = pending.result()
    return Programs(
        functools.partial(small, global_density), functools.partial(large, local_density)
    )


def _for_theta(density: GlobalDensity, position: Array) -> Array:
    """Stack the log prior on the flat theta. Values are column 0, and the Jacobian the rest."""

    def flat(position: Array) -> tuple[Array, Array]:
        theta, log_prior = density(position)
        values = jnp.concatenate([log_prior[None], Packing.of(theta).ravel(theta)])
        return values, values

    jacobian, values = jax.jacfwd(flat, has_aux=True)(position)
    return jnp.concatenate([values[:, None], jacobian], axis=1)


@functools.cache
def _jitted() -> tuple[Any, Any]:
    options = _CPU_OPTIONS if jax.default_backend() == "cpu" else {}
    try:
        jax.jit(lambda: None, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        # The options only affect speed, and XLA does not promise to keep them.
        options = {}
    return (
        # This program does so little that optimising it would cost more than it saves.
        jax.jit(_for_theta, compiler_options=options | {"xla_backend_optimization_level": 0}),
        jax.jit(importance.estimate, compiler_options=options),
    )
