"""The engine for independent groups: importance weights around each group's Laplace proposal."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from platewise.inference.engines import joint_grouped
from platewise.inference.job import Job
from platewise.inference.methods import LocalIW
from platewise.inference.optimise import multistart, proposal_adaptation
from platewise.inference.optimise.mode_search import Mode, find_mode, log_density_at
from platewise.inference.policy import Effort, first_count
from platewise.inference.result import FitStatus, Result
from platewise.inference.stochastic import bound_fit
from platewise.integrate.grouped.marginal import Marginal
from platewise.integrate.marginal_density import Vector
from platewise.model.shards import Shards

_MAX_ADAPTATIONS = 3
_PILOT_GROUPS, _PILOT_SHARE = 10_000, 0.02
_TRIAL_PARTICLES = 1024


@dataclasses.dataclass(frozen=True)
class GroupedEngine:
    """An `Engine` for a `Hierarchy`."""

    job: Job
    other_starts: Sequence[Vector]

    @property
    def effort(self) -> Effort:
        return self.job.effort

    def find_modes(self, rng: np.random.Generator) -> list[Mode] | FitStatus:
        job, effort = self.job, self.effort
        if not job.suits_sweeps:
            return FitStatus.NOT_INTEGRABLE
        num_groups, start = Shards.of(job.source).num_groups, job.model.global_start
        size = max(_PILOT_GROUPS, round(_PILOT_SHARE * num_groups))
        pilot = (rng, size) if num_groups >= 3 * size else None
        plain = Marginal.of(job.model, job.source, job.executor, pilot)
        if job.batch_size is not None:
            trainer, _ = bound_fit.trained(rng, job, LocalIW(4, proposal="laplace", steps=400))
            start = np.array(trainer.state.parameters.q.mean)
        if job.log_concave:
            return [find_mode(rng, plain, each, effort) for each in (start, *self.other_starts)]

        cold, first = plain.forked(), _adapted(rng, plain, start, effort)
        if job.may_use_chains and effort.chain_iterations and _needs_chains(rng, first, effort):
            return FitStatus.NOT_INTEGRABLE
        first = _converged(rng, first, effort)
        modes = [first, *(_restarted(rng, first, each, effort) for each in self.other_starts)]
        for density, start in multistart.starts(rng, cold, plain, first, ml=job.ml):
            modes.append(_converged(rng, _adapted(rng, density, start, effort), effort))
        return modes

    def refine(self, rng: np.random.Generator, mode: Mode) -> tuple[Mode, float]:
        """Also return the worst group's effective number of particles."""
        mode.density.warm_start(mode.last)
        found, problems = log_density_at(rng, mode.density, mode.position, self.effort)
        problems = [*mode.proposal_problems, *problems]
        mode = mode._replace(value=found.value, error=found.error, proposal_problems=problems)
        return mode, found.effective_size

    def judge(self, mode: Mode, size: float, posterior: Result, /) -> Result:
        density = posterior.density or mode.density
        diagnostics = {"particles": density.num_particles, "worst_group_effective_size": size}
        status = FitStatus.SUCCESSFUL if size > 0 and not mode.problems else FitStatus.NOT_CONVERGED
        result = posterior._replace(model=self.job.model, density=density, status=status)
        return result.after(diagnostics, [*mode.proposal_problems]).resampling()

    def sample_jointly(self, rng: np.random.Generator) -> Result:
        return joint_grouped.fit(rng, self.job)


def _adapted(rng: np.random.Generator, plain: Marginal, start: Vector, effort: Effort) -> Mode:
    """Alternate, with little effort, between the mode and the proposal that suits it."""
    modest = dataclasses.replace(effort, particles=2 * first_count(plain), steps=100)
    mode, problems = find_mode(rng, plain, start, modest), []
    for _ in range(_MAX_ADAPTATIONS):
        density, problems = proposal_adaptation.adapt(rng, plain, mode.position)
        if density is plain:
            mode = mode._replace(density=plain.with_particles(*mode.density.particles[:2]))
            break
        before, mode = mode, find_mode(rng, density, mode.position, modest)
        if np.abs((mode.position - before.position) / mode.curvature.sd).max() < 1:
            break
    return mode._replace(proposal_problems=problems)


def _needs_chains(rng: np.random.Generator, mode: Mode[Marginal], effort: Effort) -> bool:
    """Tell whether the weights are poor where chains, which keep to one mode of z, might do."""
    if mode.density.is_split:
        return False
    trial = dataclasses.replace(effort, particles=_TRIAL_PARTICLES)
    return bool(log_density_at(rng, mode.density, mode.position, trial, slack=4)[1])


def _converged(rng: np.random.Generator, mode: Mode, effort: Effort) -> Mode:
    return _restarted(rng, mode, mode.position, effort) if mode.problems else mode


def _restarted(rng: np.random.Generator, mode: Mode, start: Vector, effort: Effort) -> Mode:
    """Search again, with the proposal that was adapted to `mode`."""
    found = find_mode(rng, mode.density, start, effort)
    return found._replace(proposal_problems=mode.proposal_problems)
