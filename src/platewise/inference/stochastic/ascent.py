"""The global step for a point estimate of any size: on minibatches, and within a budget.

A *rule* is the local step. It updates what one batch's groups keep, and returns the gradient.
Every draw depends only on the seed and the number of the step, so a run can be stopped and resumed.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from platewise.errors import ModelError
from platewise.inference.stochastic import loop
from platewise.inference.stochastic.loop import Split, cooling
from platewise.inference.stochastic.moments import RunningMeans, directions, renewed
from platewise.runtime.placement import Placement
from platewise.runtime.pytrees import PyTree
from platewise.runtime.stacks import SEGMENT

_WARM_UP = 40
_OUTLYING = 5.0
_SEGMENT_SECONDS = 0.5


class Tally(NamedTuple):
    """Counts over some steps: of groups visited, and of what happened to them.

    Attributes:
        visits: The groups visited.
        accepted: The expected number whose move was accepted.
        divergent: Those whose move diverged, and was rejected.
        skipped: Those whose batch had a gradient that was not finite, and was left out.
    """

    visits: Any = 0.0
    accepted: Any = 0.0
    divergent: Any = 0.0
    skipped: Any = 0.0

    def plus(self, other: Tally) -> Tally:
        return Tally(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))


class Carried(NamedTuple):
    """What a rule works on.

    Attributes:
        theta: The model's parameters.
        learned: Any of the rule's own that also follow the gradient.
        shared: What the rule adapts for all groups.
        own: What it keeps for each batch.
    """

    theta: PyTree
    learned: PyTree = None
    shared: PyTree = None
    own: PyTree = None


class State(NamedTuple):
    """All that a run needs to carry on, with the running size of its gradients."""

    carried: Carried
    moments: PyTree
    usual_norm: Any

    @staticmethod
    def first(carried: Carried, dtype: type, whiten: bool = False) -> State:
        moments = jax.tree.map(lambda leaf: RunningMeans.first(leaf, whiten), carried[:2])
        return State(carried, moments, np.zeros((), dtype))

    def with_own(self, own: PyTree) -> State:
        return self._replace(carried=self.carried._replace(own=own))


class Step(NamedTuple):
    """What a rule returns: the gradient for `theta` and `learned`, and the rest, updated."""

    gradient: tuple[PyTree, PyTree]
    shared: PyTree
    own: PyTree
    tally: Tally


Rule = Callable[[Array, Carried, Any, Array], Step]
"""A pytree that takes a key, what one batch carries, that batch, and its dial's setting."""

Dial = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""The one setting of a rule that changes, given the steps' numbers and the shares of the run."""


def fading(first: float = 1.0) -> Dial:
    """Return a rate of adaptation that falls to zero."""
    return lambda _, shares: first * np.sqrt(cooling(shares))


class _Plan(NamedTuple):
    batch: Any
    step: Any
    rate: Any
    setting: Any
    decay: Any
    held: Any


