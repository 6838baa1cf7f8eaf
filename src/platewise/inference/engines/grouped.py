"""The engine for independent groups: importance weights around each group's Laplace proposal."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from platewise.inference.job import Job
from platewise.inference.methods import LocalIW
from platewise.inference.optimise import multistart, proposal_adaptation
from platewise.inference.optimise.mode_search import Mode, find_mode, log_density_at
from platewise.inference.policy import Effort, first_count
from platewise.inference.result import FitStatus, Result
from platewise.integrate.grouped.linear import density as linear
from platewise.integrate.grouped.marginal import Marginal, Pilot
from platewise.integrate.marginal_density import Vector
from platewise.model.latent_gaussian import Globals, LatentGaussian
from platewise.runtime.executor import Executor
lazy from platewise.inference.engines import joint_grouped
lazy from platewise.inference.stochastic import bound_fit
lazy from platewise.model.shards import Shards

_MAX_ADAPTATIONS = 3
_PILOT_GROUPS, _PILOT_SHARE = 10_000, 0.02
_TRIAL_PARTICLES = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedEngine:
    """An `Engine` for a `Hierarchy`, or for a formula with at most one factor.

    Attributes:
        marginal: Lays the groups out, or is None if z is too large to be integrated out.
        job: Returns the model as a `Hierarchy`, with its data.
    """

    marginal: Callable[[Pilot | None], Marginal] | None
    job: Callable[[], Job]
    starts: Sequence[Vector]
    num_groups: int
    effort: Effort
    ml: bool
    log_concave: bool
    may_use_chains: bool

    @staticmethod
    def of(rng: np.random.Generator, job: Job, other_starts: Sequence[Vector]) -> GroupedEngine:
        start = job.model.global_start
        if job.suits_sweeps and job.batch_size is not None:
            trainer, _ = bound_fit.trained(rng, job, LocalIW(4, proposal="laplace", steps=400))
            start = np.array(trainer.state.parameters.q.mean)
        marginal = functools.partial(Marginal.of, job.model, job.source, job.executor)
        return GroupedEngine(
            marginal=marginal if job.suits_sweeps else None,
            job=lambda: job,
            starts=[start, *other_starts],
            num_groups=Shards.of(job.source).num_groups,
            effort=job.effort,
            ml=job.ml,
            log_concave=job.log_concave,
            may_use_chains=job.may_use_chains,
        )

    @staticmethod
    def of_formula(
        rows: LatentGaussian,
        model: Globals,
        executor: Executor,
        job: Callable[[], Job],
        *,
        log_concave: bool,
    ) -> GroupedEngine:
        """`job` is called only for a mixture of proposals, chains, or very many sweeps."""

        def marginal(pilot: Pilot | None) -> Marginal:
            compiled = functools.cache(lambda: Marginal.of(*job()[:2], executor, pilot))
            is_exact = rows.is_gaussian or not rows.factors
            compiled = None if is_exact else compiled
            return Marginal.of_formula(rows, model.derive, executor, pilot, compiled)

        return GroupedEngine(
            marginal=marginal,
            job=job,
            starts=model.starts,
            num_groups=int(linear.factor_of(rows).level.max()) + 1,
            effort=Effort(),
            ml=model.ml,
            log_concave=log_concave,
            may_use_chains=not model.ml,
        )

    def find_modes(self, rng: np.random.Generator) -> list[Mode] | FitStatus:
        effort, (start, *others) = self.effort, self.starts
        if self.marginal is None:
            return FitStatus.NOT_INTEGRABLE
        size = max(_PILOT_GROUPS, round(_PILOT_SHARE * self.num_groups))
        plain = self.marginal((rng, size) if self.num_groups >= 3 * size else None)
        if self.log_concave:
            return [find_mode(rng, plain, each, effort) for each in self.starts]

        cold, first = plain.forked(), _adapted(rng, plain, start, effort)
        if self.may_use_chains and effort.chain_iterations and _needs_chains(rng, first, effort):
            return FitStatus.NOT_INTEGRABLE
        first = _converged(rng, first, effort)
        modes = [first, *(_restarted(rng, first, each, effort) for each in others)]
        for density, start in multistart.starts(rng, cold, plain, first, ml=self.ml):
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
        assert isinstance(density, Marginal)
        # The result would otherwise hold a second copy of the rows.
        density = dataclasses.replace(density, compiled=None)
        diagnostics = {"particles": density.num_particles, "worst_group_effective_size": size}
        status = FitStatus.SUCCESSFUL if size > 0 and not mode.problems else FitStatus.NOT_CONVERGED
        result = posterior._replace(density=density, status=status)
        return result.after(diagnostics, [*mode.proposal_problems]).resampling()

    def sample_jointly(self, rng: np.random.Generator) -> Result:
        return joint_grouped.fit(rng, self.job())


def _adapted(rng: np.random.Generator, plain: Marginal, start: Vector, effort: Effort) -> Mode:
    """Alternate, with little effort, between the mode and the proposal that suits it."""
    modest = dataclasses.replace(effort, particles=2 * first_count(plain), steps=100)
    mode, problems = find_mode(rng, plain, start, modest), []
    for _ in range(_MAX_ADAPTATIONS):
        density, problems = proposal_adaptation.adapt(rng, plain, mode.position)
        if density is plain:
            density = plain.with_particles(*mode.density.particles[:2])
            # A mixture's modes cannot start the searches of a single proposal.
            last = density.sweep(mode.last.position) if mode.density.is_split else mode.last
            mode = mode._replace(density=density, last=last)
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
