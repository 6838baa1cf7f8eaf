"""The two programs that every sweep runs."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from platewise.integrate.grouped import importance
from platewise.integrate.programs import compile_for_theta
from platewise.model.hierarchy import Densities
from platewise.model.layout import Chunk
from platewise.runtime.compilation import jit
from platewise.runtime.pytrees import PyTree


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
