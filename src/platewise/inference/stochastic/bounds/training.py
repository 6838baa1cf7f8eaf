"""Train a bound: its first parameters, its Optax chain, how long it runs, and its final estimate.

Training runs in stages, each with a cosine schedule. After a burn-in, their length doubles until
one raises the bound no further and leaves q(theta) where it was.
"""

import dataclasses
import importlib
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
lazy import optax

from platewise.inference.methods import Method
from platewise.inference.optimise import bfgs
from platewise.inference.stochastic import proposals
from platewise.inference.stochastic.bounds.bound import Bound, BoundParameters
from platewise.inference.stochastic.bounds.variational import Variational
from platewise.inference.stochastic.trainer import LocalState, Plan, Trainer, TrainingState
from platewise.inference.stochastic.transformations import scale_by_clipped_adam, warm_up_cosine
from platewise.model import batches
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities
from platewise.montecarlo.uncorrected_annealing import Schedule
from platewise.runtime.executor import Executor
from platewise.runtime.stacks import SEGMENT

_RATE = 0.1
_MAX_GRADIENT_RATIO = 20.0
_INITIAL_STEP_SIZE = 0.3
_MIN_STEPS = 300
_MIN_EPOCHS = 60
_HEAD_START_EPOCHS = 16
_MAX_DOUBLINGS = 7
_MAX_BURN_IN_STAGES = 6
_CONVERGED_DISTANCE = 0.2
_BURN_IN_DISTANCE = 10.0
_WANTED_ERROR = 0.05
_LONG_CHAIN = 15

type BoundTrainer = Trainer[Bound]


def initial_trainer(
    rng: np.random.Generator, model: Densities, data: Groups, method: Method, batch_size: int
) -> BoundTrainer:
    dealt = batches.deal(rng, data, batch_size, model.local_density)
    (count, slots), num_globals = dealt.group.shape, len(model.global_start)
    start = model.local_start.astype(data.dtype)
    bound = Bound(
        global_density=model.global_density,
        local_density=model.local_density,
        local_start=jax.device_put(start),
        num_batches=count,
        method=dataclasses.replace(method, steps=None),
    )
    q = Variational.initial(
        model.global_start, full=method.covariance == "full", spread=bound.spread
    )
    schedule, per_group = None, None
    if method.annealed:
        dimension = len(start) + (0 if method.local else num_globals)
        step = _INITIAL_STEP_SIZE / (1 if method.local else slots**0.25)
        schedule = Schedule.first(dimension, method.particles, step, data.dtype)
    module = importlib.import_module(f"{proposals.__name__}.{method.proposal}")
    proposal = module.initial(rng, data, start, num_globals)
    proposal = jax.tree.map(lambda leaf: np.asarray(leaf, data.dtype), proposal)
    if proposal.per_group:
        by_slot = jax.tree.map(lambda x: np.repeat(x[..., None], slots, axis=-1), proposal)
        proposal, per_group = None, jax.tree.map(lambda x: np.stack([x] * count), by_slot)
    parameters = BoundParameters(q=q, schedule=schedule, proposal=proposal)  # type: ignore[arg-type]
    state = TrainingState(parameters=parameters, local=LocalState(parameters=per_group))
    return Trainer(
        objective=jax.device_put(bound), optimiser=Partial(_adam), batches=dealt, state=state
    )


def _adam(plan: Plan) -> optax.GradientTransformation:
    # A short memory forgets the huge gradients of a poor start.
    memory = jnp.where(plan.setting > 0, 0.9, 0.995).astype(np.float32)
    return optax.chain(
        scale_by_clipped_adam(_MAX_GRADIENT_RATIO, b1=0.8, b2=memory, eps=1e-12),
        optax.scale(plan.rate * (1 - plan.held)),
    )


def q_of(trainer: BoundTrainer) -> Variational:
    """Return a copy of q(theta) on the host."""
    return jax.tree.map(np.array, trainer.state.parameters.q)


