"""The first part of training: a variational autoencoder that pays only a part of its KL term.

Chains that start cold settle wherever a random decoder leaves them. An encoder orders the latent
space far sooner, and at a discount it has no reason to switch directions off.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from platewise.deep.model import DeepBatch, DeepModel
from platewise.inference.methods import ELBO, MCMCEM, AnyMethod
from platewise.inference.stochastic.trainer import (
    Auxiliary,
    Objective,
    Plan,
    StepInfo,
    TrainingState,
)

_SHARE = 0.2
_EPOCHS, _STEPS = 30, 300
_KL_WEIGHTS = 0.15, 0.5


class KLSchedule(NamedTuple):
    """The warm-up ends at a `share` of the run, or after `steps`, with a KL term of `weight`."""

    share: float
    steps: int
    weight: float

    @staticmethod
    def of(method: AnyMethod, weights_per_cell: float, epoch: int, steps: int | None) -> KLSchedule:
        """A method that keeps the encoder needs it ready, so its weight rises all the way."""
        stretch = 2 if isinstance(method, ELBO) else 1
        weight = np.clip(weights_per_cell / 2, *_KL_WEIGHTS) if isinstance(method, MCMCEM) else 1
        share, max_steps = stretch * _SHARE, stretch * max(_EPOCHS * epoch, _STEPS)
        steps = int(min(max_steps, share * (steps or math.inf)))
        return KLSchedule(share=share, steps=steps, weight=float(weight))

    def __call__(self, steps: np.ndarray, done: np.ndarray) -> np.ndarray:
        return self.weight * np.minimum(np.maximum(steps / self.steps, done / self.share), 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KLWarmUp(Objective):
    """log p(y | z, theta) - beta KL(q || N(0, I)), at z drawn from the encoder's diagonal q.

    Beta is the plan's setting. The state is that of an `AmortisedBound`.
    """

    model: DeepModel

    def __call__(
        self, key: Array, state: TrainingState, batch: DeepBatch, plan: Plan
    ) -> tuple[Array, Auxiliary]:
        q = self.model.proposal(state.parameters.encoder, batch)
        z = q.place(jax.random.normal(key, q.mean.shape, q.mean.dtype)[:, None])
        [fit] = self.model.log_conditional(batch, state.parameters.theta, z)
        kl = jnp.sum(q.mean**2 + q.root**2 - 1, axis=0) / 2 - q.log_volume
        info = StepInfo(visits=batch.filled.sum(), accepted=batch.filled.sum())
        value = jnp.where(batch.filled, fit - plan.setting * kl, 0).mean()
        return value, Auxiliary(info=info, tuning=state.tuning)
