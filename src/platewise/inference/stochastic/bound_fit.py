"""A fit by one of the bounds: train it, draw from it, and check it against the true posterior."""

import functools
import math

import jax
import numpy as np

from platewise.inference.job import Job
from platewise.inference.methods import Method
from platewise.inference.optimise.hessian import Curvature
from platewise.inference.posterior import gaussian
from platewise.inference.result import NUM_DRAWS, Result
from platewise.inference.stochastic import diagnostics
from platewise.inference.stochastic.bounds import training
from platewise.inference.stochastic.bounds.draws import resampled
from platewise.inference.stochastic.bounds.training import BoundTrainer
from platewise.inference.stochastic.diagnostics import LEAVE_OUT
from platewise.inference.verdict import Problem
from platewise.integrate.marginal_density import Positions
from platewise.model.groups import Groups

# Work is counted in numbers of data times particles.
_WORK_OF_A_STEP = 2**19
_WORK_OF_MEASURING = 2e8
_MIN_IN_A_BATCH = 128


def trained(
    rng: np.random.Generator, job: Job, method: Method
) -> tuple[BoundTrainer, tuple[int, bool]]:
    """Maximise the bound. Also return the steps taken, and whether they were enough."""
    batch_size = num_groups = len(job.data.sizes)
    if method.local:
        affordable = _WORK_OF_A_STEP * num_groups // _work(job.data, method)
        batch_size = job.batch_size or max(affordable, _MIN_IN_A_BATCH)
    job.executor.during("Compiling").report(0, 1)
    trainer = training.initial_trainer(rng, job.model, job.data, method, batch_size)
    return trainer, training.train(rng, trainer, job.executor, steps=method.steps)


def measure(rng: np.random.Generator, job: Job, trainer: BoundTrainer) -> tuple[float, float]:
    """Return the bound and its error, which is larger on large data."""
    max_draws = np.clip(_WORK_OF_MEASURING / _work(job.data, trainer.objective.method), 16, 50_000)
    return training.estimate_bound(rng, trainer, int(max_draws), job.executor)


def fit(rng: np.random.Generator, job: Job, method: Method) -> Result:
    """Fit by the bound, with no correction. The verdict says whether it needed one."""
    density = diagnostics.marginal(rng, job) if job.suits_sweeps else None
    trainer, (steps, converged) = trained(rng, job, method)
    bound, error = measure(rng, job, trainer)
    q, draws, joint = training.q_of(trainer), None, None
    centre, curvature = np.asarray(q.mean), Curvature(q.matrix / trainer.objective.spread)
    if not method.local:
        noise = rng.standard_normal((NUM_DRAWS, trainer.objective.num_draws[0], len(centre)))
        joint = noise, rng.integers(2**63, size=len(noise))
        draws = resampled(trainer, *joint, with_z=False)[0]
        centre, covariance = draws.mean(axis=0), np.atleast_2d(np.cov(draws.T))
        if np.isfinite(covariance).all():
            curvature = Curvature(np.linalg.cholesky(covariance))

    cause = "Training did not settle." if math.isfinite(bound) else "The bound is not finite."
    failed = not (converged and math.isfinite(bound))
    problems = [Problem("caution", cause, LEAVE_OUT)] if failed else []
    if density is None:
        cause = "z is too large to check the bound's answer against the true posterior."
        of_z = [Problem("caution", cause, LEAVE_OUT)]
    else:
        found = diagnostics.check(rng, job, density, centre, curvature, "Use more particles")
        density, curvature, of_z = found.density, found.curvature, found.of_z
        problems += found.of_theta
    draws = gaussian.draws(rng, centre, curvature) if draws is None else draws
    result = Result(
        draws=draws,
        value=bound,
        error=error,
        tier="maximum" if job.ml else "variational",
        diagnostics={"particles": method.particles, "steps": steps},
        problems=problems + of_z,
        measure="bound",
        estimate=centre,
        measured_curvature=curvature,
        model=job.model,
        density=density,
    )
    if not of_z:
        return result.resampling()
    # Nothing checks the bound's own particles, which may miss a mode or a correlation.
    return result._replace(draw_locals=functools.partial(_local_draws, trainer, draws, joint))


def _local_draws(
    trainer: BoundTrainer,
    positions: Positions,
    joint: tuple[np.ndarray, np.ndarray] | None,
    seed: int,
    num_draws: int,
) -> np.ndarray:
    """Draw z given each theta. A global bound drew them together, from the noise in `joint`."""
    if joint is None:
        q = training.q_of(trainer)
        noise = np.linalg.solve(q.matrix, (positions[:num_draws] - q.mean).T).T[:, None]
        joint = noise, np.random.default_rng(seed).integers(2**63, size=num_draws)
    return resampled(trainer, joint[0][:num_draws], joint[1][:num_draws], with_z=True)[1]


def _work(data: Groups, method: Method) -> int:
    numbers = sum(leaf.size for leaf in jax.tree.leaves(data.rows))
    return numbers * method.particles * (3 if method.annealed else 1)
