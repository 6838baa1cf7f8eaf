"""Families of counts."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
lazy import jax.numpy as jnp

from platewise.mixed.families.contract import Extra, Family, log_factorial
from platewise.mixed.families.links import LINKS, log_complement
from platewise.mixed.families.responses import Response
lazy from platewise.montecarlo.special import log_gamma

# NumPy refuses to draw from a rate much above this.
_MAX_RATE = 1e15
_LOGIT = LINKS["logit"]


def _columns(response: Response) -> tuple[Any, Any]:
    counts = response.values
    log_counts = np.log(np.maximum(counts, 1))
    return (counts, log_counts), counts * (log_counts - 1) - log_factorial(counts)


def _poisson(columns: tuple, eta: Any) -> Any:
    # Measured from a perfect fit, the terms stay small however large the counts are.
    counts, log_counts = columns
    return counts * (eta - log_counts) + (counts - jnp.exp(eta))


def _negative_binomial(columns: tuple, eta: Any, log_shape: Any) -> Any:
    (counts, log_counts), shape = columns, jnp.exp(log_shape)
    rising = log_gamma(counts + shape) - log_gamma(shape) - counts * (log_counts - 1)
    odds = eta - log_shape
    return rising + counts * odds + (counts + shape) * _LOGIT.log_above(odds)


def _events(rng: np.random.Generator, rate: Any) -> Any:
    return rng.poisson(np.fmin(rate, _MAX_RATE))


def _draw(rng: np.random.Generator, eta: Any, log_shape: Any = None) -> Any:
    if log_shape is None:
        return _events(rng, np.exp(eta))
    return _events(rng, rng.gamma(np.exp(log_shape), np.exp(eta - log_shape)))


def _chance_of_any(eta: Any, log_shape: Any = None) -> Any:
    if log_shape is None:
        return -np.expm1(-np.exp(eta))
    return -np.expm1(-np.exp(log_shape) * np.logaddexp(0, eta - log_shape))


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

    def log_likelihood(y: tuple, eta: Any, *extras: Any) -> Any:
        counted = base.log_likelihood(y, eta, *extras[:-1])
        either = extras[-1] - _LOGIT.log_above(counted - extras[-1])
        return jnp.where(y[0] == 0, either, counted) + _LOGIT.log_above(extras[-1])

    def draw(rng: np.random.Generator, eta: Any, *extras: Any) -> Any:
        return _draw(rng, eta, *extras[:-1]) * (rng.random(eta.shape) > _LOGIT.inverse(extras[-1]))

    def mean(eta: Any, *extras: Any) -> Any:
        return np.exp(eta) * _LOGIT.inverse(-extras[-1])

    zi = Extra("zi", link="logit", prior="Beta(1, 1)", start=lambda _: -1.5, role="zero_inflation")
    family = _with_zeros(base, "zero_inflated", zi, log_likelihood=log_likelihood, draw=draw)
    return dataclasses.replace(family, mean=mean, log_concave=False)


def hurdle(base: Family) -> Family:
    """With the chance `hu` a row is zero, and otherwise it is a count that is not."""

    def log_likelihood(y: tuple, eta: Any, *extras: Any) -> Any:
        *shape, odds = extras
        eta = jnp.where(y[0] == 0, 0, eta)
        any_at_all = log_complement(base.log_likelihood((0.0, 0.0), eta, *shape))
        counted = base.log_likelihood(y, eta, *shape) - any_at_all
        return jnp.where(y[0] == 0, odds, counted) + _LOGIT.log_above(odds)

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
