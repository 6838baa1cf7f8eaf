"""A skewed, heavy-tailed proposal that can be fitted to weighted draws.

A standard point n comes from a mixture of a normal and a Student-t, and takes three steps:

    e = n * exp(level + clip(funnel n))         some coordinates set the spread of others
    x = mean + factor e                         correlation
    point = location + scale * sinh(asinh(x) + skew)

The first step follows the funnel between a group-level scale and the coefficients whose
uncertainty grows with it. The normal part keeps the proposal efficient in many dimensions,
and the Student-t part bounds the weights. Leading coordinates that are already nearly standard
have a mixture of their own, so that a far draw of the others does not throw them out too.
"""

import math
from typing import NamedTuple

import numpy as np
lazy from jaxtyping import Float

from platewise.montecarlo.lattice import uniform_points
from platewise.montecarlo.quantiles import gammaincinv, ndtri
from platewise.montecarlo.weights import effective_size

_HEAVY_SHARES = 0.2, 0.4
_DEGREES_OF_FREEDOM = 4
_TAIL_LEVEL, _TAIL_QUANTILE = 0.05, 1.6448536269514722
_MAX_SKEW = 0.8
# With fewer effective draws for each, refitting standard coordinates adds more error than it cures.
_DRAWS_FOR_A_COORDINATE = 12
# A proposal that is too narrow is dangerous, and one that is too wide merely wasteful.
_LOG_SPREAD_LIMITS = (-0.6, 3.0)

type Points = Float[np.ndarray, "points dimension"]
type Values = Float[np.ndarray, " points"]
type Vector = Float[np.ndarray, " dimension"]
type Matrix = Float[np.ndarray, "dimension dimension"]


class Skewed(NamedTuple):
    """The parameters of the proposal.

    `factor` is lower triangular. A coordinate whose column of `funnel` is not zero has zeros
    in its row and its `level`, so the first step can be undone in one pass. The first
    `num_standard` coordinates are the nearly standard ones.
    """

    location: Vector
    scale: Vector
    skew: Vector
    mean: Vector
    factor: Matrix
    level: Vector
    funnel: Matrix
    num_standard: int = 0

    @property
    def root(self) -> Matrix:
        """A root of the covariance that it would have with no skew, funnel or heavy tail."""
        return self.scale[:, None] * self.factor

    def arrays_from(self, first: int) -> dict[str, np.ndarray]:
        """Return views of the parameters of the coordinates from `first` on."""
        arrays = {name: x for name, x in self._asdict().items() if name != "num_standard"}
        return {name: x[(slice(first, None),) * x.ndim] for name, x in arrays.items()}


def symmetric(mean: Vector, covariance: Matrix) -> Skewed:
    """Return the proposal with no skew or funnel around a Gaussian."""
    scale, size = np.sqrt(np.diag(covariance)), len(mean)
    return Skewed(
        location=mean,
        scale=scale,
        skew=np.zeros(size),
        mean=np.zeros(size),
        factor=np.linalg.cholesky(covariance / np.outer(scale, scale)),
        level=np.zeros(size),
        funnel=np.zeros((size, size)),
    )


def after_standard(count: int, proposal: Skewed) -> Skewed:
    """Put that many standard coordinates before those of a proposal."""
    size = count + len(proposal.mean)
    whole = symmetric(np.zeros(size), np.eye(size))
    for name, view in whole.arrays_from(count).items():
        view[:] = getattr(proposal, name)
    return whole._replace(num_standard=count)


def sample(rng: np.random.Generator, proposal: Skewed, num_points: int) -> Points:
    """Draw quasi-random points."""
    # A lattice's first coordinates are its best, and the last of a point are the hard ones.
    uniform = uniform_points(rng, num_points, len(proposal.mean) + 2)
    normal, half = ndtri(uniform[:, :1:-1]), _DEGREES_OF_FREEDOM / 2
    blocks, radials = _blocks(proposal, normal), uniform.T[1::-1]
    for (block, heavy_share), radial in zip(blocks, radials, strict=True):
        heavy = radial < heavy_share
        block[heavy] /= np.sqrt(gammaincinv(half, radial[heavy] / heavy_share) / half)[:, None]
    return forward(proposal, normal)[0]


def _blocks(proposal: Skewed, standard: Points) -> list[tuple[np.ndarray, float]]:
    """Return views of the two independent blocks, each with the share of its Student-t part."""
    blocks = np.split(standard, [proposal.num_standard], axis=1)
    return list(zip(blocks, _HEAVY_SHARES, strict=True))


def forward(proposal: Skewed, standard: Points) -> tuple[Points, Values]:
    """Map standard points to the target's space, with the log determinant of the map."""
    log_spread, _, angle, slope = _steps(proposal, standard)
    log_volume = np.sum(log_spread + np.log(slope * np.diag(proposal.factor)), axis=1)
    return proposal.location + proposal.scale * np.sinh(angle), log_volume


def pull_back(proposal: Skewed, standard: Points, gradients: Points) -> Points:
    """Turn a log density's gradients into those of the density of the standard points."""
    log_spread, x, angle, slope = _steps(proposal, standard)
    length, spread = np.hypot(1, x), np.exp(log_spread)
    by_e = (gradients * slope + (np.tanh(angle) - x / length) / length) @ proposal.factor
    raw, (low, high) = standard @ proposal.funnel.T, _LOG_SPREAD_LIMITS
    by_raw = (by_e * standard * spread + 1) * ((low < raw) & (raw < high))
    return by_e * spread + by_raw @ proposal.funnel


