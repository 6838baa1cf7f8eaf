"""Limits from the profile likelihood.

They are the least and the greatest value of a quantity among the theta whose log-likelihood is
within a given fall of its maximum (Neale and Miller, 1997).
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from scipy import optimize

from platewise.inference.optimise.hessian import Curvature
from platewise.integrate.marginal_density import MarginalDensity, Vector
from platewise.runtime.settings import one_blas_thread

# In standard errors. A limit that lies further out is taken to be infinite.
_FURTHEST = 100.0

Quantity = Callable[[Vector], tuple[float, Vector]]
"""Gives a smooth function of theta that is not negative, and its gradient."""


@one_blas_thread()
def limits(
    density: MarginalDensity,
    maximum: Vector,
    curvature: Curvature,
    quantity: Quantity,
    reach: float,
) -> list[float]:
    """Return the limits that would be `reach` standard errors away under a parabola, or NaN."""
    density = density.during("Profiling").with_particles(4 * density.num_particles)
    root = curvature.root

    @functools.cache
    def log_likelihood(x: tuple[float, ...]) -> tuple[float, Vector]:
        sweep = density.sweep(maximum + root @ x)
        return max(sweep.value, -1e12), sweep.gradient @ root

    floor = log_likelihood((0.0,) * len(root))[0] - reach**2 / 2
    within = {
        "fun": lambda x: log_likelihood(tuple(x))[0] - floor,
        "jac": lambda x: log_likelihood(tuple(x))[1],
    }
    direction = quantity(maximum)[1] @ root
    direction *= reach / np.linalg.norm(direction)
    unit = quantity(maximum + root @ direction)[0] - quantity(maximum)[0]

    def limit(sign: int) -> float:
        def objective(x: Vector) -> tuple[float, Vector]:
            value, gradient = quantity(maximum + root @ x)
            return -sign * value / unit, -sign * gradient @ root / unit

        found = optimize.minimize(
            objective,
            sign * direction / 2,
            method="SLSQP",
            jac=True,
            bounds=[(-_FURTHEST, _FURTHEST)] * len(root),
            constraints={"type": "ineq", **within},
            tol=1e-7 if density.dtype == float else 1e-4,
        )
        value = quantity(maximum + root @ found.x)[0]
        if np.abs(found.x).max() > 0.99 * _FURTHEST:
            return math.inf if sign > 0 else 0.0
        slack = within["fun"](found.x)
        if sign < 0 and slack > 0.01 and value < 1e-3 * unit:
            return 0.0
        return value if abs(slack) < 0.01 else math.nan

    return [limit(-1), limit(1)]
