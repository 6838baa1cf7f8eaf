"""From the Gaussian at the peak to the posterior of theta, in tiers.

Every draw of theta costs a sweep, so the cheapest tier that passes its checks is used:
the Gaussian itself, a surrogate if theta is large, importance sampling, then Hamiltonian Monte
Carlo. In the last two, all values of theta share their local particles, whose number is checked
on the final draws.
"""

import functools
import math
from typing import Literal, NamedTuple

import numpy as np

from platewise.fitting import emulation, probes
from platewise.fitting.marginal import Particles, Positions, Vector
from platewise.fitting.newton import Curvature, from_precision
from platewise.fitting.peak import Effort, Peak, Value, fewer, fresh
from platewise.fitting.surface import Surface
from platewise.fitting.verdict import Problem, graded
from platewise.montecarlo import chains, lattice, skewed, weights

NUM_DRAWS = 4096
CORRECTED = "surrogate", "importance", "mcmc"
_CHAINS = 16
_BRIDGED = 512
_RECHECKED = 32
_NEXT_STEP = "Simplify the model, or give it more informative priors."


class Posterior(NamedTuple):
    """Equally weighted draws of the unconstrained theta, and how they were made.

    `value` is the log evidence or, for a maximum, the log-likelihood.
    """

    draws: Positions
    value: float
    error: float
    tier: Literal["maximum", "gaussian", "surrogate", "importance", "mcmc"]
    particles: Particles
    diagnostics: dict[str, float]
    problems: list[Problem]


def gaussian_draws(rng: np.random.Generator, mean: Vector, shape: Curvature) -> Positions:
    """Draw from a Gaussian, with its mean and covariance exact."""
    return mean + lattice.normal_points(rng, NUM_DRAWS, len(mean)) @ shape.root.T


def conclude(
    rng: np.random.Generator, target: Surface, peak: Peak, top: Value, effort: Effort, *, ml: bool
) -> Posterior:
    """Return the posterior or, for a maximum, the estimate's Gaussian and its checks."""
    if not ml:
        # The peak only starts the samplers, whose own checks replace those that it failed.
        return correct(rng, target, peak, top, effort)
    centre, shape, cheap = peak.position, peak.curvature, fewer(peak.particles, target)
    problems = peak.problems + probes.check_standard_errors(target, centre, top.value, shape, cheap)
    draws = gaussian_draws(rng, centre, shape)
    return Posterior(draws, top.value, top.error, "maximum", peak.particles, {}, problems)


def correct(
    rng: np.random.Generator, target: Surface, peak: Peak, top: Value, effort: Effort
) -> Posterior:
    """Return the posterior, given the peak and the log density there."""
    if not peak.problems and (confirmed := _confirm_gaussian(rng, target, peak, top, effort)):
        return confirmed
    proposal, particles = skewed.symmetric(peak.position, peak.curvature.covariance), peak.particles
    if len(peak.position) > emulation.SMALL or effort.dear_sweeps:
        found = emulation.emulate(rng, target, peak, top, NUM_DRAWS, effort)
        if found.passed:
            return Posterior(*found[:3], "surrogate", particles, found.diagnostics, [])
    while True:
        posterior, proposal = _importance(rng, target, proposal, particles, effort)
        offset, noise = _particle_error(rng, target, posterior, peak, top)
        if noise <= 0.1 or not effort.allows(16 * particles.number, target):
            break
        particles = fresh(rng, 4 * particles.number)
    lost = posterior.diagnostics["failed_share"]
    if posterior.problems and effort.chain_iterations:
        posterior = _chains(rng, target, proposal, posterior, effort)
        offset, noise = _particle_error(rng, target, posterior, peak, top)
    cause = f"The density could not be computed at {lost:.0%} of the values tried."
    problems = posterior.problems + graded(lost, 0.02, 0.1, cause, _NEXT_STEP)
    cause = f"With {particles.number} particles a group, the log posterior is off by {noise:.2g}."
    return posterior._replace(
        value=posterior.value + offset,
        error=math.hypot(posterior.error, top.error, noise / 2),
        problems=problems + graded(noise, 0.2, 0.5, cause, _NEXT_STEP),
    )


def _confirm_gaussian(
    rng: np.random.Generator, target: Surface, peak: Peak, top: Value, effort: Effort
) -> Posterior | None:
    """Accept the Gaussian, shifted to the true mean, if probes find little else wrong.

    More probes measure the residuals better, and so can accept larger ones. That is worth
    their cost only where importance sampling is slow, and no surrogate comes first.
    """
    target, found = (peak.stand_in or target).during("Probing the Gaussian"), None
    shape = from_precision(np.linalg.inv(peak.curvature.covariance))
    count = fewer(peak.particles, target).number
    limits = [0.05] if target.is_cheap else [0.1, 0.13, 0.15]
    for limit in limits:
        more = probes.probe(rng, target, peak.position, shape, fresh(rng, count))
        found = more if found is None else found.extend(more)
        if found.spread <= limit and np.abs(found.shift).max() <= 1:
            break
        if found.spread > (1 if effort.dear_sweeps else 1.5) * limits[-1] or limit == limits[-1]:
            return None
    assert found is not None
    log_volume = np.linalg.slogdet(shape.root)[1] + len(peak.position) / 2 * math.log(2 * math.pi)
    log_evidence = top.value + log_volume + weights.log_mean_exp(found.log_weights)
    error = math.hypot(top.error, found.log_weights.std() / math.sqrt(len(found.log_weights)))
    draws = gaussian_draws(rng, peak.position + shape.root @ found.shift, shape)
    diagnostics = {"probe_residual": found.spread}
    return Posterior(draws, log_evidence, error, "gaussian", peak.particles, diagnostics, [])


