"""A whole fit of a `Hierarchy`: choose the drivers, run them, and gather the verdict."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from platewise.errors import ModelError, require_whole_number
from platewise.fitting import correction, latents, minibatch, newton, peak, probes
from platewise.fitting.marginal import Marginal, Particles, Positions, Progress, Vector
from platewise.fitting.methods import LocalIW
from platewise.fitting.newton import Curvature
from platewise.fitting.peak import PILOT_GROUPS, Effort
from platewise.fitting.verdict import Problem, graded
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities, Hierarchy, densities

# A peak this many nats below another holds under 1% of the posterior.
_NEGLIGIBLE = 5.0


class Result(NamedTuple):
    """What a fit found, in unconstrained coordinates.

    Attributes:
        centre: The maximum, or the posterior mean.
        shape: The Gaussian around it.
        draws: Draws of the posterior, or of the estimate's sampling distribution.
        measure: `log_likelihood`, `log_evidence` or `bound`.
        value: The value of that measure.
        error: Its Monte Carlo error.
        tier: `maximum`, `variational`, or the tier of the correction.
        diagnostics: The numbers behind the verdict.
        problems: The checks that failed.
        target: The marginal density, for questions about the groups.
        particles: Particles that are enough for those.
        settled: Whether the searches for the peak and the groups' modes converged. If not,
            double precision may help.
    """

    centre: Vector
    shape: Curvature
    draws: Positions
    measure: str
    value: float
    error: float
    tier: str
    diagnostics: dict[str, float]
    problems: list[Problem]
    target: Marginal
    particles: Particles
    settled: bool = True

    @property
    def model(self) -> Densities:
        return self.target.model

    def local_draws(self, seed: int, num_draws: int, new: Groups | None = None) -> np.ndarray:
        """Return unconstrained z as (draw, coordinate, group), paired with the first `draws`."""
        count = self.particles.number
        return latents.resampled(self.target, self.draws, count, seed, num_draws, new)

    def outcome(self) -> dict[str, Any]:
        """Return the fields that every summary takes as they are."""
        return {
            "measure": self.measure,
            "value": self.value,
            "monte_carlo_error": self.error,
            "inference": self.tier,
            "diagnostics": self.diagnostics,
            "problems": self.problems,
        }


def run(
    model: Hierarchy,
    data: Groups,
    *,
    ml: bool = False,
    method: LocalIW | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    progress: Progress | None = None,
    effort: Effort | None = None,
    other_starts: Sequence[Vector] = (),
) -> Result:
    """Fit a model. The options are those of `platewise.fit`.

    The default fit also searches from `other_starts`, and keeps the greatest peak.
    """
    require_whole_number("seed", seed, least=0)
    if method is not None and not isinstance(method, LocalIW):
        raise ModelError(f"method must be None or a method such as LocalIW(16), not {method!r}.")
    rng, effort, num_groups = np.random.default_rng(seed), effort or Effort(), len(data.sizes)
    batches = None
    if batch_size is not None:
        require_whole_number("batch_size", batch_size, least=1)
        batches = minibatch.split(rng, num_groups, batch_size)
    elif method is None and num_groups >= 3 * PILOT_GROUPS:
        batches = np.split(rng.permutation(num_groups), [PILOT_GROUPS])

    with jax.enable_x64():
        target = Marginal.of(densities(model, ml=ml), data, batches, progress)
        start, pilot = target.model.global_start, target
        if method is not None:
            return _by_bound(rng, target, method, effort, ml=ml)
        if batch_size is not None:
            start = minibatch.train(rng, target, start, peak.first_count(target), ml=ml).mean
        elif batches is not None:
            share = len(data.group) / data.sizes[batches[0]].sum()
            pilot = target.on(target.batches[0], math.sqrt(share * num_groups / PILOT_GROUPS))
        tops = [peak.find_peak(rng, target, pilot, each, effort) for each in (start, *other_starts)]
        results = [_by_sweeps(rng, target, top, effort, ml) for top in _contenders(tops, ml=ml)]
        return _greatest(results)


def _contenders(tops: list[peak.Peak], *, ml: bool) -> list[peak.Peak]:
    """Keep the highest peak or, for a posterior, the distinct ones that may hold any mass."""
    if ml:
        return [max(tops, key=lambda top: top.last.value)]
    masses = [top.last.value + np.linalg.slogdet(top.curvature.root)[1] for top in tops]
    kept: list[peak.Peak] = []
    for index in np.argsort(masses)[::-1]:
        top = tops[index]
        gaps = [np.abs(top.position - other.position) / other.curvature.sd for other in kept]
        if masses[index] > max(masses) - 2 * _NEGLIGIBLE and all(gap.max() > 1 for gap in gaps):
            kept.append(top)
    return kept


def _greatest(results: list[Result]) -> Result:
    """Return the posterior of most evidence, which cannot be trusted if it misses a rival."""
    best, *others = sorted(results, key=lambda result: -result.value)
    for other in others:
        apart = np.abs(other.centre - best.centre) > best.draws.std(axis=0) / 2
        if apart.any() and other.value > best.value - _NEGLIGIBLE:
            cause = "The posterior has two separate peaks, and this is only the larger."
            step = "Centre the predictors that have group slopes, or simplify the model."
            return best._replace(problems=[*best.problems, Problem("unreliable", cause, step)])
    return best


def _by_sweeps(
    rng: np.random.Generator, target: Marginal, top: peak.Peak, effort: Effort, ml: bool
) -> Result:
    centre, shape, particles = top.position, top.curvature, top.particles
    target.settle(top.last)
    height, problems = peak.measure(rng, target, centre, particles.number, effort)
    if ml:
        cheap = peak.fewer(particles, target)
        problems += top.problems + probes.check_standard_errors(
            target, centre, height.value, shape, cheap
        )
        draws, diagnostics = correction.gaussian_draws(rng, centre, shape), {}
        outcome = ("log_likelihood", height.value, height.error, "maximum")
    else:
        # The peak only starts the samplers, whose own checks replace those that it failed.
        posterior = correction.correct(rng, target, top, height, effort)
        draws, particles, diagnostics = posterior.draws, posterior.particles, posterior.diagnostics
        centre, problems = draws.mean(axis=0), problems + posterior.problems
        outcome = ("log_evidence", posterior.log_evidence, posterior.error, posterior.tier)
    local = {"particles": particles.number, "worst_group_effective_size": height.effective_size}
    measure, value, error, tier = outcome
    return Result(
        centre=centre,
        shape=shape,
        draws=draws,
        measure=measure,
        value=value,
        error=error,
        tier=tier,
        diagnostics=local | diagnostics,
        problems=problems,
        target=target,
        particles=particles,
        settled=not top.problems and height.effective_size > 0,
    )


def _by_bound(
    rng: np.random.Generator, target: Marginal, method: LocalIW, effort: Effort, *, ml: bool
) -> Result:
    """Train on the bound, then judge its answer against the true marginal density."""
    q = minibatch.train(rng, target, target.model.global_start, method.particles, ml=ml)
    bound, error = minibatch.estimate_bound(rng, target, q, method.particles, ml=ml)
    particles = peak.fresh(rng, 4 * max(peak.first_count(target), method.particles))
    here, shape = newton.first_sweep(target, q.mean, particles), Curvature(q.root)
    height, problems = peak.measure(rng, target, q.mean, peak.first_count(target), effort)
    step = "Use more particles, or leave out the method to get the corrected fit."
    if ml:
        shape = newton.curvature(target, q.mean, particles, shape)
        bias = shape.distance(here.gradient)
        problems += probes.check_standard_errors(target, q.mean, height.value, shape, particles)
    else:
        found = probes.probe(rng, target, q.mean, shape, particles)
        bias = float(np.abs(here.gradient @ q.root + found.shift).max())
        cause = "The posterior of the global parameters is not the Gaussian that was fitted."
        problems += graded(found.spread, 0.25, 1, cause, "Leave out the method to correct it.")
    cause = f"The bound's optimum is about {bias:.2g} sd from the true answer."
    problems += graded(bias, 0.25, 0.5, cause, step)
    diagnostics = {
        "particles": method.particles,
        "worst_group_effective_size": height.effective_size,
    }
    draws, tier = correction.gaussian_draws(rng, q.mean, shape), "maximum" if ml else "variational"
    return Result(
        q.mean, shape, draws, "bound", bound, error, tier, diagnostics, problems, target, particles
    )
