"""How a deep model is trained: an opening, and then its method, under one schedule.

docs/benchmarks.md has what each part is worth.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import numpy as np

from platewise.deep import model, networks
from platewise.deep.model import DeepBatch, DeepModel, DeepTheta
from platewise.deep.scaling import Data, Scaling
from platewise.deep.spec import DeepLatent
from platewise.deep.train.kl_warm_up import Opening, starts
from platewise.deep.train.recentring import recentred
from platewise.errors import ModelError
from platewise.inference.budget import Budget
from platewise.inference.methods import ELBO, MCMCEM, AnyMethod
from platewise.inference.stochastic.ascent import Ascent, Carried, State, Tally
from platewise.inference.stochastic.local_steps import ByChains, ByEncoder
from platewise.inference.stochastic.loop import cooling
from platewise.runtime import spill
from platewise.runtime.cluster import ALONE, Cluster
from platewise.runtime.placement import Placement
from platewise.runtime.stacks import SEGMENT

_USUAL_STEPS = 3000
_USUAL_EPOCHS = 30, 1000
# New chains, or a new encoder, would spoil a trained decoder before they had caught up with it.
_HEAD_START_EPOCHS, _HEAD_START_STEPS = 4, 600
_OPENING_SHARE = 0.2
_OPENING_EPOCHS, _OPENING_STEPS = 30, 300
# An opening is a second program to compile, which a shorter budget has no room for.
_OPENING_FROM_MINUTES = 0.25
_RECENTRING_SHARE = 0.5
_RECENTRING_STEPS = 64
# The learning rates at a width of 800.
_PLAIN_RATE, _RATE = 1e-3, 3.5e-3
_HIGHEST_RATE = 0.02
# With this many weights for each cell of data, a step at the peak rate shrinks them by `_DECAY`.
_CROWDED, _DECAY = 1 / 30, 1.2e-3
_MAX_DECAY = 5e-3
_KL_WEIGHTS = 0.15, 0.5
# Whitening learns weak directions sooner, and in a crowded model those are mostly noise.
_WHITENED_BELOW = 2 / 3
_WINDOW_BYTES = 2**24


class Task(NamedTuple):
    """A model at its first parameters, which an earlier fit may have trained, and its data."""

    spec: DeepLatent
    scaling: Scaling
    joint: DeepModel
    theta: DeepTheta
    data: Data
    rows: np.ndarray
    is_trained: bool = False
    memory: float | None = None
    cluster: Cluster = ALONE

    def crowding(self) -> float:
        """Return the number of weights for each observed cell, in units of `_CROWDED`."""
        cells = self.data.observed()[self.rows].sum()
        return networks.num_weights(self.theta.network) / int(cells) / _CROWDED


class Ramp(NamedTuple):
    """The opening ends at a `share` of the run, or after `steps`, with a KL term of `weight`."""

    share: float
    steps: int
    weight: float

    @staticmethod
    def of(method: AnyMethod, crowding: float, epoch: int, steps: int | None) -> Ramp:
        """A method that keeps the encoder needs it ready, so its ramp goes all the way."""
        stretch = 2 if isinstance(method, ELBO) else 1
        weight = float(np.clip(crowding / 2, *_KL_WEIGHTS)) if isinstance(method, MCMCEM) else 1.0
        share, most = stretch * _OPENING_SHARE, max(_OPENING_EPOCHS * epoch, _OPENING_STEPS)
        return Ramp(share, int(min(stretch * most, share * (steps or math.inf))), weight)

    def __call__(self, steps: np.ndarray, shares: np.ndarray) -> np.ndarray:
        return self.weight * np.minimum(np.maximum(steps / self.steps, shares / self.share), 1)


@dataclasses.dataclass
class Recipe:
    """An `Ascent`, and what is done to it between its steps.

    Attributes:
        ascent: The parameters, the chains and the optimiser.
        rule: The method's own rule, which follows the opening.
        ramp: The opening's plan.
        latent: The size of z.
        recentres: Whether the decoder's first layer takes over the chains' mean and spread.
        opened: The step at which the method's own rule took over, or None until it does.
    """

    ascent: Ascent
    rule: ByChains | ByEncoder
    ramp: Ramp
    latent: int
    recentres: bool
    opened: int | None = 0

    @staticmethod
    def of(
        rng: np.random.Generator,
        task: Task,
        method: AnyMethod,
        batch_size: int,
        budget: Budget,
        regularisation: float | None = None,
    ) -> Recipe:
        """Set up training."""
        spec, joint = task.spec, jax.device_put(task.joint)
        is_plain = _is_plain(task, method, regularisation)
        batches, placement = _dealt(task, batch_size)
        epoch, crowding = len(batches.filled), task.crowding()
        usual = epoch * int(np.clip(-(-_USUAL_STEPS // epoch), *_USUAL_EPOCHS))
        length = budget.of_run(epoch, usual)
        ramp = Ramp.of(method, crowding, epoch, length["steps"])
        has_time = ramp.steps > 0 and (budget.minutes or math.inf) >= _OPENING_FROM_MINUTES
        opens = has_time and not is_plain

        rule = ByChains(joint, method) if isinstance(method, MCMCEM) else ByEncoder(joint, method)
        carried = _first(rng, task, rule, batches, placement, opens=opens)
        whiten = not is_plain and crowding < _WHITENED_BELOW
        state, seed = State.first(carried, np.float32, whiten), int(rng.integers(2**63))
        rate = _usual_rate(spec, _PLAIN_RATE if is_plain else _RATE)
        ascent = Ascent(rule, batches, state, seed, budget.learning_rate or rate, **length)
        ascent.placement, ascent.window = placement, _window(batches, spec.latent, task.memory)
        if not is_plain:
            strength = 1 if regularisation is None else regularisation
            ascent.decay = strength * min(_DECAY * crowding**2, _MAX_DECAY) / rate
        if task.is_trained:
            ascent.head_start = max(_HEAD_START_EPOCHS * epoch, _HEAD_START_STEPS)
            ascent.steps = ascent.steps and ascent.steps + ascent.head_start
        if opens:
            ascent.rule, ascent.dial = Opening(joint), ramp
        recentres = opens and isinstance(rule, ByChains)
        return Recipe(ascent, rule, ramp, spec.latent, recentres, None if opens else 0)

    def advance(self, most: int = SEGMENT) -> Tally:
        """Take at most `most` steps, and then do whatever has fallen due."""
        ascent = self.ascent
        if self.opened is None:
            tally = ascent.advance(min(most, self.ramp.steps - ascent.step))
            if ascent.step == self.ramp.steps or ascent.done > self.ramp.share:
                self.end_opening()
            return tally
        period = ascent.epoch * -(-_RECENTRING_STEPS // ascent.epoch)
        tally = ascent.advance(min(most, period - ascent.step % period))
        if self.recentres and ascent.step % period == 0:
            share = _RECENTRING_SHARE * float(cooling(ascent.done))
            carried = recentred(
                ascent.state.carried, ascent.batches.filled, share, ascent.placement
            )
            ascent.state = ascent.state._replace(carried=carried)
        return tally

    def end_opening(self) -> None:
        """Hand over to the method. Chains start at the encoder's draws."""
        ascent, carried = self.ascent, self.ascent.state.carried
        if isinstance(self.rule, ByChains):
            assert isinstance(ascent.rule, Opening)
            rng = np.random.default_rng(ascent.seed)
            encoder = jax.device_put(jax.tree.map(np.asarray, carried.learned[0]))
            draw = functools.partial(ascent.rule.draw, encoder)
            z = starts(rng, ascent.batches, self.latent, ascent.placement, draw)
            carried = self.rule.first(carried.theta, z)
        ascent.hand_over(self.rule, carried)
        self.opened = ascent.step