def inverse(proposal: Skewed, points: Points) -> Points:
    """Invert `forward`."""
    x = np.sinh(np.arcsinh((points - proposal.location) / proposal.scale) - proposal.skew)
    e = np.linalg.solve(proposal.factor, (x - proposal.mean).T).T
    return e * np.exp(-_log_spread(proposal, e))


def _log_spread(proposal: Skewed, standard: Points) -> Points:
    return proposal.level + np.clip(standard @ proposal.funnel.T, *_LOG_SPREAD_LIMITS)


def _steps(proposal: Skewed, standard: Points) -> tuple[Points, Points, Points, Points]:
    log_spread = _log_spread(proposal, standard)
    x = proposal.mean + (standard * np.exp(log_spread)) @ proposal.factor.T
    angle = np.arcsinh(x) + proposal.skew
    return log_spread, x, angle, proposal.scale * np.cosh(angle) / np.hypot(1, x)


def log_density(proposal: Skewed, points: Points) -> Values:
    """Return the proposal's normalised log density."""
    standard = inverse(proposal, points)
    total, nu = -forward(proposal, standard)[1], _DEGREES_OF_FREEDOM
    for block, heavy_share in _blocks(proposal, standard):
        squared, size = np.sum(block**2, axis=1), block.shape[1]
        normal = -0.5 * (squared + size * math.log(2 * math.pi))
        constant = math.lgamma((nu + size) / 2) - math.lgamma(nu / 2)
        student = constant - size / 2 * math.log(nu * math.pi)
        student -= (nu + size) / 2 * np.log1p(squared / nu)
        total += np.logaddexp(math.log1p(-heavy_share) + normal, math.log(heavy_share) + student)
    return total


def refit(previous: Skewed, points: Points, weights: Values) -> Skewed:
    """Fit the three steps from the outside in.

    Every change is shrunk by its sampling error. In many dimensions that noise would
    otherwise cost more than the adaptation gains.
    """
    size, count = effective_size(weights), previous.num_standard
    if size < _DRAWS_FOR_A_COORDINATE * count:
        rest = previous._replace(num_standard=0, **previous.arrays_from(count))
        return after_standard(count, refit(rest, points[:, count:], weights))
    proposal = previous._replace(level=0 * previous.level, funnel=0 * previous.funnel)
    for fit in (_fit_skew, _fit_correlation, _fit_funnel):
        proposal = fit(proposal, points, weights, size)
    return proposal


def _trust(size: float) -> float:
    return size / (size + 20)


def _fit_skew(proposal: Skewed, points: Points, weights: Values, size: float) -> Skewed:
    """Match three quantiles of each coordinate."""
    z, levels = _TAIL_QUANTILE, [_TAIL_LEVEL, 0.5, 1 - _TAIL_LEVEL]
    found = np.quantile(points, levels, axis=0, weights=weights, method="inverted_cdf")
    angles = np.arcsinh([[-z], [0], [z]]) + proposal.skew
    expected = proposal.location + proposal.scale * np.sinh(angles)
    low, middle, high = expected + _trust(size) * (found - expected)
    even = ((high + low) / 2 - middle) / (math.hypot(1, z) - 1)
    odd = (high - low) / (2 * z)
    tilt = np.sign(even) * np.maximum(np.abs(even / odd) - 2 / math.sqrt(size), 0)
    skew = np.arctanh(np.clip(tilt, -_MAX_SKEW, _MAX_SKEW))
    scale = odd / np.cosh(skew)
    return proposal._replace(
        location=middle - scale * np.sinh(skew), scale=scale, skew=skew, mean=0 * skew
    )


def _fit_correlation(proposal: Skewed, points: Points, weights: Values, size: float) -> Skewed:
    standard = inverse(proposal, points)
    mean = weights @ standard
    identity = np.eye(len(mean))
    change = (standard - mean).T * weights @ (standard - mean) - identity
    noise = len(mean) * (len(mean) + 1) / size
    kept = min(max(1 - noise / np.sum(change**2), 0), _trust(size))
    factor = proposal.factor @ np.linalg.cholesky(identity + kept * change)
    return proposal._replace(mean=_trust(size) * proposal.factor @ mean, factor=factor)


def _fit_funnel(proposal: Skewed, points: Points, weights: Values, size: float) -> Skewed:
    """Regress log spreads on other coordinates, for the pairs where the link is beyond doubt."""
    e = inverse(proposal, points)
    magnitude = np.abs(e) - weights @ np.abs(e)
    evidence = np.abs(magnitude.T * weights @ e) / np.sqrt(weights @ magnitude**2)[:, None]
    np.fill_diagonal(evidence, 0)
    linked = np.zeros(evidence.shape, bool)
    candidates = np.argwhere(evidence > max(4 / math.sqrt(size), 0.1))
    for child, parent in sorted(candidates, key=lambda pair: -evidence[tuple(pair)]):
        linked[child, parent] = not (linked[parent].any() or linked[:, child].any())
    # Damped Fisher scoring of the normal likelihood, for which e is nearly orthonormal.
    for _ in range(12):
        excess = (e * np.exp(-_log_spread(proposal, e))) ** 2 - 1
        level = np.clip(weights @ excess / 4, -0.2, 0.2) * linked.any(axis=1)
        funnel = np.clip(excess.T * weights @ e / 4, -0.1, 0.1) * linked
        proposal = proposal._replace(level=proposal.level + level, funnel=proposal.funnel + funnel)
    return proposal
