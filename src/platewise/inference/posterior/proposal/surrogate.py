"""A cheap surrogate for a log density, fitted to its gradients by least squares.

In standardised coordinates u,

    log p(u) = sum_j f_j(u_j) + b(u)' C b(u) / 2

Each f_j has a piecewise-linear derivative, which follows skew and tails. b(u) holds a few
bounded functions of each coordinate, so C follows funnels and curved ridges between pairs.
A gradient gives an equation for every coordinate, so a few points for each are enough.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
lazy from jaxtyping import Float

from platewise.inference.posterior.proposal import skewed
from platewise.inference.posterior.proposal.skewed import Points, Values
from platewise.montecarlo import adaptation
from platewise.montecarlo.weights import bridge_log_normaliser

_KNOTS = np.array([-5, -3.5, -2.4, -1.5, -0.75, 0, 0.75, 1.5, 2.4, 3.5, 5])
_GAPS = np.diff(_KNOTS)
_SATURATION = 3.0
_FEATURES = 3
_TAIL_CURVATURE = 0.1
_SMOOTHNESS = 0.02
_REWEIGHTINGS = 4
_ITERATIONS = 25
_WARM_UP = 12


class Surrogate(NamedTuple):
    """x = centre + root u. `slopes` holds each f_j' at the knots, and `pairs` is C."""

    centre: Float[np.ndarray, " dimension"]
    root: Float[np.ndarray, "dimension dimension"]
    slopes: Float[np.ndarray, "dimension knots"]
    pairs: Float[np.ndarray, "features features"]

    def standardise(self, points: Points) -> Points:
        return np.linalg.solve(self.root, (points - self.centre).T).T

    def log_density(self, points: Points) -> Values:
        return self.at(self.standardise(points))[0]

    def at(self, u: Points) -> tuple[Values, Points]:
        """Return the log density of standardised points, up to a constant, and its gradient."""
        inside = np.clip(u, _KNOTS[0], _KNOTS[-1])
        segment = np.minimum(np.searchsorted(_KNOTS, inside, "right"), len(_GAPS)) - 1
        areas = (self.slopes[:, :-1] + self.slopes[:, 1:]) * _GAPS / 2
        tables = areas.cumsum(axis=1) - areas, self.slopes[:, :-1], np.diff(self.slopes) / _GAPS
        index = segment + len(_GAPS) * np.arange(u.shape[1])
        base, first, rise = (table.take(index) for table in tables)
        run, beyond = inside - _KNOTS[segment], u - inside
        middle = first + rise * run
        last = middle - _TAIL_CURVATURE * beyond
        values = base + ((first + middle) * run + (middle + last) * beyond) / 2
        features, derivatives = _features(u)
        linked = features @ self.pairs
        total = values.sum(axis=1) + np.sum(linked * features, axis=1) / 2
        return total, last + _by_coordinate(linked * derivatives)


def sample(
    rng: np.random.Generator, surrogate: Surrogate, start: Points, each: int
) -> Float[np.ndarray, "draws dimension"]:
    """Run a chain from each start, and return `each` draws of every one, the latest first."""
    rates = [1.0] * _WARM_UP + [0.0] * (2 * each)
    segment = adaptation.run_chains(rng, surrogate.at, surrogate.standardise(start), 0.4, rates)
    kept = segment.positions[_WARM_UP + 1 :: 2]
    return surrogate.centre + np.concatenate(kept[::-1]) @ surrogate.root.T


def log_normaliser(
    rng: np.random.Generator, surrogate: Surrogate, draws: Points
) -> tuple[float, float]:
    """Estimate the log of its integral, and the error, by a bridge to a normalised proposal."""
    proposal = skewed.symmetric(draws.mean(axis=0), surrogate.root @ surrogate.root.T)
    inside, outside = (
        surrogate.log_density(points) - skewed.log_density(proposal, points)
        for points in (draws, skewed.sample(rng, proposal, len(draws)))
    )
    return bridge_log_normaliser(inside, outside, len(draws) / 2)


def _features(u: Points) -> tuple[np.ndarray, np.ndarray]:
    """Return three roughly orthonormal polynomials of each squashed coordinate, and derivatives."""
    squashed = np.tanh(u / _SATURATION)
    t, slope = _SATURATION * squashed, 1 - squashed**2
    features = [t, t * t - 0.83, t * (t * t - 2) / 1.2]
    return np.hstack(features), np.hstack([slope, 2 * t * slope, (3 * t * t - 2) / 1.2 * slope])


