"""Compare a method's answer with the marginal density, which the default fit's sweeps give."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from platewise.inference.job import Job
from platewise.inference.optimise import bfgs, hessian, mode_search, proposal_adaptation
from platewise.inference.optimise.hessian import Curvature
from platewise.inference.policy import first_count, fresh
from platewise.inference.posterior import probes
from platewise.inference.verdict import Problem, graded
from platewise.integrate.grouped.marginal import Marginal, Replicated
from platewise.integrate.marginal_density import Vector

LEAVE_OUT = "Leave out the method to get the corrected fit."


class Diagnostics(NamedTuple):
    """What the sweeps found.

    Attributes:
        density: The marginal density, with enough particles.
        curvature: The method's Gaussian or, for a maximum, the true curvature.
        log_density: The log density at the answer.
        of_theta: The checks that the answer failed.
        of_z: Those that the sweeps' own particles failed.
    """

    density: Marginal
    curvature: Curvature
    log_density: Replicated
    of_theta: list[Problem]
    of_z: list[Problem]


def marginal(rng: np.random.Generator, job: Job) -> Marginal:
    """Return the marginal density, and refuse a model for which it is not finite at the start."""
    density = Marginal.of(job.model, job.data, job.executor)
    start = job.model.global_start
    bfgs.first_sweep(fresh(rng, density.during("Checking the start"), 1), start)
    return density


def check(
    rng: np.random.Generator,
    job: Job,
    density: Marginal,
    centre: Vector,
    curvature: Curvature,
    advice: str,
    max_distance: float = math.inf,
) -> Diagnostics:
    """Check a Gaussian, or a maximum.

    `advice` tells how to make the method work harder. If the method seeks the mode itself,
    `max_distance` is how many sd from it `centre` may be.
    """
    density, count, local = density.during("Checking the answer"), first_count(density), []
    if not job.log_concave:
        density, local = proposal_adaptation.adapt(rng, density, centre)
    density = fresh(rng, density, 4 * count)
    here = density.sweep(centre)
    if here.value == -np.inf:
        problem = Problem("unreliable", "The density cannot be computed at the answer.", LEAVE_OUT)
        nothing = Replicated(value=-np.inf, error=np.inf, effective_size=0, num_poor=0)
        return Diagnostics(
            density=density, curvature=curvature, log_density=nothing, of_theta=[], of_z=[problem]
        )
    density.warm_start(here)
    modest = dataclasses.replace(job.effort, particles=min(job.effort.particles, 16 * count))
    log_density, poor = mode_search.log_density_at(
        rng, density.with_particles(count), centre, modest, slack=4
    )
    if job.ml:
        curvature = hessian.measure(density, centre, curvature)
        bias = curvature.distance(here.gradient)
        problems = probes.check_standard_errors(density, centre, log_density.value, curvature)
    else:
        few = fresh(rng, density, count)
        found = probes.probe(rng, few, centre, curvature)
        bias = float(np.abs(here.gradient @ curvature.root + found.shift).max())
        cause = "The posterior of the global parameters is not the Gaussian that was fitted."
        problems = graded(found.spread, 0.25, 1, cause, LEAVE_OUT)
        ratio = probes.width_ratio(few, centre, curvature, found)
        cause = f"In one direction, the fitted sd is {ratio:.2g} times the true one."
        problems += graded(max(ratio, 1 / ratio), 1.2, 2, cause, LEAVE_OUT)
    allowed, distance = 0.25, curvature.distance(here.gradient)
    if distance > max_distance:
        allowed, bias = min(allowed, max_distance), max(bias, distance)
    cause = f"The method's optimum is at least {bias:.2g} sd from the true answer."
    step = f"{advice}, or leave out the method to get the corrected fit."
    problems += graded(bias, allowed, 0.5, cause, step)
    return Diagnostics(
        density=density,
        curvature=curvature,
        log_density=log_density,
        of_theta=problems,
        of_z=local + poor,
    )