def train(
    rng: np.random.Generator,
    trainer: BoundTrainer,
    executor: Executor,
    *,
    steps: int | None = None,
    held: bool = False,
) -> tuple[int, bool]:
    """Maximise the bound, in `steps` steps if given. If `held`, only the groups learn.

    Return the number of steps taken, and whether they were found to be enough.
    """
    method, epoch = trainer.objective.method, trainer.num_batches
    per_group = trainer.state.local.parameters is not None

    def stage(length: int, rate: float, *, burn_in: bool) -> None:
        order = rng.permuted(np.tile(np.arange(epoch), (-(-length // epoch), 1)), axis=1).ravel()
        trainer.reset_optimiser()
        if method.annealed and not (method.local or burn_in):
            # One long chain has noisy gradients, which at the usual rate make it unstable.
            rate *= min(_LONG_CHAIN / method.particles, 1)
        for index in _segments(length, executor.during("Training")):
            done = index / length
            weight = np.minimum(2 - 2 * done, 1) * burn_in
            # Scales in theta would collapse on to proposals that have not yet had time to widen.
            waiting = weight * (per_group & (index < _HEAD_START_EPOCHS * epoch))
            plan = _plan(rng, order[index], _theta_noise(rng, trainer, len(index)))._replace(
                rate=(rate * warm_up_cosine(20 * done + 0.1, done)).astype(np.float32),
                held=np.maximum(waiting, held, dtype=np.float32),
                setting=weight.astype(np.float32),
            )
            values = trainer.run(plan).value
            if burn_in and index[0] == 0 and not np.isfinite(values).any():
                raise bfgs.not_finite("the first batch")

    if steps is not None:
        stage(steps // 4, _RATE, burn_in=True)
        stage(steps - steps // 4, _RATE, burn_in=False)
        return steps, True
    length, taken = max(_MIN_STEPS, _MIN_EPOCHS * epoch * per_group), 0
    for _ in range(_MAX_BURN_IN_STAGES):
        before = q_of(trainer)
        stage(length, _RATE, burn_in=True)
        taken += length
        if held or _distance(trainer, before) < _BURN_IN_DISTANCE * math.sqrt(epoch):
            break

    # Only whole epochs settle on the answer of all the data.
    length, seed = epoch * -(-length // epoch), int(rng.integers(2**32))
    trials = max(length // epoch // 2, 2)
    values, tolerance = None, 0.05 + 0.001 * trainer.batches.group.size
    for doubling in range(_MAX_DOUBLINGS + 1):
        before, old = q_of(trainer), values
        stage(length << doubling, _RATE * 0.7**doubling, burn_in=False)
        taken += length << doubling
        # The same draws measure each stage, so that most of their noise cancels from the gain.
        values = _draws_of_bound(np.random.default_rng(seed), trainer, trials, executor)
        if old is not None and _distance(trainer, before) < _CONVERGED_DISTANCE:
            with np.errstate(invalid="ignore"):
                gain = values - old
                if not gain.mean() > tolerance + gain.std() / math.sqrt(trials):
                    return taken, True
    return taken, False


def _distance(trainer: BoundTrainer, before: Variational) -> float:
    """Return the largest change of a mean in sd, or twice that of a log sd."""
    q, spread = q_of(trainer), trainer.objective.spread
    old, new = (np.linalg.norm(each.matrix, axis=1) for each in (before, q))
    shift = np.abs(q.mean - before.mean) / new * spread
    return float(max(shift.max(), 2 * np.abs(np.log(new / old)).max() * (spread == 1)))


def _segments(length: int, executor: Executor) -> Iterator[np.ndarray]:
    for first in range(0, length, SEGMENT):
        yield (index := np.arange(first, min(first + SEGMENT, length)))
        executor.report(first + len(index), length)


def _theta_noise(rng: np.random.Generator, trainer: BoundTrainer, count: int) -> np.ndarray:
    size = len(trainer.state.parameters.q.mean)
    return rng.standard_normal((count, trainer.objective.num_draws[0], size))


def _plan(rng: np.random.Generator, batch: np.ndarray, noise: np.ndarray) -> Plan:
    """Plan steps that only draw the bound, each with a fresh key."""
    words = np.stack(np.divmod(rng.integers(2**63, size=len(batch)), 2**32), axis=1)
    zero = np.zeros(len(batch), np.float32)
    return Plan(
        batch=batch,
        key_data=words.astype(np.uint32),
        rate=zero,
        held=zero,
        setting=zero,
        noise=noise,
    )


def _draws_of_bound(
    rng: np.random.Generator, trainer: BoundTrainer, count: int, executor: Executor
) -> np.ndarray:
    """Draw the bound of all the data. Each draw is an epoch whose batches share their theta."""
    epoch, values = trainer.num_batches, []
    noise = _theta_noise(rng, trainer, count) * (trainer.objective.spread == 1)
    for index in _segments(count * epoch, executor.during("Measuring the bound")):
        values.append(trainer.run(_plan(rng, index % epoch, noise[index // epoch])).value)
    return np.concatenate(values).reshape(count, epoch).mean(axis=1)


def estimate_bound(
    rng: np.random.Generator, trainer: BoundTrainer, max_draws: int, executor: Executor
) -> tuple[float, float]:
    """Return the bound and its error, from fresh draws until that is 0.05 nats or they run out."""
    values = np.empty(0)
    while True:
        count = min(max(len(values), SEGMENT), max_draws - len(values))
        values = np.r_[values, _draws_of_bound(rng, trainer, count, executor)]
        if not np.isfinite(values).all():
            return -math.inf, math.inf
        error = float(values.std(ddof=1)) / math.sqrt(len(values))
        if error <= _WANTED_ERROR or len(values) >= max_draws:
            return float(values.mean()), error
