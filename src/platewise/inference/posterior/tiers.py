"""From the Gaussian at the mode to the posterior of theta, in tiers.

Every draw of theta costs a sweep, so the cheapest tier that passes its checks is used: the
Gaussian itself, importance sampling, a surrogate as its proposal if theta is large, and then
Hamiltonian Monte Carlo. In each, the true density accepts or weights what is proposed.
"""

import functools
import math

import numpy as np

from platewise.inference.job import Roles
from platewise.inference.optimise.mode_search import Mode
from platewise.inference.policy import Effort, Policy, for_sampling, fresh, thinned
from platewise.inference.posterior import chains, gaussian, probes, surrogate_tier
from platewise.inference.posterior.proposal import conditioning, skewed
from platewise.inference.posterior.sampling import NEXT_STEP, Chains, Standardised, Weighted
from platewise.inference.result import Result
from platewise.inference.verdict import LIMITS, graded
from platewise.integrate.marginal_density import MarginalDensity, Positions
from platewise.montecarlo import spread, weights

_CHAINS, _BATCHES = 16, 4
_BRIDGED = 512
_PILOT = 128


def maximum(rng: np.random.Generator, mode: Mode) -> Result:
    """Return the Gaussian sampling distribution of a maximum, and its checks."""
    centre, curvature = mode.position, mode.curvature
    problems = probes.check_standard_errors(thinned(mode.density), centre, mode.value, curvature)
    return Result(
        draws=gaussian.draws(rng, centre, curvature),
        value=mode.value,
        error=mode.error,
        tier="maximum",
        diagnostics={},
        problems=mode.problems + problems,
        measure="log_likelihood",
        estimate=centre,
    )


def sample(rng: np.random.Generator, mode: Mode, effort: Effort, roles: Roles) -> Result:
    """Return the posterior. The mode only starts the samplers, whose checks replace its own."""
    if not mode.problems and (confirmed := gaussian.confirmed(rng, mode)):
        return confirmed
    mode = mode._replace(density=for_sampling(mode.density))
    target, proposal = _standardise(rng, mode, effort, roles)
    if len(mode.position) > surrogate_tier.SMALL and not _suits(rng, target, proposal):
        found = surrogate_tier.sample(rng, target, proposal, mode)
        if found and not (found.problems or found.diagnostics["failed_share"]):
            return found
    while True:
        posterior, proposal = _importance(rng, target, proposal)
        offset, noise = _particle_error(rng, target.marginal, posterior.draws, mode)
        count = target.marginal.num_particles
        if noise <= 0.1 or not (count and effort.allows(16 * count, target.marginal)):
            break
        target = target._replace(marginal=fresh(rng, target.marginal, 4 * count))
    lost = posterior.diagnostics["failed_share"]
    if posterior.problems and effort.chain_iterations and roles.is_identified and target.is_alive:
        posterior = _chains(rng, target, proposal, posterior.draws) or posterior
        offset, noise = _particle_error(rng, target.marginal, posterior.draws, mode)
    cause = f"The density could not be computed at {lost:.0%} of the values tried."
    problems = posterior.problems + graded(lost, LIMITS["failed_share"], 0.1, cause, NEXT_STEP)
    cause = f"With {count or 1} particles a group, the log posterior is off by {noise:.2g}."
    return posterior._replace(
        value=posterior.value + offset,
        error=math.hypot(posterior.error, mode.error, noise / 2),
        problems=problems + graded(noise, 0.2, 0.5, cause, NEXT_STEP),
        density=target.marginal,
    )


def _standardise(
    rng: np.random.Generator, mode: Mode, effort: Effort, roles: Roles
) -> tuple[Standardised, skewed.Skewed]:
    """Learn how the coefficients depend on the scales. Also return a first proposal."""
    density = mode.density.during("Conditioning on the scales")
    if roles.num_coefficients is None:
        is_scale = probes.is_skewed(thinned(density), mode.position, mode.curvature)
    else:
        is_scale = np.arange(len(mode.position)) >= roles.num_coefficients
    evaluate = functools.partial(thinned(density).evaluate, gradient=True)
    most = Policy(density).max_followed_scales
    conditional, proposal = conditioning.learn(
        rng, evaluate, mode.position, mode.curvature.covariance, is_scale, max_scales=most
    )
    target = Standardised(marginal=density, conditional=conditional, roles=roles, effort=effort)
    return target, proposal


