"""From the Gaussian at the peak to the posterior of theta, in tiers.

Every draw of theta costs a sweep, so the cheapest tier that passes its checks is used: the
Gaussian itself, importance sampling, a surrogate as its proposal if theta is large, and then
Hamiltonian Monte Carlo. In each, the true density accepts or weights what is proposed.
"""

import functools
import math

import numpy as np

from platewise.inference.optimise.bfgs import Curvature, from_precision
from platewise.inference.optimise.mode_search import Effort, Mode, Value, fewer, fresh
from platewise.inference.posterior import chains, probes, surrogate_tier
from platewise.inference.posterior.proposal import conditioning, skewed
from platewise.inference.posterior.sampling import (
    NEXT_STEP,
    NUM_DRAWS,
    Posterior,
    Roles,
    Standardised,
    Weighted,
    width_problems,
)
from platewise.inference.verdict import Problem, graded
from platewise.integrate.grouped.marginal import Particles, Positions, Vector
from platewise.integrate.marginal_density import MarginalDensity
from platewise.montecarlo import lattice, spread, weights

CORRECTED = "surrogate", "importance", "mcmc"
_CHAINS = 16
_BRIDGED = 512
_RECHECKED = 32
_PILOT = 128


def gaussian_draws(rng: np.random.Generator, mean: Vector, shape: Curvature) -> Positions:
    """Draw from a Gaussian, with its mean and covariance exact."""
    return mean + lattice.normal_points(rng, NUM_DRAWS, len(mean)) @ shape.root.T


def conclude(
    rng: np.random.Generator,
    target: MarginalDensity,
    peak: Mode,
    top: Value,
    effort: Effort,
    roles: Roles,
    *,
    ml: bool,
) -> Posterior:
    """Return the posterior or, for a maximum, the estimate's Gaussian and its checks."""
    if not ml:
        # The peak only starts the samplers, whose own checks replace those that it failed.
        return correct(rng, target, peak, top, effort, roles)
    centre, shape, cheap = peak.position, peak.curvature, fewer(peak.particles, target)
    problems = peak.problems + probes.check_standard_errors(target, centre, top.value, shape, cheap)
    draws = gaussian_draws(rng, centre, shape)
    return Posterior(draws, top.value, top.error, "maximum", peak.particles, {}, problems)


def correct(
    rng: np.random.Generator,
    target: MarginalDensity,
    peak: Mode,
    top: Value,
    effort: Effort,
    roles: Roles,
) -> Posterior:
    """Return the posterior, given the peak and the log density there."""
    if not peak.problems and (confirmed := _confirm_gaussian(rng, target, peak, top)):
        return confirmed
    (standardised, proposal), particles = (
        _standardise(rng, target, peak, effort, roles),
        peak.particles,
    )
    if len(peak.position) > surrogate_tier.SMALL and not _suits(rng, standardised, proposal, peak):
        found = surrogate_tier.emulate(rng, standardised, proposal, peak, top)
        if found and not (found.problems or found.diagnostics["failed_share"]):
            return found
    while True:
        posterior, proposal = _importance(rng, standardised, proposal, particles)
        offset, noise = _particle_error(rng, target, posterior, peak, top)
        if noise <= 0.1 or not effort.allows(16 * particles.number, target):
            break
        particles = fresh(rng, 4 * particles.number)
    lost = posterior.diagnostics["failed_share"]
    if posterior.problems and effort.chain_iterations and roles.is_identified:
        posterior = _chains(rng, standardised, proposal, posterior)
        offset, noise = _particle_error(rng, target, posterior, peak, top)
    cause = f"The density could not be computed at {lost:.0%} of the values tried."
    problems = posterior.problems + graded(lost, 0.02, 0.1, cause, NEXT_STEP)
    cause = f"With {particles.number} particles a group, the log posterior is off by {noise:.2g}."
    return posterior._replace(
        value=posterior.value + offset,
        error=math.hypot(posterior.error, top.error, noise / 2),
        problems=problems + graded(noise, 0.2, 0.5, cause, NEXT_STEP),
    )


