"""BlackJAX's NUTS on theta and every z together, run until its chains agree."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
lazy import blackjax
lazy from blackjax.adaptation.base import get_filter_adapt_info_fn

from platewise.inference.optimise.bfgs import Curvature
from platewise.inference.posterior import tiers
from platewise.inference.posterior.sampling import Roles, width_problems
from platewise.inference.verdict import Problem
from platewise.integrate.grouped.marginal import Positions
from platewise.montecarlo import spread
from platewise.montecarlo.diagnostics import r_hat_and_ess
from platewise.runtime.compilation import jit
from platewise.runtime.progress import Progress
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

Target = Callable[[Array], tuple[Array, tuple[Array, Array]]]
"""A pytree that gives the log density at a flat point, and the theta and z that it stands for."""


class Run(NamedTuple):
    """The draws of theta, in random order. The z of draw i is `z[order[i]]`."""

    draws: Positions
    z: np.ndarray
    order: np.ndarray
    diagnostics: dict[str, float]

    @property
    def shape(self) -> Curvature:
        return Curvature(np.diag(self.draws.std(axis=0)))

    @property
    def problems(self) -> list[Problem]:
        r_hat, size, divergent, width_error = self.diagnostics.values()
        return tiers.chain_problems(r_hat, size, divergent) or width_problems(width_error)


def sample(
    rng: np.random.Generator,
    target: Target,
    starts: Callable[[], list[np.ndarray]],
    total: int,
    max_iterations: int,
    progress: Progress | None,
    roles: Roles,
) -> Run:
    """Run chains until the draws of theta are worth a thousand, and know their intervals' widths.

    `total` is the size of all z.
    """
    for acceptance in (0.85, 0.97):
        positions, z, run = _sample(
            rng, target, starts, total, acceptance, max_iterations, progress, roles
        )
        if run["divergent"] <= 0.01:
            break
    order = np.resize(rng.permutation(len(positions)), tiers.NUM_DRAWS)
    return Run(positions[order], z, order, run)


def _sample(
    rng: np.random.Generator,
    target: Target,
    starts: Callable[[], list[np.ndarray]],
    total: int,
    acceptance: float,
    most: int,
    progress: Progress | None,
    roles: Roles,
) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
    thinning = min(math.ceil(total / _MAX_UNTHINNED), 8)
    watched = rng.permutation(total)[:_WATCHED]

    def each_chain(program: Any, states: list, option: float) -> list:
        def run(task: tuple) -> Any:
            with jax.enable_x64():
                return jax.block_until_ready(jit(program)(target, *task, option))

        return list(
            in_parallel(run, list(zip(rng.integers(2**63, size=CHAINS), states, strict=True)))
        )

    states = each_chain(_warm_up, starts(), acceptance)
    segments = []
    while True:
        if progress is not None:
            progress("Running chains", len(segments) * _SEGMENT, most)
        states, outputs = zip(*each_chain(_advance, list(states), thinning), strict=True)
        segments.append([np.stack(each, axis=1) for each in zip(*outputs, strict=True)])
        positions, z, divergent = map(np.concatenate, zip(*segments, strict=True))
        r_hat, size = r_hat_and_ess(positions)
        r_hat = max(r_hat, _r_hat_of_z(z.reshape(len(z), CHAINS, -1), watched))
        error = _width_error(positions, roles)
        is_enough = r_hat <= 1.02 and size >= _WANTED and error <= _WANTED_WIDTH_ERROR
        if is_enough or len(positions) >= most:
            run = {"r_hat": r_hat, "effective_draws": size, "divergent": float(divergent.mean())}
            return np.concatenate(positions), np.concatenate(z), run | {"interval_error": error}


def _width_error(positions: np.ndarray, roles: Roles) -> float:
    """A chain can mix well in the bulk, and visit a long tail only in rare, long excursions."""
    by_chain = np.concatenate(positions.swapaxes(0, 1))
    equal, batch = np.full(len(by_chain), 1 / len(by_chain)), len(positions) // _BATCHES_OF_A_CHAIN
    with np.errstate(all="ignore"):
        return spread.errors(roles.reported(by_chain), equal, batch).width


def _r_hat_of_z(z: np.ndarray, watched: np.ndarray) -> float:
    """Allow for the few among many that look worse by chance, but not for chains far apart."""
    apart = np.max(z.mean(axis=0).var(axis=0, ddof=1) / (z.var(axis=0).mean(axis=0) + 1e-30))
    return max(r_hat_and_ess(z[..., watched])[0] - 0.02, math.sqrt(1 + apart) * (apart > 1))


def log_density(target: Target, flat: Array) -> Array:
    return target(flat)[0]


def _warm_up(target: Target, seed: Array, start: Array, acceptance: Array) -> Any:
    adaptation = blackjax.window_adaptation(
        blackjax.nuts,
        functools.partial(log_density, target),
        initial_step_size=0.1,
        target_acceptance_rate=acceptance,  # type: ignore[arg-type]
        adaptation_info_fn=get_filter_adapt_info_fn(),
    )
    return tuple(adaptation.run(jax.random.key(seed), start, _WARM_UP)[0])  # type: ignore[call-arg]


def _advance(target: Target, seed: Array, tuned: Any, thinning: Array) -> Any:
    kernel = blackjax.nuts(functools.partial(log_density, target), **tuned[1]).step

    def kept_draw(state: Any, key: Array) -> tuple[Any, tuple[Array, Array, Array]]:
        def transition(index: Array, carried: tuple[Any, Array]) -> tuple[Any, Array]:
            state, info = kernel(jax.random.fold_in(key, index), carried[0])
            return state, carried[1] + info.is_divergent / thinning  # type: ignore[attr-defined]

        state, divergent = lax.fori_loop(0, thinning, transition, (state, jnp.zeros(())))
        position, z = target(state.position)[1]
        return state, (position, z, divergent)

    state, outputs = lax.scan(kept_draw, tuned[0], jax.random.split(jax.random.key(seed), _SEGMENT))
    return (state, tuned[1]), outputs
