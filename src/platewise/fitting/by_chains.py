"""The last resort: NUTS on theta and every z together, for a z that weighting cannot reach.

A locally annealed bound is trained first. The chains run in coordinates that standardise its
proposals, and it gives a lower bound on the evidence, and the z of new groups.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from platewise.fitting import by_bound, correction
from platewise.fitting.bounds import Bound, Parameters
from platewise.fitting.job import Job
from platewise.fitting.learner import Learner, at_batch
from platewise.fitting.methods import LocalAIS
from platewise.fitting.newton import Curvature
from platewise.fitting.programs import jit
from platewise.fitting.result import Result
from platewise.fitting.threads import in_parallel
from platewise.model.batches import Batch
from platewise.model.groups import Groups
from platewise.montecarlo import hamiltonian
from platewise.montecarlo.logistic import log_standard_normal

_CHAINS = 4
_WARM_UP = 400
_SEGMENT = 128
_WANTED = 1000
_WATCHED = 100
# The sizes of z, over all groups, that are worth a dense proposal, and a kept draw each step.
_MOST_DENSE = 200_000
_MOST_UNTHINNED = 16_384

Target = tuple[Bound, Parameters, Batch]


def fit(rng: np.random.Generator, job: Job) -> Result:
    """Run chains until the draws of theta are worth a thousand independent ones."""
    size, cut, groups = len(job.model.local_start), len(job.model.global_start), len(job.data.sizes)
    dense = groups * size * (size + cut) <= _MOST_DENSE
    method = LocalAIS(4, proposal="affine" if dense else "diagonal", steps=1600)
    learner, _ = by_bound.trained(rng, job._replace(batch_size=groups), method)
    bound, error = by_bound.measure(rng, job, learner)
    for acceptance in (0.85, 0.97):
        positions, z, run = _sample(rng, job, learner, acceptance)
        if run["divergent"] <= 0.01:
            break
    order = np.resize(rng.permutation(len(positions)), correction.NUM_DRAWS)
    draws, by_group = positions[order], np.argsort(np.asarray(learner.batches.group)[0])

    def draw_locals(seed: int, num_draws: int, new: Groups | None) -> np.ndarray:
        if new is None:
            return z[order[:num_draws]][:, :, by_group]
        return by_bound.local_draws(job, learner, draws, None, seed, num_draws, new)

    shape = Curvature(np.diag(draws.std(axis=0)))
    problems = correction.chain_problems(run["r_hat"], run["effective_draws"], run["divergent"])
    outcome = "bound", bound, error, "joint", run, problems
    return Result(job.model, draws.mean(axis=0), shape, draws, draw_locals, *outcome)


def _sample(
    rng: np.random.Generator, job: Job, learner: Learner, acceptance: float
) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
    target = learner.bound, *at_batch(learner.parameters, learner.batches, 0)
    total = len(job.model.local_start) * len(job.data.sizes)
    thinning = min(math.ceil(total / _MOST_UNTHINNED), 8)
    watched = rng.permutation(total)[:_WATCHED]

    def each_chain(program: Any, states: list, option: float) -> list:
        def run(task: tuple) -> Any:
            with jax.enable_x64():
                return jax.block_until_ready(jit(program)(target, *task, option))

        return list(
            in_parallel(run, list(zip(rng.integers(2**63, size=_CHAINS), states, strict=True)))
        )

    states = each_chain(_warm_up, _starts(rng, target), acceptance)
    segments, most = [], 2 * job.effort.chain_iterations
    while True:
        if job.progress is not None:
            job.progress("Running chains", len(segments) * _SEGMENT, most)
        states, outputs = zip(*each_chain(_advance, list(states), thinning), strict=True)
        segments.append([np.stack(each, axis=1) for each in zip(*outputs, strict=True)])
        positions, z, divergent = map(np.concatenate, zip(*segments, strict=True))
        r_hat, size = hamiltonian.mixing(positions)
        r_hat = max(r_hat, _r_hat_of_z(z.reshape(len(z), _CHAINS, -1), watched))
        if (r_hat <= 1.02 and size >= _WANTED) or len(positions) >= most:
            run = {"r_hat": r_hat, "effective_draws": size, "divergent": float(divergent.mean())}
            return np.concatenate(positions), np.concatenate(z), run


def _starts(rng: np.random.Generator, target: Target) -> list[np.ndarray]:
    """Start at the proposal, but one chain at each z's reflection and one at another group's z.

    Chains that all start in one mode agree with each other, whatever they have missed.
    """
    _, (q, _, proposal), _ = target
    cut, (mean, root) = len(q.mean), map(np.asarray, proposal.at(np.zeros(len(q.mean))))
    starts = rng.standard_normal((_CHAINS, cut + mean.size))
    for start, z in zip(starts, (-mean, np.roll(mean, 1, axis=1)), strict=False):
        if root.ndim == 2:
            points = (z - mean) / root
        else:
            points = np.linalg.solve(root.T, (z - mean).T[:, :, None])[:, :, 0].T
        moved = start + np.r_[np.zeros(cut), points.ravel()]
        if np.isfinite(jit(_log_density)(target, moved)):
            start[:] = moved
    return list(starts)


def _r_hat_of_z(z: np.ndarray, watched: np.ndarray) -> float:
    """Allow for the few among many that look worse by chance, but not for chains far apart."""
    apart = np.max(z.mean(axis=0).var(axis=0, ddof=1) / (z.var(axis=0).mean(axis=0) + 1e-30))
    return max(hamiltonian.mixing(z[..., watched])[0] - 0.02, math.sqrt(1 + apart) * (apart > 1))


def _placed(target: Target, flat: Array) -> tuple[Array, tuple[Array, Array]]:
    """Return the log density at standardised theta and z, and those two."""
    bound, parameters, batch = target
    cut, dtype = len(parameters.q.mean), parameters.proposal.mean.dtype
    points = flat[cut:].reshape(-1, len(batch.group)).astype(dtype)
    log_ratio, placed = bound.log_ratio(parameters, batch, flat[:cut], points)
    return log_ratio + log_standard_normal(flat), placed


def _log_density(target: Target, flat: Array) -> Array:
    return _placed(target, flat)[0]


def _warm_up(target: Target, seed: Array, start: Array, acceptance: Array) -> Any:
    import blackjax
    from blackjax.adaptation.base import get_filter_adapt_info_fn

    adaptation = blackjax.window_adaptation(
        blackjax.nuts,
        functools.partial(_log_density, target),
        initial_step_size=0.1,
        target_acceptance_rate=acceptance,  # type: ignore[arg-type]
        adaptation_info_fn=get_filter_adapt_info_fn(),
    )
    return tuple(adaptation.run(jax.random.key(seed), start, _WARM_UP)[0])  # type: ignore[call-arg]


def _advance(target: Target, seed: Array, tuned: Any, thinning: Array) -> Any:
    import blackjax

    kernel = blackjax.nuts(functools.partial(_log_density, target), **tuned[1]).step

    def kept_draw(state: Any, key: Array) -> tuple[Any, tuple[Array, Array, Array]]:
        def transition(index: Array, carried: tuple[Any, Array]) -> tuple[Any, Array]:
            state, info = kernel(jax.random.fold_in(key, index), carried[0])
            return state, carried[1] + info.is_divergent / thinning  # type: ignore[attr-defined]

        state, divergent = lax.fori_loop(0, thinning, transition, (state, jnp.zeros(())))
        position, z = _placed(target, state.position)[1]
        return state, (position, z, divergent)

    state, outputs = lax.scan(kept_draw, tuned[0], jax.random.split(jax.random.key(seed), _SEGMENT))
    return (state, tuned[1]), outputs
