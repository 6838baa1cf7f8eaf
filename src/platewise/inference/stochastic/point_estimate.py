"""Train a point estimate of any size: its Optax chain, and its plan for some steps or some time.

Every draw depends only on the seed and the number of the step, so a run can be stopped and resumed.
"""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
lazy import optax

from platewise.errors import ModelError
from platewise.inference.budget import LearningRate
from platewise.inference.stochastic import transformations
from platewise.inference.stochastic.trainer import (
    Objective,
    Plan,
    StepInfo,
    Trainer,
    TrainingState,
)
from platewise.inference.stochastic.transformations import cosine_decay, warm_up_cosine
from platewise.montecarlo.uncorrected_annealing import Schedule
from platewise.runtime.pytrees import PyTree
from platewise.runtime.stacks import SEGMENT

_WARM_UP_STEPS = 40
_MAX_NORM_RATIO = 5.0
# Beyond this many inputs, whitening costs more than the gradient.
_MAX_WHITENED_INPUTS = 1024
_MAX_SMALL_THETA = 256
_SEGMENT_SECONDS = 0.5


class PointParameters(NamedTuple):
    """The model's parameters, and those that an amortised bound learns beside them."""

    theta: PyTree
    encoder: PyTree = None
    schedule: Schedule | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class PointOptimiser:
    """Clipped Adam. A matrix may be whitened, and shrinks by exp(-weight_decay * rate) a step."""

    weight_decay: float = 0.0
    whitens: bool = dataclasses.field(default=False, metadata={"static": True})

    def __call__(self, plan: Plan) -> optax.GradientTransformation:
        def hold_theta(gradient: PyTree, _: PyTree) -> PyTree:
            theta = jax.tree.map(lambda leaf: jnp.where(plan.held, 0, leaf), gradient.theta)
            return gradient._replace(theta=theta)

        def scaling_of(leaf: np.ndarray) -> str:
            is_narrow_matrix = leaf.ndim == 2 and leaf.shape[1] <= _MAX_WHITENED_INPUTS
            return "whitening" if self.whitens and is_narrow_matrix else "adam"

        scalings = {
            "adam": optax.scale_by_adam(b1=transformations.MOMENTUM, b2=0.99),
            "whitening": transformations.scale_by_whitening(),
        }
        return optax.chain(
            optax.stateless(hold_theta),
            transformations.clip_by_running_norm(_MAX_NORM_RATIO),
            optax.partition(scalings, lambda tree: jax.tree.map(scaling_of, tree)),  # type: ignore[arg-type]
            optax.scale(plan.rate),
            optax.add_decayed_weights(
                jnp.expm1(-self.weight_decay * plan.rate),
                mask=lambda tree: jax.tree.map(lambda leaf: leaf.ndim > 1, tree),
            ),
        )


