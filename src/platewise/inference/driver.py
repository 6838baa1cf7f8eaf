"""A whole fit of a `Hierarchy`: choose the driver, and run it."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from platewise.errors import ModelError, require_whole_number
from platewise.inference import grouped_fit, methods
from platewise.inference.budget import Budget
from platewise.inference.job import Job
from platewise.inference.optimise.mode_search import Effort
from platewise.inference.posterior import joint_grouped
from platewise.inference.posterior.sampling import Roles
from platewise.inference.result import Result
from platewise.inference.stochastic import bound_fit, mcmc_em
from platewise.integrate.grouped.marginal import Vector
from platewise.integrate.programs import constrained
from platewise.model.groups import Groups
from platewise.model.hierarchy import Hierarchy, densities
from platewise.model.shards import Shards
from platewise.runtime.journal import Journal
from platewise.runtime.progress import Progress
from platewise.runtime.settings import one_blas_thread


def run(
    model: Hierarchy,
    data: Groups | Shards,
    *,
    ml: bool = False,
    method: methods.AnyMethod | str | None = None,
    batch_size: int | None = None,
    budget: Budget | None = None,
    seed: int = 0,
    progress: Progress | None = None,
    effort: Effort | None = None,
    other_starts: Sequence[Vector] = (),
    log_concave: bool = False,
    journal: Journal | None = None,
    roles: Roles | None = None,
) -> Result:
    """Fit a model. Most options are those of `platewise.fit`.

    The default fit also searches from `other_starts`, and keeps the greatest peak. A front end
    that knows every z's posterior to be `log_concave` saves the search for other modes.
    """
    require_whole_number("seed", seed, least=0)
    chosen, rng = methods.checked(method, batch_size, ml=ml), np.random.default_rng(seed)
    budget = budget or Budget()
    if budget.is_given and not isinstance(chosen, methods.MCMCEM):
        raise ModelError("epochs, minutes and learning_rate need MCMCEM, or a DeepLatent model.")
    with jax.enable_x64(), one_blas_thread():
        options = batch_size, progress, effort or Effort(), log_concave, budget, journal
        own = densities(model, ml=ml)
        roles = roles or Roles(reported=functools.partial(constrained, own.global_density.space))
        job = Job(own, data, *options, roles)
        if isinstance(chosen, methods.MCMCEM):
            return mcmc_em.fit(rng, job, chosen)
        if chosen is not None:
            return bound_fit.fit(rng, job, chosen)
        result = grouped_fit.fit(rng, job, other_starts) if job.suits_sweeps else None
        return result or joint_grouped.fit(rng, job)
