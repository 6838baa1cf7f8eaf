"""Compare a method's answer with the marginal density, which the default fit's sweeps give."""

import dataclasses
from typing import NamedTuple

import numpy as np

from platewise.inference.job import Job
from platewise.inference.optimise import bfgs, hessian, mode_search, proposal_adaptation
from platewise.inference.optimise.hessian import Curvature
from platewise.inference.policy import first_count, fresh
from platewise.inference.posterior import probes
from platewise.inference.verdict import Problem, graded
from platewise.integrate.grouped.marginal import Marginal, Replicated, Vector

LEAVE_OUT = "Leave out the method to get the corrected fit."


class Judgement(NamedTuple):
    """What the sweeps found.

    Attributes:
        density: The marginal density, with enough particles.
        shape: The method's Gaussian or, for a maximum, the true curvature.
        height: The log density at the answer.
        of_theta: The checks that the answer failed.
        of_z: Those that the sweeps' own particles failed.
    """

    density: Marginal
    shape: Curvature
    height: Replicated
    of_theta: list[Problem]
    of_z: list[Problem]


def marginal(rng: np.random.Generator, job: Job) -> Marginal:
    """Return the marginal density, and refuse a model for which it is not finite at the start."""
    target = Marginal.of(job.model, job.data, job.executor)
    start = job.model.global_start
    bfgs.first_sweep(fresh(rng, target.during("Checking the start"), 1), start)
    return target


def judge(
    rng: np.random.Generator,
    job: Job,
    target: Marginal,
    centre: Vector,
    shape: Curvature,
    more: str,
) -> Judgement:
    """Check a Gaussian, or a maximum. `more` tells the user how to make the method work harder."""
    target, count, local = target.during("Checking the answer"), first_count(target), []
    if not job.log_concave:
        target, local = proposal_adaptation.adapt(rng, target, centre)
    target = fresh(rng, target, 4 * count)
    here = target.sweep(centre)
    if here.value == -np.inf:
        problem = Problem("unreliable", "The density cannot be computed at the answer.", LEAVE_OUT)
        return Judgement(target, shape, Replicated(-np.inf, np.inf, 0, 0), [], [problem])
    target.warm_start(here)
    modest = dataclasses.replace(job.effort, particles=min(job.effort.particles, 16 * count))
    height, poor = mode_search.log_density_at(
        rng, target.with_particles(count), centre, modest, slack=4
    )
    if job.ml:
        shape = hessian.measure(target, centre, shape)
        bias = shape.distance(here.gradient)
        problems = probes.check_standard_errors(target, centre, height.value, shape)
    else:
        few = fresh(rng, target, count)
        found = probes.probe(rng, few, centre, shape)
        bias = float(np.abs(here.gradient @ shape.root + found.shift).max())
        cause = "The posterior of the global parameters is not the Gaussian that was fitted."
        problems = graded(found.spread, 0.25, 1, cause, LEAVE_OUT)
        ratio = probes.width_ratio(few, centre, shape, found)
        cause = f"In one direction, the fitted sd is {ratio:.2g} times the true one."
        problems += graded(max(ratio, 1 / ratio), 1.2, 2, cause, LEAVE_OUT)
    cause = f"The method's optimum is at least {bias:.2g} sd from the true answer."
    step = f"{more}, or leave out the method to get the corrected fit."
    problems += graded(bias, 0.25, 0.5, cause, step)
    return Judgement(target, shape, height, problems, local + poor)
