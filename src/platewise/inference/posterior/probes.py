"""Check a Gaussian against the marginal density, from a few gradients.

In coordinates x where the Gaussian is standard, the residual r(x) = gradient + x is zero if
it is exact. The mean of r is the shift of the true mean. What is left measures the rest:
a skewness of g gives a spread of 0.6 g, and moves a 2.5% quantile by 0.47 g sd.
"""

import math
from typing import NamedTuple

import numpy as np

from platewise.inference.optimise.hessian import Curvature
from platewise.inference.policy import Policy
from platewise.inference.verdict import Problem, graded
from platewise.integrate.marginal_density import MarginalDensity, Positions, Vector

# The normal quantiles at the middles of eight equal parts of the half line.
_MAGNITUDES = np.array([0.078, 0.237, 0.402, 0.579, 0.776, 1.010, 1.318, 1.863])
# The mean curvature from the centre to this many sd out is compared with the Gaussian's.
_TAIL = 3.0
_MAX_TAIL_ERROR, _SKEWED = 0.4, 0.15


class Probes(NamedTuple):
    """Mirrored pairs of standardised points, with the log weights and residuals there."""

    log_weights: np.ndarray
    residuals: np.ndarray

    def extend(self, more: Probes) -> Probes:
        return Probes(*(np.concatenate(pair) for pair in zip(self, more, strict=True)))

    @property
    def shift(self) -> Vector:
        return self.residuals.mean(axis=0)

    @property
    def spread(self) -> float:
        finite = np.isfinite(self.log_weights).all()
        return float(self.residuals.std(axis=0).max()) if finite else math.inf


def probe(
    rng: np.random.Generator, density: MarginalDensity, centre: Vector, curvature: Curvature
) -> Probes:
    """Probe a Latin hypercube, so that every axis is visited near the centre and far out.

    Values and gradients are relative to those at the centre, so that the particles' own
    error cancels and a few particles are enough.
    """
    magnitudes = _MAGNITUDES / math.sqrt(np.mean(_MAGNITUDES**2))
    half = rng.permuted(np.tile(magnitudes[:, None], len(centre)), axis=0)
    half *= rng.choice([-1, 1], half.shape)
    points = np.concatenate([np.zeros((1, len(centre))), half, -half])
    values, slopes = density.evaluate(centre + points @ curvature.root.T, gradient=True)
    slopes = slopes @ curvature.root
    with np.errstate(invalid="ignore"):
        log_weights = values - values[0] - points @ slopes[0] + 0.5 * np.sum(points**2, axis=1)
    return Probes(log_weights[1:], (slopes - slopes[0] + points)[1:])


def has_gaussian_tails(density: MarginalDensity, centre: Vector, curvature: Curvature) -> bool:
    """Tell whether the density falls as the Gaussian does far out, where no probe has been.

    Where only a few diagonals are tried, every axis has its turn to be far out.
    """
    size = len(centre)
    count = int(min(size, Policy(density).max_tail_directions))
    half = _TAIL * (np.arange(size) % count == np.arange(count)[:, None])
    points = centre + np.vstack([0 * centre, half, -half]) @ curvature.root.T
    values, slopes = density.evaluate(points, gradient=True)
    ahead, behind = np.split((slopes[1:] - slopes[0]) @ curvature.root, 2)
    curvatures = np.r_[ahead[half > 0], -behind[half > 0]] / -_TAIL
    return bool(np.isfinite(values).all() and np.abs(curvatures - 1).max() <= _MAX_TAIL_ERROR)


def is_skewed(density: MarginalDensity, centre: Vector, curvature: Curvature) -> np.ndarray:
    """Mark the coordinates whose density, given all the others, is far from Gaussian."""
    steps = np.diag(_TAIL / np.sqrt(np.diag(np.linalg.inv(curvature.covariance))))
    points = centre + np.vstack([0 * centre, steps, -steps])
    slopes = density.evaluate(points, gradient=True)[1]
    curvatures = np.abs(np.sum((slopes[1:] - slopes[0]) * (points[1:] - centre), axis=1)) / _TAIL**2
    return np.abs(curvatures - 1).reshape(2, -1).max(axis=0) > _SKEWED


def width_ratio(
    density: MarginalDensity, centre: Vector, curvature: Curvature, found: Probes
) -> float:
    """Return the Gaussian's sd over the true one, in the direction where they differ most.

    An error in one direction can be spread too thinly over the coordinates for `spread` to show.
    """
    there, back = np.split(found.residuals, 2)
    direction = np.linalg.svd(np.nan_to_num(there - back), full_matrices=False)[2][0]
    step = curvature.root @ direction
    slopes = density.evaluate(centre + np.array([-step, step]), gradient=True)[1]
    return math.sqrt(max((slopes[0] - slopes[1]) @ step / 2, 1e-6))


def check_standard_errors(
    density: MarginalDensity, centre: Vector, log_likelihood: float, curvature: Curvature
) -> list[Problem]:
    """Check that the likelihood falls away from its maximum roughly as the curvature says.

    On a ridge, or where a parameter is infinite, the curvature is an accident of where the
    search stopped. A standard error along the longest axes then leads far below the maximum.
    """
    points = centre + standard_errors(curvature, Policy(density).num_checked_axes)
    density = density.during("Checking the standard errors")
    return flatness(centre, curvature, log_likelihood - density.evaluate(points, gradient=False)[0])


def standard_errors(curvature: Curvature, count: int | None) -> Positions:
    """Return a step of one standard error each way along the `count` longest axes."""
    axes, lengths, _ = np.linalg.svd(curvature.root)
    steps = (axes * lengths).T[:count]
    return np.vstack([steps, -steps])


def flatness(centre: Vector, curvature: Curvature, falls: np.ndarray) -> list[Problem]:
    """Grade the log-likelihood's `falls` over those steps."""
    flat = np.any(curvature.sd > 1e4 * np.maximum(1, np.abs(centre)))
    fall = math.inf if flat or not np.isfinite(falls).all() else falls.max()
    cause = (
        "The likelihood is almost flat in some direction, so the standard errors mean little. "
        "A parameter may be infinite or not identified."
    )
    return graded(fall, 20, 1e4, cause, "Fit the posterior instead, or simplify the model.")
