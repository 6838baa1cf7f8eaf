"""A whole fit of a `Hierarchy`: choose the driver, and run it."""

from collections.abc import Sequence

import jax
import numpy as np

from platewise.errors import require_whole_number
from platewise.fitting import by_bound, by_chains, by_sweeps, methods
from platewise.fitting.job import Job
from platewise.fitting.marginal import Progress, Vector
from platewise.fitting.peak import Effort
from platewise.fitting.result import Result
from platewise.model.groups import Groups
from platewise.model.hierarchy import Hierarchy, densities


def run(
    model: Hierarchy,
    data: Groups,
    *,
    ml: bool = False,
    method: methods.Method | str | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    progress: Progress | None = None,
    effort: Effort | None = None,
    other_starts: Sequence[Vector] = (),
    log_concave: bool = False,
) -> Result:
    """Fit a model. Most options are those of `platewise.fit`.

    The default fit also searches from `other_starts`, and keeps the greatest peak. A front end
    that knows every z's posterior to be `log_concave` saves the search for other modes.
    """
    require_whole_number("seed", seed, least=0)
    chosen, rng = methods.checked(method, batch_size, ml=ml), np.random.default_rng(seed)
    with jax.enable_x64():
        options = batch_size, progress, effort or Effort(), log_concave
        job = Job(densities(model, ml=ml), data, *options)
        if chosen is not None:
            return by_bound.fit(rng, job, chosen)
        result = by_sweeps.fit(rng, job, other_starts) if job.suits_sweeps else None
        return result or by_chains.fit(rng, job)
