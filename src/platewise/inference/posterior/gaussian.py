"""The Laplace approximation of theta's posterior, where probes of the density confirm it."""

import math

import numpy as np

from platewise.inference.optimise.hessian import Curvature, from_precision
from platewise.inference.optimise.mode_search import Mode
from platewise.inference.policy import Policy, fresh, thinned
from platewise.inference.posterior import probes
from platewise.inference.result import NUM_DRAWS, Result
from platewise.integrate.marginal_density import Positions, Vector
from platewise.montecarlo import lattice, weights


def draws(rng: np.random.Generator, mean: Vector, curvature: Curvature) -> Positions:
    """Draw from a Gaussian, with its mean and covariance exact."""
    return mean + lattice.normal_points(rng, NUM_DRAWS, len(mean)) @ curvature.root.T


def confirmed(rng: np.random.Generator, mode: Mode) -> Result | None:
    """Accept the Gaussian, shifted to the true mean, if probes find little else wrong."""
    density, found = thinned(mode.subsample or mode.density).during("Probing the Gaussian"), None
    curvature = from_precision(np.linalg.inv(mode.curvature.covariance))
    limits = Policy(density).probe_limits
    for limit in limits:
        more = probes.probe(rng, fresh(rng, density), mode.position, curvature)
        found = more if found is None else found.extend(more)
        if found.spread <= limit and np.abs(found.shift).max() <= 1:
            break
        if found.spread > 1.5 * limits[-1] or limit == limits[-1]:
            return None
    assert found is not None
    if not probes.has_gaussian_tails(fresh(rng, density), mode.position, curvature):
        return None
    return Result(
        draws=draws(rng, mode.position + curvature.root @ found.shift, curvature),
        value=mode.value + curvature.log_volume + weights.log_mean_exp(found.log_weights),
        error=math.hypot(mode.error, found.log_weights.std() / math.sqrt(len(found.log_weights))),
        tier="gaussian",
        diagnostics={"probe_residual": found.spread},
        problems=[],
    )
