"""A skewed, heavy-tailed proposal that can be fitted to weighted draws.

A core x is drawn from a mixture of a normal and a Student-t with one mean and scale matrix.
Each coordinate is then bent on its own:

    point = location + scale * sinh(asinh(x) + skew)

The normal part keeps the proposal efficient in many dimensions, and the Student-t part
bounds the weights.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from platewise.montecarlo.lattice import uniform_points
from platewise.montecarlo.weights import effective_size

_HEAVY_SHARE = 0.4
_DEGREES_OF_FREEDOM = 4
_TAIL_LEVEL, _TAIL_QUANTILE = 0.05, 1.6448536269514722
_MOST_SKEW = 0.8

Points = Float[np.ndarray, "points dimension"]


class Skewed(NamedTuple):
    """The parameters of the proposal. `factor` is the core's lower Cholesky factor."""

    location: Float[np.ndarray, " dimension"]
    scale: Float[np.ndarray, " dimension"]
    skew: Float[np.ndarray, " dimension"]
    mean: Float[np.ndarray, " dimension"]
    factor: Float[np.ndarray, "dimension dimension"]


def symmetric(
    mean: Float[np.ndarray, " dimension"], covariance: Float[np.ndarray, "dimension dimension"]
) -> Skewed:
    """Return the proposal with no skew around a Gaussian."""
    scale, zeros = np.sqrt(np.diag(covariance)), np.zeros_like(mean)
    factor = np.linalg.cholesky(covariance / np.outer(scale, scale))
    return Skewed(mean, scale, zeros, zeros, factor)


def sample(rng: np.random.Generator, proposal: Skewed, num_points: int) -> Points:
    """Draw quasi-random points."""
    from scipy.special import gammaincinv, ndtri

    uniform = uniform_points(rng, num_points, len(proposal.mean) + 1)
    normal, share = ndtri(uniform[:, 1:]), uniform[:, 0] / _HEAVY_SHARE
    heavy, half = share < 1, _DEGREES_OF_FREEDOM / 2
    normal[heavy] /= np.sqrt(gammaincinv(half, share[heavy]) / half)[:, None]
    return bend(proposal, normal)[0]


def bend(proposal: Skewed, standard: Points) -> tuple[Points, Points]:
    """Map standardised cores to points, with each coordinate's slope in its core."""
    core = proposal.mean + standard @ proposal.factor.T
    angle = np.arcsinh(core) + proposal.skew
    slope = proposal.scale * np.cosh(angle) / np.hypot(1, core)
    return proposal.location + proposal.scale * np.sinh(angle), slope


def log_slope_gradient(proposal: Skewed, standard: Points) -> Points:
    """Return the derivative, in each core coordinate, of the logarithm of `bend`'s slope."""
    core = proposal.mean + standard @ proposal.factor.T
    length = np.hypot(1, core)
    return (np.tanh(np.arcsinh(core) + proposal.skew) - core / length) / length


def straighten(proposal: Skewed, points: Points) -> Points:
    """Invert `bend`."""
    core = np.sinh(np.arcsinh((points - proposal.location) / proposal.scale) - proposal.skew)
    return np.linalg.solve(proposal.factor, (core - proposal.mean).T).T


def log_density(proposal: Skewed, points: Points) -> Float[np.ndarray, " points"]:
    """Return the proposal's normalised log density."""
    standard = straighten(proposal, points)
    squared, size, nu = np.sum(standard**2, axis=1), points.shape[1], _DEGREES_OF_FREEDOM
    normal = -0.5 * (squared + size * math.log(2 * math.pi))
    constant = math.lgamma((nu + size) / 2) - math.lgamma(nu / 2)
    student = constant - size / 2 * math.log(nu * math.pi)
    student -= (nu + size) / 2 * np.log1p(squared / nu)
    mixture = np.logaddexp(math.log(1 - _HEAVY_SHARE) + normal, math.log(_HEAVY_SHARE) + student)
    log_slopes = np.log(bend(proposal, standard)[1]).sum(axis=1)
    return mixture - np.log(np.diag(proposal.factor)).sum() - log_slopes


def refit(previous: Skewed, points: Points, weights: Float[np.ndarray, " points"]) -> Skewed:
    """Match three quantiles of each coordinate, then the moments of the cores.

    Every change is shrunk by its sampling error. In many dimensions the noise of a sample
    covariance would otherwise cost more than the adaptation gains.
    """
    size, z = effective_size(weights), _TAIL_QUANTILE
    levels = [_TAIL_LEVEL, 0.5, 1 - _TAIL_LEVEL]
    found = np.quantile(points, levels, axis=0, weights=weights, method="inverted_cdf")
    angles = np.arcsinh([[-z], [0], [z]]) + previous.skew
    expected = previous.location + previous.scale * np.sinh(angles)
    trust = size / (size + 20)
    low, middle, high = trust * found + (1 - trust) * expected
    even = ((high + low) / 2 - middle) / (math.hypot(1, z) - 1)
    odd = (high - low) / (2 * z)
    tilt = np.sign(even) * np.maximum(np.abs(even / odd) - 2 / math.sqrt(size), 0)
    skew = np.arctanh(np.clip(tilt, -_MOST_SKEW, _MOST_SKEW))
    scale = odd / np.cosh(skew)
    bent = Skewed(middle - scale * np.sinh(skew), scale, skew, 0 * skew, previous.factor)

    standard = straighten(bent, points)
    mean = weights @ standard
    identity = np.eye(len(mean))
    change = (standard - mean).T * weights @ (standard - mean) - identity
    noise = len(mean) * (len(mean) + 1) / size
    kept = min(max(1 - noise / np.sum(change**2), 0), trust)
    factor = previous.factor @ np.linalg.cholesky(identity + kept * change)
    return bent._replace(mean=trust * previous.factor @ mean, factor=factor)
