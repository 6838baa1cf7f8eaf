"""Self-tuning HMC chains, in coordinates that standardise a skewed proposal."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from platewise.inference.posterior.proposal import skewed
from platewise.inference.posterior.proposal.skewed import Points, Skewed
from platewise.montecarlo import hamiltonian

Target = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Gives the log density and its gradient at each of a batch of points."""

_WARM_UP = (20, 40)
_ACCEPTANCE = 0.85
_MAX_STEPS = 24
_SEGMENT = 64
_MAX_RESTARTS = 2


class Run(NamedTuple):
    """One chain's draws after another's, the proposal from the warm-up, and the diagnostics."""

    draws: Points
    proposal: Skewed
    r_hat: float
    effective_size: float
    divergent_share: float


class _Segment(NamedTuple):
    visited: np.ndarray
    step_size: float
    divergences: int


def sample(
    rng: np.random.Generator,
    target: Target,
    proposal: Skewed,
    start: Points,
    *,
    is_enough: Callable[[Run], bool],
    max_iterations: int,
) -> Run:
    """Run a chain from each start until they agree, and together are enough."""
    last = _Segment(start[None], 0.3, 0)
    for iterations in _WARM_UP:
        last = _advance(rng, target, proposal, last, iterations, adapt=True)
        thinned = np.concatenate(last.visited[::2])
        proposal = skewed.refit(proposal, thinned, np.full(len(thinned), 1 / len(thinned)))
    last = _advance(rng, target, proposal, last, _WARM_UP[0], adapt=True)

    kept: list[_Segment] = []
    restarts = 0
    while True:
        last = _advance(rng, target, proposal, last, min(_SEGMENT, max_iterations), adapt=False)
        kept.append(last)
        draws = np.concatenate([segment.visited for segment in kept])
        share = sum(segment.divergences for segment in kept) / (len(draws) * len(start))
        if share > 0.01 and restarts < _MAX_RESTARTS:
            # Steps this long cannot enter some narrow part of the target.
            kept, restarts, last = [], restarts + 1, last._replace(step_size=last.step_size / 2)
            continue
        by_chain = np.concatenate(draws.swapaxes(0, 1))
        run = Run(by_chain, proposal, *hamiltonian.mixing(draws), share)
        if (run.r_hat <= 1.02 and is_enough(run)) or len(draws) >= max_iterations:
            return run


def _advance(
    rng: np.random.Generator,
    target: Target,
    proposal: Skewed,
    last: _Segment,
    iterations: int,
    *,
    adapt: bool,
) -> _Segment:
    evaluate = functools.partial(_standardised, target, proposal)
    state, step_size = evaluate(skewed.inverse(proposal, last.visited[-1])), last.step_size
    visited, divergences = [], 0
    for iteration in range(iterations):
        steps = min(math.ceil(2 / step_size), _MAX_STEPS)
        state, info = hamiltonian.transition(rng, evaluate, state, step_size, steps)
        if adapt:
            step_size *= math.exp(2 * (info.acceptance.mean() - _ACCEPTANCE) / (1 + iteration / 5))
        visited.append(skewed.forward(proposal, state.position)[0])
        divergences += int(info.divergent.sum())
    return _Segment(np.array(visited), step_size, divergences)


def _standardised(target: Target, proposal: Skewed, standard: Points) -> hamiltonian.State:
    points, log_volume = skewed.forward(proposal, standard)
    values, gradients = target(points)
    gradients = skewed.pull_back(proposal, standard, gradients)
    return hamiltonian.State(standard, values + log_volume, gradients)
