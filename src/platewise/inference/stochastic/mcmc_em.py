"""A fit of a `Hierarchy` by `MCMCEM`: find the maximum with chains, and check it by sweeps.

Left to itself, the fit runs in stages. After each, a sweep measures the distance to the maximum,
and the curvature, in whose coordinates the next stage moves. The chains alone give every gradient.

Near the maximum a stage reports its mean theta. At a constant rate theta wanders, with a variance
in proportion to the rate, and where the likelihood is skewed, as it is with few groups, the mean is
biased by as much. So each stage is twice as long as the last, at half the rate: the bias then falls
faster than the noise, and theta forgets its start as many times in every stage.
"""

import dataclasses
import math

import jax
import numpy as np
from jaxtyping import Array

from platewise.inference.budget import LearningRate
from platewise.inference.job import Job
from platewise.inference.methods import MCMCEM
from platewise.inference.optimise import hessian
from platewise.inference.optimise.hessian import Curvature
from platewise.inference.policy import first_count, fresh
from platewise.inference.posterior import gaussian
from platewise.inference.result import Result
from platewise.inference.stochastic import diagnostics
from platewise.inference.stochastic.batch_density import BatchDensity
from platewise.inference.stochastic.persistent_chains import CompleteDataObjective
from platewise.inference.stochastic.point_estimate import (
    PointEstimator,
    PointOptimiser,
    PointParameters,
    diminishing_adaptation,
)
from platewise.inference.stochastic.trainer import StepInfo, Trainer
from platewise.integrate.grouped.marginal import Marginal
from platewise.integrate.marginal_density import Matrix, Vector
from platewise.model import batches
from platewise.model.batches import Batch
from platewise.model.hierarchy import GlobalDensity, LocalDensity
from platewise.runtime.stacks import SEGMENT

_BATCH_SIZE = 512
_MIN_STEPS = 400
_MIN_EPOCHS = 50
_PLAIN_RATE = 0.03
_RATE = 0.1
_MAX_STAGES = 14
_MAX_DOUBLINGS = 7
_CLOSE = 0.1
# The stages stop a little short of that, as the check measures it again with other particles.
_MARGIN = 0.005
_FAR = 3.0
_MIN_STRIDE = 16
_MAX_READINGS = 200


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _Preconditioned:
    """A model whose theta is at `centre + root u`, as a function of u."""

    global_density: GlobalDensity
    local_density: LocalDensity
    centre: Vector
    root: Matrix
    num_batches: int = dataclasses.field(metadata={"static": True})
    dtype: type = dataclasses.field(metadata={"static": True})

    def target(self, theta: Array, batch: Batch) -> BatchDensity:
        derived = self.global_density(self.centre + self.root @ theta)[0]
        return BatchDensity.of(self.local_density, batch, derived, self.dtype)

    def log_prior(self, theta: Array) -> Array:
        return self.global_density(self.centre + self.root @ theta)[1] / self.num_batches


