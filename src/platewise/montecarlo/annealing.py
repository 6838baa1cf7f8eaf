"""The annealing loop, which takes chains through the bridges q^(1 - beta) p^beta.

With q standard normal and r = log p - log q, a run from x_0 at beta_0 to x_n at beta_n has

    log w = beta_n r(x_n) - beta_0 r(x_0) - (the sum of its moves' work)

A move's *work* is log q(x) T(x' | x) - log q(x') B(x | x'), for its kernel T and a backward kernel
B. If T leaves its bridge as it is, that is beta (r(x') - r(x)), and the weight is Neal's.
`ais` has such a kernel, and `uncorrected_annealing` one that can be differentiated.
"""

from collections.abc import Callable
from typing import Any

from jax import lax
from jaxtyping import Array

from platewise.montecarlo.hmc import HMCState

Kernel = Callable[[Any, HMCState, Any], tuple[HMCState, Any, Array]]
"""Takes a temperature's index, the chains and what it carries. Returns those two and the work."""


def run_annealing(
    kernel: Kernel, start: HMCState, carried: Any, length: Any, first_beta: Any, last_beta: Any
) -> tuple[HMCState, Any, Array]:
    """Move once at each temperature, and return the chains, what the kernel carries, and log w.

    A state's `log_density` is r. Reverse mode needs `length` to be a Python integer.
    """

    def advance(index: Array, loop: tuple[HMCState, Any, Array]) -> tuple[HMCState, Any, Array]:
        state, carried, work = kernel(index, *loop[:2])
        return state, carried, loop[2] + work

    first = start, carried, first_beta * start.log_density
    end, carried, spent = lax.fori_loop(0, length, advance, first)
    return end, carried, last_beta * end.log_density - spent
