"""The Laplace approximation of each group's z at each theta. It learns nothing."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from platewise.inference.stochastic.proposals.gaussian import Context, Gaussian
from platewise.integrate.grouped.traced.model import differentiable_laplace
from platewise.model.groups import Groups
from platewise.model.layout import copies


class AtMode(NamedTuple):
    per_group = False

    def given(self, context: Context) -> Gaussian:
        batch = context.batch
        theta, start = copies((context.theta, context.start), len(batch.length))
        by_lane = differentiable_laplace(context.density, batch.as_chunk(), theta, start)
        mean, root = (jnp.take(each, batch.first_lane, -1, mode="clip") for each in by_lane)
        return Gaussian(mean, root)

    def moved(self, change: AtMode, burn_in_weight: Array) -> AtMode:
        return self


def initial(rng: np.random.Generator, data: Groups, start: np.ndarray, num_globals: int) -> AtMode:
    return AtMode()
