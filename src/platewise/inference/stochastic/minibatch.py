"""The global step by minibatches: how long to train a bound, and how to measure it.

Training runs in stages, each with a cosine schedule. After a hasty start, their length doubles
until one raises the bound no further and leaves q(theta) where it was.
"""

import math
from typing import NamedTuple

import numpy as np

from platewise.inference.optimise import bfgs
from platewise.inference.stochastic.learner import Learner, Plan
from platewise.inference.stochastic.loop import cooling
from platewise.inference.stochastic.variational import Variational
from platewise.runtime.progress import Progress
from platewise.runtime.stacks import SEGMENT

_RATE = 0.1
_FIRST_STEPS = 300
_FIRST_VISITS = 60
_MAX_DOUBLINGS = 7
_MAX_HASTY_STAGES = 6
_STEADY = 0.2
_FAR = 10.0
_WANTED_ERROR = 0.05
_LONG_CHAIN = 15


class Training(NamedTuple):
    """The number of steps taken, and whether they were found to be enough."""

    steps: int
    converged: bool


def train(
    rng: np.random.Generator, learner: Learner, steps: int | None, progress: Progress | None
) -> Training:
    """Maximise the bound, in `steps` steps if that is given."""
    if steps is not None:
        _stage(rng, learner, steps // 4, _RATE, progress, hasty=True)
        _stage(rng, learner, steps - steps // 4, _RATE, progress, hasty=False)
        return Training(steps, True)
    epoch, has_own = learner.num_batches, learner.parameters.own is not None
    length, taken = max(_FIRST_STEPS, _FIRST_VISITS * epoch * has_own), 0
    for _ in range(_MAX_HASTY_STAGES):
        before = learner.q
        _stage(rng, learner, length, _RATE, progress, hasty=True)
        taken += length
        if learner.held or _distance(learner, before) < _FAR * math.sqrt(epoch):
            break

    # Only whole epochs settle on the answer of all the data.
    length, seed = epoch * -(-length // epoch), int(rng.integers(2**32))
    trials = max(length // epoch // 2, 2)
    values, tolerance = None, 0.05 + 0.001 * learner.batches.group.size
    for doubling in range(_MAX_DOUBLINGS + 1):
        before, old = learner.q, values
        _stage(rng, learner, length << doubling, _RATE * 0.7**doubling, progress, hasty=False)
        taken += length << doubling
        # The same draws measure each stage, so that most of their noise cancels from the gain.
        values = _draws_of_bound(np.random.default_rng(seed), learner, trials, progress)
        if old is not None and _distance(learner, before) < _STEADY:
            with np.errstate(invalid="ignore"):
                gain = values - old
                if not gain.mean() > tolerance + gain.std() / math.sqrt(trials):
                    return Training(taken, True)
    return Training(taken, False)


def _distance(learner: Learner, before: Variational) -> float:
    """Return the largest change of a mean in sd, or twice that of a log sd."""
    q = learner.q
    old, new = (np.linalg.norm(each.matrix, axis=1) for each in (before, q))
    shift = np.abs(q.mean - before.mean) / new * learner.bound.spread
    return float(
        max(shift.max(), 2 * np.abs(np.log(new / old)).max() * (learner.bound.spread == 1))
    )


def _stage(
    rng: np.random.Generator,
    learner: Learner,
    steps: int,
    rate: float,
    progress: Progress | None,
    *,
    hasty: bool,
) -> None:
    epochs = -(-steps // learner.num_batches)
    order = rng.permuted(np.tile(np.arange(learner.num_batches), (epochs, 1)), axis=1).ravel()
    learner.forget()
    if (method := learner.bound.method).annealed and not (method.local or hasty):
        # One long chain has noisy gradients, and at the usual rate they drive it out of stability.
        rate *= min(_LONG_CHAIN / method.particles, 1)
    for first in range(0, steps, SEGMENT):
        index = np.arange(first, min(first + SEGMENT, steps))
        done = index / steps
        # Adam's first steps are all of full length, whatever the gradient.
        rates = rate * np.minimum(done * 20 + 0.1, 1) * cooling(done)
        burn_in_weight = np.minimum(2 - 2 * done, 1) * hasty
        noise = _theta_noise(rng, learner, len(index))
        values = learner.run(
            Plan(order[index], noise, _seeds(rng, len(index)), rates, burn_in_weight)
        )
        if hasty and first == 0 and not np.isfinite(values).any():
            raise bfgs.not_finite("the first batch")
        if progress is not None:
            progress("Training", int(index[-1]) + 1, steps)


def _theta_noise(rng: np.random.Generator, learner: Learner, count: int) -> np.ndarray:
    size = learner.parameters.shared.q.mean.size
    return rng.standard_normal((count, learner.bound.num_draws[0], size))


def _seeds(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.integers(2**63, size=count)


def _draws_of_bound(
    rng: np.random.Generator, learner: Learner, count: int, progress: Progress | None
) -> np.ndarray:
    """Draw the bound of all the data. Each draw is an epoch whose batches share their theta."""
    epoch, values = learner.num_batches, []
    noise = _theta_noise(rng, learner, count) * (learner.bound.spread == 1)
    for first in range(0, count * epoch, SEGMENT):
        draw, batch = np.divmod(np.arange(first, min(first + SEGMENT, count * epoch)), epoch)
        still = np.zeros(len(draw))
        values.append(learner.run(Plan(batch, noise[draw], _seeds(rng, len(draw)), still, still)))
        if progress is not None:
            progress("Measuring the bound", first + len(draw), count * epoch)
    return np.concatenate(values).reshape(count, epoch).mean(axis=1)


def estimate_bound(
    rng: np.random.Generator, learner: Learner, most_draws: int, progress: Progress | None = None
) -> tuple[float, float]:
    """Return the bound and its error, from fresh draws until that is 0.05 nats or they run out."""
    values = np.empty(0)
    while True:
        count = min(max(len(values), SEGMENT), most_draws - len(values))
        values = np.r_[values, _draws_of_bound(rng, learner, count, progress)]
        if not np.isfinite(values).all():
            return -math.inf, math.inf
        error = float(values.std(ddof=1)) / math.sqrt(len(values))
        if error <= _WANTED_ERROR or len(values) >= most_draws:
            return float(values.mean()), error
