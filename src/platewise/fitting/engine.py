"""A whole fit of a `Hierarchy`: choose the driver, and run it."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from platewise.errors import ModelError, require_whole_number
from platewise.fitting import by_bound, by_chains, by_em, by_sweeps, methods
from platewise.fitting.budget import Budget
from platewise.fitting.job import Job
from platewise.fitting.journal import Journal
from platewise.fitting.marginal import Progress, Vector
from platewise.fitting.peak import Effort
from platewise.fitting.programs import constrained
from platewise.fitting.result import Result
from platewise.fitting.sampling import Roles
from platewise.fitting.settings import one_blas_thread
from platewise.fitting.shards import Shards
from platewise.model.groups import Groups
from platewise.model.hierarchy import Hierarchy, densities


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
            return by_em.fit(rng, job, chosen)
        if chosen is not None:
            return by_bound.fit(rng, job, chosen)
        result = by_sweeps.fit(rng, job, other_starts) if job.suits_sweeps else None
        return result or by_chains.fit(rng, job)