type SettingSchedule = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Gives an objective's setting, from the steps' numbers and the shares of the run that are done."""


def diminishing_adaptation(first: float = 1.0) -> SettingSchedule:
    """Return a rate of adaptation that falls to zero."""
    return lambda _, done: first * np.sqrt(cosine_decay(done))


@dataclasses.dataclass(kw_only=True)
class PointEstimator:
    """A run that ends after a number of steps, or at a time.

    Attributes:
        trainer: Has `PointParameters` and a `PointOptimiser`.
        seed: Seeds every draw.
        learning_rate: The greatest rate of a cosine schedule, or a function of the step's number.
        steps: The length of the run, or None.
        deadline: Otherwise, when it ends, by `time.monotonic`.
        head_start: The first steps, for which theta is held while the chains or the encoder catch
            up. Under a deadline they take at most half the time.
        schedule: Gives the objective its setting.
        step: The number of steps taken.
        done: The share of the run that they are.
    """

    trainer: Trainer
    seed: int
    learning_rate: LearningRate
    steps: int | None
    deadline: float = math.inf
    head_start: int = 0
    schedule: SettingSchedule = dataclasses.field(default_factory=diminishing_adaptation)
    step: int = 0
    done: float = 0.0
    _seconds_per_step: float | None = None
    _is_compiled: bool = False

    def epochs_by(self, step: int) -> float:
        """Return the passes that theta had made over the data at that step."""
        return max(step - self.head_start, 0) / self.trainer.num_batches

    @property
    def theta(self) -> PyTree:
        return jax.tree.map(np.array, self.trainer.state.parameters.theta)

    def hand_over(self, objective: Objective, state: TrainingState) -> None:
        """Carry on with another objective, which learns what the last one did, or only theta."""
        moments = self.trainer.state.optimiser
        if state.parameters.encoder is None:
            moments = transformations.map_parts(
                PointParameters, lambda part: PointParameters(part.theta), moments
            )
        self.trainer.objective, self.trainer.state = objective, state._replace(optimiser=moments)
        self.schedule = diminishing_adaptation()
        self._seconds_per_step, self._is_compiled = None, False

    def advance(self, max_steps: int = SEGMENT) -> StepInfo:
        """Take at most `max_steps` steps, and fewer if they are slow. Sum their info."""
        started, trainer, pace = time.monotonic(), self.trainer, self._seconds_per_step
        count = 1 if pace is None else math.ceil(_SEGMENT_SECONDS / pace)
        count = min(count, max_steps, self._refresh_whitening(), trainer.window or SEGMENT)
        done = trainer.placement.cluster.agreed(self._shares_done(count, started))
        ready, count = time.monotonic(), len(done) - 1
        is_large = optax.tree.size(trainer.state.parameters.theta) > _MAX_SMALL_THETA
        infos = trainer.run(self._plan(self.step + np.arange(count), done[:-1]), large=is_large)
        if self._is_compiled:
            self._seconds_per_step = (time.monotonic() - ready + 1e-6) / count
        self.step, self.done, self._is_compiled = self.step + count, float(done[-1]), True
        return jax.tree.map(math.fsum, infos)

    def _refresh_whitening(self) -> int:
        """Do so at steps 0, 1, 2, 4 and so on, and then regularly. Return the steps to the next."""
        state = self.trainer.state
        if not self.trainer.optimiser.whitens:  # type: ignore[attr-defined]
            return SEGMENT
        gap = min(1 << max(self.step, 1).bit_length() - 1, SEGMENT)
        if self.step % gap == 0:
            moments = transformations.refresh_roots(state.optimiser)
            self.trainer.state = state._replace(optimiser=moments)
        return gap - self.step % gap

    def _shares_done(self, count: int, now: float) -> np.ndarray:
        """Return the share of the run that is done before each coming step, and after the last."""
        if self.steps is not None:
            return np.arange(self.step, min(self.step + count, self.steps) + 1) / self.steps
        if self._seconds_per_step is None:
            return np.full(2, self.done)
        left = max(int((self.deadline - now) / self._seconds_per_step), 1)
        return 1 - (1 - self.done) * (1 - np.arange(min(count, left) + 1) / left)

    def _plan(self, steps: np.ndarray, done: np.ndarray) -> Plan:
        epochs, places = np.divmod(steps, self.trainer.num_batches)
        orders = {
            epoch: np.random.default_rng([self.seed, epoch]).permutation(self.trainer.num_batches)
            for epoch in set(epochs)
        }
        batch = [orders[epoch][at] for epoch, at in zip(epochs, places, strict=True)]
        if self.steps is None and done[0] > 0.5:
            self.head_start = min(self.head_start, self.step)
        held = steps < self.head_start
        ages = np.where(held, steps, steps - self.head_start)
        if callable(self.learning_rate):
            rate = np.array([float(self.learning_rate(int(age))) for age in ages])
            if not np.all(np.isfinite(rate) & (rate >= 0)):
                raise ModelError(f"learning_rate must give finite rates of at least 0, not {rate}.")
        else:
            rate = self.learning_rate * warm_up_cosine((ages + 1) / _WARM_UP_STEPS, done)
        return Plan(
            batch=np.array(batch, np.int32),
            key_data=np.tile(np.random.SeedSequence(self.seed).generate_state(2), (len(steps), 1)),
            counter=steps.astype(np.uint32),
            rate=rate.astype(np.float32),
            held=held,
            setting=self.schedule(steps, done).astype(np.float32),
        )
