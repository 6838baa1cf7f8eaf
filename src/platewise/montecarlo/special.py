"""The special functions of likelihoods, for NumPy and JAX arrays alike.

Only a JAX array loads JAX. NumPy's forms are built on `exp` and `log`, which are its quickest, and
only the normal tail needs SciPy, which takes a tenth of a second to import.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
lazy import jax.numpy as jnp
lazy from jax import lax
lazy from scipy.special import log_ndtr, ndtr

from platewise.montecarlo import series
from platewise.montecarlo.series import FAR_BELOW, LOG_ROOT_TWO_PI
lazy from platewise.montecarlo import traced_special

_HOST = np.ndarray, np.generic, float, int
# The exponential of this is finite in single precision, and swamps 1 in double.
_MAX_LOG_ODDS = 80


def namespace(x: Any) -> ModuleType:
    """Return `numpy` for its arrays and plain numbers, and otherwise `jax.numpy`."""
    return np if isinstance(x, _HOST) else jnp


def log(x: Any) -> Any:
    return np.log(x) if namespace(x) is np else traced_special.log(x)


def log1p(x: Any) -> Any:
    if namespace(x) is not np:
        return traced_special.log1p(x)
    # What rounding added to 1 + x is taken off to first order. `fmin` drops its NaN at the ends.
    total = np.add(x, 1, out=...)
    error = np.subtract(total, 1, out=...)
    error -= x
    error /= total
    np.log(total, out=total)
    total -= np.fmin(error, 1, out=error)
    return total


def softplus(x: Any) -> Any:
    """Return log(1 + exp(x)). In single precision its error is 1e-7, however small the value."""
    return -log_survival(x)[0] if namespace(x) is np else traced_special.softplus(x)


def log_survival(x: Any) -> tuple[Any, Any]:
    """Return log(1 - p) and p for the logistic function p, from one exponential, as new arrays."""
    if namespace(x) is not np:
        return -traced_special.softplus(x), lax.logistic(x)
    is_moderate = np.asarray(x).max(initial=0) < _MAX_LOG_ODDS
    odds = np.exp(x if is_moderate else np.minimum(x, _MAX_LOG_ODDS), out=...)
    precise = log1p(odds) if odds.dtype == np.float64 else None
    total = np.add(odds, 1, out=...)
    odds /= total
    value = np.log(total, out=total) if precise is None else precise
    return np.negative(value if is_moderate else np.maximum(value, x), out=value), odds


def log_normal_below(x: Any) -> Any:
    """Return the log of the standard normal distribution function, in double precision."""
    if namespace(x) is not np:
        return traced_special.log_normal_below(x)
    return _in_far_tail(x, log_ndtr, np.log(ndtr(np.maximum(x, FAR_BELOW))))


def inverse_mills_ratio(x: Any, log_below: Any) -> Any:
    """Return the slope of `log_normal_below`, given its value."""
    exponent = x * x
    exponent *= -0.5
    exponent -= log_below
    exponent -= LOG_ROOT_TWO_PI
    return _in_far_tail(x, lambda x: _far_excess(x) - x, namespace(x).exp(exponent))


def mills_excess(x: Any, ratio: Any) -> Any:
    """Return x plus its `inverse_mills_ratio`, which far in the tail would cancel."""
    return _in_far_tail(x, _far_excess, x + ratio)


def _far_excess(x: Any) -> Any:
    return series.polynomial([1.0, -2.0, 10.0, -74.0, 706.0], 1 / (x * x)) / -x


def _in_far_tail(x: Any, function: Callable[[Any], Any], elsewhere: Any) -> Any:
    xp, is_far = namespace(x), x < FAR_BELOW
    if xp is np and not np.any(is_far):
        return elsewhere
    return xp.where(is_far, function(x), elsewhere)


def log_gamma(x: Any, order: int = 0) -> Any:
    """Return log Gamma(x) for x > 0, or its derivative of that order."""
    if namespace(x) is not np:
        return traced_special.log_gamma(order, x)
    return series.log_gamma(order, np.asarray(x, float)[()], np.log)


def log_factorial(counts: np.ndarray) -> np.ndarray:
    if (most := counts.max(initial=0)) < counts.size:
        return log_gamma(np.arange(1.0, math.ceil(most) + 2))[counts.astype(int)]
    return log_gamma(counts + 1)
