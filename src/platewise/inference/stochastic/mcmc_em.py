"""A fit of a `Hierarchy` by `MCMCEM`: find the maximum with chains, and judge it by sweeps.

Left to itself, the fit runs in stages. After each, a sweep measures the distance to the maximum,
and the curvature, in whose coordinates the next stage moves. The chains alone give every gradient.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from platewise.inference.job import Job
from platewise.inference.methods import MCMCEM
from platewise.inference.optimise import hessian
from platewise.inference.optimise.hessian import Curvature
from platewise.inference.policy import first_count, fresh
from platewise.inference.posterior import gaussian
from platewise.inference.result import Posterior, Result
from platewise.inference.stochastic import diagnosis
from platewise.inference.stochastic.ascent import Ascent, Carried, State, Tally, fading
from platewise.inference.stochastic.batch_density import Target
from platewise.inference.stochastic.local_steps import ByChains
from platewise.integrate.grouped.marginal import Marginal, Matrix, Vector
from platewise.model import batches
from platewise.model.batches import Batch
from platewise.model.hierarchy import GlobalDensity, LocalDensity
from platewise.runtime.stacks import SEGMENT

_BATCH_SIZE = 512
_FIRST_STEPS = 400
_FIRST_VISITS = 50
_PLAIN_RATE = 0.03
_RATE = 0.1
_MAX_STAGES = 14
_MAX_DOUBLINGS = 7
_CLOSE = 0.1
_FAR = 3.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Joint:
    """A model whose theta is at `centre + root u`, as a function of u."""

    global_density: GlobalDensity
    local_density: LocalDensity
    centre: Any
    root: Any
    num_batches: int = dataclasses.field(metadata={"static": True})
    dtype: type = dataclasses.field(metadata={"static": True})

    def target(self, theta: Array, batch: Batch) -> Target:
        derived = self.global_density(self.centre + self.root @ theta)[0]
        derived = jax.tree.map(lambda x: jnp.asarray(x, self.dtype), derived)
        log_joint = functools.partial(batches.log_joint, self.local_density, batch)
        return Target(log_joint, derived, batch.filled)

    def log_prior(self, theta: Array) -> Array:
        return self.global_density(self.centre + self.root @ theta)[1] / self.num_batches


@dataclasses.dataclass
class _Search:
    """The chains, kept from stage to stage."""

    job: Job
    rule: ByChains
    batches: Batch
    carried: Carried
    steps: int = 0
    tally: Tally = Tally()  # noqa: RUF009

    @staticmethod
    def of(rng: np.random.Generator, job: Job, method: MCMCEM) -> _Search:
        model, data = job.model, job.data
        whole = data.whole() if model.local_density.whole_groups else data
        dealt = batches.deal(rng, whole, job.batch_size or _BATCH_SIZE)
        count, slots = dealt.group.shape
        rule = ByChains(_Joint(*model[:2], None, None, count, data.dtype), method)
        z = np.tile(model.local_start.astype(data.dtype)[:, None], (count, 1, slots))
        return _Search(job, rule, dealt, rule.first(None, z))

    def stage(
        self, rng: np.random.Generator, centre: Vector, root: Matrix, averaged: float, **run: Any
    ) -> Vector:
        """Return the mean of theta over the last `averaged` share of a run."""
        model = jax.device_put(dataclasses.replace(self.rule.model, centre=centre, root=root))  # type: ignore[type-var]
        state = State.first(self.carried._replace(theta=np.zeros(len(centre))), np.float64)
        rule, seed = dataclasses.replace(self.rule, model=model), int(rng.integers(2**63))
        ascent, path, self.tally = Ascent(rule, self.batches, state, seed, **run), [], Tally()
        while ascent.done < 1:
            stride = 16 if averaged else SEGMENT
            self.tally = self.tally.plus(ascent.advance(stride - ascent.step % stride))
            if ascent.done == 1 or (ascent.done > 1 - averaged and ascent.step % stride == 0):
                path.append(ascent.theta)
            if self.job.progress is not None:
                self.job.progress("Training", round(1000 * ascent.done), 1000)
        self.carried, self.steps = ascent.state.carried, self.steps + ascent.step
        return centre + root @ np.mean(path, axis=0)


def fit(rng: np.random.Generator, job: Job, method: MCMCEM) -> Result:
    """Return the maximum, with the Gaussian around it. With priors, that is the marginal mode."""
    target, search = diagnosis.marginal(rng, job), _Search.of(rng, job, method)
    start, budget, epoch = job.model.global_start, job.budget, len(search.batches.group)
    length = epoch * max(-(-_FIRST_STEPS // epoch), _FIRST_VISITS)
    if budget.is_given:
        rate = _PLAIN_RATE if budget.learning_rate is None else budget.learning_rate
        run = budget.of_run(epoch, 8 * length)
        centre = search.stage(rng, start, np.eye(len(start)), 0, learning_rate=rate, **run)
        shape = _survey(rng, target, centre, None)[0]
    else:
        centre, shape = _in_stages(rng, search, target, length)

    density, shape, height, of_theta, of_z = diagnosis.judge(
        rng, job, target, centre, shape, "Train for longer"
    )
    draws, value = gaussian.draws(rng, centre, shape), height.value
    if not job.ml:
        value += shape.log_volume
    posterior = Posterior(
        draws=draws,
        value=float(value),
        error=height.error,
        tier="maximum" if job.ml else "mode",
        diagnostics={
            "steps": search.steps,
            "acceptance": search.tally.accepted / search.tally.visits,
        },
        problems=of_theta + of_z,
        centre=centre,
        density=density,
    )
    return Result.of(posterior, shape, ml=job.ml, model=job.model)


def _in_stages(
    rng: np.random.Generator, search: _Search, target: Marginal, length: int
) -> tuple[Vector, Curvature]:
    centre, shape, distance, doublings = search.job.model.global_start, None, math.inf, 0
    for _ in range(_MAX_STAGES):
        unit = np.maximum(np.abs(centre), 1)
        if shape is None or not math.isfinite(distance):
            root = np.diag(0.3 * unit)
        else:
            root = shape.root * max(distance / _FAR, 1)
            # A flat direction has an enormous sd, which is no guide to a step.
            root = root / np.maximum(2 * np.abs(root / unit[:, None]).max(axis=0), 1)
        if distance > _FAR:
            centre = search.stage(rng, centre, root, 0, learning_rate=_RATE, steps=length)
        else:
            rate, doublings = _RATE * 0.85**doublings, doublings + 1
            run = {"learning_rate": lambda _, rate=rate: rate, "steps": length << doublings}
            centre = search.stage(rng, centre, root, 0.85, dial=fading(0.5**doublings), **run)
        shape, distance = _survey(rng, target, centre, shape)
        if distance < _CLOSE or doublings == _MAX_DOUBLINGS:
            break
    assert shape is not None
    return centre, shape


def _survey(
    rng: np.random.Generator, target: Marginal, centre: Vector, guess: Curvature | None
) -> tuple[Curvature, float]:
    """Return the curvature at `centre`, and how many sd away the maximum is."""
    target = fresh(rng, target.during("Checking the answer"), 4 * first_count(target))
    here = target.sweep(centre)
    if here.value == -np.inf:
        return guess or Curvature(np.eye(len(centre))), math.inf
    target.warm_start(here)
    guess = guess or hessian.from_precision(here.outer + np.eye(len(centre)))
    shape = hessian.measure(target, centre, guess)
    return shape, max(shape.distance(here.gradient), _FAR * (shape.ascent is not None))