def _importance(
    rng: np.random.Generator,
    target: Surface,
    proposal: skewed.Skewed,
    particles: Particles,
    effort: Effort,
) -> tuple[Posterior, skewed.Skewed]:
    """Adapt the proposal in rounds, weighting all rounds' draws against their mixture."""
    target = target.during("Importance sampling")
    batch, wanted = (512, 1000 if effort.dear_sweeps else 2000) if target.is_cheap else (256, 400)
    proposals, points, values = [], np.empty((0, len(proposal.mean))), np.empty(0)
    while True:
        proposals.append(proposal)
        new = skewed.sample(rng, proposal, batch)
        points = np.concatenate([points, new])
        values = np.concatenate([values, target.evaluate(new, particles, gradient=False)[0]])
        densities = np.array([skewed.log_density(each, points) for each in proposals])
        log_weights = values - weights.log_mean_exp(densities)
        smooth, shape = weights.pareto_smooth(log_weights)
        size = weights.effective_size(smooth)
        proposal = skewed.refit(proposal, points, smooth)
        # Pareto k ignores scale, and can be high for weights that are all but equal.
        tame = size >= 2 * wanted and weights.normalise(log_weights).max() <= 0.002
        passed = tame or (size >= wanted and shape <= 0.7)
        hopeless = len(proposals) >= 6 and size < wanted * len(points) / effort.importance_draws / 2
        if passed or hopeless or len(points) >= effort.importance_draws:
            break
    cause = f"Importance sampling failed: Pareto k {shape:.2f}, {size:.0f} effective draws."
    posterior = Posterior(
        points[weights.resample(rng, smooth, NUM_DRAWS)],
        weights.log_mean_exp(log_weights),
        math.sqrt(max(1 / size - 1 / len(points), 0)),
        "importance",
        particles,
        {
            "pareto_k": max(shape, -1.0),
            "effective_draws": size,
            "failed_share": float(np.mean(values == -np.inf)),
        },
        [] if passed else [Problem("unreliable", cause, _NEXT_STEP)],
    )
    return posterior, proposal


def _chains(
    rng: np.random.Generator,
    target: Surface,
    proposal: skewed.Skewed,
    start: Posterior,
    effort: Effort,
) -> Posterior:
    """Run chains from the importance draws, and bridge to the proposal for the evidence."""
    target, particles = target.during("Running chains"), start.particles
    run = chains.sample(
        rng,
        functools.partial(target.evaluate, particles=particles, gradient=True),
        proposal,
        start.draws[:_CHAINS],
        wanted=1000 if target.is_cheap else 400,
        most_iterations=effort.chain_iterations,
    )
    draws = run.draws[weights.resample(rng, np.ones(len(run.draws)), NUM_DRAWS)]
    both = np.concatenate([draws[:_BRIDGED], skewed.sample(rng, run.proposal, _BRIDGED)])
    ratios = target.evaluate(both, particles, gradient=False)[0]
    ratios -= skewed.log_density(run.proposal, both)
    size = run.effective_size
    value, error = weights.bridge_log_normaliser(
        ratios[:_BRIDGED], ratios[_BRIDGED:], float(np.clip(size, 1, _BRIDGED))
    )
    problems = chain_problems(run.r_hat, size, run.divergent_share)
    diagnostics = {"r_hat": run.r_hat, "effective_draws": size, "divergent": run.divergent_share}
    return Posterior(draws, value, error, "mcmc", particles, diagnostics, problems)


def chain_problems(r_hat: float, size: float, divergent_share: float) -> list[Problem]:
    """Grade the diagnostics of a set of chains."""
    cause = f"The chains mixed poorly: R-hat {r_hat:.2f}, {size:.0f} effective draws."
    problems = graded(max(r_hat - 1, 10 / max(size, 1)), 0.03, 0.1, cause, _NEXT_STEP)
    cause = f"{divergent_share:.1%} of the chains' trajectories diverged."
    return problems + graded(divergent_share, 0.01, 0.1, cause, _NEXT_STEP)


def _particle_error(
    rng: np.random.Generator, target: Surface, posterior: Posterior, peak: Peak, top: Value
) -> tuple[float, float]:
    """Return the mean and spread, over the posterior, of what more particles would change.

    The spread bounds the error of any posterior mean, in units of its sd. The mean is anchored
    to the accurate value at the peak.
    """
    target, particles = target.during("Checking with fresh draws"), posterior.particles
    some = posterior.draws[: _RECHECKED if target.is_cheap else _RECHECKED // 4]
    points = np.vstack([peak.position, some])
    used = target.evaluate(points, particles, gradient=False)[0]
    more = target.evaluate(points, fresh(rng, 4 * particles.number), gradient=False)[0]
    if not np.isfinite(np.stack([used, more])).all():
        return 0.0, math.inf
    change = (more - used)[1:]
    return float(change.mean() + top.value - more[0]), float(change.std(ddof=1))
