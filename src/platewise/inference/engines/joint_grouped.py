"""The last resort: NUTS on theta and every z together, for a z that weighting cannot reach.

A locally annealed bound is trained first. The chains run in coordinates that standardise its
proposals, and it gives a lower bound on the evidence.
"""

import functools

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from platewise.inference.job import Job
from platewise.inference.methods import LocalAIS
from platewise.inference.posterior import nuts
from platewise.inference.result import Result
from platewise.inference.stochastic import bound_fit
from platewise.inference.stochastic.bounds.bound import Bound, BoundParameters
from platewise.inference.stochastic.bounds.draws import at_batch
from platewise.inference.stochastic.proposals.per_group import PerGroup, proposal_for
from platewise.model.batches import Batch
from platewise.montecarlo.logistic import log_standard_normal
from platewise.runtime.compilation import jit

# The numbers, over all groups, that dense proposals may have. Chains use them at every step.
_MAX_DENSE = 200_000

_Trained = tuple[Bound, BoundParameters, Batch]


def fit(rng: np.random.Generator, job: Job) -> Result:
    """Run chains on theta and every z, and return their draws with the bound."""
    size, groups = len(job.model.local_start), len(job.data.sizes)
    method = LocalAIS(4, proposal=proposal_for(job.model, job.data, _MAX_DENSE), steps=1600)
    trainer, _ = bound_fit.trained(rng, job._replace(batch_size=groups), method)
    bound, error = bound_fit.measure(rng, job, trainer)
    trained = trainer.objective, *at_batch(trainer.state, trainer.batches, 0)
    posterior, latents = nuts.sample(
        rng,
        Partial(_placed, trained),
        functools.partial(_starts, rng, trained),
        latent_size=size * groups,
        max_iterations=2 * job.effort.chain_iterations,
        executor=job.executor,
        roles=job.roles,
    )
    by_group = np.argsort(np.asarray(trainer.batches.group)[0])
    return posterior._replace(
        value=bound,
        error=error,
        measure="bound",
        model=job.model,
        draw_locals=lambda _, count: latents(count)[:, :, by_group],
    )


def _starts(rng: np.random.Generator, trained: _Trained) -> list[np.ndarray]:
    """Start at the proposal, but one chain at each z's reflection and one at another group's z.

    Chains that all start in one mode agree with each other, whatever they have missed.
    """
    _, (q, _, proposal), _ = trained
    assert isinstance(proposal, PerGroup)
    cut, (mean, root) = len(q.mean), map(np.asarray, proposal.at(np.zeros(len(q.mean))))
    starts = rng.standard_normal((nuts.CHAINS, cut + mean.size))
    for start, z in zip(starts, (-mean, np.roll(mean, 1, axis=1)), strict=False):
        if root.ndim == 2:
            points = (z - mean) / root
        else:
            points = np.linalg.solve(root.T, (z - mean).T[:, :, None])[:, :, 0].T
        moved = start + np.r_[np.zeros(cut), points.ravel()]
        if np.isfinite(jit(nuts.log_density)(Partial(_placed, trained), moved)):
            start[:] = moved
    return list(starts)


def _placed(trained: _Trained, flat: Array) -> tuple[Array, tuple[Array, Array]]:
    """Return the log density at standardised theta and z, and those two."""
    bound, parameters, batch = trained
    cut, dtype = len(parameters.q.mean), bound.local_start.dtype
    points = flat[cut:].reshape(-1, len(batch.group)).astype(dtype)
    log_ratio, placed = bound.log_ratio(parameters, batch, flat[:cut], points)
    return log_ratio + log_standard_normal(flat), placed
