"""Smooth functions of a few inputs, by ridge regression on multiquadric radial basis functions."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
lazy from jaxtyping import Float

type Inputs = Float[np.ndarray, "points inputs"]
type Outputs = Float[np.ndarray, "points outputs"]

_PENALTIES = np.logspace(-9, 3, 13)
_MIN_IF_NOISY = 0.5


class Smooth(NamedTuple):
    """f(x) = level + [z, sqrt(1 + |z - knot|^2) for each knot] weights, for z = x / scale.

    Beyond `low` and `high` it is held constant, since nothing is known of it there.
    """

    low: Float[np.ndarray, " inputs"]
    high: Float[np.ndarray, " inputs"]
    scale: Float[np.ndarray, " inputs"]
    knots: Float[np.ndarray, "knots inputs"]
    level: Float[np.ndarray, " outputs"]
    weights: Float[np.ndarray, "features outputs"]

    def __call__(self, x: Inputs) -> Outputs:
        return self.level + np.hstack(self._features(x)) @ self.weights

    def pull_back(self, x: Inputs, by_output: Outputs) -> Inputs:
        """Turn gradients in the outputs into gradients in the inputs."""
        z, radial = self._features(x)
        by_z, by_radial = np.split(by_output @ self.weights.T, [z.shape[1]], axis=1)
        by_radial = by_radial / radial
        by_z = by_z + by_radial.sum(axis=1, keepdims=True) * z - by_radial @ self.knots
        return by_z / self.scale * ((self.low < x) & (x < self.high))

    def _features(self, x: Inputs) -> tuple[Inputs, Float[np.ndarray, "points knots"]]:
        z = np.clip(x, self.low, self.high) / self.scale
        squares = np.sum(z**2, axis=1)[:, None] - 2 * z @ self.knots.T + np.sum(self.knots**2, 1)
        return z, np.sqrt(1 + np.maximum(squares, 0))


def linear(origin: Float[np.ndarray, " inputs"], slopes: Float[np.ndarray, "inputs _"]) -> Smooth:
    """Return the linear function that is zero at `origin`."""
    ones, no_knots = np.ones_like(origin), np.empty((0, len(origin)))
    far, level = np.inf * ones, -origin @ slopes
    return Smooth(low=-far, high=far, scale=ones, knots=no_knots, level=level, weights=slopes)


def fit(x: Inputs, y: Outputs, *, is_noisy: bool = False) -> Smooth:
    """Put a knot at each point, and give each output the penalty of least leave-one-out error.

    Noise that neighbours share would pass for signal, so noisy outputs get only a gentle curve.
    """
    penalties = _PENALTIES[is_noisy * _MIN_IF_NOISY <= _PENALTIES]
    sd, reach = x.std(axis=0) + 1e-300, x.shape[1] ** 0.7
    # Points lie further apart among more inputs, so the basis functions must be broader.
    low, high, scale, empty = x.min(axis=0) - sd, x.max(axis=0) + sd, reach * sd, np.empty((0, 0))
    blank = Smooth(
        low=low, high=high, scale=scale, knots=x / scale, level=np.empty(0), weights=empty
    )
    # Scaling the linear features up spares them most of the penalty.
    stretch = np.repeat([10.0, 1.0], x.shape[::-1])
    features = np.hstack(blank._features(x)) * stretch
    centre, mean = features.mean(axis=0), y.mean(axis=0)
    left, singular, right = np.linalg.svd(features - centre, full_matrices=False)
    projected, shrunk = left.T @ (y - mean), singular**2 / (singular**2 + penalties[:, None])
    residuals = y - mean - (left * shrunk[:, None]) @ projected
    leverage = 1 / len(x) + shrunk @ (left**2).T
    errors = np.abs(residuals / np.maximum(1 - leverage, 1e-12)[:, :, None]).mean(axis=1)
    penalty = penalties[errors.argmin(axis=0)]
    weights = right.T @ (projected * singular[:, None] / (singular[:, None] ** 2 + penalty))
    return blank._replace(level=mean - centre @ weights, weights=stretch[:, None] * weights)