def _suits(rng: np.random.Generator, target: Standardised, proposal: skewed.Skewed) -> bool:
    """Tell from a few draws whether a proposal is close enough to adapt by its own weights."""
    points = skewed.sample(rng, proposal, _PILOT)
    values = target._replace(marginal=thinned(target.marginal)).evaluate(points, gradient=False)[0]
    shares = weights.normalise(values - skewed.log_density(proposal, points))
    return weights.effective_size(shares) >= target.policy.min_pilot_efficiency * _PILOT


def _importance(
    rng: np.random.Generator, target: Standardised, fitted: skewed.Skewed
) -> tuple[Result, skewed.Skewed]:
    """Adapt the proposal in rounds, weighting all rounds' draws against their mixture.

    Once the bulk is well covered, the proposal shifts to the tails that decide the intervals. All
    values of theta share their local particles, whose number is checked on the final draws.
    """
    target, batch = target.during("Importance sampling"), target.policy.importance_batch
    proposals, points = [fitted], np.empty((0, len(fitted.mean)))
    values, log_total = np.empty(0), np.empty(0)
    while True:
        new = skewed.sample(rng, proposals[-1], batch)
        log_total = np.logaddexp(log_total, skewed.log_density(proposals[-1], points))
        of_new = np.logaddexp.reduce([skewed.log_density(each, new) for each in proposals])
        points, log_total = np.r_[points, new], np.r_[log_total, of_new]
        values = np.r_[values, target.evaluate(new, gradient=False)[0]]
        weighted = Weighted(target, points, values - log_total + math.log(len(proposals)))
        proposal = fitted = skewed.refit(fitted, points, weighted.shares)
        if weighted.is_finished:
            return weighted.posterior(rng, "importance"), fitted
        if weighted.size >= target.wanted_draws * 2 / 3 and weighted.errors.width > 0.035:
            emphasis = spread.emphasis(target.reported(points), weighted.shares)
            proposal = skewed.refit(fitted, points, emphasis)
        proposals.append(proposal)


def _chains(
    rng: np.random.Generator, target: Standardised, proposal: skewed.Skewed, start: Positions
) -> Result | None:
    """Run chains from the importance draws, and bridge to the proposal for the evidence."""
    target = target.during("Running chains")
    errors = functools.partial(Chains.errors, reported=target.reported, batches=_BATCHES)

    def is_enough(run: Chains) -> bool:
        size, wanted = run.effective_size, min(target.wanted_draws, 1000)
        return size >= wanted and target.policy.is_precise(errors(run), size)

    run, proposal = chains.sample(
        rng,
        functools.partial(target.evaluate, gradient=True),
        proposal,
        target.conditional.inverse(start[:_CHAINS]),
        is_enough=is_enough,
        max_iterations=target.effort.chain_iterations,
    )
    if not target.is_alive:
        return None
    inside = rng.choice(run.draws, _BRIDGED)
    both = np.concatenate([inside, skewed.sample(rng, proposal, _BRIDGED)])
    ratios = target.evaluate(both, gradient=False)[0] - skewed.log_density(proposal, both)
    value, error = weights.bridge_log_normaliser(
        ratios[:_BRIDGED], ratios[_BRIDGED:], float(np.clip(run.effective_size, 1, _BRIDGED))
    )
    draws = target.draws(rng, run.draws, run.shares)
    found = run.posterior(draws, "mcmc", errors(run).width)
    return found._replace(value=value, error=error)


def _particle_error(
    rng: np.random.Generator, density: MarginalDensity, draws: Positions, mode: Mode
) -> tuple[float, float]:
    """Return the mean and spread, over the posterior, of what more particles would change.

    The spread bounds the error of any posterior mean, in units of its sd. The mean is anchored
    to the accurate value at the mode.
    """
    density = density.during("Checking with fresh draws")
    points = np.vstack([mode.position, draws[: Policy(density).num_rechecked]])
    used = density.evaluate(points, gradient=False)[0]
    more = fresh(rng, density, 4 * density.num_particles).evaluate(points, gradient=False)[0]
    if not np.isfinite(np.stack([used, more])).all():
        return 0.0, math.inf
    change = (more - used)[1:]
    return float(change.mean() + mode.value - more[0]), float(change.std(ddof=1))
