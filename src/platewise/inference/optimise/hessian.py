"""The curvature of a marginal log density, by finite differences of its exact gradient."""

import math
from typing import NamedTuple

import numpy as np

from platewise.inference.policy import Policy
from platewise.integrate.grouped.marginal import Marginal
from platewise.integrate.marginal_density import MarginalDensity, Matrix, Sweep, Vector

_GROUPS_PER_PARAMETER = 20
_SHORT_GROUP = 50
_DIFFERENCE = 0.02
_FLAT = 1e-10


class Curvature(NamedTuple):
    """Minus the Hessian, made positive definite.

    Attributes:
        root: A matrix A with A A' equal to its inverse. Columns are one sd long.
        ascent: If the true matrix was not positive definite, a direction of upward curvature.
    """

    root: Matrix
    ascent: Vector | None = None

    @property
    def covariance(self) -> Matrix:
        return self.root @ self.root.T

    @property
    def sd(self) -> Vector:
        return np.linalg.norm(self.root, axis=1)

    @property
    def log_volume(self) -> float:
        """The log integral of the Gaussian whose value at its centre is one."""
        return np.linalg.slogdet(self.root)[1] + len(self.root) / 2 * math.log(2 * math.pi)

    def step(self, gradient: Vector) -> Vector:
        return self.root @ (self.root.T @ gradient)

    def distance(self, gradient: Vector) -> float:
        """Return the Newton step's largest move, in sd, of any parameter or whitened axis."""
        along_axes = np.abs(self.root.T @ gradient).max()
        return float(max(along_axes, np.abs(self.step(gradient) / self.sd).max()))


def upper_root(root: Matrix) -> Matrix:
    """Return the upper triangular U with U U' = root root'."""
    return np.linalg.qr(root[::-1].T, mode="r").T[::-1, ::-1]


def from_precision(precision: Matrix) -> Curvature:
    """Take the symmetric inverse root, which keeps each axis close to one parameter."""
    scale = np.sqrt(np.maximum(np.abs(np.diag(precision)), _FLAT))
    values, vectors = np.linalg.eigh(precision / np.outer(scale, scale))
    root = vectors / np.sqrt(np.maximum(np.abs(values), _FLAT)) @ vectors.T / scale[:, None]
    ascent = vectors[:, 0] / scale / np.sqrt(-values[0]) if values[0] < -1e-3 else None
    return Curvature(root, ascent)


def initial(density: Marginal, start: Sweep) -> Curvature:
    """Use the scores' outer products, which are free, if the groups are many and short.

    Far from the mode, a long group's squared score is many times its curvature.
    """
    size, totals = len(start.position), density.totals
    from_scores = from_precision(start.outer + np.eye(size))
    suits = totals.groups >= _GROUPS_PER_PARAMETER * size and totals.typical_size <= _SHORT_GROUP
    if suits and Policy(density).starts_from_scores:
        return from_scores
    return measure(density, start.position, from_scores, attempts=1)


def measure(
    density: MarginalDensity, position: Vector, guess: Curvature, attempts: int = 3
) -> Curvature:
    """Measure the true Hessian along `guess`'s axes.

    This reuses the sweep's program, where a second derivative would need another. It is
    measured again if the guess was so poor that the steps had the wrong lengths.
    """
    is_central = Policy(density).central_differences
    for _ in range(attempts):
        steps = difference_steps(position, guess.root)
        back = -steps if is_central else 0 * steps[:1]
        slopes = density.evaluate(position + np.vstack([steps, back]), gradient=True)[1]
        change = (slopes[len(steps) :] - slopes[: len(steps)]) / (2 if is_central else 1)
        before, guess = guess, from_differences(steps, change)
        if is_like(before.root, guess.root):
            break
    return guess


def difference_steps(position: np.ndarray, root: np.ndarray) -> np.ndarray:
    """Return a small step along each column of a root, or of each of several, as rows."""
    # A flat direction has an enormous sd, which is no guide to a small step.
    reach = np.abs(root / np.maximum(1, np.abs(position))[..., None]).max(axis=-2, keepdims=True)
    return (root * _DIFFERENCE / np.maximum(reach, 1)).mT


def from_differences(steps: Matrix, falls: Matrix) -> Curvature:
    """Return the curvature by which the gradient `falls` over each step."""
    inverse, scaled = np.linalg.inv(steps), falls @ steps.T
    return from_precision(inverse @ (scaled + scaled.T) / 2 @ inverse.T)


def is_like(guessed: Matrix, measured: Matrix) -> bool:
    """Tell whether steps along one root had suitable lengths for measuring another."""
    stretch = np.linalg.svd(np.linalg.solve(guessed, measured), compute_uv=False)
    return bool(stretch.min() > 1 / 5 and stretch.max() < 5)
