"""Convergence diagnostics of Markov chains."""

import math

import numpy as np
lazy from jaxtyping import Float

from platewise.montecarlo.quantiles import ndtri


def r_hat_and_ess(draws: Float[np.ndarray, "iterations chains dimension"]) -> tuple[float, float]:
    """Return the worst split R-hat and effective sample size over the coordinates.

    Both are taken of the draws' ranks and of the ranks of their distances from the median,
    so that chains which agree in location but not in spread are caught (Vehtari et al., 2021).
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