class _Search:
    """The chains, kept from stage to stage, with the steps so far and the last stage's counts."""

    def __init__(self, rng: np.random.Generator, job: Job, method: MCMCEM) -> None:
        model, data = job.model, job.data
        dealt = batches.deal(rng, data, job.batch_size or _BATCH_SIZE, model.local_density)
        count, slots = dealt.group.shape
        self.model = _Preconditioned(
            global_density=model.global_density,
            local_density=model.local_density,
            centre=model.global_start,
            root=np.eye(len(model.global_start)),
            num_batches=count,
            dtype=data.dtype,
        )
        objective = CompleteDataObjective(self.model, method)
        z = np.tile(model.local_start.astype(data.dtype)[:, None], (count, 1, slots))
        state = objective.initial_state(model.global_start, z)
        self.trainer = Trainer(
            objective=objective, optimiser=PointOptimiser(), batches=dealt, state=state
        )
        self.rng, self.job, self.steps, self.counts = rng, job, 0, StepInfo()

    def stage(
        self,
        centre: Vector,
        root: Matrix,
        rate: LearningRate,
        steps: int | None,
        *,
        adaptation: float = 1.0,
        averaged: float = 0.0,
    ) -> Vector:
        """Return the mean of theta over the last `averaged` share of a run."""
        trainer, model = self.trainer, dataclasses.replace(self.model, centre=centre, root=root)
        trainer.objective = dataclasses.replace(trainer.objective, model=jax.device_put(model))
        trainer.state = trainer.state._replace(parameters=PointParameters(np.zeros(len(centre))))
        trainer.reset_optimiser()
        run = PointEstimator(
            trainer=trainer,
            seed=int(self.rng.integers(2**63)),
            learning_rate=rate,
            steps=steps,
            deadline=self.job.budget.deadline,
            schedule=diminishing_adaptation(adaptation),
        )
        # Reading theta costs more than many steps over a few groups.
        stride = max(_MIN_STRIDE, steps // _MAX_READINGS) if averaged and steps else SEGMENT
        path, stride, self.counts = [], min(stride, SEGMENT), StepInfo()
        while run.done < 1:
            self.counts = self.counts.plus(run.advance(stride - run.step % stride))
            if run.done == 1 or (run.done > 1 - averaged and run.step % stride == 0):
                path.append(run.theta)
            self.job.executor.during("Training").report(round(1000 * run.done), 1000)
        self.steps += run.step
        return centre + root @ np.mean(path, axis=0)


def fit(rng: np.random.Generator, job: Job, method: MCMCEM) -> Result:
    """Return the maximum, with the Gaussian around it. With priors, that is the marginal mode."""
    density, search = diagnostics.marginal(rng, job), _Search(rng, job, method)
    start, budget, epoch = job.model.global_start, job.budget, search.trainer.num_batches
    length = epoch * max(-(-_MIN_STEPS // epoch), _MIN_EPOCHS)
    if budget.is_given:
        rate, steps = budget.learning_rate or _PLAIN_RATE, budget.steps(epoch, 8 * length)
        centre = search.stage(start, np.eye(len(start)), rate, steps)
        curvature = _distance_to_maximum(rng, density, centre, None)[0]
    else:
        centre, curvature = _in_stages(rng, search, density, length)

    found = diagnostics.check(rng, job, density, centre, curvature, "Train for longer", _CLOSE)
    return Result(
        draws=gaussian.draws(rng, centre, found.curvature),
        value=float(found.log_density.value + (0 if job.ml else found.curvature.log_volume)),
        error=found.log_density.error,
        tier="maximum" if job.ml else "mode",
        diagnostics={"steps": search.steps, "acceptance": search.counts.acceptance},
        problems=found.of_theta + found.of_z,
        measure="log_likelihood" if job.ml else "log_evidence",
        estimate=centre,
        measured_curvature=found.curvature,
        model=job.model,
        density=found.density,
    ).resampling()


def _in_stages(
    rng: np.random.Generator, search: _Search, density: Marginal, length: int
) -> tuple[Vector, Curvature]:
    centre, curvature, distance, doublings = search.job.model.global_start, None, math.inf, 0
    for _ in range(_MAX_STAGES):
        unit = np.maximum(np.abs(centre), 1)
        if curvature is None or not math.isfinite(distance):
            root = np.diag(0.3 * unit)
        else:
            root = curvature.root * max(distance / _FAR, 1)
            # A flat direction has an enormous sd, which is no guide to a step.
            root = root / np.maximum(2 * np.abs(root / unit[:, None]).max(axis=0), 1)
        if distance > _FAR:
            centre = search.stage(centre, root, _RATE, length)
        else:
            rate, doublings = _RATE * 0.5**doublings, doublings + 1
            steps, adaptation = length << doublings, 0.5**doublings
            centre = search.stage(
                centre, root, lambda _, rate=rate: rate, steps, adaptation=adaptation, averaged=0.85
            )
        curvature, distance = _distance_to_maximum(rng, density, centre, curvature)
        if distance < _CLOSE - _MARGIN or doublings == _MAX_DOUBLINGS:
            break
    assert curvature is not None
    return centre, curvature


def _distance_to_maximum(
    rng: np.random.Generator, density: Marginal, centre: Vector, guess: Curvature | None
) -> tuple[Curvature, float]:
    """Return the curvature at `centre`, and how many sd away the maximum is."""
    density = fresh(rng, density.during("Checking the answer"), 4 * first_count(density))
    here = density.sweep(centre)
    if here.value == -np.inf:
        return guess or Curvature(np.eye(len(centre))), math.inf
    density.warm_start(here)
    guess = guess or hessian.from_precision(here.outer + np.eye(len(centre)))
    curvature = hessian.measure(density, centre, guess)
    return curvature, max(curvature.distance(here.gradient), _FAR * (curvature.ascent is not None))
