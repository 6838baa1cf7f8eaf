"""The global step by full sweeps: quasi-Newton ascent, and the true curvature.

The particles are held fixed, so the objective is smooth and has a real stopping rule.
"""

from typing import NamedTuple

import numpy as np

from platewise.errors import ModelError
from platewise.integrate.grouped.marginal import Marginal, Matrix, Particles, Sweep, Vector
from platewise.integrate.marginal_density import MarginalDensity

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

    def step(self, gradient: Vector) -> Vector:
        return self.root @ (self.root.T @ gradient)

    def distance(self, gradient: Vector) -> float:
        """Return the Newton step's largest move, in sd, of any parameter or whitened axis."""
        along_axes = np.abs(self.root.T @ gradient).max()
        return float(max(along_axes, np.abs(self.step(gradient) / self.sd).max()))


def from_precision(precision: Matrix) -> Curvature:
    """Take the symmetric inverse root, which keeps each axis close to one parameter."""
    scale = np.sqrt(np.maximum(np.abs(np.diag(precision)), _FLAT))
    values, vectors = np.linalg.eigh(precision / np.outer(scale, scale))
    root = vectors / np.sqrt(np.maximum(np.abs(values), _FLAT)) @ vectors.T / scale[:, None]
    ascent = vectors[:, 0] / scale / np.sqrt(-values[0]) if values[0] < -1e-3 else None
    return Curvature(root, ascent)


def first_sweep(
    target: Marginal, start: Vector, particles: Particles, *, fallback: Vector | None = None
) -> Sweep:
    """Sweep at the start or, if the density is not finite there, on the way to `fallback`."""
    here = target.sweep(start, particles)
    for share in (0.3, 0.03, 0):
        if here.value == -np.inf and fallback is not None:
            here = target.sweep(fallback + share * (start - fallback), particles)
    if here.value == -np.inf:
        failed = target.groups[~np.isfinite(target.by_group(here.position, particles)[0])]
        culprit = f"group {failed.min()}" if len(failed) else "the global prior or a gradient"
        raise not_finite(culprit)
    target.settle(here)
    return here


def not_finite(culprit: str) -> ModelError:
    return ModelError(
        f"The log density is not finite at the starting values, first in {culprit}. "
        "Check the data for NaN, and that every bounded parameter has its support declared."
    )


def first_curvature(target: Marginal, here: Sweep, particles: Particles) -> Curvature:
    """Use the scores' outer products, which are free, if the groups are many and short.

    Far from the peak, a long group's squared score is many times its curvature.
    """
    size = len(here.position)
    rough = from_precision(here.outer + np.eye(size))
    many = target.totals.groups >= _GROUPS_PER_PARAMETER * size and not target.is_cheap
    if many and target.totals.typical_size <= _SHORT_GROUP:
        return rough
    return curvature(target, here.position, particles, rough, attempts=1)


def curvature(
    target: MarginalDensity,
    position: Vector,
    particles: Particles,
    guess: Curvature,
    attempts: int = 3,
) -> Curvature:
    """Measure the true Hessian by differences of the exact gradient, along `guess`'s axes.

    This reuses the sweep's program, where a second derivative would need another. It is
    measured again if the guess was so poor that the steps had the wrong lengths.
    """
    for _ in range(attempts):
        # A flat direction has an enormous sd, which is no guide to a small step.
        reach = np.abs(guess.root / np.maximum(1, np.abs(position))[:, None]).max(axis=0)
        steps = (guess.root * _DIFFERENCE / np.maximum(reach, 1)).T
        back = -steps if target.is_cheap else 0 * steps[:1]
        slopes = target.evaluate(position + np.vstack([steps, back]), particles, gradient=True)[1]
        change = (slopes[len(steps) :] - slopes[: len(steps)]) / (2 if target.is_cheap else 1)
        inverse, scaled = np.linalg.inv(steps), change @ steps.T
        measured = from_precision(inverse @ (scaled + scaled.T) / 2 @ inverse.T)
        stretch = np.linalg.svd(np.linalg.solve(guess.root, measured.root), compute_uv=False)
        guess = measured
        if stretch.min() > 1 / 5 and stretch.max() < 5:
            break
    return guess


def ascend(
    target: MarginalDensity,
    here: Sweep,
    guess: Curvature,
    particles: Particles,
    *,
    tolerance: float,
    max_steps: int,
) -> tuple[Sweep, Curvature]:
    """Climb by BFGS until the Newton step is shorter than `tolerance` standard deviations."""
    reach = 1.0
    for _ in range(max_steps):
        if np.linalg.norm(guess.root.T @ here.gradient) < tolerance:
            break
        step = guess.step(here.gradient)
        length = np.abs(step).max()
        there = line_search(target, here, step * min(1, reach / length), particles)
        if there is None:
            break
        moved = there.position - here.position
        reach = max(1.0, 2 * np.abs(moved).max())
        guess = _update(guess, moved, here.gradient - there.gradient)
        here = there
    return here, guess


def line_search(
    target: MarginalDensity, here: Sweep, step: Vector, particles: Particles
) -> Sweep | None:
    """Shorten a step until it climbs. Return None if none does."""
    rounding = 4 * np.finfo(target.dtype).eps * (abs(here.value) + target.num_rows)
    for _ in range(12):
        there = target.sweep(here.position + step, particles)
        gain, slope = there.value - here.value, here.gradient @ step
        # Within the value's rounding error, the gradients at both ends measure the gain better.
        if abs(gain) <= rounding:
            gain = (slope + there.gradient @ step) / 2
        if gain > 0:
            target.settle(there)
            return there
        step = step * np.clip(slope / (2 * (slope - gain) + 1e-300), 0.1, 0.5)
    return None


def _update(guess: Curvature, moved: Vector, change: Vector) -> Curvature:
    """Apply the BFGS update to the inverse's root, with Powell's damping."""
    s, y = np.linalg.solve(guess.root, moved), guess.root.T @ change
    if not 0 < s @ s < np.inf:
        return guess
    if s @ y < 0.2 * (s @ s):
        share = 0.8 * (s @ s) / (s @ s - s @ y)
        y = share * y + (1 - share) * s
    correction = np.outer(moved, s * np.sqrt((s @ y) / (s @ s)) - y) / (s @ y)
    return Curvature(guess.root + correction)
