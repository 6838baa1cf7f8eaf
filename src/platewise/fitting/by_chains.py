"""The last resort: NUTS on theta and every z together, for a z that weighting cannot reach.

A locally annealed bound is trained first. The chains run in coordinates that standardise its
proposals, and it gives a lower bound on the evidence, and the z of new groups.
"""

import functools

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from platewise.fitting import by_bound, nuts
from platewise.fitting.bounds import Bound, Parameters
from platewise.fitting.job import Job
from platewise.fitting.learner import Learner, at_batch
from platewise.fitting.marginal import Positions
from platewise.fitting.methods import LocalAIS, ProposalName
from platewise.fitting.peak import Effort
from platewise.fitting.programs import jit
from platewise.fitting.result import Result
from platewise.fitting.variational import Variational
from platewise.model.batches import Batch
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities
from platewise.montecarlo.logistic import log_standard_normal

# The numbers, over all groups, that dense proposals may have. Chains use them at every step.
_MOST_DENSE, _MOST_DENSE_IF_NEW = 200_000, 2**20

Target = tuple[Bound, Parameters, Batch]


def fit(rng: np.random.Generator, job: Job) -> Result:
    """Run chains until the draws of theta are worth a thousand independent ones."""
    size, groups = len(job.model.local_start), len(job.data.sizes)
    method = LocalAIS(4, proposal=_proposal(job, _MOST_DENSE), steps=1600)
    learner, _ = by_bound.trained(rng, job._replace(batch_size=groups), method)
    bound, error = by_bound.measure(rng, job, learner)
    target = learner.bound, *at_batch(learner.parameters, learner.batches, 0)
    starts, most = functools.partial(_starts, rng, target), 2 * job.effort.chain_iterations
    run = nuts.sample(rng, Partial(_placed, target), starts, size * groups, most, job.progress)
    draws, by_group = run.draws, np.argsort(np.asarray(learner.batches.group)[0])

    def draw_locals(seed: int, num_draws: int, new: Groups | None) -> np.ndarray:
        if new is None:
            return run.z[run.order[:num_draws]][:, :, by_group]
        return by_bound.local_draws(job, learner, draws, None, seed, num_draws, new)

    outcome = "bound", bound, error, "joint", run.diagnostics, run.problems
    return Result(job.model, draws.mean(axis=0), run.shape, draws, draw_locals, *outcome)


def of_new_groups(
    model: Densities, positions: Positions, seed: int, num_draws: int, new: Groups
) -> np.ndarray:
    """Draw new groups' z from nothing but the draws of theta, by learning proposals for them."""
    job = Job(model, new, None, None, Effort(), log_concave=False)
    method = LocalAIS(8, proposal=_proposal(job, _MOST_DENSE_IF_NEW))
    learner = Learner.of(np.random.default_rng(seed), model, new, method, len(new.sizes))
    q = Variational(positions.mean(axis=0), np.linalg.cholesky(np.atleast_2d(np.cov(positions.T))))
    learner.parameters = learner.parameters._replace(shared=learner.parameters.shared._replace(q=q))
    return by_bound.local_draws(job, learner, positions, None, seed, num_draws, new)


def _proposal(job: Job, most_numbers: int) -> ProposalName:
    size, cut = len(job.model.local_start), len(job.model.global_start)
    return "affine" if len(job.data.sizes) * size * (size + cut) <= most_numbers else "diagonal"


def _starts(rng: np.random.Generator, target: Target) -> list[np.ndarray]:
    """Start at the proposal, but one chain at each z's reflection and one at another group's z.

    Chains that all start in one mode agree with each other, whatever they have missed.
    """
    _, (q, _, proposal), _ = target
    cut, (mean, root) = len(q.mean), map(np.asarray, proposal.at(np.zeros(len(q.mean))))
    starts = rng.standard_normal((nuts.CHAINS, cut + mean.size))
    for start, z in zip(starts, (-mean, np.roll(mean, 1, axis=1)), strict=False):
        if root.ndim == 2:
            points = (z - mean) / root
        else:
            points = np.linalg.solve(root.T, (z - mean).T[:, :, None])[:, :, 0].T
        moved = start + np.r_[np.zeros(cut), points.ravel()]
        if np.isfinite(jit(nuts.log_density)(Partial(_placed, target), moved)):
            start[:] = moved
    return list(starts)


def _placed(target: Target, flat: Array) -> tuple[Array, tuple[Array, Array]]:
    """Return the log density at standardised theta and z, and those two."""
    bound, parameters, batch = target
    cut, dtype = len(parameters.q.mean), parameters.proposal.mean.dtype
    points = flat[cut:].reshape(-1, len(batch.group)).astype(dtype)
    log_ratio, placed = bound.log_ratio(parameters, batch, flat[:cut], points)
    return log_ratio + log_standard_normal(flat), placed
