"""Uncorrected Hamiltonian annealing, from a standard normal q to a target p.

Each step refreshes some of the momentum, and takes one leapfrog step on q^(1 - beta) p^beta
with no Metropolis test, so the weight is differentiable. It is unbiased for the target's
normaliser whatever the schedule (Geffner and Domke, "MCMC Variational Inference via Uncorrected
Hamiltonian Annealing").

A step with a large error of energy, of either sign, is refused, and the momentum is reversed. The
step back has the opposite error, so the map is still one to one and keeps volume, and the weight
is still unbiased. Without that, a rare unstable run would cost more than annealing gains.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from platewise.montecarlo.annealing import run_annealing
from platewise.montecarlo.hmc import AnyArray, HMCState, differentiated, leapfrog
from platewise.runtime import backend

Points = Float[Array, "dimension chains"]

# Any force leaves the weight unbiased. A bounded one keeps unstable steps from exploding.
_MAX_FORCE = 10.0
_MAX_ERROR = 3.0


class Schedule[A: AnyArray](NamedTuple):
    """What annealing learns, unconstrained.

    Attributes:
        log_step: A step size for each coordinate, which is the same as a diagonal mass.
        log_step_slope: Its growth with beta.
        persistence: The logit of the share of momentum that is kept.
        log_gaps: The gaps between 0, the betas and 1, up to a constant.
    """

    log_step: A
    log_step_slope: A
    persistence: A
    log_gaps: A

    @staticmethod
    def first(dimension: int, num_steps: int, step: float, dtype: type) -> Schedule:
        return Schedule(
            log_step=np.full(dimension, np.log(step), dtype),
            log_step_slope=np.zeros((), dtype),
            persistence=np.asarray(1.5, dtype),
            log_gaps=np.zeros(num_steps + 1, dtype),
        )

    def moved(self, change: Schedule, _: Array) -> Schedule:
        return jax.tree.map(lambda old, step: old + 0.2 * step, self, change)

    def shortened(self, amount: Array) -> Schedule:
        return self._replace(log_step=self.log_step - amount.astype(self.log_step.dtype))


class Annealed(NamedTuple):
    """The chains' ends and log weights, and the makings of a control variate.

    Attributes:
        end: The last points.
        log_weights: Their log weights.
        surrogate: What to differentiate for those.
        refused: The share of chains in which a step was refused.
        shadow: The path that the same noise takes under q's exact flow. Every point of it is
            standard normal, and it follows the real path as closely as q does p.
        shares: What each point of a path counts for in the log weight.
    """

    end: Points
    log_weights: Float[Array, " chains"]
    surrogate: Float[Array, " chains"]
    refused: Float[Array, ""]
    shadow: Float[Array, "dimension points chains"]
    shares: Float[Array, " points"]


def anneal(
    noise: Float[Array, "steps dimension chains"],
    log_ratio: Callable[[Points], Float[Array, " chains"]],
    start: Points,
    schedule: Schedule,
    step_size: Float[Array, "dimension #chains"],
) -> Annealed:
    """Move draws of q towards p.

    Args:
        noise: Standard normal draws for the momentum, one for each step.
        log_ratio: log p - log q, for each of the independent chains.
        start: Standard normal draws.
        schedule: The betas, the refreshment and the growth of the steps.
        step_size: The step at beta = 0.
    """
    evaluate = differentiated(lambda position: log_ratio(position).astype(float)).at

    def kernel(index: Array, state: HMCState, carried: tuple) -> tuple[HMCState, tuple, Array]:
        (momentum, refused, at_start), (beta, kept, spread, stretch) = carried, steps[index]
        momentum = kept * momentum + spread * noise[index]
        moved, after = leapfrog(
            evaluate,
            state,
            momentum,
            stretch * step_size,
            force=lambda state: jnp.clip(
                beta * state.gradient - state.position, -_MAX_FORCE, _MAX_FORCE
            ),
        )
        change = after**2 - momentum**2 + moved.position**2 - state.position**2
        added = 0.5 * jnp.sum(change, axis=0)
        error = added - beta * (moved.log_density - state.log_density)
        taken = (jnp.abs(error) < _MAX_ERROR + len(start) / 20) | (stretch == 0)
        state, momentum, work = backend.traced().selected(
            taken, (moved, after, added), (state, -momentum, 0)
        )
        at_start = jnp.where(index == 0, moved.log_density, at_start)
        return state, (momentum, refused | ~taken, at_start), work

    def rotate(phase: Array, inputs: tuple) -> tuple[Array, Array]:
        fresh, (_, kept, spread, stretch) = inputs
        phase = lax.complex(phase.real, kept * phase.imag + spread * fresh)
        phase *= jnp.exp(-1j * stretch * step_size)
        return phase, phase.real

    shares = jax.nn.softmax(schedule.log_gaps)
    betas = jnp.cumsum(shares)[:-1]
    kept, later = jax.nn.sigmoid(schedule.persistence), np.arange(len(noise)) > 0
    spread = jnp.where(later, jnp.sqrt(jax.nn.sigmoid(-schedule.persistence) * (1 + kept)), 1)
    steps = jnp.stack([betas, kept * later, spread, jnp.exp(schedule.log_step_slope * betas)], 1)
    # A first step of length zero evaluates the start, so the density is compiled only once.
    noise, steps = (jnp.concatenate([jnp.zeros_like(x[:1]), x]) for x in (noise, steps))
    still, totals = jnp.zeros_like(start), jnp.zeros(start.shape[1])
    first = HMCState(start, totals, still), (still, totals != 0, totals)
    end, (_, refused, at_start), log_weights = run_annealing(kernel, *first, len(steps), 0, 1)
    shadow = jnp.swapaxes(lax.scan(rotate, lax.complex(start, still), (noise, steps))[1], 0, 1)
    return Annealed(
        end=end.position,
        log_weights=log_weights,
        # An unstable run has a chaotic gradient, so that of its start stands in.
        surrogate=jnp.where(refused, at_start, log_weights),
        refused=refused.mean(dtype=start.dtype),
        shadow=lax.stop_gradient(shadow),
        shares=lax.stop_gradient(shares),
    )
