"""BlackJAX's NUTS on theta and every z together, run until its chains agree."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
lazy import blackjax
lazy from blackjax.adaptation.base import get_filter_adapt_info_fn

from platewise.inference.job import Roles
from platewise.inference.posterior.sampling import Chains
from platewise.inference.result import NUM_DRAWS, Result
from platewise.inference.verdict import LIMITS
from platewise.montecarlo.diagnostics import r_hat_and_ess
from platewise.runtime.compilation import jit
from platewise.runtime.executor import Executor
from platewise.runtime.threads import in_parallel

CHAINS = 4
_WARM_UP = 400
_SEGMENT = 128
_WANTED = 1000
_WANTED_WIDTH_ERROR = 0.04
_BATCHES_OF_A_CHAIN = 16
_WATCHED = 100
# The size of z, over all groups, that is worth a kept draw each step.
_MAX_UNTHINNED = 16_384

JointDensity = Callable[[Array], tuple[Array, tuple[Array, Array]]]
"""A pytree that gives the log density at a flat point, and the theta and z that it stands for."""


def sample(
    rng: np.random.Generator,
    density: JointDensity,
    starts: Callable[[], list[np.ndarray]],
    *,
    latent_size: int,
    max_iterations: int,
    executor: Executor,
    roles: Roles,
) -> tuple[Result, Callable[[int], np.ndarray]]:
    """Run chains until the draws of theta are worth a thousand, and know their intervals' widths.

    Returns:
        Those draws in random order, and a function that gives the z of the first so many.
    """
    thinning = min(math.ceil(latent_size / _MAX_UNTHINNED), 8)

    def each_chain(program: Callable, states: Sequence, option: float) -> list:
        def run(task: tuple) -> Any:
            with jax.enable_x64():
                return jax.block_until_ready(jit(program)(density, *task, option))

        seeds = rng.integers(2**63, size=CHAINS)
        return list(in_parallel(run, list(zip(seeds, states, strict=True))))

    def attempt(acceptance: float) -> tuple[Result, np.ndarray]:
        watched = rng.permutation(latent_size)[:_WATCHED]
        states, segments = each_chain(_warm_up, starts(), acceptance), []
        while True:
            executor.during("Running chains").report(len(segments) * _SEGMENT, max_iterations)
            states, outputs = zip(*each_chain(_advance, states, thinning), strict=True)
            segments.append([np.stack(each, axis=1) for each in zip(*outputs, strict=True)])
            positions, z, divergent = map(np.concatenate, zip(*segments, strict=True))
            run = Chains(positions, float(divergent.mean()))
            run.r_hat = max(run.r_hat, _r_hat_of_z(z.reshape(len(z), CHAINS, -1), watched))
            error = run.errors(roles.reported, _BATCHES_OF_A_CHAIN).width
            is_precise = run.effective_size >= _WANTED and error <= _WANTED_WIDTH_ERROR
            if (run.have_mixed and is_precise) or run.length >= max_iterations:
                return run.posterior(np.concatenate(positions), "joint", error), np.concatenate(z)

    found, z = attempt(0.85)
    if found.diagnostics["divergent"] > LIMITS["divergent"]:
        found, z = attempt(0.97)
    order = np.resize(rng.permutation(len(z)), NUM_DRAWS)
    return found._replace(draws=found.draws[order]), lambda count: z[order[:count]]


def _r_hat_of_z(z: np.ndarray, watched: np.ndarray) -> float:
    """Allow for the few among many that look worse by chance, but not for chains far apart."""
    apart = np.max(z.mean(axis=0).var(axis=0, ddof=1) / (z.var(axis=0).mean(axis=0) + 1e-30))
    return max(r_hat_and_ess(z[..., watched])[0] - 0.02, math.sqrt(1 + apart) * (apart > 1))


def log_density(density: JointDensity, flat: Array) -> Array:
    return density(flat)[0]


def _warm_up(density: JointDensity, seed: Array, start: Array, acceptance: Array) -> Any:
    adaptation = blackjax.window_adaptation(
        blackjax.nuts,
        functools.partial(log_density, density),
        initial_step_size=0.1,
        target_acceptance_rate=acceptance,  # type: ignore[arg-type]
        adaptation_info_fn=get_filter_adapt_info_fn(),
    )
    return tuple(adaptation.run(jax.random.key(seed), start, _WARM_UP)[0])  # type: ignore[call-arg]


def _advance(density: JointDensity, seed: Array, tuned: Any, thinning: Array) -> Any:
    kernel = blackjax.nuts(functools.partial(log_density, density), **tuned[1]).step

    def kept_draw(state: Any, key: Array) -> tuple[Any, tuple[Array, Array, Array]]:
        def transition(index: Array, carried: tuple[Any, Array]) -> tuple[Any, Array]:
            state, info = kernel(jax.random.fold_in(key, index), carried[0])
            return state, carried[1] + info.is_divergent / thinning  # type: ignore[attr-defined]

        state, divergent = lax.fori_loop(0, thinning, transition, (state, jnp.zeros(())))
        position, z = density(state.position)[1]
        return state, (position, z, divergent)

    state, outputs = lax.scan(kept_draw, tuned[0], jax.random.split(jax.random.key(seed), _SEGMENT))
    return (state, tuned[1]), outputs
