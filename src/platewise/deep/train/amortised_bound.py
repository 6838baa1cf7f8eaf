"""The objective of a VAE, an IWAE or an annealed VAE: a local bound with an encoder's proposal."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from platewise.deep.model import DeepBatch, DeepModel, DeepTheta
from platewise.deep.networks import Network
from platewise.inference.methods import Method
from platewise.inference.stochastic.bounds.bound import local_bound
from platewise.inference.stochastic.point_estimate import PointParameters
from platewise.inference.stochastic.trainer import (
    Auxiliary,
    Objective,
    Plan,
    StepInfo,
    TrainingState,
)
from platewise.montecarlo.uncorrected_annealing import Schedule

# Annealing's few parameters must travel much further than a network's weights.
_SCHEDULE_GAIN = 10.0
_INITIAL_STEP_SIZE = 0.5
_TOLERATED_REFUSALS = 0.05


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AmortisedBound(Objective):
    """Its tuning is the logarithm of the factor by which annealing's steps are shortened."""

    model: DeepModel
    method: Method = dataclasses.field(metadata={"static": True})

    def initial_state(self, theta: DeepTheta, encoder: Network, size: int) -> TrainingState:
        schedule = None
        if self.method.annealed:
            step_size = _INITIAL_STEP_SIZE / size**0.25
            schedule = Schedule.first(size, self.method.particles, step_size, np.float32)
            schedule = jax.tree.map(lambda x: x / np.float32(_SCHEDULE_GAIN), schedule)
        parameters = PointParameters(theta=theta, encoder=encoder, schedule=schedule)
        return TrainingState(parameters=parameters, tuning=np.zeros((), np.float32))

    def __call__(
        self, key: Array, state: TrainingState, batch: DeepBatch, plan: Plan
    ) -> tuple[Array, Auxiliary]:
        theta, encoder, schedule = state.parameters
        q = self.model.proposal(encoder, batch)
        size, slots = q.mean.shape
        shape = size, self.method.particles + self.method.annealed, slots
        noise = jax.random.normal(key, shape, q.mean.dtype)
        if schedule is not None:
            schedule = jax.tree.map(lambda x: _SCHEDULE_GAIN * x, schedule).shortened(state.tuning)
        groups = local_bound(self.model.target(theta, batch), q, noise, schedule, is_learned=True)
        # No gradient tells of annealing's refused steps, so their share shortens the steps.
        shortening = jnp.maximum(state.tuning + 0.1 * (groups.refused - _TOLERATED_REFUSALS), 0)
        visits = batch.filled.sum()
        info = StepInfo(visits=visits, accepted=visits * (1 - groups.refused))
        return groups.surrogate / slots, Auxiliary(info=info, tuning=shortening)
