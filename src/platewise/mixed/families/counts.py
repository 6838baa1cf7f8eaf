"""Families of counts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from platewise.mixed.families.contract import Expanded, Extra, Family
from platewise.mixed.families.links import LINKS, log_complement, logistic_above
from platewise.mixed.families.responses import Response
from platewise.model.latent_gaussian import Expansion
from platewise.montecarlo.special import log_factorial, log_gamma, log_survival, namespace

# NumPy refuses to draw from a rate much above this.
_MAX_RATE = 1e15
_LOGIT = LINKS["logit"]


def _columns(response: Response) -> tuple[Any, Any]:
    counts = response.values
    log_counts = np.log(np.maximum(counts, 1))
    return (counts, log_counts), counts * (log_counts - 1) - log_factorial(counts)


@Expanded
def _poisson(columns: tuple, eta: Any) -> Expansion:
    xp = namespace(eta)
    counts, log_counts = (xp.asarray(each, eta.dtype) for each in columns)
    rate = xp.exp(eta)
    slope = counts - rate
    # Measured from a perfect fit, the terms stay small however large the counts are.
    value = eta - log_counts
    value *= counts
    value += slope
    return Expansion(value, lambda: slope, lambda: -rate)


@Expanded
def _negative_binomial(columns: tuple, eta: Any, log_shape: Any) -> Expansion:
    (counts, log_counts), shape = columns, namespace(eta).exp(log_shape)
    value, total = eta - log_shape, counts + shape
    stop = logistic_above(value)
    value *= counts
    value += log_gamma(total) - log_gamma(shape) - counts * (log_counts - 1)
    value += stop.value * total

    @functools.cache
    def slope() -> Any:
        return stop.slope() * total + counts

    def extra_slopes() -> list[Any]:
        by_shape = stop.value + (log_gamma(total, 1) - log_gamma(shape, 1))
        by_shape *= shape
        by_shape -= slope()
        return [by_shape]

    return Expansion(value, slope, lambda: stop.curvature() * total, extra_slopes)


def _zero(eta: Any, log_shape: Any = None) -> Expansion:
    """Expand the log chance of a zero, free of the terms that would cancel as the rate vanishes."""
    if log_shape is None:
        return LINKS["cloglog"].above(eta)
    stop, shape = logistic_above(eta - log_shape), namespace(eta).exp(log_shape)
    return Expansion(
        value=stop.value * shape,
        slope=lambda: stop.slope() * shape,
        curvature=lambda: stop.curvature() * shape,
        extra_slopes=lambda: [(stop.value - stop.slope()) * shape],
    )


def _finite(falling: Any) -> Any:
    """Bound a derivative whose rate has overflowed, so that a weight of zero cancels it."""
    return namespace(falling).maximum(falling, -np.finfo(float).max)


def _events(rng: np.random.Generator, rate: Any) -> Any:
    return rng.poisson(np.fmin(rate, _MAX_RATE))


def _draw(rng: np.random.Generator, eta: Any, log_shape: Any = None) -> Any:
    if log_shape is None:
        return _events(rng, np.exp(eta))
    return _events(rng, rng.gamma(np.exp(log_shape), np.exp(eta - log_shape)))


def _chance_of_any(eta: Any, log_shape: Any = None) -> Any:
    return -np.expm1(_zero(np.asarray(eta, float), log_shape).value)


def _draw_positive(rng: np.random.Generator, eta: Any, log_shape: Any = None) -> Any:
    """Draw the time of the first event in a unit interval, and then those that follow it."""
    wait = -np.log1p(-rng.random(eta.shape) * _chance_of_any(eta, log_shape))
    if log_shape is None:
        return 1 + _events(rng, np.maximum(np.exp(eta) - wait, 0))
    shape = np.exp(log_shape)
    left = (1 + np.exp(eta - log_shape)) * np.exp(-wait / shape) - 1
    return 1 + _events(rng, rng.gamma(shape + 1, np.maximum(left, 0)))


POISSON = Family(
    name="poisson",
    support="count",
    link="log",
    log_likelihood=_poisson,
    draw=_draw,
    log_concave=True,
    residual_variance=lambda mean: np.log1p(1 / mean),
    columns=_columns,
    is_exponential=True,
)
NEGATIVE_BINOMIAL = dataclasses.replace(
    POISSON,
    name="negative_binomial",
    log_likelihood=_negative_binomial,
    extras=(Extra("shape", prior="LogNormal(1, 2)", start=lambda _: 1.0, role="dispersion"),),
    residual_variance=lambda mean, log_shape: np.log1p(1 / mean + np.exp(-log_shape)),
)


def _with_zeros(base: Family, name: str, extra: Extra, **functions: Callable[..., Any]) -> Family:
    changes = {"name": f"{name}_{base.name}", "extras": (*base.extras, extra), **functions}
    return dataclasses.replace(base, residual_variance=None, **changes)


def zero_inflated(base: Family) -> Family:
    """With the chance `zi` a row is zero, and otherwise it is a count, which may be zero too."""

    @Expanded
    def log_likelihood(y: tuple, eta: Any, *extras: Any) -> Expansion:
        xp, (*shape, log_odds) = namespace(eta), extras
        counted, prior = base.expansion(y, eta, *shape), logistic_above(log_odds)  # type: ignore[misc]
        not_counted, chance = log_survival(counted.value - log_odds)
        value = xp.where(y[0] == 0, log_odds - not_counted, counted.value)
        value += prior.value
        # The chance that the row is a count, given its response.
        share = functools.cache(lambda: xp.maximum(chance, xp.sign(y[0])))
        slope = functools.cache(lambda: _finite(counted.slope()) * share())

        def curvature() -> Any:
            spread = (1 - share()) * slope() * _finite(counted.slope())
            return spread + _finite(counted.curvature()) * share()

        def extra_slopes() -> list[Any]:
            return [*(x * share() for x in counted.extra_slopes()), 1 + prior.slope() - share()]

        return Expansion(value, slope, curvature, extra_slopes)

    def draw(rng: np.random.Generator, eta: Any, *extras: Any) -> Any:
        return _draw(rng, eta, *extras[:-1]) * (rng.random(eta.shape) > _LOGIT.inverse(extras[-1]))

    def mean(eta: Any, *extras: Any) -> Any:
        return np.exp(eta) * _LOGIT.inverse(-extras[-1])

    zi = Extra("zi", link="logit", prior="Beta(1, 1)", start=lambda _: -1.5, role="zero_inflation")
    family = _with_zeros(base, "zero_inflated", zi, log_likelihood=log_likelihood, draw=draw)
    return dataclasses.replace(family, mean=mean, log_concave=False)


def hurdle(base: Family) -> Family:
    """With the chance `hu` a row is zero, and otherwise it is a count that is not."""

    @Expanded
    def log_likelihood(y: tuple, eta: Any, *extras: Any) -> Expansion:
        (*shape, log_odds), is_count = extras, namespace(eta).sign(y[0])
        eta, prior = eta * is_count, logistic_above(log_odds)
        counted, zero = base.expansion(y, eta, *shape), _zero(eta, *shape)  # type: ignore[misc]
        any_at_all, odds_of_zero = log_complement(zero.value)
        value = counted.value - any_at_all
        value *= is_count
        value += (1 - is_count) * log_odds + prior.value
        odds = functools.cache(odds_of_zero)

        def truncated(of_count: Any, of_zero: Any) -> Any:
            return (of_zero * odds() + of_count) * is_count

        def curvature() -> Any:
            slope = zero.slope()
            spread = odds() * slope * (odds() + 1) * slope
            return truncated(spread + counted.curvature(), zero.curvature())

        def extra_slopes() -> list[Any]:
            by_odds = namespace(eta).broadcast_to(1 - is_count + prior.slope(), eta.shape)
            by_shape = map(truncated, counted.extra_slopes(), zero.extra_slopes(), strict=True)
            return [*by_shape, by_odds]

        return Expansion(
            value, lambda: truncated(counted.slope(), zero.slope()), curvature, extra_slopes
        )

    def draw(rng: np.random.Generator, eta: Any, *extras: Any) -> Any:
        over = rng.random(eta.shape) > _LOGIT.inverse(extras[-1])
        return _draw_positive(rng, eta, *extras[:-1]) * over

    def mean(eta: Any, *extras: Any) -> Any:
        eta = np.maximum(eta, -100)
        return np.exp(eta) / _chance_of_any(eta, *extras[:-1]) * _LOGIT.inverse(-extras[-1])

    def start(y: np.ndarray) -> float:
        return _LOGIT.forward((np.sum(y == 0) + 0.5) / (len(y) + 1))

    hu = Extra("hu", link="logit", prior="Beta(1, 1)", start=start, role="zero_inflation")
    family = _with_zeros(base, "hurdle", hu, log_likelihood=log_likelihood, draw=draw, mean=mean)
    return dataclasses.replace(family, log_concave=not base.extras, is_exponential=False)


ZERO_INFLATED_POISSON = zero_inflated(POISSON)
ZERO_INFLATED_NEGATIVE_BINOMIAL = zero_inflated(NEGATIVE_BINOMIAL)
HURDLE_POISSON = hurdle(POISSON)
HURDLE_NEGATIVE_BINOMIAL = hurdle(NEGATIVE_BINOMIAL)
