"""Fit a deep model: check everything, train within the budget, and keep the best decoder."""

import dataclasses
import math
import os
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from platewise.deep import examples, model, saved_weights, summary
from platewise.deep.decoder import Decoder
from platewise.deep.model import DeepTheta, Marginals
from platewise.deep.postfit.spectrum import Spectrum
from platewise.deep.result import DeepFit
from platewise.deep.scaling import Data, Scaling
from platewise.deep.spec import DeepLatent, method_of
from platewise.deep.storage import TrainedModel
from platewise.deep.train import checkpoint as checkpoints
from platewise.deep.train import held_out
from platewise.deep.train.held_out import HeldOut
from platewise.deep.train.recipe import DeepTraining, Task
from platewise.errors import DataError, ModelError, listed, require_positive, require_whole_number
from platewise.inference.budget import Budget
from platewise.inference.verdict import Problem
from platewise.io.archive.checkpoints import Checkpoint, fingerprint
from platewise.io.resources import Resources
from platewise.runtime.progress import Progress
from platewise.runtime.settings import one_blas_thread
from platewise.runtime.stacks import SEGMENT

_FIRST_CHECK_BY = 0.3


@dataclasses.dataclass(frozen=True)
class DeepOptions:
    """The options of `platewise.fit` that only a deep model takes."""

    covariates: Any = None
    drop: Sequence[str] | str = ()
    start: DeepFit | None = None
    held_out: float | None = None
    regularisation: float | None = None


@jax.enable_x64(False)
@one_blas_thread()
def fit(
    spec: DeepLatent,
    source: Any,
    options: DeepOptions,
    resources: Resources,
    *,
    method: object,
    batch_size: int | None,
    budget: Budget,
    seed: int,
    progress: Progress | None,
) -> DeepFit:
    """Train, and return the last decoder, unless an earlier one was clearly better."""
    require_whole_number("seed", seed, least=0)
    if batch_size is not None:
        require_whole_number("batch_size", batch_size, least=1)
    if options.regularisation is not None:
        require_positive("regularisation", options.regularisation, or_zero=True)
    name, chosen = method_of(method)
    rng, start, (memory, cluster, file) = np.random.default_rng(seed), options.start, resources
    scaling, data, marginals, theta, problems = _begin(rng, spec, source, options, memory)
    joint = model.model_of(scaling, marginals, theta)
    force_type = cluster.agreed(checkpoints.force_type(file, joint.force_type))
    joint = dataclasses.replace(joint, force_type=force_type)

    digest, earlier = fingerprint({}, data), start.fitted.split if start else None
    kept_out, rows, leaks = held_out.split(rng, data, options.held_out, digest, earlier)
    usual_size = 256 if len(rows) > 8192 else 128 if len(rows) > 1024 else 64
    size = min(batch_size or usual_size, len(rows))
    task = Task(
        spec=spec,
        scaling=scaling,
        joint=joint,
        theta=theta,
        data=data,
        rows=rows,
        is_trained=start is not None,
        memory=memory,
        cluster=cluster,
    )
    run = DeepTraining.of(rng, task, chosen, size, budget, options.regularisation)
    run.held_out = checks = HeldOut(data.take(kept_out), seed) if len(kept_out) else None
    estimator = run.estimator
    if file is not None or cluster.processes > 1:
        rate = estimator.learning_rate
        rates = [float(rate(10**power)) for power in range(6)] if callable(rate) else rate
        settings = {"method": repr(chosen), "run": [estimator.steps, budget.minutes, rates, size]}
        settings |= spec.settings() | {"seed": seed, "held_out": len(kept_out), "data": digest}
        settings |= {"optimiser": estimator.trainer.optimiser, "kl_warm_up": run.kl_schedule}
        identity = fingerprint(settings, (scaling.units, estimator.trainer.state.parameters))
        cluster.require_same(identity)
        if file is not None:
            checkpoints.resume(file, run, identity)
    _train(run, Decoder(joint, theta, spec.latent), size, file, progress, budget)

    theta = estimator.theta if checks is None else checks.kept(estimator.theta).theta
    decoder = Decoder(joint, theta, spec.latent)
    typical, spectrum = examined(decoder, scaling, data.covariates, seed)
    report = summary.of(task, name, run, decoder, spectrum)
    report = dataclasses.replace(report, problems=problems + leaks + report.problems)
    fitted = TrainedModel(
        spec=spec,
        scaling=scaling,
        decoder=decoder,
        typical_curvature=typical,
        spectrum=spectrum,
        summary=report,
        split=held_out.Split("" if leaks else digest, kept_out.tolist()),
    )
    return DeepFit(fitted)


