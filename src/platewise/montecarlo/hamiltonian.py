"""Hamiltonian Monte Carlo on the host, for many chains in step.

The log density is any Python function of a batch of positions. It can therefore be a
sweep over chunks of data, which a compiled sampler could not call.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
lazy from scipy.special import ndtri

DIVERGENT_ENERGY = 100.0


class State(NamedTuple):
    """Where the chains are, with the log density and its gradient there, in NumPy or JAX."""

    position: Any
    log_density: Any
    gradient: Any


class Info(NamedTuple):
    """How a transition went for each chain."""

    acceptance: Any
    divergent: Any


Evaluate = Callable[[Any], State]


def leapfrog(
    evaluate: Evaluate,
    state: State,
    momentum: Any,
    step_size: Any,
    force: Callable[[State], Any] = lambda state: state.gradient,
) -> tuple[State, Any]:
    """Take one step of Hamilton's equations with unit mass."""
    momentum = momentum + step_size / 2 * force(state)
    state = evaluate(state.position + step_size * momentum)
    return state, momentum + step_size / 2 * force(state)


def transition(
    rng: np.random.Generator, evaluate: Evaluate, state: State, step_size: float, num_steps: int
) -> tuple[State, Info]:
    """Move every chain by one exact update.

    Each chain's step is jittered widely, so that some steps suit the narrow parts of the
    target and no trajectory's length resonates with it.
    """
    chains = len(state.position)
    steps = step_size * rng.uniform(0.3, 1.5, (chains, 1))
    momentum = rng.standard_normal(state.position.shape)
    energy = 0.5 * np.sum(momentum**2, axis=1) - state.log_density
    proposed = state
    with np.errstate(over="ignore", invalid="ignore"):
        for _ in range(num_steps):
            proposed, momentum = leapfrog(evaluate, proposed, momentum, steps)
        rise = 0.5 * np.sum(momentum**2, axis=1) - proposed.log_density - energy
    rise = np.where(np.isfinite(rise), rise, np.inf)
    acceptance = np.exp(-np.maximum(rise, 0))
    accept = rng.random(chains) < acceptance
    merged = (np.where(accept, new.T, old.T).T for new, old in zip(proposed, state, strict=True))
    return State(*merged), Info(acceptance, rise > DIVERGENT_ENERGY)


def mixing(draws: Float[np.ndarray, "iterations chains dimension"]) -> tuple[float, float]:
    """Return the worst split R-hat and effective sample size over the coordinates.

    Both are taken of the draws' ranks and of the ranks of their distances from the median,
    so that chains which agree in location but not in spread are caught.
    """
    half = len(draws) // 2
    split = np.concatenate([draws[:half], draws[half : 2 * half]], axis=1)
    folded = np.abs(split - np.median(split, axis=(0, 1)))
    flat = np.concatenate([split, folded], axis=2).reshape(half * split.shape[1], -1)
    ranks = np.stack([np.searchsorted(np.sort(column), column) for column in flat.T], axis=1)
    scores = ndtri((ranks + 0.5) / len(flat)).reshape(half, split.shape[1], -1)

    spectrum = np.fft.rfft(scores - scores.mean(axis=0), n=2 * half, axis=0)
    covariance = np.fft.irfft(np.abs(spectrum) ** 2, axis=0)[:half].mean(axis=1) / half
    within = covariance[0] * half / (half - 1)
    pooled = covariance[0] + scores.mean(axis=0).var(axis=0, ddof=1)
    if not np.all(within > 0):
        return math.inf, 0.0
    correlation = 1 - (within - covariance) / pooled
    correlation[0] = 1
    # Geyer's estimate: sum pairs of lags for as long as they are positive and falling.
    pairs = correlation[0 : half - 1 : 2] + correlation[1:half:2]
    time = 2 * np.maximum(np.minimum.accumulate(pairs, axis=0), 0).sum(axis=0) - 1
    return math.sqrt(np.max(pooled / within)), len(flat) / max(float(time.max()), 1.0)
