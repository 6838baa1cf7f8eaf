"""The last resort for several factors: NUTS on theta and the standardised effects together."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from platewise.inference.optimise.mode_search import Effort
from platewise.inference.posterior import nuts
from platewise.inference.posterior.sampling import Roles
from platewise.inference.result import Result
from platewise.integrate.ep import effects, rows
from platewise.integrate.ep.density import Density
from platewise.model.crossed import Globals

# Beyond this many rows, the chains would take many minutes.
MAX_ROWS = 20_000
_SCATTER = 0.3


def fit(rng: np.random.Generator, target: Density, of_theta: Globals, roles: Roles) -> Result:
    """Return the posterior, which has no evidence."""
    propagation, start = target.propagation, of_theta.starts[0]
    model, pattern = propagation.model, propagation.pattern
    design = model.fixed, model.offset, propagation.columns, pattern.index
    likelihood = Partial(rows.of_every_row, Partial(model.row_likelihood), model.rows)
    placed = Partial(_placed, *jax.device_put((of_theta.density, likelihood, design)))
    centre = np.r_[start, np.zeros(pattern.size)]

    def starts() -> list[np.ndarray]:
        return list(rng.normal(centre, _SCATTER, (nuts.CHAINS, len(centre))))

    most = 2 * Effort().chain_iterations
    run = nuts.sample(rng, placed, starts, pattern.size, most, target.progress, roles)

    def factor_effects(_: int, count: int) -> list[np.ndarray]:
        loadings = np.array([target.theta(position)[1].loadings for position in run.draws[:count]])
        return effects.by_factor(
            pattern, effects.times(pattern, loadings, run.z[run.order[:count]].T)
        )

    outcome = "log_evidence", math.nan, math.nan, "joint", run.diagnostics, run.problems
    centre_and_shape = run.draws.mean(axis=0), run.shape
    return Result(None, *centre_and_shape, run.draws, None, *outcome, factor_effects=factor_effects)


def _placed(density: Any, likelihood: Any, design: tuple, flat: Array) -> tuple[Array, tuple]:
    (x, offset, columns, index), cut = design, density.space.packing.size
    position, u = flat[:cut], flat[cut:]
    theta, log_prior = density(position)
    eta = x @ theta.fixed + offset + jnp.sum(theta.loadings.T @ columns * u[index], axis=0)
    value = log_prior + likelihood(eta, theta.extras).sum() - u @ u / 2
    return value, (position, u.astype(np.float32))
