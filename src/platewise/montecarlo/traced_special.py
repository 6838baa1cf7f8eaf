"""JAX's side of `special`, in forms that vectorise with all their derivatives.

On a CPU, JAX's log-gamma and its derivatives are 10 to 100 times slower than these. In version 0.10
its logarithm in double precision is 10 times slower too, as it takes one number at a time.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from platewise.montecarlo import series
from platewise.montecarlo.series import FAR_BELOW, LOG_ROOT_TWO_PI, polynomial

_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))


def _stored(x: Array, after: Array | None = None) -> Array:
    """Return x, in a way that makes XLA work it out once and keep it. It is NaN if `after` is.

    XLA repeats cheap arithmetic for each of its users, however long the chain is, but never a
    division. A barrier would not do, as those are removed before that choice.
    """
    return x / jnp.where(jnp.isnan(x if after is None else after), np.nan, 1).astype(x.dtype)


def with_stored_slopes(function: Callable[..., Array]) -> Callable[..., Array]:
    """Have a scalar function of data and then scalars keep its derivatives in those scalars."""
    wrapped = jax.custom_jvp(function)

    def derivative(given: tuple, changes: tuple) -> tuple[Array, Any]:
        moving = [j for j, x in enumerate(changes) if j and not isinstance(x, SymbolicZero)]
        value, slopes = jax.value_and_grad(function, moving)(*given)
        # A slope with only one user would be worked out inside its sum, which does not vectorise.
        total, kept = 0, None
        for j, slope in zip(moving[::-1], slopes[::-1], strict=True):
            kept = _stored(slope, kept)
            total += kept * changes[j]
        return value, total

    wrapped.defjvp(derivative, symbolic_zeros=True)
    return wrapped


@jax.jit
def _log(x: Array, excess: Array) -> Array:
    """Write x as m 2^k with m near 1, and sum the series of log m. `excess` is x - 1."""
    bits = lax.bitcast_convert_type(x, np.int64)
    k = (bits - _ROOT_HALF_BITS) >> 52
    m = lax.bitcast_convert_type(bits - (k << 52), np.float64)
    s = jnp.where(k == 0, excess, m - 1) / (m + 1)
    value = k.astype(x.dtype) * math.log(2) + s * polynomial(
        [2 / j for j in range(1, 21, 2)], s * s
    )
    edge = jnp.where(x == 0, -np.inf, jnp.where(x > 0, x, np.nan))
    return jnp.where((x > 0) & (x < np.inf), value, edge)


@jax.custom_jvp
def log(x: Any) -> Array:
    return _log(x, x - 1) if x.dtype == np.float64 else jnp.log(x)


@jax.custom_jvp
def log1p(x: Any) -> Array:
    return _log(1 + x, x) if x.dtype == np.float64 else jnp.log1p(x)


@jax.custom_jvp
def softplus(x: Any) -> Array:
    """Return log(1 + exp(x)). In single precision its error is 1e-7, however small the value."""
    small = jnp.exp(-jnp.abs(x))
    return jnp.maximum(x, 0) + (log1p(small) if small.dtype == np.float64 else jnp.log(1 + small))


@jax.custom_jvp
def log_normal_below(x: Any) -> Array:
    """Return the log of the standard normal distribution function, in double precision."""
    tail, is_far = lax.erfc(jnp.abs(x) * math.sqrt(0.5)) / 2, x < FAR_BELOW
    mills = polynomial([1.0, -1.0, 3.0, -15.0, 105.0, -945.0], 1 / (x * x)) / -x
    below = log(jnp.where(is_far, mills, tail)) - jnp.where(is_far, x * x / 2 + LOG_ROOT_TWO_PI, 0)
    return jnp.where(x > 0, log1p(-tail), below)


log.defjvps(lambda change, _, x: change / x)
log1p.defjvps(lambda change, _, x: change / (1 + x))
softplus.defjvps(lambda change, _, x: change * lax.logistic(x))
log_normal_below.defjvps(lambda change, y, x: change * jnp.exp(-x * x / 2 - LOG_ROOT_TWO_PI - y))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)
def log_gamma(order: int, x: Array) -> Array:
    """Return the derivative of that order."""
    return _stored(series.log_gamma(order, x, log))


@log_gamma.defjvp
def _next_order(order: int, x: tuple[Array], change: tuple[Array]) -> tuple[Array, Array]:
    return log_gamma(order, *x), change[0] * log_gamma(order + 1, *x)
