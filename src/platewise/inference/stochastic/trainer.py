"""The minibatch trainer: stochastic gradient ascent of an objective, by an Optax chain.

Every bound, MCMC-EM and every deep model is trained by it. A `Plan` is made on the host, and says
for each step which batch it visits and at what learning rate. A step reads and writes only its
batch's slice of the state, so its cost does not grow with the number of groups.
"""

import abc
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike
lazy import optax

from platewise.montecarlo.hmc import AnyArray
from platewise.runtime.compilation import jit
from platewise.runtime.placement import Placement
from platewise.runtime.pytrees import PyTree
from platewise.runtime.stacks import SEGMENT, padded, read, write

type Numbers = AnyArray | float


class LocalState(NamedTuple):
    """What is kept for each batch, stacked on a first axis. An objective sees one batch's."""

    parameters: PyTree = None
    chains: PyTree = None
    optimiser: PyTree = None


class TrainingState(NamedTuple):
    """All that training changes. `parameters` follow the gradient, and `tuning` adapts itself."""

    parameters: PyTree
    tuning: PyTree = None
    optimiser: PyTree = None
    local: LocalState = LocalState()


class Plan(NamedTuple):
    """Arrays with an entry for each step, or one step's entries.

    Attributes:
        batch: The number of its batch.
        key_data: The two words of its random key.
        counter: If given, it is folded into that key, so that one key serves a whole run.
        rate: The learning rate.
        held: How far theta is held back while the groups catch up with it, from 0 to 1.
        setting: The one setting of the objective that follows a schedule.
        noise: Draws that were made on the host, if the objective takes any.
    """

    batch: Numbers = 0
    key_data: Numbers = 0
    counter: Numbers | None = None
    rate: Numbers = 0.0
    held: Numbers = 0.0
    setting: Numbers = 0.0
    noise: Numbers | None = None


class StepInfo(NamedTuple):
    """What a step reports, or the sum over some steps.

    Attributes:
        value: The draw of the bound, if the objective is one.
        visits: The number of groups visited.
        accepted: The expected number whose move was accepted.
        divergent: Those whose move diverged, and was rejected.
        skipped: Those whose batch had a gradient that was not finite, and was left out.
    """

    value: Numbers = 0.0
    visits: Numbers = 0.0
    accepted: Numbers = 0.0
    divergent: Numbers = 0.0
    skipped: Numbers = 0.0

    @property
    def acceptance(self) -> float:
        return float(self.accepted / self.visits)

    def plus(self, other: StepInfo) -> StepInfo:
        return jax.tree.map(operator.add, self, other)


class Auxiliary(NamedTuple):
    """What an objective returns beside its value: its info, and what it updates itself."""

    info: StepInfo
    tuning: PyTree = None
    chains: PyTree = None


class Objective(abc.ABC):
    """A function of one batch, whose mean is to be maximised. It must be a pytree."""

    @abc.abstractmethod
    def __call__(
        self, key: Array, state: TrainingState, batch: PyTree, plan: Plan
    ) -> tuple[Array, Auxiliary]:
        """Return a number with the gradient that the parameters are to follow."""

    def moved(
        self, state: TrainingState, changes: tuple[PyTree, PyTree], plan: Plan, info: StepInfo
    ) -> TrainingState:
        """Change the shared and the local parameters, after a step with that plan and info.

        The gradient is taken with respect to the changes, at zero and with a blank plan and info.
        """
        return state._replace(parameters=optax.apply_updates(state.parameters, changes[0]))


type Optimiser = Callable[[Plan], optax.GradientTransformation]
"""A pytree that gives the Optax chain of one step. The chain's state must start as zeros."""


