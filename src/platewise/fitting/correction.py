"""From the Gaussian at the peak to the posterior of theta, in three tiers.

Every draw of theta costs a sweep, so the cheapest tier that passes its checks is used:
the Gaussian itself, then importance sampling, then Hamiltonian Monte Carlo. All values of
theta share their local particles, whose number is checked on the final draws.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from platewise.fitting import probes
from platewise.fitting.marginal import Marginal, Particles, Positions, Vector
from platewise.fitting.newton import Curvature, from_precision
from platewise.fitting.peak import Effort, Peak, Value, fewer, fresh
from platewise.fitting.verdict import Problem, graded
from platewise.montecarlo import hamiltonian, lattice, skewed, weights

NUM_DRAWS = 4096
_CHAINS = 16
_RECHECKED = 32
_NEXT_STEP = "Simplify the model, or give it more informative priors."


class Posterior(NamedTuple):
    """Equally weighted draws of the unconstrained theta, and how they were made."""

    draws: Positions
    log_evidence: float
    error: float
    tier: Literal["gaussian", "importance", "mcmc"]
    particles: Particles
    diagnostics: dict[str, float]
    problems: list[Problem]


def gaussian_draws(rng: np.random.Generator, mean: Vector, shape: Curvature) -> Positions:
    """Draw from a Gaussian, with its mean and covariance exact."""
    return mean + lattice.normal_points(rng, NUM_DRAWS, len(mean)) @ shape.root.T


def correct(
    rng: np.random.Generator, target: Marginal, peak: Peak, top: Value, effort: Effort
) -> Posterior:
    """Return the posterior, given the peak and the log density there."""
    if not peak.problems and (confirmed := _confirm_gaussian(rng, target, peak, top)):
        return confirmed
    proposal, particles = skewed.symmetric(peak.position, peak.curvature.covariance), peak.particles
    chains = None
    while True:
        posterior, proposal = _importance(rng, target, proposal, particles, effort)
        if posterior.problems:
            posterior = chains = _chains(rng, target, proposal, posterior, effort)
        offset, noise = _particle_error(rng, target, posterior)
        if noise <= 0.1 or not effort.allows(16 * particles.count, target) or chains:
            break
        particles = fresh(rng, 4 * particles.count)
    cause = f"With {particles.count} particles a group, the log posterior is off by {noise:.2g}."
    return posterior._replace(
        log_evidence=posterior.log_evidence + offset,
        error=math.hypot(posterior.error, top.error),
        problems=posterior.problems + graded(noise, 0.2, 0.5, cause, _NEXT_STEP),
    )


def _confirm_gaussian(
    rng: np.random.Generator, target: Marginal, peak: Peak, top: Value
) -> Posterior | None:
    """Accept the Gaussian, shifted to the true mean, if probes find little else wrong.

    More probes measure the residuals better, and so can accept larger ones. That is worth
    their cost only where importance sampling is slow.
    """
    target, found = target.during("Probing the Gaussian"), None
    shape = from_precision(np.linalg.inv(peak.curvature.covariance))
    count = fewer(peak.particles, target).count
    limits = [0.05] if target.is_cheap else [0.1, 0.13, 0.15]
    for limit in limits:
        more = probes.probe(rng, target, peak.position, shape, fresh(rng, count))
        found = more if found is None else found.extend(more)
        if found.spread <= limit and np.abs(found.shift).max() <= 1:
            break
        if found.spread > 1.5 * limits[-1] or limit == limits[-1]:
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
    target: Marginal,
    proposal: skewed.Skewed,
    particles: Particles,
    effort: Effort,
) -> tuple[Posterior, skewed.Skewed]:
    """Adapt the proposal in rounds, weighting all rounds' draws against their mixture."""
    target = target.during("Importance sampling")
    batch, wanted = (512, 1500) if target.is_cheap else (256, 400)
    proposals, points, values = [], np.empty((0, len(proposal.mean))), np.empty(0)
    while True:
        proposals.append(proposal)
        new = skewed.sample(rng, proposal, batch)
        points = np.concatenate([points, new])
        values = np.concatenate([values, target.evaluate(new, particles, gradient=False)[0]])
        mixture = np.logaddexp.reduce([skewed.log_density(each, points) for each in proposals])
        log_weights = values - mixture + math.log(len(proposals))
        smooth, shape = weights.pareto_smooth(log_weights)
        size = weights.effective_size(smooth)
        proposal = skewed.refit(proposal, points, smooth)
        passed = size >= wanted and shape <= 0.7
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
        {"pareto_k": max(shape, -1.0), "effective_draws": size},
        [] if passed else [Problem("unreliable", cause, _NEXT_STEP)],
    )
    return posterior, proposal


