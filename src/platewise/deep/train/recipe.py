"""How a deep model is trained: a KL warm-up, and then its method, under one schedule.

docs/benchmarks.md has what each part is worth.
"""

import dataclasses
import functools
import math
import operator

import jax
import numpy as np

from platewise.deep import model, networks
from platewise.deep.model import DeepBatch, DeepModel, DeepTheta
from platewise.deep.scaling import Data, Scaling
from platewise.deep.spec import DeepLatent
from platewise.deep.train.amortised_bound import AmortisedBound
from platewise.deep.train.held_out import HeldOut
from platewise.deep.train.kl_warm_up import KLSchedule, KLWarmUp
from platewise.deep.train.recentring import recentred
from platewise.errors import ModelError
from platewise.inference.budget import Budget
from platewise.inference.methods import ELBO, MCMCEM, AnyMethod
from platewise.inference.stochastic.persistent_chains import CompleteDataObjective
from platewise.inference.stochastic.point_estimate import (
    PointEstimator,
    PointOptimiser,
    diminishing_adaptation,
)
from platewise.inference.stochastic.trainer import StepInfo, Trainer
from platewise.inference.stochastic.transformations import cosine_decay
from platewise.runtime import spill
from platewise.runtime.cluster import ALONE, Cluster
from platewise.runtime.compilation import jit
from platewise.runtime.placement import Placement
from platewise.runtime.stacks import SEGMENT

_USUAL_STEPS = 3000
_USUAL_EPOCHS = 30, 1000
# New chains, or a new encoder, would spoil a trained decoder before they had caught up with it.
_HEAD_START_EPOCHS, _HEAD_START_STEPS = 4, 600
# A warm-up is a second program to compile, which a shorter budget has no room for.
_WARM_UP_FROM_MINUTES = 0.25
_RECENTRING_SHARE = 0.5
_RECENTRING_STEPS = 64
# The learning rates at a width of 800.
_PLAIN_RATE, _RATE = 1e-3, 3.5e-3
_MAX_RATE = 0.02
# With this many weights for each cell of data, a step at the full rate shrinks them by `_DECAY`.
_REFERENCE_RATIO, _DECAY = 1 / 30, 1.2e-3
_MAX_DECAY = 5e-3
# Whitening learns weak directions sooner, and with many weights per cell those are mostly noise.
_WHITENED_BELOW = 2 / 3
_WINDOW_BYTES = 2**24
# A chain that an encoder put further out than this might never come back.
_MAX_START = 10.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """A model at its first parameters, which an earlier fit may have trained, and its data."""

    spec: DeepLatent
    scaling: Scaling
    joint: DeepModel
    theta: DeepTheta
    data: Data
    rows: np.ndarray
    is_trained: bool = False
    memory: float | None = None
    cluster: Cluster = dataclasses.field(default_factory=lambda: ALONE)

    def weights_per_cell(self) -> float:
        """Return the number of weights for each observed cell, in units of `_REFERENCE_RATIO`."""
        cells = self.data.observed()[self.rows].sum()
        return networks.num_weights(self.theta.network) / int(cells) / _REFERENCE_RATIO


