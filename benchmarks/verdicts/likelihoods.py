"""The families of the hard problems and their extras' default priors, from docs/families.md.

Each log density leaves out terms without a parameter, and takes extras on their links' scales.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln, log_ndtr
from reference.hard_problems import TRIALS, Recipe
from scipy import special


class Link(NamedTuple):
    """The link of a probability p, and the functions that take eta to log p and log (1 - p)."""

    forward: Callable
    below: Callable
    above: Callable


def _log_complement(log_p: Array) -> Array:
    return jnp.log(-jnp.expm1(log_p))


def _softplus(x: Array) -> Array:
    size = jnp.where(x > 0, x, -x)
    return (x + size) / 2 + jnp.log(1 + jnp.exp(-size))


_LOGIT = Link(special.logit, lambda eta: -_softplus(-eta), lambda eta: -_softplus(eta))
_LINKS = {
    None: _LOGIT,
    "probit": Link(special.ndtri, log_ndtr, lambda eta: log_ndtr(-eta)),
    "cloglog": Link(
        lambda p: np.log(-np.log1p(-p)),
        lambda eta: _log_complement(-jnp.exp(eta)),
        lambda eta: -jnp.exp(eta),
    ),
}
_SHAPED = "gamma", "beta", "negative_binomial"


class Response(NamedTuple):
    """The response, with the centre and the unit of the priors.

    The distinct `values` and their `counts` save most calls of the gamma function. They are padded,
    so that tables of one recipe share a program.
    """

    y: Array
    centre: Array
    unit: Array
    values: Array
    counts: Array

    @staticmethod
    def of(recipe: Recipe, y: np.ndarray) -> Response:
        forward, unit = _LINKS[recipe.link].forward, 1.0
        match recipe.family:
            case "student_t":
                centre, unit = y.mean(), y.std(ddof=1)
            case "ordinal":
                centre = -forward(np.mean(y == 0))
            case "binomial":
                centre = forward(y.mean() / TRIALS)
            case "bernoulli" | "beta":
                centre = forward(y.mean())
            case _:
                centre = np.log(y.mean())
        counts = y if recipe.family.endswith("negative_binomial") else y[:1]
        tally = (np.pad(each, (0, -len(each) % 48)) for each in np.unique_counts(counts))
        return Response(y, centre, np.float64(unit), *tally)


def count_extras(recipe: Recipe) -> int:
    if recipe.family in ("student_t", "ordinal"):
        return 2
    return recipe.family.endswith(_SHAPED) + recipe.family.startswith(("zero", "hurdle"))


def half_student(log_ratio: Array) -> Array:
    """The log density of the log of a half Student-t with 3 degrees of freedom, over its scale."""
    return jnp.sum(log_ratio - 2 * jnp.log1p(jnp.exp(2 * log_ratio) / 3))


def _counts(family: str, response: Response, eta: Array, extras: Array) -> tuple[Array, Array]:
    y, total, reported = response.y, 0.0, jnp.exp(extras)
    if family.endswith("poisson"):
        zero, events = -jnp.exp(eta), y * eta
    else:
        shape, log_share = reported[0], _LOGIT.above(eta - extras[0])
        zero, events = shape * log_share, y * (eta - extras[0] + log_share)
        total = response.counts @ (gammaln(response.values + shape) - gammaln(shape))
        total -= ((extras[0] - 1) / 2) ** 2 / 2
    rows = zero + events
    if family.startswith(("zero", "hurdle")):
        odds, reported = extras[-1], reported.at[-1].set(jax.nn.sigmoid(extras[-1]))
        if family.startswith("zero"):
            rows = jnp.where(y == 0, odds + _softplus(zero - odds), rows)
        else:
            rows = jnp.where(y == 0, odds, rows - _log_complement(zero))
        total += (len(y) + 1) * _LOGIT.above(odds) + _LOGIT.below(odds)
    return total + rows.sum(), reported


def log_density(recipe: Recipe, response: Response, eta: Array, extras: Array) -> tuple:
    """Return the log-likelihood plus the extras' log prior, and the extras themselves."""
    y, link, positive = response.y, _LINKS[recipe.link], jnp.exp(extras)
    match recipe.family:
        case "bernoulli" | "binomial":
            trials = TRIALS if recipe.family == "binomial" else 1
            if link is _LOGIT:
                return jnp.sum(y * eta + trials * link.above(eta)), extras
            return jnp.sum(y * link.below(eta) + (trials - y) * link.above(eta)), extras
        case "ordinal":
            thresholds = jnp.r_[0, positive.cumsum()]
            up_to = jnp.exp(link.below(thresholds[:, None] - eta))
            chances = jnp.diff(up_to, axis=0, prepend=0, append=1)
            rows = jnp.log(jnp.sum(chances * (jnp.arange(len(chances))[:, None] == y), axis=0))
            return rows.sum() + half_student(extras - np.log(2.5)), positive
        case "student_t":
            sigma, nu = positive[0] * response.unit, positive[1]
            each = gammaln((nu + 1) / 2) - gammaln(nu / 2) - extras[1] / 2 - extras[0]
            rows = each - (nu + 1) / 2 * jnp.log(1 + ((y - eta) / sigma) ** 2 / nu)
            prior = half_student(extras[0] - np.log(2.5)) + 2 * extras[1] - nu / 10
            return rows.sum() + prior, jnp.array([sigma, nu])
        case "gamma":
            shape = positive[0]
            rows = shape * (extras[0] + jnp.log(y) - eta - y * jnp.exp(-eta)) - gammaln(shape)
        case "beta":
            a, b = positive[0] * jnp.exp(link.below(eta)), positive[0] * jnp.exp(link.above(eta))
            rows = a * jnp.log(y) + b * jnp.log1p(-y) - gammaln(a) - gammaln(b)
            rows += gammaln(positive[0])
        case family:
            return _counts(family, response, eta, extras)
    return rows.sum() - ((extras[0] - 2) / 2.5) ** 2 / 2, positive
