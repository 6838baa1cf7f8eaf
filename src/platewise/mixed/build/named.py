"""The distributions that a prior's text can name, with NumPyro's names and parameters."""

import dataclasses
import math
from collections.abc import Callable
from math import inf, lgamma, log, pi
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import special

from platewise.mixed.build.parameters import log_cosh


class _Kind(NamedTuple):
    """Each function takes the distribution's parameters last.

    Attributes:
        fields: The parameters' names.
        support: If it is None, the parameters are its ends.
        log_density: Of an array namespace and an array. It is analytic, for the complex step.
        cdf: Of a number inside the support.
        draw: Of a generator and a count.
    """

    fields: tuple[str, ...]
    support: tuple[float, float] | None
    log_density: Callable[..., Any]
    cdf: Callable[..., float]
    draw: Callable[..., np.ndarray]


def log_logistic(x: Any) -> Any:
    """Return the log of the standard logistic density, which is the inverse logit's slope."""
    return -2 * log_cosh(x / 2) - log(4)


def _shifted(standard: _Kind) -> _Kind:
    """Add a location and a scale, after any other parameters."""

    def log_density(xp: Any, x: Any, *numbers: float) -> Any:
        *shape, location, scale = numbers
        return standard.log_density(xp, (x - location) / scale, *shape) - log(scale)

    return _Kind(
        fields=(*standard.fields, "loc", "scale"),
        support=(-inf, inf),
        log_density=log_density,
        cdf=lambda x, *numbers: standard.cdf((x - numbers[-2]) / numbers[-1], *numbers[:-2]),
        draw=lambda rng, n, *each: each[-2] + each[-1] * standard.draw(rng, n, *each[:-2]),
    )


def _folded(whole: _Kind) -> _Kind:
    return _Kind(
        fields=("scale",),
        support=(0, inf),
        log_density=lambda xp, x, scale: log(2) + whole.log_density(xp, x, 0, scale),
        cdf=lambda x, scale: 2 * whole.cdf(x, 0, scale) - 1,
        draw=lambda rng, n, scale: np.abs(whole.draw(rng, n, 0, scale)),
    )


def _log_student(xp: Any, x: Any, df: float) -> Any:
    # Beyond this the constant no longer changes, and the difference would lose its digits.
    capped = min(df, 1e7)
    constant = lgamma((capped + 1) / 2) - lgamma(capped / 2) - log(capped * pi) / 2
    return constant - (df + 1) / 2 * xp.log1p(x * x / df)


_NORMAL, _STUDENT, _CAUCHY, _LOGISTIC = (
    _shifted(_Kind(fields=fields, support=None, log_density=log_density, cdf=cdf, draw=draw))
    for fields, log_density, cdf, draw in [
        (
            (),
            lambda _, x: -(x * x + log(2 * pi)) / 2,
            lambda x: math.erfc(-x / math.sqrt(2)) / 2,
            lambda rng, n: rng.standard_normal(n),
        ),
        (
            ("df",),
            _log_student,
            lambda x, df: special.stdtr(df, x) if x else 0.5,
            lambda rng, n, df: rng.standard_t(df, n),
        ),
        (
            (),
            lambda xp, x: _log_student(xp, x, 1),
            lambda x: 0.5 + math.atan(x) / pi,
            lambda rng, n: rng.standard_cauchy(n),
        ),
        (
            (),
            lambda _, x: log_logistic(x),
            lambda x: (1 + math.tanh(x / 2)) / 2,
            lambda rng, n: rng.logistic(size=n),
        ),
    ]
)
KINDS = {
    "Normal": _NORMAL,
    "StudentT": _STUDENT,
    "Cauchy": _CAUCHY,
    "Logistic": _LOGISTIC,
    "HalfNormal": _folded(_NORMAL),
    "HalfCauchy": _folded(_CAUCHY),
    "Exponential": _Kind(
        fields=("rate",),
        support=(0, inf),
        log_density=lambda _, x, rate: log(rate) - rate * x,
        cdf=lambda x, rate: -math.expm1(-rate * x),
        draw=lambda rng, n, rate: rng.standard_exponential(n) / rate,
    ),
    "Gamma": _Kind(
        fields=("concentration", "rate"),
        support=(0, inf),
        log_density=lambda xp, x, a, b: a * log(b) - lgamma(a) + (a - 1) * xp.log(x) - b * x,
        cdf=lambda x, a, b: special.gammainc(a, b * x),
        draw=lambda rng, n, a, b: rng.standard_gamma(a, n) / b,
    ),
    "InverseGamma": _Kind(
        fields=("concentration", "rate"),
        support=(0, inf),
        log_density=lambda xp, x, a, b: a * log(b) - lgamma(a) - (a + 1) * xp.log(x) - b / x,
        cdf=lambda x, a, b: special.gammaincc(a, b / x),
        draw=lambda rng, n, a, b: b / rng.standard_gamma(a, n),
    ),
    "LogNormal": _Kind(
        fields=("loc", "scale"),
        support=(0, inf),
        log_density=lambda xp, x, *each: _NORMAL.log_density(xp, y := xp.log(x), *each) - y,
        cdf=lambda x, *each: _NORMAL.cdf(log(x), *each),
        draw=lambda rng, n, *each: np.exp(_NORMAL.draw(rng, n, *each)),
    ),
    "Beta": _Kind(
        fields=("concentration1", "concentration0"),
        support=(0, 1),
        log_density=lambda xp, x, a, b: (
            lgamma(a + b) - lgamma(a) - lgamma(b) + (a - 1) * xp.log(x) + (b - 1) * xp.log1p(-x)
        ),
        cdf=lambda x, a, b: special.betainc(a, b, x),
        draw=lambda rng, n, a, b: rng.beta(a, b, n),
    ),
    "Uniform": _Kind(
        fields=("low", "high"),
        support=None,
        log_density=lambda xp, x, low, high: xp.full_like(x, -log(high - low)),
        cdf=lambda x, low, high: (x - low) / (high - low),
        draw=lambda rng, n, low, high: rng.uniform(low, high, n),
    ),
}


@dataclasses.dataclass(frozen=True)
class Named:
    """One of the `KINDS`, with its parameters. Its density takes NumPy and JAX arrays alike."""

    name: str
    numbers: tuple[float, ...]

    @property
    def parameters(self) -> dict[str, float]:
        return dict(zip(KINDS[self.name].fields, self.numbers, strict=True))

    @property
    def support(self) -> tuple[float, ...]:
        return KINDS[self.name].support or self.numbers

    @property
    def base(self) -> Named:
        return self

    def log_density(self, x: Any) -> Any:
        return KINDS[self.name].log_density(x.__array_namespace__(), x, *self.numbers)

    def cdf(self, x: float) -> float:
        return float(KINDS[self.name].cdf(x, *self.numbers))

    @np.errstate(all="ignore")
    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return KINDS[self.name].draw(rng, count, *self.numbers)
