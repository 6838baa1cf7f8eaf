"""A bound with its data and its parameters: its step in the minibatch loop, and its draws."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array
lazy import optax

from platewise.inference.methods import Method
from platewise.inference.stochastic import loop
from platewise.inference.stochastic.bounds import Bound, Noise, Parameters
from platewise.inference.stochastic.encoder import Encoder
from platewise.inference.stochastic.loop import Split
from platewise.inference.stochastic.proposals import AtMode, Learned
from platewise.inference.stochastic.variational import Variational
from platewise.model import batches
from platewise.model.batches import Batch
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities
from platewise.montecarlo.uncorrected_annealing import Schedule
from platewise.runtime.compilation import jit
from platewise.runtime.pytrees import PyTree
from platewise.runtime.stacks import SEGMENT, padded, read
from platewise.runtime.threads import in_parallel

_FIRST_STEP = 0.3
_LARGEST_GRADIENT = 1e15
_OUTLYING = 20.0
_HEAD_START = 16
# No gradient tells of annealing's refused steps, so their share shortens the steps directly.
_RETREAT = 3.0
# A draw of z is resampled from this many particles, or annealing runs. One run ends too wide.
_RESAMPLED = 64
_ANNEALING_RUNS = 8


class Plan(NamedTuple):
    """What each step of a run does.

    Attributes:
        batch: The number of its batch.
        noise: Its standardised draws of theta.
        seed: Seeds its draws of z.
        rate: Adam's step, in standard deviations. Zero only measures the bound.
        burn_in_weight: From 1, while the parameters may be far from their optimum, to 0.
    """

    batch: Any
    noise: Any
    seed: Any
    rate: Any
    burn_in_weight: Any


@dataclasses.dataclass
class Learner:
    """The state of training. `held` keeps the shared parameters fixed, for new groups."""

    bound: Bound
    batches: Batch
    parameters: Split
    dtype: type
    held: bool = False
    moments: Split | None = None

    @staticmethod
    def of(
        rng: np.random.Generator, model: Densities, data: Groups, method: Method, batch_size: int
    ) -> Learner:
        whole = data.whole() if model.local_density.whole_groups else data
        dealt, start = batches.deal(rng, whole, batch_size), model.local_start.astype(data.dtype)
        static = dataclasses.replace(method, steps=None)
        bound = jax.device_put(Bound(model.global_density, model.local_density, static))
        full, size = method.covariance == "full", len(model.global_start)
        q = Variational.first(model.global_start, full=full, spread=bound.spread)
        (count, slots), schedule, shared, own = dealt.group.shape, None, None, None
        if method.annealed:
            dimension = len(start) + (0 if method.local else size)
            step = _FIRST_STEP / (1 if method.local else slots**0.25)
            schedule = Schedule.first(dimension, method.particles, step, data.dtype)
        if method.proposal == "laplace":
            shared = AtMode(start)
        elif method.proposal == "amortised":
            shared = Encoder.first(rng, data, start)
        else:
            slopes = size * (method.proposal == "affine")
            one = Learned.first(start, slots, full=method.proposal != "diagonal", num_slopes=slopes)
            own = jax.tree.map(lambda leaf: np.repeat(leaf[None], count, axis=0), one)
        return Learner(bound, dealt, Split(Parameters(q, schedule, shared), own), data.dtype)

    @property
    def num_batches(self) -> int:
        return len(self.batches.group)

    @property
    def q(self) -> Variational:
        return jax.tree.map(np.array, self.parameters.shared.q)

    def forget(self) -> None:
        """Start the optimiser afresh."""
        self.moments = None

    def run(self, plan: Plan) -> np.ndarray:
        """Take at most a segment of steps, and return each one's draw of the bound."""
        if self.moments is None:
            self.moments = _no_moments(self.parameters, self.num_batches)
        step = Partial(_step, self.bound, self.num_batches, np.bool_(self.held))
        state = Split(*zip(self.parameters, self.moments, strict=True))
        state, values = loop.follow(step, state, self.batches, plan, np.zeros(()))
        self.parameters, self.moments = map(Split, *state, strict=False)
        return values

    def draw(
        self, noise: np.ndarray, seeds: np.ndarray, *, with_z: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return theta and z, as (draw, coordinate, group), resampled or annealed."""
        program, filled = jit(_draw, static_argnums=0), np.asarray(self.batches.filled)
        order = np.argsort(np.asarray(self.batches.group)[filled])

        def segment(first: int) -> tuple[np.ndarray, np.ndarray]:
            some = noise[first : first + SEGMENT], seeds[first : first + SEGMENT]
            inputs = self.bound, self.parameters, self.batches, *padded(some)
            with jax.enable_x64():
                outputs = program(with_z, *inputs, np.int32(len(some[1])))
            position, z = (np.asarray(each)[: len(some[1])] for each in outputs)
            return position, z.transpose(0, 2, 1, 3)[:, :, filled][:, :, order]

        positions, points = zip(*in_parallel(segment, range(0, len(seeds), SEGMENT)), strict=True)
        return np.concatenate(positions), np.concatenate(points)


def _no_moments(parameters: Split, num_batches: int) -> Split:
    def zeros(tree: PyTree, shape: tuple[int, ...]) -> PyTree:
        mean, square = (jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), tree) for _ in "12")
        return optax.ScaleByAdamState(np.zeros(shape, np.int32), mean, square)  # type: ignore[arg-type]

    return Split(zeros(parameters.shared, ()), zeros(parameters.own, (num_batches,)))


def at_batch(parameters: Split, batches: Batch, index: Any) -> tuple[Parameters, Batch]:
    """Return one batch, and the parameters as it sees them."""
    own, batch = read((parameters.own, batches), index)
    return _joined(Split(parameters.shared, own)), batch


def _joined(parameters: Split) -> Parameters:
    shared, own = parameters
    return shared if own is None else shared._replace(proposal=own)


def _noise(bound: Bound, parameters: Parameters, batch: Batch, theta: Array, key: Array) -> Noise:
    shape = bound.local_density.space.packing.size, bound.num_draws[1], len(batch.group)
    return Noise(
        theta, jax.random.normal(key, shape, jax.tree.leaves(parameters.proposal)[0].dtype)
    )


def _moved(bound: Bound, parameters: Split, change: Split, burn_in_weight: Array) -> Split:
    (q, *rest), own = parameters

    def moved(part: Any, step: Any) -> Any:
        return part and part.moved(step, burn_in_weight.astype(jax.tree.leaves(part)[0].dtype))

    q = q.moved(change.shared.q, burn_in_weight, bound.spread)
    return Split(
        Parameters(q, *map(moved, rest, change.shared[1:], strict=False)), moved(own, change.own)
    )


def _step(
    bound: Bound, weight: Array, held: Array, state: Split, batch: Batch, entry: Plan
) -> tuple[Split, Array]:
    """Move the parameters, which the state pairs with their moments, and draw the bound."""
    (here, moments), (_, theta_noise, seed, rate, burn_in_weight) = (
        map(Split, *state, strict=False),
        entry,
    )
    noise = _noise(bound, _joined(here), batch, theta_noise, jax.random.key(seed))
    warmth = (1 - burn_in_weight).astype(noise.z.dtype)

    def objective(change: Split) -> tuple[Array, tuple[Array, Array]]:
        moved = _joined(_moved(bound, here, change, jnp.zeros_like(burn_in_weight)))
        return bound.mirrored(moved, batch, noise, weight, warmth)

    def adam(gradient: PyTree, moments: PyTree, rate: Array) -> tuple[PyTree, PyTree]:
        # A short memory forgets the huge gradients of a poor start.
        memory = jnp.where(burn_in_weight > 0, 0.9, 0.995).astype(np.float32)
        rule = optax.scale_by_adam(b1=0.8, b2=memory, eps=1e-12)  # type: ignore[arg-type]
        direction, moments = rule.update(jax.tree.map(_tame, gradient, moments.nu), moments)
        return jax.tree.map(lambda x: rate.astype(x.dtype) * x, direction), moments

    unchanged = jax.tree.map(jnp.zeros_like, here)
    gradient, (value, refused) = jax.grad(objective, has_aux=True)(unchanged)
    # Scales in theta would collapse on to proposals that have not yet had time to widen.
    waiting = (here.own is not None) * burn_in_weight * (moments.own.count < _HEAD_START)
    shared_rate = rate * ~held * (1 - waiting)
    shared_change, shared_moments = adam(gradient.shared, moments.shared, shared_rate)
    own_change, own_moments = adam(gradient.own, moments.own, rate)
    shared, own = _moved(bound, here, Split(shared_change, own_change), burn_in_weight)
    if shared.schedule is not None:
        retreat = _RETREAT * shared_rate * refused
        shared = shared._replace(schedule=shared.schedule.shortened(retreat))
    return Split((shared, shared_moments), (own, own_moments)), value


def _tame(gradient: Array, mean_square: Array) -> Array:
    """Ignore a draw that overflowed, and limit an outlier, whose square would stall Adam."""
    limit = jnp.where(mean_square > 0, _OUTLYING * jnp.sqrt(mean_square), _LARGEST_GRADIENT)
    return jnp.where(jnp.abs(gradient) < _LARGEST_GRADIENT, jnp.clip(gradient, -limit, limit), 0)


def _draw(
    with_z: bool,
    bound: Bound,
    parameters: Split,
    batches: Batch,
    theta_noise: Array,
    seeds: Array,
    count: Array,
) -> tuple[Array, Array]:
    method = bound.method
    repeats = _ANNEALING_RUNS if method.annealed else -(-_RESAMPLED // method.particles)

    def one_draw(step: Array) -> tuple[Array, Array]:
        def one_batch(index: Array) -> tuple[Array, Array]:
            here, batch = at_batch(parameters, batches, index)
            key = jax.random.fold_in(jax.random.key(seeds[step]), index)
            keys = jax.random.split(key, 1 + (repeats if method.local else 1))
            runs = lax.map(
                lambda key: bound(
                    here, batch, _noise(bound, here, batch, theta_noise[step], key), 1
                ),
                keys[1:],
            )
            log_weights, positions = jnp.concatenate(runs.log_weights), runs.positions[0]
            log_weights = jnp.where(jnp.isnan(log_weights), -np.inf, log_weights)
            chosen = jax.random.categorical(keys[0], log_weights, axis=0)
            z = jnp.take_along_axis(jnp.concatenate(runs.z, axis=1), chosen[None, None], axis=1)
            return positions[chosen[0] % len(positions)], z[:, 0] if with_z else z[:0, 0]

        positions, z = lax.map(one_batch, jnp.arange(len(batches.group)))
        return positions[0], z

    def store(step: Array, stacks: tuple[Array, Array]) -> tuple[Array, Array]:
        return jax.tree.map(lambda stack, new: stack.at[step].set(new), stacks, one_draw(step))

    shapes = jax.eval_shape(one_draw, count)
    empty = jax.tree.map(lambda x: jnp.zeros((SEGMENT, *x.shape), x.dtype), shapes)
    return lax.fori_loop(np.int32(0), count, store, empty)
