"""Links between a mean and the linear predictor eta."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import special

from platewise.model.latent_gaussian import Expansion
from platewise.montecarlo.special import (
    inverse_mills_ratio,
    log,
    log_normal_below,
    log_survival,
    mills_excess,
    namespace,
)

Function = Callable[[Any], Any]
Tail = Callable[[Any], Expansion]

# Beyond this the likelihood is as good as zero, and the square of its slope is still finite.
_MAX_LOG_HAZARD = 300
# An exponential that overflows gives a chance of exactly 0 or 1.
_saturating = np.errstate(over="ignore")


class Link(NamedTuple):
    """An increasing map, in NumPy. The inverse of a probability's link is a distribution function.

    Attributes:
        below: For a probability p, log p and its derivatives in eta, for either kind of array.
        above: The same of log (1 - p).
        variance: The variance of that distribution.
    """

    forward: Function
    inverse: Function
    below: Tail = NotImplemented
    above: Tail = NotImplemented
    variance: float = math.nan


def log_complement(log_p: Any) -> tuple[Any, Callable[[], Any]]:
    """Return log(1 - p), and a function for the odds p / (1 - p), which are minus its slope."""
    xp = namespace(log_p)
    chance = -xp.expm1(xp.minimum(log_p, -1e-60))
    return log(chance), lambda: 1 / chance - 1


def logistic_above(eta: Any, sign: Any = None) -> Expansion:
    """Expand the log of the chance that a logistic variable exceeds eta, times any sign."""
    value, chance = log_survival(eta if sign is None else sign * eta)

    def curvature() -> Any:
        product = chance - 1
        product *= chance
        return product

    return Expansion(value, lambda: -chance if sign is None else chance * -sign, curvature)


def _normal_above(eta: Any, sign: Any = 1) -> Expansion:
    x = eta * -sign
    value = log_normal_below(x)
    ratio = functools.cache(lambda: inverse_mills_ratio(x, value))
    return Expansion(value, lambda: ratio() * -sign, lambda: -mills_excess(x, ratio()) * ratio())


def _extreme_below(eta: Any) -> Expansion:
    xp = namespace(eta)
    hazard = xp.exp(xp.clip(eta, -30, 30))
    value, odds = log_complement(-hazard)
    value += xp.minimum(eta + 30, 0)
    slope = functools.cache(lambda: odds() * hazard)
    return Expansion(value, slope, lambda: (1 - hazard - slope()) * slope())


def _extreme_above(eta: Any) -> Expansion:
    xp = namespace(eta)
    value = -xp.exp(xp.minimum(eta, _MAX_LOG_HAZARD))
    return Expansion(value, lambda: value, lambda: value)


def tail(link: str, eta: Any, sign: Any) -> Expansion:
    """Expand `above` where the sign is 1 and `below` where it is -1, as one if they are alike."""
    if link == "cloglog":
        return both_tails(link, eta, (1 - sign) / 2, (1 + sign) / 2)
    return (logistic_above if link == "logit" else _normal_above)(eta, sign)


def both_tails(link: str, eta: Any, successes: Any, failures: Any) -> Expansion:
    """Expand the sum of `below` for each success and `above` for each failure."""
    below, above = LINKS[link].below(eta), LINKS[link].above(eta)
    return Expansion(
        value=below.value * successes + above.value * failures,
        slope=lambda: below.slope() * successes + above.slope() * failures,
        curvature=lambda: below.curvature() * successes + above.curvature() * failures,
    )


# A lambda puts off a lazy import until it is called.
LINKS = {
    "identity": Link(np.asarray, np.asarray),
    "log": Link(np.log, np.exp),
    "logit": Link(
        forward=lambda p: np.log(p) - np.log1p(-p),
        inverse=_saturating(lambda eta: 1 / (1 + np.exp(-eta))),
        below=lambda eta: logistic_above(eta, -1),
        above=logistic_above,
        variance=math.pi**2 / 3,
    ),
    "probit": Link(
        forward=lambda p: special.ndtri(p),
        inverse=lambda eta: special.ndtr(eta),
        below=lambda eta: _normal_above(eta, -1),
        above=_normal_above,
        variance=1.0,
    ),
    "cloglog": Link(
        forward=lambda p: np.log(-np.log1p(-p)),
        inverse=_saturating(lambda eta: -np.expm1(-np.exp(eta))),
        below=_extreme_below,
        above=_extreme_above,
        variance=math.pi**2 / 6,
    ),
}
OF_PROBABILITY = "logit", "probit", "cloglog"
