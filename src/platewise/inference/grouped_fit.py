"""The default fit: integrate every z out, find the peak, and correct the Gaussian around it."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from platewise.inference.job import Job
from platewise.inference.methods import LocalIW
from platewise.inference.optimise import mode_search, multistart, proposal_adaptation
from platewise.inference.optimise.mode_search import Effort, Mode
from platewise.inference.posterior import tiers
from platewise.inference.result import Result, Sweeps
from platewise.inference.stochastic import bound_fit
from platewise.inference.verdict import Problem
from platewise.integrate.grouped import latents
from platewise.integrate.grouped.marginal import Marginal, Vector
from platewise.model.shards import Shards

# A peak this many nats below another holds under 1% of the posterior.
_NEGLIGIBLE = 5.0
_MAX_ADAPTATIONS = 3
_PILOT_GROUPS, _PILOT_SHARE = 10_000, 0.02
_TRIAL_PARTICLES = 1024


class _Candidate(NamedTuple):
    """A peak, the density with the proposal that suits it, and the checks that this failed."""

    target: Marginal
    top: Mode
    problems: list[Problem]


def fit(rng: np.random.Generator, job: Job, other_starts: Sequence[Vector]) -> Result | None:
    """Return the fit, or None if importance weighting fails where chains might not."""
    num_groups, start = Shards.of(job.source).num_groups, job.model.global_start
    size = max(_PILOT_GROUPS, round(_PILOT_SHARE * num_groups))
    pilot = (rng, size) if num_groups >= 3 * size else None
    target = Marginal.of(job.model, job.source, job.progress, pilot)
    target = dataclasses.replace(target, journal=job.journal)
    if job.batch_size is not None:
        start = bound_fit.trained(rng, job, LocalIW(4, proposal="laplace", steps=400))[0].q.mean
    cold = dataclasses.replace(target, modes=dict(target.modes))
    if job.log_concave:
        first = _Candidate(target, _peak(rng, target, start, job.effort), [])
    elif (first := _adapted(rng, target, start, job.effort, chains=job.may_use_chains)) is None:
        return None
    found = [
        first,
        *(first._replace(top=_peak(rng, first.target, x, job.effort)) for x in other_starts),
    ]
    if not job.log_concave:
        for own, start in multistart.starts(rng, cold, target, first.top, ml=job.ml):
            found += filter(None, [_adapted(rng, own, start, job.effort, chains=False)])
    by_top = {id(each.top): each for each in found}
    tops = contenders([each.top for each in found], ml=job.ml)
    return greatest(_finish(rng, job, *by_top[id(top)]) for top in tops)


def _peak(rng: np.random.Generator, target: Marginal, start: Vector, effort: Effort) -> Mode:
    return mode_search.find_mode(rng, target, target.pilot(), start, effort)


def _adapted(
    rng: np.random.Generator, plain: Marginal, start: Vector, effort: Effort, *, chains: bool
) -> _Candidate | None:
    """Alternate between the peak and the proposal that suits it, at first with little effort.

    If there are `chains` to turn to, give up where the weights are poor.
    """
    modest = dataclasses.replace(effort, particles=2 * mode_search.first_count(plain), steps=100)
    target, top, problems = plain, _peak(rng, plain, start, modest), []
    for _ in range(_MAX_ADAPTATIONS):
        target, problems = proposal_adaptation.adapt(rng, plain, top.position)
        if target is plain:
            break
        before, top = top, _peak(rng, target, top.position, modest)
        if np.abs((top.position - before.position) / top.curvature.sd).max() < 1:
            break
    # Chains would keep to the mode that they started in.
    if chains and effort.chain_iterations and target.programs is plain.programs:
        trial = dataclasses.replace(effort, particles=_TRIAL_PARTICLES)
        if mode_search.measure(rng, target, top.position, top.particles.number, trial, slack=4)[1]:
            return None
    top = _peak(rng, target, top.position, effort) if top.problems else top
    return _Candidate(target, top, problems)


def contenders(tops: list[Mode], *, ml: bool) -> list[Mode]:
    """Keep the highest peak or, for a posterior, the distinct ones that may hold any mass."""
    if ml:
        return [max(tops, key=lambda top: top.last.value)]
    masses = [top.last.value + np.linalg.slogdet(top.curvature.root)[1] for top in tops]
    kept: list[Mode] = []
    for index in np.argsort(masses)[::-1]:
        top = tops[index]
        gaps = [np.abs(top.position - other.position) / other.curvature.sd for other in kept]
        if masses[index] > max(masses) - 2 * _NEGLIGIBLE and all(gap.max() > 1 for gap in gaps):
            kept.append(top)
    return kept


def greatest(results: Iterable[Result]) -> Result:
    """Return the posterior of most evidence, which cannot be trusted if it misses a rival.

    Once one has, the remaining results are not worked out.
    """
    best = next(results := iter(results))
    for result in results:
        best, other = sorted([best, result], key=lambda each: -each.value)
        apart = np.abs(other.centre - best.centre) > best.draws.std(axis=0) / 2
        # Only an evidence that passed its checks can show that a peak holds little.
        if apart.any() and (other.problems or other.value > best.value - _NEGLIGIBLE):
            cause = "The posterior has two separate peaks, and this is only the larger."
            step = "Centre any predictors that have group slopes, or use priors that rule one out."
            return best._replace(problems=[*best.problems, Problem("unreliable", cause, step)])
    return best


def _finish(
    rng: np.random.Generator, job: Job, target: Marginal, top: Mode, earlier: list[Problem]
) -> Result:
    target.settle(top.last)
    height, problems = mode_search.measure(
        rng, target, top.position, top.particles.number, job.effort
    )
    found = tiers.conclude(rng, target, top, height, job.effort, job.roles, ml=job.ml)
    draws, particles = found.draws, found.particles
    local = {"particles": particles.number, "worst_group_effective_size": height.effective_size}
    return Result(
        job.model,
        top.position if job.ml else draws.mean(axis=0),
        top.curvature,
        draws,
        functools.partial(latents.resampled, target, draws, particles.number),
        "log_likelihood" if job.ml else "log_evidence",
        found.value,
        found.error,
        found.tier,
        diagnostics=local | found.diagnostics,
        problems=earlier + problems + found.problems,
        sweeps=Sweeps(target, particles),
        settled=not top.problems and height.effective_size > 0,
    )