def examined(
    decoder: Decoder, scaling: Scaling, covariates: np.ndarray, seed: int
) -> tuple[np.ndarray, Spectrum]:
    """Return a decoder's typical curvature, and its spectrum in the user's units."""
    rng = np.random.default_rng([seed, 1])
    spectrum = Spectrum.of(decoder.mean_jacobian(rng, covariates) * scaling.units[1][:, None])
    return decoder.typical_curvature(rng, covariates), spectrum


def _begin(
    rng: np.random.Generator,
    spec: DeepLatent,
    source: Any,
    options: DeepOptions,
    memory: float | None,
) -> tuple[Scaling, Data, Marginals, DeepTheta, list[Problem]]:
    """Read the data. A fit that starts from another keeps that one's columns and units."""
    if options.start is None:
        cells = examples.for_training(source, options.covariates, options.drop)
        scaling = Scaling.of(spec, *cells)
        data, theta = scaling.apply(*cells, memory), model.first_theta(rng, spec, scaling)
        return scaling, data, Marginals.of(scaling, data), theta, scaling.problems(cells[0], data)
    if not isinstance(options.start, DeepFit):
        raise ModelError("start must be another fit of a deep model. Open a saved one with load.")
    old = options.start.fitted
    for name, value in old.spec.settings().items():
        if spec.settings()[name] != value:
            raise ModelError(f"To start from that fit, the model needs its {name}: {value!r}.")
    weights = saved_weights.by_number("theta", old.decoder.theta)
    refusal = ModelError("The fit to start from has a decoder of another shape.")
    theta = saved_weights.like(model.first_theta(rng, spec, old.scaling), "theta", weights, refusal)
    if kept := set(old.scaling.form.names or []) & set(map(str, np.atleast_1d(options.drop))):
        raise DataError(f"The fit to start from models {listed(sorted(kept))}, so it must stay.")
    cells, data = old.prepared(source, options.covariates, memory)
    marginals = old.decoder.model.marginals
    constant = marginals.gain == 0
    if changed := cells.find(lambda rows: constant & (np.abs(data.x[rows] - marginals.eta) > 1e-6)):
        raise DataError(f"The fit to start from took a column as constant, but {changed}.")
    scaling = old.scaling.with_bounds_of(cells)
    return scaling, data, marginals, theta, scaling.problems(cells, data)


def _train(
    run: DeepTraining,
    decoder: Decoder,
    batch_size: int,
    file: Checkpoint | None,
    progress: Progress | None,
    budget: Budget,
) -> None:
    estimator, checks, deadline = run.estimator, run.held_out, run.estimator.deadline
    may_stop = budget.epochs is None and budget.minutes is None
    while estimator.done < 1 and not (may_stop and checks and checks.is_hopeless):
        if progress is not None:
            progress("Training", round(1000 * estimator.done), 1000)
        first = math.inf if run.warm_up_end is None else max(run.warm_up_end, estimator.head_start)
        due = checks.due(decoder, batch_size, first) if checks else math.inf
        # A stop at half way makes the late counts the same however fast the machine was.
        half = math.inf if estimator.steps is None else -(-estimator.steps // 2)
        stop = min(x for x in (due, half, math.inf) if x > estimator.step)
        run.advance(int(min(stop - estimator.step, SEGMENT)))
        if checks is not None and (estimator.step > first or estimator.done == 1):
            # Under a deadline, one early check tells how long to leave for the last.
            is_unchecked = estimator.steps is None and not checks.history
            early = is_unchecked and estimator.done > _FIRST_CHECK_BY
            if estimator.step >= due or estimator.done == 1 or early:
                started = time.monotonic()
                checks.check(estimator.step, dataclasses.replace(decoder, theta=estimator.theta))
                estimator.deadline = deadline - 1.3 * (time.monotonic() - started)
        if file is not None:
            checkpoints.write(file, run)
    if file is not None and file.cluster.agreed(os.path.exists(file.path)):
        checkpoints.write(file, run, now=True)
