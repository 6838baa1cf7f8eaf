"""Limits from the profile likelihood.

They are the least and the greatest value of a quantity among the theta whose log-likelihood is
within a given fall of its maximum (Neale and Miller, 1997).
"""

import functools
import math
from collections.abc import Callable

import jax
import numpy as np
from scipy import optimize

from platewise.inference.result import Result
from platewise.integrate.grouped.marginal import Vector
from platewise.runtime.settings import one_blas_thread

# In standard errors. A limit that lies further out is taken to be infinite.
_FURTHEST = 100.0

Quantity = Callable[[Vector], tuple[float, Vector]]
"""Gives a smooth function of theta that is not negative, and its gradient."""


@jax.enable_x64()
@one_blas_thread()
def limits(result: Result, quantity: Quantity, reach: float) -> list[float]:
    """Return the limits that would be `reach` standard errors away under a parabola, or NaN."""
    assert result.sweeps is not None
    (target, particles), root = result.sweeps, result.shape.root
    target, particles = target.during("Profiling"), particles._replace(number=4 * particles.number)

    @functools.cache
    def height(x: tuple[float, ...]) -> tuple[float, Vector]:
        sweep = target.sweep(result.centre + root @ x, particles)
        return max(sweep.value, -1e12), sweep.gradient @ root

    floor = height((0.0,) * len(root))[0] - reach**2 / 2
    within = {"fun": lambda x: height(tuple(x))[0] - floor, "jac": lambda x: height(tuple(x))[1]}
    direction = quantity(result.centre)[1] @ root
    direction *= reach / np.linalg.norm(direction)
    unit = quantity(result.centre + root @ direction)[0] - quantity(result.centre)[0]

    def limit(sign: int) -> float:
        def objective(x: Vector) -> tuple[float, Vector]:
            value, gradient = quantity(result.centre + root @ x)
            return -sign * value / unit, -sign * gradient @ root / unit

        found = optimize.minimize(
            objective,
            sign * direction / 2,
            method="SLSQP",
            jac=True,
            bounds=[(-_FURTHEST, _FURTHEST)] * len(root),
            constraints={"type": "ineq", **within},
            tol=1e-7 if target.dtype == float else 1e-4,
        )
        value = quantity(result.centre + root @ found.x)[0]
        if np.abs(found.x).max() > 0.99 * _FURTHEST:
            return math.inf if sign > 0 else 0.0
        slack = within["fun"](found.x)
        if sign < 0 and slack > 0.01 and value < 1e-3 * unit:
            return 0.0
        return value if abs(slack) < 0.01 else math.nan

    return [limit(-1), limit(1)]