@dataclasses.dataclass(kw_only=True)
class DeepTraining:
    """Everything that changes in training, and what is done between its steps.

    Attributes:
        estimator: The parameters, the chains and the optimiser.
        objective: The method's, which follows the warm-up.
        kl_schedule: The warm-up's plan.
        latent: The size of z.
        recentres: Whether the decoder's first layer takes over the chains' mean and spread.
        warm_up_end: The step at which the method took over, or None until it does.
        started: When the run would have started, had it never been stopped.
        held_out: The checks, if there are any.
        total: The counts over all steps.
        late: Those over the second half.
    """

    estimator: PointEstimator
    objective: CompleteDataObjective | AmortisedBound
    kl_schedule: KLSchedule
    latent: int
    recentres: bool
    warm_up_end: int | None
    started: float
    held_out: HeldOut | None = None
    total: StepInfo = dataclasses.field(default_factory=StepInfo)
    late: StepInfo = dataclasses.field(default_factory=StepInfo)

    @staticmethod
    def of(
        rng: np.random.Generator,
        task: Task,
        method: AnyMethod,
        batch_size: int,
        budget: Budget,
        regularisation: float | None = None,
    ) -> DeepTraining:
        spec, joint = task.spec, jax.device_put(task.joint)
        is_plain = _is_plain(task, method, regularisation)
        empty = functools.partial(spill.empty, memory=task.memory)
        placement = Placement(cluster=task.cluster, empty=empty).for_batches_of(batch_size)
        batches = model.deal(task.data, task.rows, batch_size, placement)
        epoch, ratio = len(batches.filled), task.weights_per_cell()
        usual_epochs = int(np.clip(-(-_USUAL_STEPS // epoch), *_USUAL_EPOCHS))
        steps = budget.steps(epoch, usual_epochs * epoch)
        kl_schedule = KLSchedule.of(method, ratio, epoch, steps)
        has_time = kl_schedule.steps > 0 and (budget.minutes or math.inf) >= _WARM_UP_FROM_MINUTES
        warms_up = has_time and not is_plain

        amortised = AmortisedBound(joint, ELBO() if isinstance(method, MCMCEM) else method)
        objective = (
            CompleteDataObjective(joint, method) if isinstance(method, MCMCEM) else amortised
        )
        if isinstance(objective, CompleteDataObjective) and not warms_up:
            z = _prior_draws(rng, batches, spec.latent, placement)
            state = objective.initial_state(task.theta, z)
        else:
            encoder = model.first_encoder(rng, spec, task.scaling, task.data)
            state = amortised.initial_state(task.theta, encoder, spec.latent)

        rate = _usual_rate(spec, _PLAIN_RATE if is_plain else _RATE)
        strength = 1 if regularisation is None else regularisation
        decay = strength * min(_DECAY * ratio**2, _MAX_DECAY) / rate
        optimiser = PointOptimiser(weight_decay=decay, whitens=ratio < _WHITENED_BELOW)
        trainer = Trainer(
            objective=KLWarmUp(joint) if warms_up else objective,
            optimiser=PointOptimiser() if is_plain else optimiser,
            batches=batches,
            state=state,
            placement=placement,
            window=_window(batches, spec.latent, task.memory),
        )
        head_start = max(_HEAD_START_EPOCHS * epoch, _HEAD_START_STEPS) if task.is_trained else 0
        estimator = PointEstimator(
            trainer=trainer,
            seed=int(rng.integers(2**63)),
            learning_rate=budget.learning_rate or rate,
            steps=steps and steps + head_start,
            deadline=budget.deadline,
            head_start=head_start,
            schedule=kl_schedule if warms_up else diminishing_adaptation(),
        )
        return DeepTraining(
            estimator=estimator,
            objective=objective,
            kl_schedule=kl_schedule,
            latent=spec.latent,
            recentres=warms_up and isinstance(method, MCMCEM),
            warm_up_end=None if warms_up else 0,
            started=budget.started,
        )

    def advance(self, max_steps: int = SEGMENT) -> None:
        """Take at most `max_steps` steps, and then do whatever has fallen due."""
        estimator, trainer = self.estimator, self.estimator.trainer
        period = trainer.num_batches * -(-_RECENTRING_STEPS // trainer.num_batches)
        is_warming_up, is_late = self.warm_up_end is None, estimator.done >= 0.5
        due = self.kl_schedule.steps if is_warming_up else (estimator.step // period + 1) * period
        info = estimator.advance(min(max_steps, due - estimator.step))
        self.total, self.late = (
            self.total.plus(info),
            self.late.plus(info) if is_late else self.late,
        )
        if is_warming_up:
            if estimator.step == due or estimator.done > self.kl_schedule.share:
                self.end_warm_up()
        elif self.recentres and estimator.step == due:
            share = _RECENTRING_SHARE * float(cosine_decay(estimator.done))
            trainer.state = recentred(
                trainer.state, trainer.batches.filled, share, trainer.placement
            )

    def end_warm_up(self) -> None:
        """Hand over to the method. Chains start at the encoder's draws."""
        estimator, trainer, state = (
            self.estimator,
            self.estimator.trainer,
            self.estimator.trainer.state,
        )
        if isinstance(self.objective, CompleteDataObjective):
            encoder = jax.device_put(jax.tree.map(np.asarray, state.parameters.encoder))
            rng = np.random.default_rng(estimator.seed)
            z = _prior_draws(rng, trainer.batches, self.latent, trainer.placement)
            for index, noise in enumerate(z):
                batch = jax.tree.map(operator.itemgetter(index), trainer.batches)
                q = jit(DeepModel.proposal, large=True)(self.objective.model, encoder, batch)
                with np.errstate(all="ignore"):
                    drawn = np.nan_to_num(np.asarray(q.mean) + np.asarray(q.root) * noise)
                z[index] = np.clip(drawn, -_MAX_START, _MAX_START)
            state = self.objective.initial_state(state.parameters.theta, z)
        estimator.hand_over(self.objective, state)
        self.warm_up_end = estimator.step


def _prior_draws(
    rng: np.random.Generator, batches: DeepBatch, latent: int, placement: Placement
) -> np.ndarray:
    """Draw z as (batch, coordinate, slot), alike however the slots are shared among processes."""
    epoch, slots = batches.filled.shape
    z, shape = (
        placement.empty((epoch, latent, slots)),
        (latent, slots * placement.cluster.processes),
    )
    for index in range(epoch):
        z[index] = placement.local_slots(rng.standard_normal(shape, np.float32))
    return z


def _is_plain(task: Task, method: AnyMethod, regularisation: float | None) -> bool:
    """Tell whether to train with no KL warm-up, decay, whitening or recentring."""
    is_fixed = isinstance(method, MCMCEM) and method.step_size is not None
    is_plain = is_fixed or task.is_trained or task.spec.decoder is not None or not task.spec.hidden
    if is_plain and regularisation:
        raise ModelError(
            "regularisation does not apply to a linear decoder, a module, a fit with a start "
            "or chains with a fixed step size, which have no weight decay."
        )
    return is_plain


def _window(batches: DeepBatch, latent: int, memory: float | None) -> int | None:
    """Choose how many batches visit the devices at a time, if not all can stay there."""
    size = batches.x.nbytes + batches.covariates.nbytes + 4 * latent * batches.filled.size
    window = int(np.clip(_WINDOW_BYTES * len(batches.filled) // size, 1, SEGMENT))
    return min(window, len(batches.filled)) if spill.is_large(size, memory) else None


def _usual_rate(spec: DeepLatent, at_800: float) -> float:
    """A step changes each output in proportion to the number of weights that feed it."""
    width = max(spec.hidden, default=1) if spec.decoder is None else 200
    return min(at_800 * math.sqrt(800 / width), _MAX_RATE)
