"""The local steps that `Ascent` can run: persistent chains, or a local bound with an encoder."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from platewise.inference.methods import MCMCEM, Method
from platewise.inference.stochastic import local_bounds, persistent_chains
from platewise.inference.stochastic.ascent import Carried, Step, Tally
from platewise.inference.stochastic.batch_density import Target
from platewise.inference.stochastic.persistent_chains import Chains, Tuning
from platewise.inference.stochastic.proposals import Gaussian
from platewise.montecarlo.uncorrected_annealing import Schedule
from platewise.runtime.pytrees import PyTree

# Annealing's few parameters must travel much further than a network's weights.
_SCHEDULE_GAIN = 10.0
_FIRST_STEP = 0.5
_TOLERATED_REFUSALS = 0.05


class Joint(Protocol):
    """A model, as a pytree."""

    def target(self, theta: PyTree, batch: Any) -> Target: ...

    def log_prior(self, theta: PyTree) -> Any:
        """Return one batch's share of theta's log prior."""
        ...


class Encoded(Joint, Protocol):
    """A model that also knows how its encoder reads a batch."""

    def proposal(self, encoder: PyTree, batch: Any) -> Gaussian: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ByChains:
    """Stochastic EM: move each group's chain, and ascend log p(z, y | theta) where it ends."""

    model: Joint
    method: MCMCEM = dataclasses.field(metadata={"static": True})

    def first(self, theta: PyTree, z: np.ndarray) -> Carried:
        """Start the chains at `z`, given as (batch, coordinate, slot)."""
        tuning = Tuning.first(z.shape[1], self.method.step_size, z.dtype.type)
        return Carried(theta, None, tuning, Chains.at(z))

    def __call__(self, key: Array, carried: Carried, batch: Any, adaptation: Array) -> Step:
        rate = adaptation if self.method.step_size is None else None

        def objective(theta: PyTree) -> tuple[Array, tuple]:
            target = self.model.target(theta, batch)
            moved = persistent_chains.advance(
                key, target, carried.own, carried.shared, self.method.leapfrog_steps, rate
            )
            [values] = target.log_joint(target.theta, moved[0].position[:, None])
            total = jnp.where(target.filled, values, 0).sum() + self.model.log_prior(theta)
            return total / len(values), moved

        gradient, (chains, tuning, info) = jax.grad(objective, has_aux=True)(carried.theta)
        counts = (jnp.sum(each * batch.filled) for each in (1, *info))
        return Step((gradient, None), tuning, chains, Tally(*counts))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ByEncoder:
    """The ELBO or a local bound, with a proposal that an encoder gives."""

    model: Encoded
    method: Method = dataclasses.field(metadata={"static": True})

    def first(self, theta: PyTree, encoder: PyTree, size: int) -> Carried:
        schedule = None
        if self.method.annealed:
            first = Schedule.first(
                size, self.method.particles, _FIRST_STEP / size**0.25, np.float32
            )
            schedule = jax.tree.map(lambda x: x / np.float32(_SCHEDULE_GAIN), first)
        return Carried(theta, (encoder, schedule), np.zeros((), np.float32))

    def __call__(self, key: Array, carried: Carried, batch: Any, adaptation: Array) -> Step:
        def objective(theta: PyTree, learned: PyTree) -> tuple[Array, Any]:
            (encoder, schedule), target = learned, self.model.target(theta, batch)
            q = self.model.proposal(encoder, batch)
            size, slots = q.mean.shape
            shape = size, self.method.particles + self.method.annealed, slots
            noise = jax.random.normal(key, shape, q.mean.dtype)
            schedule = jax.tree.map(lambda x: _SCHEDULE_GAIN * x, schedule)
            groups = local_bounds.tighten(target, q, noise, schedule, jnp.exp(-carried.shared))
            return (groups.surrogate + self.model.log_prior(theta)) / slots, groups.refused

        gradient, refused = jax.grad(objective, (0, 1), has_aux=True)(*carried[:2])
        # No gradient tells of annealing's refused steps, so their share shortens the steps.
        retreat = jnp.maximum(carried.shared + 0.1 * (refused - _TOLERATED_REFUSALS), 0)
        visits = batch.filled.sum()
        return Step(gradient, retreat, None, Tally(visits, visits * (1 - refused)))
