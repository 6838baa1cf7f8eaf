"""Families of measurements."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
lazy import jax.numpy as jnp
lazy from scipy.special import polygamma

from platewise.mixed.families.contract import Extra, Family
from platewise.mixed.families.links import LINKS
from platewise.mixed.families.responses import Response
lazy from platewise.montecarlo.special import log1p, log_gamma

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_precision = functools.partial(Extra, prior="LogNormal(2, 2.5)", role="dispersion")


def _gaussian(y: Any, eta: Any, log_sigma: Any) -> Any:
    return -0.5 * (y - eta) ** 2 * jnp.exp(-2 * log_sigma) - log_sigma


def _student(y: Any, eta: Any, log_sigma: Any, log_nu: Any) -> Any:
    nu = jnp.exp(log_nu)
    constant = log_gamma((nu + 1) / 2) - log_gamma(nu / 2)
    constant -= (log_nu + math.log(math.pi)) / 2 + log_sigma
    return constant - (nu + 1) / 2 * log1p((y - eta) ** 2 * jnp.exp(-2 * log_sigma - log_nu))


def _gamma(log_y: Any, eta: Any, log_shape: Any) -> Any:
    shape, excess = jnp.exp(log_shape), log_y - eta
    return shape * (excess - jnp.expm1(excess)) + (shape * (log_shape - 1) - log_gamma(shape))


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
    columns=lambda response: (response.values, -_LOG_ROOT_TWO_PI),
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
    columns=functools.partial(_of_logs, constant=-_LOG_ROOT_TWO_PI),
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
    residual_variance=lambda _, log_shape: polygamma(1, np.exp(log_shape)),
    columns=_of_logs,
    is_exponential=True,
)


@functools.cache
def beta(link: str) -> Family:
    """The two shapes are phi times the mean, and phi times its complement."""
    chosen = LINKS[link]

    def log_likelihood(logs: tuple, eta: Any, log_phi: Any) -> Any:
        total = log_gamma(jnp.exp(log_phi))
        for log_y, log_share in zip(logs, (chosen.log_below, chosen.log_above), strict=True):
            # This form of 1 / gamma(shape) stays smooth as the shape underflows.
            shape = jnp.exp(log_shape := log_phi + log_share(eta))
            total = total + shape * log_y + log_shape - log_gamma(1 + shape)
        return total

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
