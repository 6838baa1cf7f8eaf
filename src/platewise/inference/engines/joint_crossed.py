"""The last resort for several factors: NUTS on theta and the standardised effects together."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from platewise.inference.job import Roles
from platewise.inference.policy import Effort
from platewise.inference.posterior import nuts
from platewise.inference.result import Result
from platewise.integrate.ep import effects
from platewise.integrate.ep.density import EPDensity
from platewise.model.hierarchy import GlobalDensity
from platewise.model.latent_gaussian import Globals, Observed

_SCATTER = 0.3


@jax.enable_x64()
def fit(rng: np.random.Generator, density: EPDensity, of_theta: Globals, roles: Roles) -> Result:
    """Return the posterior, which has no evidence."""
    propagation, start = density.propagation, of_theta.starts[0]
    model, pattern = propagation.model, propagation.pattern
    design = model.fixed, model.offset, propagation.columns, pattern.index
    parts = of_theta.traced(), Partial(model.row_likelihood), model.rows, design
    placed = Partial(_placed, *jax.device_put(parts))
    centre = np.r_[start, np.zeros(pattern.size)]

    def starts() -> list[np.ndarray]:
        return list(rng.normal(centre, _SCATTER, (nuts.CHAINS, len(centre))))

    posterior, latents = nuts.sample(
        rng,
        placed,
        starts,
        latent_size=pattern.size,
        max_iterations=2 * Effort.chain_iterations,
        executor=density.executor,
        roles=roles,
    )

    def factor_effects(_: int, count: int) -> list[np.ndarray]:
        loadings = density.theta(posterior.draws[:count])[1].loadings
        return effects.by_factor(pattern, effects.times(pattern, loadings, latents(count).T))

    return posterior._replace(factor_effects=factor_effects)


def _placed(
    prior: GlobalDensity, likelihood: Partial, rows: Observed, design: tuple, flat: Array
) -> tuple[Array, tuple]:
    (x, offset, columns, index), cut = design, prior.space.packing.size
    position, u = flat[:cut], flat[cut:]
    theta, log_prior = prior(position)
    eta = x @ theta.fixed + offset + jnp.sum(theta.loadings.T @ columns * u[index], axis=0)
    by_row = jax.vmap(likelihood, (0, 0, None))(rows, eta, theta.extras)
    value = log_prior + by_row.sum() - u @ u / 2
    return value, (position, u.astype(np.float32))
