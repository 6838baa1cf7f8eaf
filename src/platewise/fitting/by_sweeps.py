"""The default fit: integrate every z out, find the peak, and correct the Gaussian around it."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from platewise.fitting import by_bound, correction, latents, peak, scouting
from platewise.fitting.job import Job
from platewise.fitting.marginal import Marginal, Vector
from platewise.fitting.methods import LocalIW
from platewise.fitting.peak import PILOT_GROUPS, Effort, Peak
from platewise.fitting.result import Result, Sweeps
from platewise.fitting.verdict import Problem

# A peak this many nats below another holds under 1% of the posterior.
_NEGLIGIBLE = 5.0
_MOST_ADAPTATIONS = 3
_TRIAL_PARTICLES = 1024


def fit(rng: np.random.Generator, job: Job, other_starts: Sequence[Vector]) -> Result | None:
    """Return the fit, or None if importance weighting fails where chains might not."""
    num_groups, batches, start = len(job.data.sizes), None, job.model.global_start
    if num_groups >= 3 * PILOT_GROUPS:
        batches = np.split(rng.permutation(num_groups), [PILOT_GROUPS])
    target = Marginal.of(job.model, job.data, batches, job.progress)
    if job.batch_size is not None:
        start = by_bound.trained(rng, job, LocalIW(4, proposal="laplace", steps=400))[0].q.mean
    if job.log_concave:
        tops, problems = [_peak(rng, target, start, job.effort)], []
    elif adapted := _adapted(rng, job, target, start):
        target, tops, problems = adapted
    else:
        return None
    tops += [_peak(rng, target, each, job.effort) for each in other_starts]
    best = greatest([_finish(rng, job, target, top) for top in contenders(tops, ml=job.ml)])
    return best._replace(problems=problems + best.problems)


def _peak(rng: np.random.Generator, target: Marginal, start: Vector, effort: Effort) -> Peak:
    pilot = target
    if len(target.batches) > 1:
        sample = target.on(target.batches[0], 1.0)
        shares = target.num_rows / sample.num_rows, len(target.groups) / PILOT_GROUPS
        pilot = target.on(sample.parts, math.sqrt(math.prod(shares)))
    return peak.find_peak(rng, target, pilot, start, effort)


def _adapted(
    rng: np.random.Generator, job: Job, plain: Marginal, start: Vector
) -> tuple[Marginal, list[Peak], list[Problem]] | None:
    """Alternate between the peak and the proposal that suits it, at first with little effort."""
    modest = dataclasses.replace(job.effort, particles=2 * peak.first_count(plain), steps=100)
    target, top, problems = plain, _peak(rng, plain, start, modest), []
    for _ in range(_MOST_ADAPTATIONS):
        target, problems = scouting.adapt(rng, plain, top.position)
        if target is plain:
            break
        before, top = top, _peak(rng, target, top.position, modest)
        if np.abs((top.position - before.position) / top.curvature.sd).max() < 1:
            break
    # Chains would keep to the mode that they started in.
    if not job.ml and job.effort.chain_iterations and target.programs is plain.programs:
        trial = dataclasses.replace(job.effort, particles=_TRIAL_PARTICLES)
        if peak.measure(rng, target, top.position, top.particles.number, trial, slack=4)[1]:
            return None
    return target, [_peak(rng, target, top.position, job.effort) if top.problems else top], problems


def contenders(tops: list[Peak], *, ml: bool) -> list[Peak]:
    """Keep the highest peak or, for a posterior, the distinct ones that may hold any mass."""
    if ml:
        return [max(tops, key=lambda top: top.last.value)]
    masses = [top.last.value + np.linalg.slogdet(top.curvature.root)[1] for top in tops]
    kept: list[Peak] = []
    for index in np.argsort(masses)[::-1]:
        top = tops[index]
        gaps = [np.abs(top.position - other.position) / other.curvature.sd for other in kept]
        if masses[index] > max(masses) - 2 * _NEGLIGIBLE and all(gap.max() > 1 for gap in gaps):
            kept.append(top)
    return kept


def greatest(results: list[Result]) -> Result:
    """Return the posterior of most evidence, which cannot be trusted if it misses a rival."""
    best, *others = sorted(results, key=lambda result: -result.value)
    for other in others:
        apart = np.abs(other.centre - best.centre) > best.draws.std(axis=0) / 2
        if apart.any() and other.value > best.value - _NEGLIGIBLE:
            cause = "The posterior has two separate peaks, and this is only the larger."
            step = "Centre the predictors that have group slopes, or simplify the model."
            return best._replace(problems=[*best.problems, Problem("unreliable", cause, step)])
    return best


def _finish(rng: np.random.Generator, job: Job, target: Marginal, top: Peak) -> Result:
    target.settle(top.last)
    height, problems = peak.measure(rng, target, top.position, top.particles.number, job.effort)
    found = correction.conclude(rng, target, top, height, job.effort, ml=job.ml)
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
        problems=problems + found.problems,
        sweeps=Sweeps(target, particles),
        settled=not top.problems and height.effective_size > 0,
    )