def _confirm_gaussian(
    rng: np.random.Generator, target: MarginalDensity, peak: Mode, top: Value
) -> Posterior | None:
    """Accept the Gaussian, shifted to the true mean, if probes find little else wrong.

    More probes measure the residuals better, and so can accept larger ones. That is worth
    their cost only where importance sampling is slow.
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
        if found.spread > 1.5 * limits[-1] or limit == limits[-1]:
            return None
    assert found is not None
    if not probes.has_gaussian_tails(target, peak.position, shape, fresh(rng, count)):
        return None
    log_volume = np.linalg.slogdet(shape.root)[1] + len(peak.position) / 2 * math.log(2 * math.pi)
    log_evidence = top.value + log_volume + weights.log_mean_exp(found.log_weights)
    error = math.hypot(top.error, found.log_weights.std() / math.sqrt(len(found.log_weights)))
    draws = gaussian_draws(rng, peak.position + shape.root @ found.shift, shape)
    diagnostics = {"probe_residual": found.spread}
    return Posterior(draws, log_evidence, error, "gaussian", peak.particles, diagnostics, [])


def _standardise(
    rng: np.random.Generator, target: MarginalDensity, peak: Mode, effort: Effort, roles: Roles
) -> tuple[Standardised, skewed.Skewed]:
    """Learn how the coefficients depend on the scales. Also return a first proposal."""
    target, few = target.during("Following the scales"), fewer(peak.particles, target)
    if roles.num_coefficients is None:
        is_scale = probes.is_skewed(target, peak.position, peak.curvature, few)
    else:
        is_scale = np.arange(len(peak.position)) >= roles.num_coefficients
    evaluate = functools.partial(target.evaluate, particles=few, gradient=True)
    found, proposal = conditioning.learn(
        rng, evaluate, peak.position, peak.curvature.covariance, is_scale, is_cheap=target.is_cheap
    )
    return Standardised(target, found, roles, effort), proposal


def _suits(
    rng: np.random.Generator, target: Standardised, proposal: skewed.Skewed, peak: Mode
) -> bool:
    """Tell from a few draws whether a proposal is close enough to adapt by its own weights."""
    points, few = skewed.sample(rng, proposal, _PILOT), fewer(peak.particles, target.surface)
    values = target.evaluate(points, few, gradient=False)[0]
    shares = weights.normalise(values - skewed.log_density(proposal, points))
    return weights.effective_size(shares) >= (0.1 if target.surface.is_cheap else 0.3) * _PILOT


def _importance(
    rng: np.random.Generator, target: Standardised, fitted: skewed.Skewed, particles: Particles
) -> tuple[Posterior, skewed.Skewed]:
    """Adapt the proposal in rounds, weighting all rounds' draws against their mixture.

    Once the bulk is well covered, the proposal leans to the tails that decide the intervals. All
    values of theta share their local particles, whose number is checked on the final draws.
    """
    target, batch = target.during("Importance sampling"), 512 if target.surface.is_cheap else 256
    proposals, points = [fitted], np.empty((0, len(fitted.mean)))
    values, log_total = np.empty(0), np.empty(0)
    while True:
        new = skewed.sample(rng, proposals[-1], batch)
        log_total = np.logaddexp(log_total, skewed.log_density(proposals[-1], points))
        of_new = np.logaddexp.reduce([skewed.log_density(each, new) for each in proposals])
        points, log_total = np.r_[points, new], np.r_[log_total, of_new]
        values = np.r_[values, target.evaluate(new, particles, gradient=False)[0]]
        weighted = Weighted.of(target, points, values - log_total + math.log(len(proposals)))
        proposal = fitted = skewed.refit(fitted, points, weighted.shares)
        if weighted.is_finished(target):
            return weighted.posterior(rng, target, "importance", particles), fitted
        if weighted.size >= target.wanted_draws * 2 / 3 and weighted.errors.width > 0.035:
            leaning = spread.emphasis(target.reported(points), weighted.shares)
            proposal = skewed.refit(fitted, points, leaning)
        proposals.append(proposal)


def _chains(
    rng: np.random.Generator, target: Standardised, proposal: skewed.Skewed, start: Posterior
) -> Posterior:
    """Run chains from the importance draws, and bridge to the proposal for the evidence."""
    target, particles = target.during("Running chains"), start.particles

    def errors(run: chains.HMCRun) -> spread.Errors:
        count = len(run.draws)
        equal = np.full(count, 1 / count)
        return spread.errors(target.reported(run.draws), equal, max(count // (4 * _CHAINS), 1))

    def is_enough(run: chains.HMCRun) -> bool:
        size = run.effective_size
        return size >= min(target.wanted_draws, 1000) and target.is_precise(errors(run), size)

    run = chains.sample(
        rng,
        functools.partial(target.evaluate, particles=particles, gradient=True),
        proposal,
        target.conditional.inverse(start.draws[:_CHAINS]),
        is_enough=is_enough,
        max_iterations=target.effort.chain_iterations,
    )
    inside = rng.choice(run.draws, _BRIDGED)
    both = np.concatenate([inside, skewed.sample(rng, run.proposal, _BRIDGED)])
    ratios = target.evaluate(both, particles, gradient=False)[0]
    ratios -= skewed.log_density(run.proposal, both)
    size, found = run.effective_size, errors(run)
    value, error = weights.bridge_log_normaliser(
        ratios[:_BRIDGED], ratios[_BRIDGED:], float(np.clip(size, 1, _BRIDGED))
    )
    problems = chain_problems(run.r_hat, size, run.divergent_share) or width_problems(found.width)
    diagnostics = {"r_hat": run.r_hat, "effective_draws": size, "divergent": run.divergent_share}
    diagnostics["interval_error"] = found.width
    draws = target.draws(rng, run.draws, np.full(len(run.draws), 1 / len(run.draws)))
    return Posterior(draws, value, error, "mcmc", particles, diagnostics, problems)


def chain_problems(r_hat: float, size: float, divergent_share: float) -> list[Problem]:
    """Grade the diagnostics of a set of chains."""
    cause = f"The chains mixed poorly: R-hat {r_hat:.2f}, {size:.0f} effective draws."
    problems = graded(max(r_hat - 1, 10 / max(size, 1)), 0.03, 0.1, cause, NEXT_STEP)
    cause = f"{divergent_share:.1%} of the chains' trajectories diverged."
    return problems + graded(divergent_share, 0.01, 0.1, cause, NEXT_STEP)


def _particle_error(
    rng: np.random.Generator, target: MarginalDensity, posterior: Posterior, peak: Mode, top: Value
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
