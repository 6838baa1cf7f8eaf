"""Maximise a marginal log density by BFGS, with a full sweep at each step.

The particles are held fixed, so the objective is smooth and has a real stopping rule.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from platewise.errors import ModelError
from platewise.inference.optimise import hessian
from platewise.inference.optimise.hessian import Curvature
from platewise.inference.policy import Effort, Policy
from platewise.inference.verdict import Problem, graded
from platewise.integrate.grouped.marginal import Marginal
from platewise.integrate.marginal_density import MarginalDensity, Sweep, Vector

# A maximum has been reached if the Newton step is shorter than this many sd.
CONVERGED = 0.1
NEXT_STEP = "Simplify the model, or look for groups with extreme data."


def first_sweep(density: Marginal, start: Vector, *, fallback: Vector | None = None) -> Sweep:
    """Sweep at the start or, if the density is not finite there, on the way to `fallback`."""
    here = density.sweep(start)
    for share in (0.3, 0.03, 0):
        if here.value == -np.inf and fallback is not None:
            here = density.sweep(fallback + share * (start - fallback))
    if here.value == -np.inf:
        failed = density.groups[~np.isfinite(density.by_group(here.position)[0])]
        culprit = f"group {failed.min()}" if len(failed) else "the global prior or a gradient"
        raise not_finite(culprit)
    density.warm_start(here)
    return here


def not_finite(culprit: str) -> ModelError:
    return ModelError(
        f"The log density is not finite at the starting values, first in {culprit}. "
        "Check the data for NaN, and that every bounded parameter has its support declared."
    )


def maximise(
    density: MarginalDensity,
    here: Sweep,
    guess: Curvature,
    *,
    tolerance: float | None = None,
    steps: int = Effort.steps,
    remeasure: Callable[[Sweep, Curvature], Curvature] | None = None,
) -> tuple[Sweep, Curvature]:
    """Alternate BFGS with the true Hessian until that agrees that this is a maximum.

    `remeasure` takes the place of the density's own finite differences.
    """
    tolerance = tolerance or Policy(density).mode_tolerance
    remeasure = remeasure or (lambda at, guess: hessian.measure(density, at.position, guess))
    in_a_round = min(len(here.position) + 12, steps)
    for attempt in range(max(steps // in_a_round, 1)):
        before = here
        here, guess = ascend(density, here, guess, tolerance=tolerance, steps=in_a_round)
        guess = remeasure(here, guess)
        if guess.ascent is not None:
            step = guess.ascent / max(1, np.abs(guess.ascent).max())
            step *= 1 if step @ here.gradient >= 0 else -1
            here = _line_search(density, here, step) or here
        elif guess.distance(here.gradient) < max(2 * tolerance, 0.003):
            break
        if here is before and attempt > 0:
            break
    return here, guess


def convergence_problems(last: Sweep, curvature: Curvature) -> list[Problem]:
    """Grade the Newton step that remains."""
    remaining = curvature.distance(last.gradient) if curvature.ascent is None else np.inf
    cause = "The search for the maximum did not converge."
    return graded(remaining, CONVERGED, 0.5, cause, NEXT_STEP)


def ascend(
    density: MarginalDensity, here: Sweep, guess: Curvature, *, tolerance: float, steps: int
) -> tuple[Sweep, Curvature]:
    """Take BFGS steps until the Newton step is shorter than `tolerance` standard deviations."""
    trust_radius = 1.0
    for _ in range(steps):
        if np.linalg.norm(guess.root.T @ here.gradient) < tolerance:
            break
        step = guess.step(here.gradient)
        length = np.abs(step).max()
        there = _line_search(density, here, step * min(1, trust_radius / length))
        if there is None:
            break
        moved = there.position - here.position
        trust_radius = max(1.0, 2 * np.abs(moved).max())
        guess = Curvature(updated(guess.root, moved, here.gradient - there.gradient))
        here = there
    return here, guess


def _line_search(density: MarginalDensity, here: Sweep, step: Vector) -> Sweep | None:
    """Shorten a step until the density rises. Return None if none does."""
    rounding = rounding_error(density.dtype, here.value, density.num_rows)
    for _ in range(12):
        there = density.sweep(here.position + step)
        gain, slope = there.value - here.value, here.gradient @ step
        # Within the value's rounding error, the gradients at both ends measure the gain better.
        if abs(gain) <= rounding:
            gain = (slope + there.gradient @ step) / 2
        if gain > 0:
            density.warm_start(there)
            return there
        step = step * np.clip(slope / (2 * (slope - gain) + 1e-300), 0.1, 0.5)
    return None


def rounding_error(dtype: np.dtype, value: float | np.ndarray, num_rows: int) -> Any:
    """Return that of a log density whose rows were worked out in this precision."""
    return 4 * np.finfo(dtype).eps * (abs(value) + num_rows)


@np.errstate(all="ignore")
def updated(root: np.ndarray, moved: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Apply the BFGS update to the inverse's root, or to each of several, with Powell's damping."""
    s, y = np.linalg.solve(root, moved[..., None]), root.mT @ change[..., None]
    square, product = s.mT @ s, s.mT @ y
    share = np.where(product < 0.2 * square, 0.8 * square / (square - product), 1)
    y = share * y + (1 - share) * s
    product = s.mT @ y
    correction = moved[..., None] * (s * np.sqrt(product / square) - y).mT / product
    return np.where((square > 0) & (square < np.inf), root + correction, root)