def _by_coordinate(terms: np.ndarray) -> Points:
    return terms.reshape(len(terms), _FEATURES, -1).sum(axis=1)


def fit(centre: np.ndarray, root: np.ndarray, points: Points, gradients: Points) -> Surrogate:
    """Fit the gradients, reweighting in turn the errors and the shrinkage of each pair.

    The first gives outlying points little say. The second finds the few pairs that interact.
    """
    size, u, targets = len(centre), np.linalg.solve(root, (points - centre).T).T, gradients @ root
    hats = np.stack([np.interp(u.T, _KNOTS, unit) for unit in np.eye(len(_KNOTS))], axis=2)
    degree = np.repeat(np.arange(_FEATURES), size)
    expected = 0.03 * 0.1 ** (degree[:, None] + degree)
    weights, variances = np.ones_like(u), expected
    pairs, slopes = np.zeros_like(expected), np.zeros((size, len(_KNOTS)))
    for _ in range(_REWEIGHTINGS):
        pairs, slopes, errors, uncertainty = _regress(hats, u, targets, weights, variances, pairs)
        noise = 2.2 * np.median(errors**2, axis=0) + 1e-4
        strength = ((pairs**2 + uncertainty) / expected).reshape(_FEATURES, size, _FEATURES, size)
        variances = expected * np.tile(strength.mean(axis=(0, 2)), (_FEATURES, _FEATURES))
        weights = 1 / (noise + errors**2 / 4)
    # Beyond the data the density must fall.
    slopes[:, 0], slopes[:, -1] = np.maximum(slopes[:, 0], 0.5), np.minimum(slopes[:, -1], -0.5)
    return Surrogate(centre=centre, root=root, slopes=slopes, pairs=pairs)


def _regress(
    hats: Float[np.ndarray, "dimension points knots"],
    u: Points,
    targets: Points,
    weights: Points,
    variances: Float[np.ndarray, "features features"],
    pairs: Float[np.ndarray, "features features"],
) -> tuple[np.ndarray, ...]:
    """Improve C by conjugate gradients on weighted least squares, with the slopes eliminated.

    Each entry of C has a normal prior, of its one of `variances`.

    Returns:
        C, the slopes, the errors, and roughly the variance of each entry of C.
    """
    features, derivatives = _features(u)
    second_differences = np.diff(np.diff(np.eye(len(_KNOTS)), axis=0) / _GAPS[:, None], axis=0)
    penalty = (
        _SMOOTHNESS
        * weights.mean(axis=0)[:, None, None]
        * (second_differences.T @ second_differences)
    )
    weighted = hats.transpose(0, 2, 1) * weights.T[:, None]
    smoother = np.linalg.solve(weighted @ hats + penalty, weighted)
    owner, by_feature = np.tile(np.arange(len(hats)), _FEATURES), np.tile(weights, _FEATURES)

    def predicted(pairs: np.ndarray) -> Points:
        return _by_coordinate(features @ pairs * derivatives)

    def split(values: Points) -> tuple[np.ndarray, Points]:
        slopes = smoother @ values.T[:, :, None]
        return slopes[:, :, 0], values - (hats @ slopes)[:, :, 0].T

    def pulled_back(values: Points) -> np.ndarray:
        product = features.T @ (np.tile(split(values)[1], _FEATURES) * by_feature * derivatives)
        return (product + product.T) * (owner[:, None] != owner)

    information = (features**2).T @ (by_feature * derivatives**2)
    uncertainty = 1 / (information + information.T + 1 / variances)
    residual = pulled_back(targets - predicted(pairs)) - pairs / variances
    direction, previous = 0 * pairs, math.inf
    for _ in range(_ITERATIONS):
        if (current := np.sum(residual**2 * uncertainty)) < 1e-2:
            break
        direction, previous = residual * uncertainty + current / previous * direction, current
        image = pulled_back(predicted(direction)) + direction / variances
        length = current / np.sum(direction * image)
        pairs, residual = pairs + length * direction, residual - length * image
    return pairs, *split(targets - predicted(pairs)), uncertainty
