"""How programs are compiled."""

import functools
from collections.abc import Callable
from typing import Any

import jax

_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
_SMALL_ARRAYS = {
    # Library calls for small sums cost more than they save, and stop fusion around them.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # Each core has a chunk of its own, so splitting one operation only adds waiting.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}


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
