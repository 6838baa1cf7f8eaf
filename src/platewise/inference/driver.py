"""A whole fit: find the modes of theta, refine the integral there, sample, and judge.

Two things can go wrong that another attempt may cure, and a `FitStatus` names each. If the latents
cannot be integrated out, chains sample them with theta. If single precision seems to have spoiled
the fit, it is done again in double.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy import jax

from platewise.errors import ModelError, require_whole_number
from platewise.inference import methods
from platewise.inference.budget import Budget
from platewise.inference.engines.contract import Engine
from platewise.inference.engines.grouped import GroupedEngine
from platewise.inference.job import Job, Roles
from platewise.inference.optimise import multistart
from platewise.inference.optimise.mode_search import Mode
from platewise.inference.policy import Effort
from platewise.inference.posterior import tiers
from platewise.inference.result import FitStatus, Result
from platewise.inference.verdict import Problem
from platewise.integrate.marginal_density import Vector
from platewise.model.latent_gaussian import Globals, LatentGaussian
from platewise.runtime.executor import Executor
from platewise.runtime.settings import keep_freed_memory, one_blas_thread
lazy from platewise.inference.engines.crossed import CrossedEngine
lazy from platewise.inference.stochastic import bound_fit, mcmc_em
lazy from platewise.integrate.programs import constrained
lazy from platewise.model.groups import Groups
lazy from platewise.model.hierarchy import Hierarchy, densities
lazy from platewise.model.shards import Shards


class InDouble(NamedTuple):
    """How to build again, in double precision, a model whose data are in single.

    That is needed if a search does not converge or, where single precision was only guessed to be
    safe, `after_any_problem`.
    """

    build: "Callable[[], tuple[Hierarchy | Globals, Groups | Shards | LatentGaussian]]"
    after_any_problem: bool = False

    def is_needed(self, result: Result) -> bool:
        if self.after_any_problem:
            return bool(result.problems)
        return result.status is FitStatus.NOT_CONVERGED


@one_blas_thread()
def run(
    model: Hierarchy | Globals,
    data: Groups | Shards | LatentGaussian,
    *,
    ml: bool = False,
    method: methods.AnyMethod | str | None = None,
    batch_size: int | None = None,
    budget: Budget | None = None,
    seed: int = 0,
    executor: Executor = Executor(),  # noqa: B008
    effort: Effort | None = None,
    roles: Roles | None = None,
    other_starts: Sequence[Vector] = (),
    log_concave: bool = False,
    restricted: bool = False,
    in_double: InDouble | None = None,
    as_hierarchy: Callable[[bool], tuple[Hierarchy, Groups | Shards]] | None = None,
) -> Result:
    """Fit a `Hierarchy` to its groups, or `Globals` to rows that are `LatentGaussian`.

    Most options are those of `platewise.fit`. The default fit also searches from `other_starts`.
    A front end that knows every z's posterior to be `log_concave` saves the search for other
    modes. `LatentGaussian` rows take no method, and only they can have a `restricted` likelihood.
    With independent groups they come with `as_hierarchy`, which builds the same model for JAX, in
    single precision or not.
    """
    keep_freed_memory()
    require_whole_number("seed", seed, least=0)
    chosen, budget = methods.checked(method, batch_size, ml=ml), budget or Budget()
    if budget.is_given and not isinstance(chosen, methods.MCMCEM):
        raise ModelError("epochs, minutes and learning_rate need MCMCEM, or a DeepLatent model.")

    def job(model: Hierarchy, data: Groups | Shards) -> Job:
        with jax.enable_x64():
            compiled = densities(model, ml=ml)
        reported = functools.partial(constrained, compiled.global_density.space)
        return Job(
            model=compiled,
            source=data,
            batch_size=batch_size,
            executor=executor,
            effort=effort or Effort(),
            log_concave=log_concave,
            budget=budget,
            roles=roles or Roles(reported=reported),
        )

    def of_formula(rng: np.random.Generator, model: Globals, rows: LatentGaussian) -> Result:
        known = roles or Roles()
        if as_hierarchy is None:
            engine = CrossedEngine(rows, model, known, executor, restricted=restricted)
        else:
            build = functools.partial(as_hierarchy, rows.allows_single)
            traced = functools.cache(lambda: job(*build()))
            engine = GroupedEngine.of_formula(
                rows, model, executor, traced, log_concave=log_concave
            )
        return _default_fit(rng, engine, known, ml=ml)

    def of_hierarchy(rng: np.random.Generator, job: Job) -> Result:
        if isinstance(chosen, methods.MCMCEM):
            return mcmc_em.fit(rng, job, chosen)
        if chosen is not None:
            return bound_fit.fit(rng, job, chosen)
        result = _default_fit(rng, GroupedEngine.of(rng, job, other_starts), job.roles, ml=ml)
        return result._replace(model=job.model)

    def fit(model: Any, data: Any) -> Result:
        rng = np.random.default_rng(seed)
        if isinstance(model, Globals):
            return of_formula(rng, model, data)
        with jax.enable_x64():
            return of_hierarchy(rng, job(model, data))

    result = fit(model, data)
    if in_double and chosen is None and in_double.is_needed(result):
        return fit(*in_double.build())
    return result


def _default_fit(rng: np.random.Generator, engine: Engine, roles: Roles, *, ml: bool) -> Result:
    """Return the result at the mode of most evidence, unreliable if another holds much mass."""
    modes, best = engine.find_modes(rng), None
    if isinstance(modes, FitStatus):
        return _jointly(rng, engine)
    for mode in multistart.distinct(modes, ml=ml):
        result = _around(rng, engine, mode, roles, ml=ml)
        if isinstance(result, FitStatus):
            return _jointly(rng, engine)
        best, other = sorted([best or result, result], key=lambda each: -each.value)
        if _is_second_mode(other, best):
            cause = "The posterior has two separate peaks, and this is only the larger."
            step = "Centre any predictors that have group slopes, or use priors that rule one out."
            return best._replace(problems=[*best.problems, Problem("unreliable", cause, step)])
    assert best is not None
    return best


def _jointly(rng: np.random.Generator, engine: Engine) -> Result:
    with jax.enable_x64():
        return engine.sample_jointly(rng)


def _around(
    rng: np.random.Generator, engine: Engine, mode: Mode, roles: Roles, *, ml: bool
) -> Result | FitStatus:
    refined = engine.refine(rng, mode)
    if isinstance(refined, FitStatus):
        return refined
    mode, checks = refined
    posterior = tiers.maximum(rng, mode) if ml else tiers.sample(rng, mode, engine.effort, roles)
    return engine.judge(mode, checks, posterior._replace(measured_curvature=mode.curvature))


def _is_second_mode(other: Result, best: Result) -> bool:
    if other is best:
        return False
    is_apart = np.any(np.abs(other.centre - best.centre) > best.draws.std(axis=0) / 2)
    # Only an evidence that passed its checks can show that a mode holds little.
    return bool(is_apart and (other.problems or other.value > best.value - multistart.NEGLIGIBLE))
