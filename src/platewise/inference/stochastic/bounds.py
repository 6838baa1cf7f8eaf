"""One draw of each bound, on one batch, and the surrogate whose gradient trains it.

With w_ik = p(z_ik, y_i | theta) / q(z_ik | theta), and one of B batches S,

    local    log p(theta) / q(theta) + B sum_{i in S} log (1/K) sum_k w_ik
    global   log (1/K) sum_k p(theta_k) / q(theta_k) prod_i w_ik

and the annealed bounds have an annealed weight in place of the mean.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from platewise.inference.methods import Method
from platewise.inference.stochastic import local_bounds
from platewise.inference.stochastic.local_bounds import Weighted
from platewise.inference.stochastic.proposals import AtMode, Context, Gaussian, Learned
from platewise.inference.stochastic.variational import Variational
from platewise.model.batches import Batch
from platewise.model.hierarchy import GlobalDensity, LocalDensity
from platewise.montecarlo.logistic import log_standard_normal
from platewise.montecarlo.uncorrected_annealing import Schedule, anneal

# For a point estimate, q(theta) is kept this narrow. It then only measures the curvature.
POINT_SPREAD = 0.05


class Parameters(NamedTuple):
    """Everything that is learned, as one batch sees it."""

    q: Variational
    schedule: Schedule | None
    proposal: Any

    @property
    def learns_proposal(self) -> bool:
        return not isinstance(self.proposal, AtMode)


class Noise(NamedTuple):
    """Standard normal draws. A local bound takes one of theta, and a global one as many as of z."""

    theta: Float[Array, "draws theta"]
    z: Float[Array, "size draws slots"]


class Outcome(NamedTuple):
    """A draw of the bound, and the weighted particles behind it.

    Attributes:
        value: The draw.
        surrogate: A function of the parameters with the gradient that they follow.
        positions: Theta, for each particle or for all.
        z: The particles.
        log_weights: Their log weights, for each slot or for all.
        refused: The share of annealing's chains in which a step was refused.
    """

    value: Float[Array, ""]
    surrogate: Float[Array, ""]
    positions: Float[Array, "#particles theta"]
    z: Float[Array, "size particles slots"]
    log_weights: Float[Array, "particles #slots"]
    refused: Float[Array, ""] | float = 0.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bound:
    """A method applied to a model. A model with no global prior gets a point estimate."""

    global_density: GlobalDensity
    local_density: LocalDensity
    method: Method = dataclasses.field(metadata={"static": True})

    @property
    def spread(self) -> float:
        return POINT_SPREAD if self.global_density.prior is None else 1.0

    @property
    def num_draws(self) -> tuple[int, int]:
        """Return how many draws of theta, and of each z, `Noise` holds."""
        count = self.method.particles + self.method.annealed
        return 1 if self.method.local else count, count

    def __call__(
        self, parameters: Parameters, batch: Batch, noise: Noise, weight: Any, warmth: Any = 1.0
    ) -> Outcome:
        """Draw the bound. The batch counts `weight` times. `warmth` scales annealing's steps."""
        if self.method.local:
            return self._local(parameters, batch, noise, weight, warmth)
        if self.method.annealed:
            return self._global_annealing(parameters, batch, noise, warmth)
        return self._global_importance(parameters, batch, noise)

    def mirrored(
        self, parameters: Parameters, batch: Batch, noise: Noise, weight: Any, warmth: Any
    ) -> tuple[Array, tuple[Array, Any]]:
        """Return the surrogate, with the value and `refused`. A local bound also reflects theta.

        The pair cancels the batch's own noise from the gradient of q(theta)'s scale. Sharing the
        draws of z cancels theirs too, but a group's own parameters gain more from new ones.
        """
        if not self.method.local:
            outcome = self(parameters, batch, noise, weight, warmth)
            return outcome.surrogate, (outcome.value, outcome.refused)
        reflect = isinstance(parameters.proposal, Learned) and self.spread == 1

        def draw(sign: Array) -> Outcome:
            z = noise.z * sign.astype(noise.z.dtype) if reflect else noise.z
            return self(parameters, batch, Noise(noise.theta * sign, z), weight, warmth)

        pair = jax.vmap(draw)(jnp.array([1.0, -1.0]))
        return pair.surrogate.mean(), (pair.value.mean(), jnp.mean(pair.refused))

    def _given(
        self, proposal: Any, batch: Batch, position: Array, standard: Array, dtype: Any
    ) -> tuple[Array, Context, Gaussian]:
        theta, log_prior = self.global_density(position)
        theta, standard = jax.tree.map(lambda x: jnp.asarray(x, dtype), (theta, standard))
        context = Context(self.local_density, batch, theta, standard)
        return log_prior, context, proposal.given(context)

    def _local(
        self, parameters: Parameters, batch: Batch, noise: Noise, weight: Any, warmth: Any
    ) -> Outcome:
        (q, schedule, proposal), [standard] = parameters, noise.theta
        position = q.place(standard)
        log_prior, context, local = self._given(proposal, batch, position, standard, noise.z.dtype)
        groups = local_bounds.tighten(
            context.target, local, noise.z, schedule, warmth, learned=parameters.learns_proposal
        )
        value = log_prior + weight * groups.log_mean
        if self.spread == 1:
            value += q.log_volume - log_standard_normal(standard)
        # The entropy enters only along the path, so its noise cancels where q is exact.
        entropy = -log_standard_normal(q.standardise(position))
        surrogate = log_prior + self.spread**2 * entropy + weight * groups.surrogate
        particles = position[None], groups.points, groups.log_weights
        return Outcome(value, surrogate, *particles, groups.refused)

    def log_ratio(
        self, parameters: Parameters, batch: Batch, standard: Array, points: Array
    ) -> tuple[Array, tuple[Array, Array]]:
        """Return log p - log q of everything at standardised theta and z, and those placed."""
        q, _, proposal = parameters
        position = q.place(standard)
        log_prior, context, local = self._given(proposal, batch, position, standard, points.dtype)
        ratios = local_bounds.log_ratio(context.target, local, points[:, None])
        groups = jnp.sum(ratios, dtype=jnp.float64)
        value = log_prior + q.log_volume - log_standard_normal(standard) + groups
        return value, (position, local.place(points[:, None])[:, 0])

    def _global_importance(self, parameters: Parameters, batch: Batch, noise: Noise) -> Outcome:
        """Weight each path by its squared weight. Along a path, q's density is held constant."""
        frozen = lax.stop_gradient(parameters)

        def particle(standard: Array, points: Array) -> tuple[Array, ...]:
            value, (position, z) = self.log_ratio(parameters, batch, standard, points)
            seen = frozen.q.standardise(position)
            along_path = value - parameters.q.log_volume - log_standard_normal(seen)
            if parameters.learns_proposal:
                given = (parameters.proposal, standard), (frozen.proposal, seen)
                moving, held = (self._given(p, batch, position, s, z.dtype)[2] for p, s in given)
                e = points[:, None]
                gap = jnp.sum(held.steepness(e) * (moving.place(e) - held.place(e)), axis=(0, 1))
                along_path += jnp.sum((gap + held.log_volume - moving.log_volume) * batch.filled)
            return value, along_path, position, z

        log_weights, paths, positions, z = jax.vmap(particle, (0, 1), (0, 0, 0, 1))(*noise)
        surrogate = lax.stop_gradient(jax.nn.softmax(log_weights)) ** 2 @ paths
        value = Weighted(z, log_weights[:, None], surrogate).log_mean
        return Outcome(value, surrogate, positions, z, log_weights[:, None])

    def _global_annealing(
        self, parameters: Parameters, batch: Batch, noise: Noise, warmth: Any
    ) -> Outcome:
        """Anneal one long vector, which holds the standardised theta and then every z."""
        (q, schedule, proposal), cut = parameters, noise.theta.shape[1]
        size, draws, slots = noise.z.shape
        assert schedule is not None

        def log_ratio(flat: Array) -> tuple[Array, tuple[Array, Array]]:
            standard, points = flat[:cut, 0].astype(jnp.float64), flat[cut:].reshape(size, slots)
            return self.log_ratio(parameters, batch, standard, points)

        by_draw = jnp.moveaxis(noise.z, 1, 0).reshape(draws, -1)
        flat = jnp.concatenate([noise.theta.astype(by_draw.dtype), by_draw], axis=1)[:, :, None]
        step = warmth * jnp.exp(schedule.log_step)
        step = jnp.concatenate([step[:cut], (step[cut:, None] * batch.filled[None]).ravel()])
        end, [value], [surrogate], refused, shadow, shares = anneal(
            flat[1:], lambda x: log_ratio(x)[0][None], flat[0], schedule, step[:, None]
        )
        position, z = log_ratio(end)[1]
        if parameters.learns_proposal:
            centre = lax.stop_gradient(q.mean), jnp.zeros(cut)
            _, context, local = self._given(proposal, batch, *centre, z.dtype)
            of_z = jnp.swapaxes(shadow[cut:].reshape(size, slots, draws), 1, 2)
            surrogate += local_bounds.control(context.target, local, of_z, shares).sum()
        return Outcome(value, surrogate, position[None], z[:, None], value[None, None], refused)