def _first(
    rng: np.random.Generator,
    task: Task,
    rule: ByChains | ByEncoder,
    batches: DeepBatch,
    placement: Placement,
    *,
    opens: bool,
) -> Carried:
    """Return what the first rule carries: chains at the prior, or a new encoder."""
    if isinstance(rule, ByChains) and not opens:
        return rule.first(task.theta, starts(rng, batches, task.spec.latent, placement))
    encoding = rule if isinstance(rule, ByEncoder) else ByEncoder(rule.model, ELBO())  # type: ignore[arg-type]
    encoder = model.first_encoder(rng, task.spec, task.scaling, task.data)
    return encoding.first(task.theta, encoder, task.spec.latent)


def _is_plain(task: Task, method: AnyMethod, regularisation: float | None) -> bool:
    """Tell whether to train with no opening, decay, whitening or recentring."""
    is_fixed = isinstance(method, MCMCEM) and method.step_size is not None
    is_plain = is_fixed or task.is_trained or task.spec.decoder is not None or not task.spec.hidden
    if is_plain and regularisation:
        raise ModelError(
            "regularisation does not apply to a linear decoder, a module, a fit with a start "
            "or chains with a fixed step size, which have no weight decay."
        )
    return is_plain


def _dealt(task: Task, batch_size: int) -> tuple[DeepBatch, Placement]:
    empty = functools.partial(spill.empty, memory=task.memory)
    placement = Placement((), task.cluster, empty).for_batches_of(batch_size)
    return model.deal(task.data, task.rows, batch_size, placement), placement


def _window(batches: DeepBatch, latent: int, memory: float | None) -> int | None:
    """Choose how many batches visit the devices at a time, if not all can stay there."""
    size = batches.x.nbytes + batches.covariates.nbytes + 4 * latent * batches.filled.size
    window = int(np.clip(_WINDOW_BYTES * len(batches.filled) // size, 1, SEGMENT))
    return min(window, len(batches.filled)) if spill.is_large(size, memory) else None


def _usual_rate(spec: DeepLatent, at_800: float) -> float:
    """A step changes each output in proportion to the number of weights that feed it."""
    width = max(spec.hidden, default=1) if spec.decoder is None else 200
    return min(at_800 * math.sqrt(800 / width), _HIGHEST_RATE)
