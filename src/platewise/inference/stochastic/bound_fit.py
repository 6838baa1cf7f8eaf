"""A fit by one of the bounds: train it, draw from it, and judge it against the true posterior."""

import functools
import math

import jax
import numpy as np

from platewise.inference.job import Job
from platewise.inference.methods import Method
from platewise.inference.optimise.hessian import Curvature
from platewise.inference.posterior import gaussian
from platewise.inference.result import NUM_DRAWS, Posterior, Result
from platewise.inference.stochastic import diagnosis, minibatch
from platewise.inference.stochastic.diagnosis import LEAVE_OUT
from platewise.inference.stochastic.learner import Learner
from platewise.inference.stochastic.minibatch import Training
from platewise.inference.verdict import Problem
from platewise.integrate.grouped.marginal import Positions
from platewise.model.groups import Groups

# Work is counted in numbers of data times particles.
_WORK_OF_A_STEP = 2**19
_WORK_OF_MEASURING = 2e8
_MIN_IN_A_BATCH = 128


def trained(rng: np.random.Generator, job: Job, method: Method) -> tuple[Learner, Training]:
    """Maximise the bound."""
    learner = _learner(rng, job, method)
    return learner, minibatch.train(rng, learner, method.steps, job.progress)


def measure(rng: np.random.Generator, job: Job, learner: Learner) -> tuple[float, float]:
    """Return the bound and its error, which is larger on large data."""
    most_draws = np.clip(_WORK_OF_MEASURING / _work(job.data, learner.bound.method), 16, 50_000)
    return minibatch.estimate_bound(rng, learner, int(most_draws), job.progress)


def fit(rng: np.random.Generator, job: Job, method: Method) -> Result:
    """Fit by the bound, with no correction. The verdict says whether it needed one."""
    target = diagnosis.marginal(rng, job) if job.suits_sweeps else None
    learner, training = trained(rng, job, method)
    bound, error = measure(rng, job, learner)
    centre, shape = learner.q.mean, Curvature(learner.q.matrix / learner.bound.spread)
    if not method.local:
        noise = rng.standard_normal((NUM_DRAWS, learner.bound.num_draws[0], len(centre)))
        seeds = rng.integers(2**63, size=len(noise))
        draws = learner.draw(noise, seeds, with_z=False)[0]
        centre, spread = draws.mean(axis=0), np.atleast_2d(np.cov(draws.T))
        shape = Curvature(np.linalg.cholesky(spread)) if np.isfinite(spread).all() else shape
        joint = noise, seeds
    else:
        draws, joint = None, None

    cause = "Training did not settle." if math.isfinite(bound) else "The bound is not finite."
    failed = not (training.converged and math.isfinite(bound))
    problems = [Problem("caution", cause, LEAVE_OUT)] if failed else []
    if target is None:
        cause = "z is too large to check the bound's answer against the true posterior."
        density, of_theta, of_z = None, [], [Problem("caution", cause, LEAVE_OUT)]
    else:
        more = "Use more particles"
        density, shape, _, of_theta, of_z = diagnosis.judge(rng, job, target, centre, shape, more)
    draws = gaussian.draws(rng, centre, shape) if draws is None else draws
    # Nothing checks the bound's own particles, which may miss a mode or a correlation.
    from_bound = functools.partial(_local_draws, learner, draws, joint)
    draw_locals = from_bound if density is None or of_z else None
    posterior = Posterior(
        draws=draws,
        value=bound,
        error=error,
        tier="maximum" if job.ml else "variational",
        diagnostics={"particles": method.particles, "steps": training.steps},
        problems=problems + of_theta + of_z,
        centre=centre,
        is_bound=True,
        density=density,
    )
    return Result.of(posterior, shape, ml=job.ml, model=job.model, draw_locals=draw_locals)


def _local_draws(
    learner: Learner,
    positions: Positions,
    joint: tuple[np.ndarray, np.ndarray] | None,
    seed: int,
    num_draws: int,
) -> np.ndarray:
    """Draw z given each theta. A global bound drew them together, from the noise in `joint`."""
    rng, q = np.random.default_rng(seed), learner.q
    with jax.enable_x64():
        if joint is not None:
            return learner.draw(*(each[:num_draws] for each in joint), with_z=True)[1]
        noise = np.linalg.solve(q.matrix, (positions[:num_draws] - q.mean).T).T[:, None]
        return learner.draw(noise, rng.integers(2**63, size=num_draws), with_z=True)[1]


def _work(data: Groups, method: Method) -> int:
    numbers = sum(leaf.size for leaf in jax.tree.leaves(data.rows))
    return numbers * method.particles * (3 if method.annealed else 1)


def _learner(rng: np.random.Generator, job: Job, method: Method) -> Learner:
    batch_size = num_groups = len(job.data.sizes)
    if method.local:
        affordable = _WORK_OF_A_STEP * num_groups // _work(job.data, method)
        batch_size = job.batch_size or max(affordable, _MIN_IN_A_BATCH)
    if job.progress is not None:
        job.progress("Compiling", 0, 1)
    return Learner.of(rng, job.model, job.data, method, batch_size)
