"""Families of measurements."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from platewise.mixed.families.contract import Expanded, Extra, Family
from platewise.mixed.families.links import LINKS
from platewise.mixed.families.responses import Response
from platewise.model.latent_gaussian import Expansion
from platewise.montecarlo.series import LOG_ROOT_TWO_PI
from platewise.montecarlo.special import log1p, log_gamma, namespace

# NumPy's `exp` is twice as quick as its `expm1`, but a gamma's shape multiplies the rounding error.
_MAX_QUICK_SHAPE = 1e3
_precision = functools.partial(Extra, prior="LogNormal(2, 2.5)", role="dispersion")


@Expanded
def _gaussian(y: Any, eta: Any, log_sigma: Any) -> Expansion:
    xp = namespace(eta)
    residual, precision = y - eta, xp.exp(-2 * log_sigma)
    value = residual**2
    value *= -0.5
    value *= precision
    value -= log_sigma
    return Expansion(
        value=value,
        slope=lambda: residual * precision,
        curvature=lambda: xp.broadcast_to(-precision, residual.shape),
        extra_slopes=lambda: [value * -2 - (2 * log_sigma + 1)],
    )


@Expanded
def _student(y: Any, eta: Any, log_sigma: Any, log_nu: Any) -> Expansion:
    xp = namespace(eta)
    residual, nu, precision = y - eta, xp.exp(log_nu), xp.exp(-2 * log_sigma - log_nu)
    square = residual**2
    square *= precision
    log_total = log1p(square)
    constant = log_gamma((nu + 1) / 2) - log_gamma(nu / 2)
    value = log_total * (-(nu + 1) / 2)
    value += constant - (log_nu + math.log(math.pi)) / 2 - log_sigma
    weight = functools.cache(lambda: (nu + 1) / (square + 1))

    def extra_slopes() -> list[Any]:
        by_sigma = weight() * square - 1
        by_nu = log_total * -nu
        by_nu += by_sigma
        by_nu += nu * (log_gamma((nu + 1) / 2, 1) - log_gamma(nu / 2, 1))
        by_nu /= 2
        return [by_sigma, by_nu]

    return Expansion(
        value=value,
        slope=lambda: residual * weight() * precision,
        curvature=lambda: (weight() * (-2 / (nu + 1)) + 1) * weight() * precision,
        extra_slopes=extra_slopes,
    )


@Expanded
def _gamma(log_y: Any, eta: Any, log_shape: Any) -> Expansion:
    xp = namespace(eta)
    shape, misfit = xp.exp(log_shape), log_y - eta
    is_quick = xp is np and np.max(shape, initial=0) < _MAX_QUICK_SHAPE
    excess = np.exp(misfit) - 1 if is_quick else xp.expm1(misfit)
    misfit -= excess
    misfit *= shape
    return Expansion(
        value=misfit + (shape * (log_shape - 1) - log_gamma(shape)),
        slope=lambda: excess * shape,
        curvature=lambda: excess * -shape - shape,
        extra_slopes=lambda: [misfit + shape * (log_shape - log_gamma(shape, 1))],
    )


def _beta_side(log_y: Any, share: Expansion, log_phi: Any) -> Expansion:
    """Expand the terms of one shape, whose log is that of phi plus that of its share."""
    log_shape = share.value + log_phi
    shape = namespace(log_shape).exp(log_shape)
    # This form of 1 / gamma(shape) stays smooth as the shape underflows.
    raised = shape + 1
    by_log_shape = functools.cache(lambda: (log_y - log_gamma(raised, 1)) * shape + 1)

    def curvature() -> Any:
        second, slope = by_log_shape() - 1 - log_gamma(raised, 2) * shape * shape, share.slope()
        return second * slope * slope + by_log_shape() * share.curvature()

    return Expansion(
        value=shape * log_y + log_shape - log_gamma(raised),
        slope=lambda: by_log_shape() * share.slope(),
        curvature=curvature,
        extra_slopes=lambda: [by_log_shape()],
    )


def _of_logs(response: Response, constant: float = 0.0) -> tuple[Any, Any]:
    logs = np.log(response.values)
    return logs, constant - logs


def _student_variance(_: float, log_sigma: Any, log_nu: Any) -> Any:
    with np.errstate(divide="ignore"):
        return np.exp(2 * log_sigma + log_nu) / np.maximum(np.exp(log_nu) - 2, 0)


SIGMA = Extra("sigma", start=lambda y: math.log(0.7 * y.std()), role="dispersion")
GAUSSIAN = Family(
    name="gaussian",
    support="real",
    link="identity",
    log_likelihood=_gaussian,
    draw=lambda rng, eta, log_sigma: rng.normal(eta, np.exp(log_sigma)),
    extras=(SIGMA,),
    log_concave=True,
    residual_variance=lambda _, log_sigma: np.exp(2 * log_sigma),
    columns=lambda response: (response.values, -LOG_ROOT_TWO_PI),
    is_gaussian=True,
    rescales=True,
)
LOGNORMAL = dataclasses.replace(
    GAUSSIAN,
    name="lognormal",
    support="positive",
    link="log",
    draw=lambda *arguments: np.exp(GAUSSIAN.draw(*arguments)),
    mean=lambda eta, log_sigma: np.exp(eta + np.exp(2 * log_sigma) / 2),
    extras=(dataclasses.replace(SIGMA, start=lambda y: SIGMA.start(np.log(y))),),
    columns=functools.partial(_of_logs, constant=-LOG_ROOT_TWO_PI),
    rescales=False,
    is_exponential=True,
)
STUDENT = Family(
    name="student_t",
    support="real",
    link="identity",
    log_likelihood=_student,
    draw=lambda rng, eta, log_sigma, log_nu: (
        eta + np.exp(log_sigma) * rng.standard_t(np.exp(log_nu), eta.shape)
    ),
    mean=lambda eta, *_: eta,
    extras=(SIGMA, Extra("nu", prior="Gamma(2, 0.1)", start=lambda _: math.log(8))),
    residual_variance=_student_variance,
    rescales=True,
)
GAMMA = Family(
    name="gamma",
    support="positive",
    link="log",
    log_likelihood=_gamma,
    draw=lambda rng, eta, log_shape: rng.gamma(np.exp(log_shape), np.exp(eta - log_shape)),
    extras=(_precision("shape", start=lambda y: -np.log(np.log(y).var())),),
    log_concave=True,
    residual_variance=lambda _, log_shape: log_gamma(np.exp(log_shape), 2),
    columns=_of_logs,
    is_exponential=True,
)


@functools.cache
def beta(link: str) -> Family:
    """The two shapes are phi times the mean, and phi times its complement."""
    chosen = LINKS[link]

    @Expanded
    def log_likelihood(logs: tuple, eta: Any, log_phi: Any) -> Expansion:
        phi = namespace(eta).exp(log_phi)
        first = _beta_side(logs[0], chosen.below(eta), log_phi)
        second = _beta_side(logs[1], chosen.above(eta), log_phi)
        return Expansion(
            value=first.value + second.value + log_gamma(phi),
            slope=lambda: first.slope() + second.slope(),
            curvature=lambda: first.curvature() + second.curvature(),
            extra_slopes=lambda: [
                first.extra_slopes()[0] + second.extra_slopes()[0] + phi * log_gamma(phi, 1)
            ],
        )

    def columns(response: Response) -> tuple[Any, Any]:
        logs = np.log(response.values), np.log1p(-response.values)
        return logs, -logs[0] - logs[1]

    def draw(rng: np.random.Generator, eta: Any, log_phi: Any) -> Any:
        mean = np.clip(chosen.inverse(eta), 1e-15, 1 - 1e-15)
        return rng.beta(mean * np.exp(log_phi), (1 - mean) * np.exp(log_phi))

    def start(y: np.ndarray) -> float:
        return math.log(y.mean() * (1 - y.mean()) / y.var())

    return Family(
        name="beta",
        support="unit",
        link=link,
        log_likelihood=log_likelihood,
        draw=draw,
        extras=(_precision("phi", start=start),),
        columns=columns,
    )
