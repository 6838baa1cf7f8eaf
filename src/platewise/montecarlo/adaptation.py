"""Step-size adaptation for HMC, and the loop that runs adapting chains on the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
lazy from jaxtyping import Float

from platewise.montecarlo import hmc

ValueAndGradient = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Gives the log density and its gradient at each of a batch of points, which are rows."""

_HOST_ACCEPTANCE = 0.85
_TRAJECTORY_LENGTH = 2
_MAX_STEPS = 24


def adapt_step_size(log_step: Any, acceptance: Any, rate: Any, target: Any = 0.75) -> Any:
    """Take a Robbins-Monro step towards the log step size whose mean acceptance is `target`."""
    return log_step + rate * (acceptance - target)


class Segment(NamedTuple):
    """Some transitions of all chains, the step size after them, and how many diverged."""

    positions: Float[np.ndarray, "transitions chains dimension"]
    step_size: float
    divergences: int


def run_chains(
    rng: np.random.Generator,
    log_density: ValueAndGradient,
    start: Float[np.ndarray, "chains dimension"],
    step_size: float,
    rates: Iterable[float],
) -> Segment:
    """Take a transition for each rate of adaptation. The chains are exact where it is zero."""

    def at(position: np.ndarray) -> hmc.HMCState[np.ndarray]:
        values, gradients = log_density(position.T)
        return hmc.HMCState(position=position, log_density=values, gradient=gradients.T)

    target = hmc.HMCTarget(at, lambda position: at(position).gradient)
    state, positions, divergences = at(start.T), [], 0
    for rate in rates:
        num_steps = min(math.ceil(_TRAJECTORY_LENGTH / step_size), _MAX_STEPS)
        noise = hmc.noise_from_generator(rng, state.position)
        state, info = hmc.transition(noise, target, state, step_size, num_steps)
        step_size *= math.exp(adapt_step_size(0, info.acceptance.mean(), rate, _HOST_ACCEPTANCE))
        positions.append(state.position.T)
        divergences += int(info.divergent.sum())
    return Segment(positions=np.array(positions), step_size=step_size, divergences=divergences)
