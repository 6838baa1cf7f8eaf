"""The global step by minibatches: Adam on a local bound, with a Gaussian q(theta).

    bound = E[ log p(theta) / q(theta) + (M / |S|) sum_{i in S} log (1/K) sum_k w_ik ]

Training runs in stages of doubling length. Each works in coordinates that standardise the
q it starts from, so one learning rate suits every model, and "stopped moving" is measured
in standard deviations.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from platewise.fitting import newton
from platewise.fitting.marginal import Marginal, Matrix, Particles, Vector

_FIRST_STAGE = 200
_MOST_STAGES = 9
_STEADY = 0.1
# Draws this close to the mean make it the maximum, while q's scale still finds the curvature.
_POINT_ESTIMATE_SPREAD = 0.05


class Gaussian(NamedTuple):
    """q(theta), whose covariance is `root` times its transpose."""

    mean: Vector
    root: Matrix


def split(rng: np.random.Generator, num_groups: int, batch_size: int) -> list[np.ndarray]:
    """Deal the groups at random into batches of nearly equal size."""
    return np.array_split(rng.permutation(num_groups), -(-num_groups // batch_size))


def minibatches(rng: np.random.Generator, target: Marginal) -> Iterator[Marginal]:
    """Visit every batch once an epoch. The estimates of an epoch average to the full sum."""
    while True:
        for index in rng.permutation(len(target.batches)):
            yield target.on(target.batches[index], len(target.batches))


def train(
    rng: np.random.Generator, target: Marginal, start: Vector, num_particles: int, *, ml: bool
) -> Gaussian:
    """Maximise the bound, until a whole stage leaves q where it was."""
    target = target.during("Training")
    batches, epoch = minibatches(rng, target), len(target.batches)
    outer = newton.first_sweep(next(batches), start, Particles(num_particles, 0, False)).outer
    q = Gaussian(start, np.diag(1 / np.sqrt(1 + np.diag(outer))))
    steps, rate = _FIRST_STAGE, 1.0
    for _ in range(_MOST_STAGES):
        # A stage can only settle on the full data's answer if it ends with whole epochs.
        settling = rate < 1
        length = epoch * -(-steps // epoch) if settling else steps
        batches = minibatches(rng, target)
        shift, stretch = _stage(rng, batches, q, num_particles, length, rate, ml=ml)
        q = Gaussian(q.mean + q.root @ shift, q.root @ stretch)
        change = max(np.abs(shift).max(), np.abs(stretch - np.eye(len(shift))).max())
        if settling and change < _STEADY:
            break
        rate = 1.0 if change > 10 else 0.1
        steps *= 2 if change <= 10 else 1
    return q


def _stage(
    rng: np.random.Generator,
    batches: Iterator[Marginal],
    q: Gaussian,
    num_particles: int,
    num_steps: int,
    rate: float,
    *,
    ml: bool,
) -> tuple[Vector, Matrix]:
    """Fit theta = q.mean + q.root (shift + stretch e), and return the shift and the stretch."""
    size, spread = len(q.mean), _POINT_ESTIMATE_SPREAD if ml else 1.0
    initialise, update = _adam()
    parameters = np.zeros((size + 1, size))
    state = initialise(parameters)
    for step, batch in zip(range(num_steps), batches, strict=False):
        shift, stretch = parameters[0], _triangular(parameters[1:])
        noise = rng.standard_normal(size)
        particles = Particles(num_particles, int(rng.integers(2**32)), calibrated=False)
        # A mirrored pair on one batch cancels that batch's noise from the scale's gradient.
        points = shift + np.outer([spread, -spread], stretch @ noise)
        pair = [batch.sweep(q.mean + q.root @ point, particles) for point in points]
        if min(sweep.value for sweep in pair) == -np.inf:
            continue
        batch.settle(pair[0])
        ahead, behind = (sweep.gradient @ q.root for sweep in pair)
        # The entropy enters along the same path, so this vanishes where q is exact.
        residual = (ahead - behind) / (2 * spread) + np.linalg.solve(stretch.T, noise)
        by_stretch = np.tril(np.outer(residual, noise))
        by_stretch[np.diag_indices(size)] *= np.diag(stretch)
        gradient = np.vstack([(ahead + behind) / 2, by_stretch])
        change, state = update(gradient, state)
        rates = np.vstack([np.full(size, rate), np.full((size, size), 0.03 / math.sqrt(size))])
        decay = (1 + math.cos(math.pi * step / num_steps)) / 2
        parameters = parameters + decay * rates * np.asarray(change)
    return parameters[0], _triangular(parameters[1:])


def _triangular(free: Matrix) -> Matrix:
    return np.tril(free, -1) + np.diag(np.exp(np.diag(free)))


@functools.cache
def _adam() -> tuple[Callable[..., Any], Callable[..., Any]]:
    import optax

    adam = optax.scale_by_adam(b2=0.99)
    return jax.jit(adam.init), jax.jit(adam.update)


def estimate_bound(
    rng: np.random.Generator, target: Marginal, q: Gaussian, num_particles: int, *, ml: bool
) -> tuple[float, float]:
    """Return the bound and its error, from enough fresh draws for an error of 0.05 nats.

    On large data that would take too long, and the error is larger.
    """
    target, size, values = target.during("Measuring the bound"), len(q.mean), np.empty(0)
    log_volume = np.linalg.slogdet(q.root)[1] + size / 2 * math.log(2 * math.pi)
    while True:
        noise = rng.standard_normal((max(len(values) // 2, 32), size)) * (not ml)
        seeds = rng.integers(2**32, size=len(noise))
        particles = [Particles(num_particles, int(seed), calibrated=False) for seed in seeds]
        more = target.evaluate(q.mean + noise @ q.root.T, particles, gradient=False)[0]
        values = np.r_[values, more if ml else more + log_volume + 0.5 * np.sum(noise**2, axis=1)]
        if not np.isfinite(values).all():
            return -math.inf, math.inf
        error = float(values.std(ddof=1)) / math.sqrt(len(values))
        if error <= 0.05 or len(values) >= min(2e7 / target.num_rows, 20_000):
            return float(values.mean()), error