@dataclasses.dataclass
class Ascent:
    """A run that ends after a number of steps, or at a time.

    Attributes:
        rule: The local step.
        batches: This process's slots of the batches, stacked. Each has `filled`.
        state: Where the run is.
        seed: Seeds every draw.
        learning_rate: The peak of a cosine schedule, or a function of the step's number.
        steps: The length of the run, or None.
        deadline: Otherwise, when it ends, by `time.monotonic`.
        head_start: The first steps, for which theta is held while the rule catches up. Under a
            deadline they take at most half the time.
        dial: Gives the rule its setting.
        decay: The share of itself that a matrix of weights loses, for each unit of learning rate.
        placement: Where the arrays are.
        window: How many batches visit the devices at a time, with what is kept for each, or None
            if all stay there.
        step: The number of steps taken.
        done: The share of the run that they are.
    """

    rule: Rule
    batches: Any
    state: State
    seed: int
    learning_rate: float | Callable[[int], Any]
    steps: int | None
    deadline: float = math.inf
    head_start: int = 0
    dial: Dial = dataclasses.field(default_factory=fading)
    decay: float = 0.0
    placement: Placement = dataclasses.field(default_factory=Placement)
    window: int | None = None
    step: int = 0
    done: float = 0.0
    _pace: float | None = None
    _compiled: bool = False

    @property
    def epoch(self) -> int:
        """Return the number of steps in an epoch."""
        return len(self.batches.filled)

    def epochs_by(self, step: int) -> float:
        """Return the passes that theta had made over the data at that step."""
        return max(step - self.head_start, 0) / self.epoch

    @property
    def theta(self) -> PyTree:
        return jax.tree.map(np.array, self.state.carried.theta)

    @property
    def whole_state(self) -> State:
        """The state with every process's slots. All processes must ask for it together."""
        return self.state.with_own(jax.tree.map(self.placement.whole, self.state.carried.own))

    def restore(self, whole: State) -> None:
        """Carry on from a `whole_state`."""

        def kept(array: np.ndarray) -> np.ndarray:
            own = self.placement.own(array)
            room = self.placement.empty(own.shape)
            room[...] = own
            return room

        self.state = whole.with_own(jax.tree.map(kept, whole.carried.own))

    def hand_over(self, rule: Rule, carried: Carried) -> None:
        """Carry on under another rule, which learns what the last one did, or only theta."""
        _, moments, usual = self.state
        if carried.learned is None:
            moments = moments[0], None
        self.rule, self.state = rule, State(carried, moments, usual)
        self.dial, self._pace, self._compiled = fading(), None, False

    def advance(self, most: int = SEGMENT) -> Tally:
        """Take at most `most` steps, and fewer if they are slow."""
        started = time.monotonic()
        count = 1 if self._pace is None else math.ceil(_SEGMENT_SECONDS / self._pace)
        carried, moments, usual = self.state
        moments, wait = renewed(moments, self.step)
        self.state, count = (
            State(carried, moments, usual),
            min(count, most, wait, self.window or most),
        )
        shares = self.placement.cluster.agreed(self._shares(count, started))
        ready = time.monotonic()
        tally = self._follow(self._plan(self.step + np.arange(len(shares) - 1), shares[:-1]))
        if self._compiled:
            self._pace = (time.monotonic() - ready + 1e-6) / (len(shares) - 1)
        self.step, self.done, self._compiled = self.step + len(shares) - 1, float(shares[-1]), True
        return tally

    def _follow(self, plan: _Plan) -> Tally:
        key = np.random.SeedSequence(self.seed).generate_state(2)
        (shared, own), counts = loop.follow(
            Partial(_step, self.rule, key),
            Split(self.state.with_own(None), self.state.carried.own),
            self._resident if self.window is None else self.batches,
            plan,
            np.zeros(len(Tally()), np.float32),
            placement=self.placement,
            window=self.window,
            large=self._is_large,
        )
        self.state = shared.with_own(own)
        return Tally(*counts.sum(axis=0, dtype=float).tolist())

    @functools.cached_property
    def _resident(self) -> Any:
        return self.placement.cut(self.batches)

    @property
    def _is_large(self) -> bool:
        return sum(leaf.size for leaf in jax.tree.leaves(self.state.carried.theta)) > 256

    def _shares(self, count: int, now: float) -> np.ndarray:
        """Return the share of the run that is done before each coming step, and after the last."""
        if self.steps is not None:
            return np.arange(self.step, min(self.step + count, self.steps) + 1) / self.steps
        if self._pace is None:
            return np.full(2, self.done)
        left = max(int((self.deadline - now) / self._pace), 1)
        return 1 - (1 - self.done) * (1 - np.arange(min(count, left) + 1) / left)

    def _plan(self, steps: np.ndarray, shares: np.ndarray) -> _Plan:
        epochs, places = np.divmod(steps, self.epoch)
        orders = {
            epoch: np.random.default_rng([self.seed, epoch]).permutation(self.epoch)
            for epoch in set(epochs)
        }
        batch = np.array([orders[epoch][at] for epoch, at in zip(epochs, places, strict=True)])
        if self.steps is None and shares[0] > 0.5:
            self.head_start = min(self.head_start, self.step)
        held = steps < self.head_start
        ages = np.where(held, steps, steps - self.head_start)
        if callable(self.learning_rate):
            rate = np.array([float(self.learning_rate(int(age))) for age in ages])
            if not np.all(np.isfinite(rate) & (rate >= 0)):
                raise ModelError(f"learning_rate must give finite rates of at least 0, not {rate}.")
        else:
            # Adam's first steps are all of full length, whatever the gradient.
            rate = self.learning_rate * np.minimum((ages + 1) / _WARM_UP, 1) * cooling(shares)
        rates = rate, self.dial(steps, shares), self.decay * rate
        rate, setting, decay = np.array(rates, np.float32)
        return _Plan(batch.astype(np.int32), steps.astype(np.uint32), rate, setting, decay, held)


def _square(tree: PyTree) -> Array | int:
    return sum(jnp.vdot(leaf, leaf) for leaf in jax.tree.leaves(tree))


def _scaled(tree: PyTree, kept: Array, factor: Array) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.where(kept, leaf * factor, 0), tree)


def _step(rule: Rule, key: Array, state: Split, batch: Any, entry: _Plan) -> tuple[Split, Array]:
    """Follow the rule's gradient, and return the counts of a `Tally`."""
    (carried, moments, usual), (_, number, rate, setting, decay, held) = state.shared, entry
    step_key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), number)
    (of_theta, of_learned), shared, own, tally = rule(
        step_key, carried._replace(own=state.own), batch, setting
    )
    squares = jnp.where(held, 0, _square(of_theta)) + _square(of_learned)
    norm = jnp.sqrt(squares).astype(usual.dtype)
    finite = jnp.isfinite(norm)
    # The square of one outlier would stall Adam for a thousand steps.
    limit = jnp.where(usual > 0, _OUTLYING * usual, jnp.inf)
    shrink = jnp.where(norm > limit, limit / norm, 1)
    gradient = _scaled(of_theta, finite & ~held, shrink), _scaled(of_learned, finite, shrink)
    norm = jnp.where(finite, norm * shrink, usual)
    usual = jnp.where(usual > 0, 0.9 * usual + 0.1 * norm, norm)
    direction, moments = directions(gradient, moments)
    theta, learned = jax.tree.map(
        lambda x, step: x * (jnp.exp(-decay) if x.ndim > 1 else 1) + rate * step,
        carried[:2],
        direction,
    )
    counts = jnp.array(tally._replace(skipped=tally.visits * ~finite), np.float32)
    return Split(State(Carried(theta, learned, shared), moments, usual), own), counts