def _chains(
    rng: np.random.Generator,
    target: Marginal,
    proposal: skewed.Skewed,
    start: Posterior,
    effort: Effort,
) -> Posterior:
    """Run HMC from the importance draws, in coordinates that standardise the proposal."""
    target, particles = target.during("Running chains"), start.particles
    if effort.chain_iterations == 0:
        return start

    def evaluate(standard: np.ndarray) -> hamiltonian.State:
        points, slope = skewed.bend(proposal, standard)
        values, gradients = target.evaluate(points, particles, gradient=True)
        values = values + np.log(slope).sum(axis=1)
        gradients = gradients * slope + skewed.log_slope_gradient(proposal, standard)
        return hamiltonian.State(standard, values, gradients @ proposal.factor)

    def run(points: Positions, step_size: float, iterations: int, *, adapt: bool) -> tuple:
        state, visited, divergent = evaluate(skewed.straighten(proposal, points)), [], 0
        for iteration in range(iterations):
            steps = min(math.ceil(2 / step_size), 24)
            state, info = hamiltonian.transition(rng, evaluate, state, step_size, steps)
            if adapt:
                step_size *= math.exp(2 * (info.acceptance.mean() - 0.85) / (1 + iteration / 5))
            visited.append(skewed.bend(proposal, state.position)[0])
            divergent += int(info.divergent.sum())
        return np.array(visited), step_size, divergent

    points, step_size = start.draws[:_CHAINS], 0.3
    for iterations in (20, 40):
        visited, step_size, _ = run(points, step_size, iterations, adapt=True)
        points, flat = visited[-1], visited.reshape(-1, points.shape[1])
        # Halved weights stand for the correlation between a chain's draws.
        proposal = skewed.refit(proposal, flat[::2], np.full(len(flat) // 2, 2 / len(flat)))
    draws, step_size, divergent = run(points, step_size, 15, adapt=True)
    points, draws, divergent = draws[-1], draws[:0], 0
    wanted = 1000 if target.is_cheap else 400
    while True:
        visited, _, more = run(points, step_size, max(len(draws) // 2, 64), adapt=False)
        points, draws, divergent = visited[-1], np.concatenate([draws, visited]), divergent + more
        r_hat, size = hamiltonian.mixing(draws)
        if (r_hat <= 1.02 and size >= wanted) or len(draws) >= effort.chain_iterations / 1.5:
            break

    flat = draws.reshape(-1, draws.shape[2])
    flat = flat[weights.resample(rng, np.ones(len(flat)), NUM_DRAWS)]
    both = np.concatenate([flat[:512], skewed.sample(rng, proposal, 512)])
    ratios = target.evaluate(both, particles, gradient=False)[0]
    ratios -= skewed.log_density(proposal, both)
    log_evidence, error = weights.bridge_log_normaliser(ratios[:512], ratios[512:], min(size, 512))
    share = divergent / (len(draws) * _CHAINS)
    cause = f"The chains mixed poorly: R-hat {r_hat:.2f}, {size:.0f} effective draws."
    problems = graded(max(r_hat - 1, 10 / max(size, 1)), 0.03, 0.1, cause, _NEXT_STEP)
    cause = f"{share:.1%} of the chains' trajectories diverged."
    problems += graded(share, 0.01, 0.1, cause, _NEXT_STEP)
    diagnostics = {"r_hat": min(r_hat, 1e6), "effective_draws": size, "divergent_share": share}
    return Posterior(flat, log_evidence, error, "mcmc", particles, diagnostics, problems)


def _particle_error(
    rng: np.random.Generator, target: Marginal, posterior: Posterior
) -> tuple[float, float]:
    """Return the mean and spread, over the posterior, of what more particles would change.

    The spread bounds the error of any posterior mean, in units of its sd.
    """
    target, particles = target.during("Checking with fresh draws"), posterior.particles
    points = posterior.draws[: _RECHECKED if target.is_cheap else _RECHECKED // 4]
    used = target.evaluate(points, particles, gradient=False)[0]
    more = target.evaluate(points, fresh(rng, 4 * particles.count), gradient=False)[0]
    if not np.isfinite([used, more]).all():
        return 0.0, math.inf
    return float(np.mean(more - used)), float(np.std(more - used, ddof=1))
