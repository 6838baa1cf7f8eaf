"""Importance weights: their average, Pareto smoothing and resampling.

All but the average run once or twice on a few thousand numbers, so they are NumPy: compiling them
would take far longer than running them.
"""

import math
from typing import Any

import numpy as np
lazy from jax.nn import logsumexp
lazy from jaxtyping import Float, Int


def log_mean_exp(log_weights: Any) -> Any:
    """Return log((w_1 + ... + w_n) / n) over the first axis, on the host or in a program.

    If the mean weight is unbiased for the evidence, this is a lower bound in expectation.
    """
    # A saved fit uses this module, and answers without importing JAX.
    log_sum: Any = np.logaddexp.reduce if isinstance(log_weights, np.ndarray) else logsumexp
    return log_sum(log_weights, axis=0) - math.log(len(log_weights))


def jackknife_error(log_weights: Float[np.ndarray, "draws *rest"]) -> Any:
    """Return the standard error of `log_mean_exp`, by leaving out each draw in turn."""
    count = len(log_weights)
    others = [log_mean_exp(np.delete(log_weights, each, 0)) for each in range(count)]
    return math.sqrt(count - 1) * np.std(others, axis=0)


def normalise(log_weights: Float[np.ndarray, "draws *rest"]) -> Float[np.ndarray, "draws *rest"]:
    """Return weights that sum to one over the draws. They are equal if none has any."""
    log_weights = np.maximum(log_weights, -1e300)
    weights = np.exp(log_weights - log_weights.max(axis=0))
    return weights / weights.sum(axis=0)


def effective_size(weights: Float[np.ndarray, " draws"]) -> float:
    """Return the number of equally weighted draws that normalised weights are worth."""
    return float(1 / np.sum(weights**2))


def pareto_smooth(
    log_weights: Float[np.ndarray, " draws"],
) -> tuple[Float[np.ndarray, " draws"], float]:
    """Replace the largest weights by quantiles of a generalised Pareto fitted to them.

    This is Pareto-smoothed importance sampling (Vehtari et al., 2024).

    Returns:
        The normalised weights, and the fitted shape k. Above 0.7 they cannot be trusted.
    """
    weights = normalise(log_weights)
    tail_size = math.ceil(min(len(weights) / 5, 3 * math.sqrt(len(weights))))
    order = np.argsort(weights)
    tail, threshold = order[-tail_size:], weights[order[-tail_size - 1]]
    excess = weights[tail] - threshold
    if excess[tail_size // 4 - 1] <= 1e-100:
        # Ties leave no tail to fit: the weights are all equal, or nearly all zero.
        return weights, -math.inf if excess[-1] <= threshold else math.inf
    shape, scale = _fit_pareto(excess)
    levels = (np.arange(tail_size) + 0.5) / tail_size
    quantiles = scale * np.expm1(-shape * np.log1p(-levels)) / shape
    weights[tail] = np.minimum(threshold + quantiles, weights.max())
    return weights / weights.sum(), shape


def _fit_pareto(excess: Float[np.ndarray, " tail"]) -> tuple[float, float]:
    """Estimate shape and scale from sorted excesses (Zhang and Stephens, 2009)."""
    size = len(excess)
    grid_size = 30 + math.isqrt(size)
    quartile = excess[int(size / 4 + 0.5) - 1]
    spread = 1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))
    rates = 1 / excess[-1] + spread / (3 * quartile)
    shapes = np.log1p(-np.outer(rates, excess)).mean(axis=1)
    rate = rates @ normalise(size * (np.log(-rates / shapes) - shapes - 1))
    shape = float(np.log1p(-rate * excess).mean())
    # Ten imaginary draws at k = 0.5 steady the estimate from a short tail.
    return (size * shape + 5) / (size + 10), float(-shape / rate)


def resample(
    rng: np.random.Generator, weights: Float[np.ndarray, " draws"], size: int
) -> Int[np.ndarray, " size"]:
    """Pick indices by systematic resampling, in random order."""
    cumulative = np.cumsum(weights)
    positions = (np.arange(size) + rng.random()) / size * cumulative[-1]
    return rng.permutation(np.searchsorted(cumulative, positions))


def bridge_log_normaliser(
    at_target_draws: Float[np.ndarray, " target"],
    at_proposal_draws: Float[np.ndarray, " proposal"],
    effective_target_draws: float,
) -> tuple[float, float]:
    """Estimate log Z and its error from log(p / q) at draws of p / Z and of q.

    This is the optimal bridge of Meng and Wong (1996). Its terms are bounded, so it works
    where the importance weights have a heavy tail.
    """

    def terms(estimate: float) -> tuple[np.ndarray, np.ndarray]:
        gaps = estimate - at_proposal_draws, at_target_draws - estimate
        return np.exp(-np.logaddexp(0, gaps[0])), np.exp(-np.logaddexp(0, gaps[1]))

    estimate = float(np.median(at_target_draws))
    for _ in range(100):
        forward, backward = terms(estimate)
        estimate += math.log(forward.mean() / backward.mean())
    forward, backward = terms(estimate)
    variance = forward.var() / forward.mean() ** 2 / len(forward)
    variance += backward.var() / backward.mean() ** 2 / effective_target_draws
    return estimate, math.sqrt(variance)
