"""A bound on the evidence as an objective: one draw of it, and the surrogate that trains it.

With w_ik = p(z_ik, y_i | theta) / q(z_ik | theta), and one of B batches S,

    local    log p(theta) / q(theta) + B sum_{i in S} log (1/K) sum_k w_ik
    global   log (1/K) sum_k p(theta_k) / q(theta_k) prod_i w_ik

and the annealed bounds have an annealed weight in place of the mean. A group's term in a local
bound is in `local_importance` and `local_annealing`.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from platewise.inference.methods import Method
from platewise.inference.stochastic.batch_density import BatchDensity, Points
from platewise.inference.stochastic.bounds import local_importance
from platewise.inference.stochastic.bounds.local_annealing import (
    control_variate,
    local_annealed_bound,
)
from platewise.inference.stochastic.bounds.local_importance import BoundDraw
from platewise.inference.stochastic.bounds.variational import Variational
from platewise.inference.stochastic.proposals.gaussian import Context, Gaussian, Proposal
from platewise.inference.stochastic.trainer import (
    Auxiliary,
    Objective,
    Plan,
    StepInfo,
    TrainingState,
)
from platewise.model.batches import Batch
from platewise.model.hierarchy import GlobalDensity, LocalDensity
from platewise.montecarlo.logistic import log_standard_normal
from platewise.montecarlo.uncorrected_annealing import Schedule, anneal
from platewise.montecarlo.weights import log_mean_exp
from platewise.runtime.pytrees import PyTree

# For a point estimate, q(theta) is kept this narrow. It then only measures the curvature.
_POINT_SPREAD = 0.05
# No gradient tells of annealing's refused steps, so their share shortens the steps directly.
_SHORTENING = 3.0


class BoundParameters(NamedTuple):
    """Everything that is learned. In training, a proposal for each group is in the local state."""

    q: Variational
    schedule: Schedule | None
    proposal: Proposal

    @staticmethod
    def of(state: TrainingState) -> BoundParameters:
        """Gather them from the state that one batch sees."""
        shared, local = state.parameters, state.local.parameters
        return shared if local is None else shared._replace(proposal=local)

    @property
    def learns_proposal(self) -> bool:
        return bool(jax.tree.leaves(self.proposal))


class Noise(NamedTuple):
    """Standard normal draws. A local bound takes one of theta, and a global one as many as of z."""

    theta: Float[Array, "draws theta"]
    z: Float[Array, "size draws slots"]


def local_bound(
    density: BatchDensity,
    q: Gaussian,
    noise: Points,
    schedule: Schedule | None,
    *,
    is_learned: bool,
) -> BoundDraw:
    """Anneal if there is a schedule, and otherwise weight."""
    if schedule is None:
        return local_importance.local_importance_bound(density, q, noise, is_learned=is_learned)
    return local_annealed_bound(density, q, noise, schedule, is_learned=is_learned)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Bound(Objective):
    """A method applied to a model. A model with no global prior gets a point estimate.

    Its plan has the draws of theta as `noise`, and the burn-in weight as `setting`. That falls
    from 1, while the parameters may be far from their optimum, to 0.
    """

    global_density: GlobalDensity
    local_density: LocalDensity
    local_start: Float[Array, " size"]
    num_batches: int
    method: Method = dataclasses.field(metadata={"static": True})

    @property
    def spread(self) -> float:
        """The sd of q(theta), as a share of the posterior's."""
        return _POINT_SPREAD if self.global_density.prior is None else 1.0

    @property
    def num_draws(self) -> tuple[int, int]:
        """How many draws of theta, and of each z, `Noise` holds."""
        count = self.method.particles + self.method.annealed
        return 1 if self.method.local else count, count

    def noise(self, key: Array, of_theta: Array, batch: Batch) -> Noise:
        shape = len(self.local_start), self.num_draws[1], len(batch.group)
        return Noise(of_theta, jax.random.normal(key, shape, self.local_start.dtype))

    def draw(
        self, parameters: BoundParameters, batch: Batch, noise: Noise, weight: float = 1
    ) -> BoundDraw:
        """Draw the bound. In a local one, the batch counts `weight` times."""
        if self.method.local:
            return self._local(parameters, batch, noise, weight)
        if self.method.annealed:
            return self._global_annealing(parameters, batch, noise)
        return self._global_importance(parameters, batch, noise)

    def __call__(
        self, key: Array, state: TrainingState, batch: Batch, plan: Plan
    ) -> tuple[Array, Auxiliary]:
        """Draw the bound. A local one is drawn at an antithetic pair of theta.

        The pair cancels the batch's own noise from the gradient of q(theta)'s scale. Sharing the
        draws of z cancels theirs too, but a group's own parameters gain more from new ones.
        """
        parameters = BoundParameters.of(state)
        noise = self.noise(key, jnp.asarray(plan.noise), batch)
        if parameters.schedule is not None:
            # Annealing's steps grow from nothing as the burn-in ends.
            schedule = parameters.schedule.shortened(-jnp.log1p(-plan.setting))
            parameters = parameters._replace(schedule=schedule)
        reflects_z = parameters.proposal.per_group and self.spread == 1

        def draw(sign: Array) -> BoundDraw:
            z = noise.z * sign.astype(noise.z.dtype) if reflects_z else noise.z
            return self.draw(parameters, batch, Noise(noise.theta * sign, z), self.num_batches)

        if self.method.local:
            drawn = jax.vmap(draw)(jnp.array([1.0, -1.0]))
        else:
            drawn = self.draw(parameters, batch, noise)
        accepted = 1 - jnp.mean(drawn.refused)
        info = StepInfo(value=drawn.value.mean(), visits=1.0, accepted=accepted)
        return drawn.surrogate.mean(), Auxiliary(info)

    def moved(
        self, state: TrainingState, changes: tuple[PyTree, PyTree], plan: Plan, info: StepInfo
    ) -> TrainingState:
        """Move each part in its own units, so that one learning rate suits every model."""
        (q, schedule, proposal), local, (change, local_change) = (
            state.parameters,
            state.local,
            changes,
        )
        weight = jnp.asarray(plan.setting, self.local_start.dtype)
        if schedule is not None:
            refused = info.visits - info.accepted
            amount = jnp.asarray(_SHORTENING * plan.rate * (1 - plan.held) * refused)
            schedule = schedule.moved(change.schedule, weight).shortened(amount)
        parameters = BoundParameters(
            q=q.moved(change.q, weight, self.spread),
            schedule=schedule,
            proposal=proposal and proposal.moved(change.proposal, weight),
        )
        per_group = local.parameters and local.parameters.moved(local_change, weight)
        return state._replace(parameters=parameters, local=local._replace(parameters=per_group))

    def given(
        self, proposal: Proposal, batch: Batch, position: Array, standard: Array
    ) -> tuple[Array, BatchDensity, Gaussian]:
        """Return theta's log prior, and the groups' density and proposal given theta."""
        (theta, log_prior), start = self.global_density(position), self.local_start
        density = BatchDensity.of(self.local_density, batch, theta, start.dtype)
        context = Context(
            density=self.local_density,
            start=start,
            batch=batch,
            theta=density.theta,
            standard=standard.astype(start.dtype),
        )
        return log_prior, density, proposal.given(context)

    def _local(
        self, parameters: BoundParameters, batch: Batch, noise: Noise, weight: float
    ) -> BoundDraw:
        (q, schedule, proposal), [standard] = parameters, noise.theta
        position, is_learned = q.place(standard), parameters.learns_proposal
        log_prior, density, local = self.given(proposal, batch, position, standard)
        groups = local_bound(density, local, noise.z, schedule, is_learned=is_learned)
        value = log_prior + weight * groups.value
        if self.spread == 1:
            value += q.log_volume - log_standard_normal(standard)
        # The entropy enters only along the path, so its noise cancels where q is exact.
        entropy = -log_standard_normal(q.standardise(position))
        surrogate = log_prior + self.spread**2 * entropy + weight * groups.surrogate
        return groups._replace(value=value, surrogate=surrogate, theta=position[None])

    def log_ratio(
        self, parameters: BoundParameters, batch: Batch, standard: Array, points: Array
    ) -> tuple[Array, tuple[Array, Array]]:
        """Return log p - log q of everything at standardised theta and z, and those placed."""
        q, _, proposal = parameters
        position = q.place(standard)
        log_prior, density, local = self.given(proposal, batch, position, standard)
        ratios = local_importance.log_ratio(density, local, points[:, None])
        groups = jnp.sum(ratios, dtype=jnp.float64)
        value = log_prior + q.log_volume - log_standard_normal(standard) + groups
        return value, (position, local.place(points[:, None])[:, 0])

    def _global_importance(
        self, parameters: BoundParameters, batch: Batch, noise: Noise
    ) -> BoundDraw:
        """Weight each path by its squared weight. Along a path, q's density is held constant."""
        frozen = lax.stop_gradient(parameters)

        def particle(standard: Array, points: Array) -> tuple[Array, ...]:
            value, (position, z) = self.log_ratio(parameters, batch, standard, points)
            seen = frozen.q.standardise(position)
            along_path = value - parameters.q.log_volume - log_standard_normal(seen)
            if parameters.learns_proposal:
                given = (parameters.proposal, standard), (frozen.proposal, seen)
                moving, held = (self.given(p, batch, position, s)[2] for p, s in given)
                e = points[:, None]
                gap = jnp.sum(held.negative_gradient(e) * (moving.place(e) - held.place(e)), (0, 1))
                along_path += jnp.sum((gap + held.log_volume - moving.log_volume) * batch.filled)
            return value, along_path, position, z

        log_weights, paths, positions, z = jax.vmap(particle, (0, 1), (0, 0, 0, 1))(*noise)
        surrogate = lax.stop_gradient(jax.nn.softmax(log_weights)) ** 2 @ paths
        value, shared = log_mean_exp(log_weights[:, None])[0], log_weights[:, None]
        return BoundDraw(value=value, surrogate=surrogate, z=z, log_weights=shared, theta=positions)

    def _global_annealing(
        self, parameters: BoundParameters, batch: Batch, noise: Noise
    ) -> BoundDraw:
        """Anneal one long vector, which holds the standardised theta and then every z."""
        (q, schedule, proposal), cut = parameters, noise.theta.shape[1]
        size, draws, slots = noise.z.shape
        assert schedule is not None

        def log_ratio(flat: Array) -> tuple[Array, tuple[Array, Array]]:
            standard, points = flat[:cut, 0].astype(jnp.float64), flat[cut:].reshape(size, slots)
            return self.log_ratio(parameters, batch, standard, points)

        by_draw = jnp.moveaxis(noise.z, 1, 0).reshape(draws, -1)
        flat = jnp.concatenate([noise.theta.astype(by_draw.dtype), by_draw], axis=1)[:, :, None]
        step = jnp.exp(schedule.log_step)
        step = jnp.concatenate([step[:cut], (step[cut:, None] * batch.filled[None]).ravel()])
        run = anneal(flat[1:], lambda x: log_ratio(x)[0][None], flat[0], schedule, step[:, None])
        (position, z), [surrogate] = log_ratio(run.end)[1], run.surrogate
        if parameters.learns_proposal:
            centre = lax.stop_gradient(jnp.asarray(q.mean))
            _, _, local = self.given(proposal, batch, centre, jnp.zeros(cut))
            of_z = jnp.swapaxes(run.shadow[cut:].reshape(size, slots, draws), 1, 2)
            surrogate += control_variate(local, of_z, run.shares, batch.filled).sum()
        return BoundDraw(
            value=run.log_weights[0],
            surrogate=surrogate,
            z=z[:, None],
            log_weights=run.log_weights[None],
            refused=run.refused,
            theta=position[None],
        )
