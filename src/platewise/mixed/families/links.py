"""Links between a mean and the linear predictor eta.

Here and in the families, JAX is imported only when a likelihood is traced, so that a saved fit
predicts without it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy import jax.numpy as jnp
lazy from scipy import special

lazy from platewise.montecarlo.special import log, log1p, log_normal_below, softplus

Function = Callable[[Any], Any]


class Link(NamedTuple):
    """An increasing map, in NumPy. The inverse of a probability's link is a distribution function.

    Attributes:
        log_below: For a probability p, log p in JAX.
        log_above: log (1 - p).
        variance: The variance of that distribution.
    """

    forward: Function
    inverse: Function
    log_below: Function = NotImplemented
    log_above: Function = NotImplemented
    variance: float = math.nan


def log_complement(log_p: Any) -> Any:
    """Return log(1 - p). Each branch gets an input for which its derivatives are finite."""
    near_one = log_p > -1
    close, far = jnp.where(near_one, jnp.minimum(log_p, -1e-60), -1), jnp.where(near_one, -1, log_p)
    return jnp.where(near_one, log(-jnp.expm1(close)), log1p(-jnp.exp(far)))


def log_tail(link: str, eta: Any, is_above: Any) -> Any:
    """Return `log_above` or `log_below`, from one evaluation if the link is symmetric."""
    chosen = LINKS[link]
    if link != "cloglog":
        return chosen.log_below(jnp.where(is_above, -eta, eta))
    return jnp.where(is_above, chosen.log_above(jnp.where(is_above, eta, 0)), chosen.log_below(eta))


def _log_extreme_below(eta: Any) -> Any:
    return log_complement(-jnp.exp(jnp.clip(eta, -30, 30))) + jnp.minimum(eta + 30, 0)


# A lambda puts off a lazy import until it is called.
LINKS = {
    "identity": Link(np.asarray, np.asarray),
    "log": Link(np.log, np.exp),
    "logit": Link(
        forward=lambda p: np.log(p) - np.log1p(-p),
        inverse=lambda eta: 1 / (1 + np.exp(-eta)),
        log_below=lambda eta: -softplus(-eta),
        log_above=lambda eta: -softplus(eta),
        variance=math.pi**2 / 3,
    ),
    "probit": Link(
        forward=lambda p: special.ndtri(p),
        inverse=lambda eta: special.ndtr(eta),
        log_below=lambda eta: log_normal_below(eta),
        log_above=lambda eta: log_normal_below(-eta),
        variance=1.0,
    ),
    "cloglog": Link(
        forward=lambda p: np.log(-np.log1p(-p)),
        inverse=lambda eta: -np.expm1(-np.exp(eta)),
        log_below=_log_extreme_below,
        log_above=lambda eta: -jnp.exp(eta),
        variance=math.pi**2 / 6,
    ),
}
OF_PROBABILITY = "logit", "probit", "cloglog"
