"""Compare a method's answer with the marginal density, which the default fit's sweeps give."""

import dataclasses
from typing import NamedTuple

import numpy as np

from platewise.inference.job import Job
from platewise.inference.optimise import bfgs, mode_search, proposal_adaptation
from platewise.inference.optimise.bfgs import Curvature
from platewise.inference.optimise.mode_search import Value
from platewise.inference.posterior import probes
from platewise.inference.result import Sweeps
from platewise.inference.verdict import Problem, graded
from platewise.integrate.grouped.marginal import Marginal, Vector

LEAVE_OUT = "Leave out the method to get the corrected fit."


class Judgement(NamedTuple):
    """What the sweeps found.

    Attributes:
        sweeps: The marginal density, with enough particles.
        shape: The method's Gaussian or, for a maximum, the true curvature.
        height: The log density at the answer.
        of_theta: The checks that the answer failed.
        of_z: Those that the sweeps' own particles failed.
    """

    sweeps: Sweeps
    shape: Curvature
    height: Value
    of_theta: list[Problem]
    of_z: list[Problem]


def marginal(rng: np.random.Generator, job: Job) -> Marginal:
    """Return the marginal density, and refuse a model for which it is not finite at the start."""
    target = Marginal.of(job.model, job.data, job.progress)
    start = job.model.global_start
    bfgs.first_sweep(target.during("Checking the start"), start, mode_search.fresh(rng, 1))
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
    target, count, local = target.during("Checking the answer"), mode_search.first_count(target), []
    if not job.log_concave:
        target, local = proposal_adaptation.adapt(rng, target, centre)
    particles = mode_search.fresh(rng, 4 * count)
    here, sweeps = target.sweep(centre, particles), Sweeps(target, particles)
    if here.value == -np.inf:
        problem = Problem("unreliable", "The density cannot be computed at the answer.", LEAVE_OUT)
        return Judgement(sweeps, shape, Value(-np.inf, np.inf, 0), [], [problem])
    target.settle(here)
    modest = dataclasses.replace(job.effort, particles=min(job.effort.particles, 16 * count))
    height, poor = mode_search.measure(rng, target, centre, count, modest, slack=4)
    if job.ml:
        shape = bfgs.curvature(target, centre, particles, shape)
        bias = shape.distance(here.gradient)
        problems = probes.check_standard_errors(target, centre, height.value, shape, particles)
    else:
        few = mode_search.fresh(rng, count)
        found = probes.probe(rng, target, centre, shape, few)
        bias = float(np.abs(here.gradient @ shape.root + found.shift).max())
        cause = "The posterior of the global parameters is not the Gaussian that was fitted."
        problems = graded(found.spread, 0.25, 1, cause, LEAVE_OUT)
        ratio = probes.width_ratio(target, centre, shape, few, found)
        cause = f"In one direction, the fitted sd is {ratio:.2g} times the true one."
        problems += graded(max(ratio, 1 / ratio), 1.2, 2, cause, LEAVE_OUT)
    cause = f"The method's optimum is at least {bias:.2g} sd from the true answer."
    step = f"{more}, or leave out the method to get the corrected fit."
    problems += graded(bias, 0.25, 0.5, cause, step)
    return Judgement(sweeps, shape, height, problems, local + poor)
