"""The expected response with the effects of unseen groups integrated out, and its estimate."""

import functools
import math
from collections.abc import Callable

import numpy as np
lazy from jaxtyping import Float

from platewise.mixed.families.links import LINKS, OF_PROBABILITY
from platewise.mixed.predictor import LinearDraws, Predictor

# How far a log-linked mean may exceed its value at typical parameters.
MAX_EXCESS = 1.25
_MAX_NODES = 32
# This keeps exp(variance / 2) finite, and so the difference of two of them defined.
_MAX_VARIANCE = 400.0


def means(predictor: Predictor, linear: LinearDraws) -> Float[np.ndarray, "rows draws"]:
    """Return each draw of each row's mean response."""
    return _means(predictor, linear, _variances(predictor, linear))


def at_maximum(
    predictor: Predictor, linear: LinearDraws, function: Callable[..., np.ndarray] | None = None
) -> Float[np.ndarray, "*outputs rows"]:
    """Return the mean response, or that of a function of eta and the extras, at the first draw."""
    first = linear._replace(eta=linear.eta[:, :1], extras=[x[:, :1] for x in linear.extras])
    if function is None:
        return means(predictor, first)[:, 0]
    return _integral(function, first, _variances(predictor, first), _MAX_NODES)[..., 0]


def estimate(
    predictor: Predictor, linear: LinearDraws, draws: Float[np.ndarray, "rows draws"]
) -> Float[np.ndarray, " rows"]:
    """Return the average of each row's `means`, unless a few extreme draws would decide it.

    Under a log link the mean has the factor exp(v / 2), where v is the variance of the unseen
    effects. With few groups v has a power-law tail, so the factor's expectation is infinite. Its
    harmonic mean is finite, and the two agree once v is well determined.
    """
    average, variances = draws.mean(axis=1), _variances(predictor, linear)
    if variances is None or predictor.family.link != "log":
        return average
    eta, *extras = (x.mean(axis=1, keepdims=True) for x in (linear.eta, *linear.extras))
    variance = -2 * np.log(np.exp(-variances / 2).mean(axis=1, keepdims=True))
    typical = _means(predictor, linear._replace(eta=eta, extras=extras), np.abs(variance))[:, 0]
    return np.where(variances.any(axis=1), np.fmin(average, MAX_EXCESS * typical), average)


def _variances(predictor: Predictor, linear: LinearDraws) -> np.ndarray | None:
    """Return draws of the variance of z'b. Where the rows agree, one stands for all."""
    if (unseen := linear.unseen) is None or predictor.is_linear:
        return None
    unseen = unseen[:1] if (unseen == unseen[0]).all() else unseen
    spread = np.tensordot(unseen, predictor.loadings[: linear.eta.shape[1]], (1, 1))
    return np.minimum(np.einsum("rse,rse->rs", spread, spread), _MAX_VARIANCE)


def _means(predictor: Predictor, linear: LinearDraws, variances: np.ndarray | None) -> np.ndarray:
    family, count = predictor.family, _MAX_NODES
    if variances is not None and family.is_exponential:
        return family.expected(linear.eta + variances / 2, *linear.extras)
    if variances is not None and family.link in OF_PROBABILITY and variances.shape[1] > 1:
        # Each node is a pass over every draw of every row, and narrow effects need few.
        width = math.sqrt(variances.max() / LINKS[family.link].variance)
        count = min(math.ceil(2 + 11 * width), _MAX_NODES)
    if variances is not None and family.link == "logit" and family.mean is None:
        return _logistic_integral(linear.eta, variances, count)
    return _integral(family.expected, linear, variances, count)


def _integral(
    function: Callable[..., np.ndarray],
    linear: LinearDraws,
    variances: np.ndarray | None,
    count: int,
) -> np.ndarray:
    """Average over normal effects by Gauss-Hermite quadrature."""
    eta, extras, _ = linear
    if variances is None:
        return function(eta, *extras)
    (nodes, weights), sd = _rule(count), np.sqrt(variances)
    terms = zip(nodes, weights, strict=True)
    return np.asarray(sum(weight * function(eta + node * sd, *extras) for node, weight in terms))


def _logistic_integral(eta: np.ndarray, variances: np.ndarray, count: int) -> np.ndarray:
    """Do the same for the commonest case, in which all nodes can share one exponential of eta."""
    odds_against, sd = np.exp(-eta), np.sqrt(variances)
    total, term = np.zeros_like(eta), np.empty_like(eta)
    for node, weight in zip(*_rule(count), strict=True):
        np.multiply(odds_against, np.exp(node * sd), out=term)
        term += 1
        total += np.divide(weight, term, out=term)
    return total


@functools.cache
def _rule(count: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return nodes, weights / weights.sum()