@dataclasses.dataclass(kw_only=True)
class Trainer[Maximised: Objective]:
    """An objective with its data, and the state of its training.

    Attributes:
        objective: What is maximised.
        optimiser: It runs on the shared parameters, and apart from them on each batch's.
        batches: This process's slots of the batches, stacked. Each has `filled`.
        state: Where training is.
        placement: Where the arrays are.
        window: How many batches visit the devices at a time, with their local state, or None if
            all stay there.
    """

    objective: Maximised
    optimiser: Optimiser
    batches: PyTree
    state: TrainingState
    placement: Placement = dataclasses.field(default_factory=Placement)
    window: int | None = None

    def __post_init__(self) -> None:
        self.reset_optimiser()

    @property
    def num_batches(self) -> int:
        return len(self.batches.filled)

    def reset_optimiser(self) -> None:
        def init(parameters: PyTree) -> PyTree:
            return self.optimiser(Plan()).init(parameters)

        def zeros(init: Callable[[PyTree], PyTree], parameters: PyTree) -> PyTree:
            # Running `init` would compile a program for every shape.
            shapes = None if parameters is None else jax.eval_shape(init, parameters)
            return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

        state = self.state
        local = state.local._replace(optimiser=zeros(jax.vmap(init), state.local.parameters))
        self.state = state._replace(optimiser=zeros(init, state.parameters), local=local)

    def run(self, plan: Plan, *, large: bool = False) -> StepInfo:
        """Take at most a segment of steps, `large` if mostly products, and return each's info."""
        place, count, local = self.placement, np.size(plan.batch), self.state.local
        needed, places = np.unique(plan.batch, return_inverse=True)
        if self.window is None:
            batches, visiting = self._resident_batches, place.sharded(local)
        else:
            plan = plan._replace(batch=places.astype(np.int32))
            chosen = operator.itemgetter(np.resize(needed, self.window))
            batches, visiting = place.sharded(jax.tree.map(chosen, (self.batches, local)))
        shared = place.replicated(self.state._replace(local=None))
        state, infos = jit(_loop, large=large, donate_argnums=0)(
            shared._replace(local=visiting),
            *place.replicated((self.objective, self.optimiser)),
            batches,
            padded(plan),
            np.int32(count),
        )
        visited = place.addressable(state.local)
        if self.window is None:
            local = visited
        else:
            for stack, new in zip(jax.tree.leaves(local), jax.tree.leaves(visited), strict=True):
                stack[needed] = np.asarray(new)[: len(needed)]
        self.state = place.replicated(state._replace(local=None))._replace(local=local)
        return StepInfo._make(np.asarray(infos, float)[:count].T)

    @functools.cached_property
    def _resident_batches(self) -> PyTree:
        return self.placement.sharded(self.batches)


def _step(
    state: TrainingState, objective: Objective, optimiser: Optimiser, batch: PyTree, plan: Plan
) -> tuple[TrainingState, StepInfo]:
    key = jax.random.wrap_key_data(jnp.asarray(plan.key_data), impl="threefry2x32")
    key = key if plan.counter is None else jax.random.fold_in(key, plan.counter)

    def after(changes: tuple[PyTree, PyTree]) -> tuple[Array, Auxiliary]:
        return objective(key, objective.moved(state, changes, Plan(), StepInfo()), batch, plan)

    no_change = optax.tree.zeros_like((state.parameters, state.local.parameters))
    (gradient, local_gradient), found = jax.grad(after, has_aux=True)(no_change)
    updates, moments = optimiser(plan).update(gradient, state.optimiser, state.parameters)
    local, local_updates = state.local._replace(chains=found.chains), None
    if local.parameters is not None:
        chain = optimiser(plan._replace(held=0.0))
        local_updates, local_moments = chain.update(local_gradient, local.optimiser)
        local = local._replace(optimiser=local_moments)
    state = state._replace(tuning=found.tuning, optimiser=moments, local=local)
    skipped = found.info.visits * optax.tree.get(moments, "skipped", default=0)
    info = found.info._replace(skipped=skipped)
    return objective.moved(state, (updates, local_updates), plan, info), info


def _loop(
    state: TrainingState,
    objective: Objective,
    optimiser: Optimiser,
    batches: PyTree,
    plan: Plan,
    count: ArrayLike,
) -> tuple[TrainingState, Array]:
    def advance(number: Array, carried: tuple) -> tuple[TrainingState, LocalState, Array]:
        (state, stacks, infos), entry = carried, read(plan, number)
        state, info = _step(state, objective, optimiser, read(batches, entry.batch), entry)
        stacks = write(stacks, state.local, entry.batch)
        # Reading the next slice here, after the write, lets XLA change the stacks in place.
        state = state._replace(local=read(stacks, read(plan.batch, number + 1)))
        return state, stacks, infos.at[number].set(jnp.array(info, infos.dtype))

    first = state._replace(local=read(state.local, read(plan.batch, np.int32(0))))
    infos = jnp.zeros((SEGMENT, len(StepInfo._fields)))
    state, stacks, infos = lax.fori_loop(np.int32(0), count, advance, (first, state.local, infos))
    return state._replace(local=stacks), infos
