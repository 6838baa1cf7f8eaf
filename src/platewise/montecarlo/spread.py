"""How well weighted draws know each parameter's spread, and resampling that keeps it."""

from typing import NamedTuple

import numpy as np
lazy from jaxtyping import Float, Int

from platewise.montecarlo import weights as weighting

type Draws = Float[np.ndarray, "draws parameters"]
type Weights = Float[np.ndarray, " draws"]

# A 95% limit is between the quantiles half a normal score either side, which give its slope.
_LEVELS = np.array([[0.00695, 0.025, 0.07215], [0.92785, 0.975, 0.99305]])
_NORMAL_DENSITY = 0.05845
_CANDIDATES = 48


class Errors(NamedTuple):
    """The worst relative Monte Carlo errors of a 95% interval's width, and of an sd."""

    width: float
    sd: float


def errors(values: Draws, weights: Weights, batch: int = 1) -> Errors:
    """Estimate the errors by the delta method. Only each `batch` of adjacent draws is dependent."""
    low, high, sd = _influences(values, weights)
    starts = np.arange(0, len(weights), batch)
    sums = (np.add.reduceat(weights[:, None] * each, starts) for each in (high - low, sd))
    return Errors(*(float(np.linalg.norm(each, axis=0).max()) for each in sums))


def resample(
    rng: np.random.Generator, values: Draws, weights: Weights, size: int
) -> Int[np.ndarray, " size"]:
    """Pick indices by the one of several systematic resamplings that best keeps limits and sds.

    Heavy tails are drawn often and weighted down, and a plain resampling would throw that
    precision away. The draws are taken in the order of the parameter with the heaviest.
    """
    low, high, sd = _influences(values, weights)
    order = np.argsort(values[:, np.argmax(weights @ (high - low) ** 2)])
    candidates = [order[weighting.resample(rng, weights[order], size)] for _ in range(_CANDIDATES)]
    counts = np.array([np.bincount(each, minlength=len(weights)) for each in candidates])
    misses = counts @ np.hstack([low, high, sd / 2]) / size
    return candidates[np.argmin(np.sum(misses**4, axis=1))]


def emphasis(values: Draws, weights: Weights) -> Weights:
    """Shift the weights towards the draws that decide the least certain intervals."""
    low, high, _ = _influences(values, weights)
    squares = (high - low) ** 2
    variances = weights**2 @ squares
    need = weights * np.sqrt(squares @ (variances / max(variances.max(), 1e-300)) ** 2 + 1e-300)
    return 0.7 * need / need.sum() + 0.3 * weights


@np.errstate(over="ignore", invalid="ignore")
def _influences(values: Draws, weights: Weights) -> tuple[Draws, Draws, Draws]:
    """Return each draw's influence on the two limits, over the width, and on the log of the sd."""
    # A draw of no weight may have overflowed.
    values = np.where(weights[:, None] > 1e-30, values, values[weights.argmax()])
    lower, upper = np.quantile(values, _LEVELS, axis=0, weights=weights, method="inverted_cdf")
    # A constant, such as the diagonal of a correlation matrix, varies only by rounding.
    varies = upper[1] - lower[1] > 1e-14 * np.abs(upper[1])
    width = np.where(varies, upper[1] - lower[1], np.inf)
    low, high = (
        (level - (values <= at)) * (after - before) / (_NORMAL_DENSITY * width)
        for level, (before, at, after) in zip(_LEVELS[:, 1], (lower, upper), strict=True)
    )
    squares = (values - weights @ values) ** 2
    sd = varies * (squares / np.maximum(weights @ squares, 1e-300) - 1) / 2
    return low, high, sd
