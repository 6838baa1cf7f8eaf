"""A training run on disk, with its chains and its optimiser, so that it can carry on exactly."""

import functools
import time
from typing import Any

import jax
import numpy as np

from platewise.deep import saved_weights
from platewise.deep.saved_weights import by_number, like
from platewise.deep.train.recipe import DeepTraining
from platewise.errors import ModelError
from platewise.inference.stochastic.point_estimate import PointEstimator
from platewise.inference.stochastic.trainer import StepInfo, Trainer, TrainingState
from platewise.io.archive import container, probes
from platewise.io.archive.checkpoints import Checkpoint
from platewise.io.archive.container import Arrays

_PROBED_RATES, _PROBED_STEPS = 256, 10**5


def force_type(file: Checkpoint | None, usual: str) -> str:
    """Return the type that the run began with. It was chosen by timing, which can change."""
    saved = file and file.found and file.found.document.get("force_type")
    return saved if saved in ("float32", "bfloat16") else usual


def write(file: Checkpoint, run: DeepTraining, *, now: bool = False) -> None:
    """Keep the run if that is due."""
    if now or file.cluster.agreed(file.is_due):
        file.write(functools.partial(_contents, run))


def resume(file: Checkpoint, run: DeepTraining, fingerprint: str) -> None:
    """Put a new run where the file says, if there is a file."""
    if file.found is not None and "tallies" in file.found.document:
        raise file.refusal("It needs the earlier version of platewise that wrote it.")
    if (found := file.claim(fingerprint)) is None:
        return
    with container.explaining(f"Cannot carry on from {str(file.path)!r}"):
        _restore(run, found.document, found.arrays)
        try:
            _check(run.estimator, found.arrays)
        except ModelError as error:
            raise file.refusal(error) from error


def _contents(run: DeepTraining) -> tuple[dict[str, Any], Arrays]:
    estimator, checks = run.estimator, run.held_out
    document: dict[str, Any] = {
        "force_type": run.objective.model.force_type,  # type: ignore[attr-defined]
        "seconds": time.monotonic() - run.started,
        "place": [estimator.step, estimator.done, estimator.head_start, run.warm_up_end],
        # Numbers are text where a run that diverged may have some that JSON lacks.
        "counts": [list(map(str, each)) for each in (run.total, run.late)],
        "checks": None,
    }
    arrays = by_number("state", _gathered(estimator.trainer)) | _probed(estimator)
    if checks is not None and checks.history:
        document["checks"] = [[[at, str(x)] for at, x in checks.history], checks.falls]
        arrays |= by_number("checks", (checks.best, checks.last))
    return document, arrays


def _restore(run: DeepTraining, document: dict[str, Any], arrays: Arrays) -> None:
    estimator, checks = run.estimator, run.held_out
    estimator.step, estimator.done, estimator.head_start, warm_up_end = document["place"]
    if warm_up_end:
        run.end_warm_up()
    run.warm_up_end = warm_up_end
    trainer = estimator.trainer
    state = like(_gathered(trainer), "state", arrays)
    trainer.state = state._replace(local=jax.tree.map(trainer.placement.stored, state.local))
    estimator.deadline -= document["seconds"]
    run.started -= document["seconds"]
    run.total, run.late = (StepInfo._make(map(float, each)) for each in document["counts"])
    if checks is not None and document["checks"]:
        history, checks.falls = document["checks"]
        checks.history, values = [(at, float(x)) for at, x in history], np.empty(len(checks.data.x))
        checks.best, checks.last = like(((estimator.theta, values), values), "checks", arrays)


def _gathered(trainer: Trainer) -> TrainingState:
    """Return the state with every process's slots. All processes must ask for it together."""
    local = jax.tree.map(trainer.placement.all_slots, trainer.state.local)
    return trainer.state._replace(local=local)


def _probed(estimator: PointEstimator) -> Arrays:
    """Record the user's code, which no fingerprint sees: modules, and a schedule."""
    arrays, covariates = {}, estimator.trainer.batches.covariates.shape[1]
    for name, network in _networks(estimator).items():
        arrays |= saved_weights.probed(network, name, covariates)
    if callable(estimator.learning_rate):
        steps = np.linspace(0, (estimator.steps or _PROBED_STEPS) - 1, _PROBED_RATES).astype(int)
        arrays |= probes.record("schedule", lambda x: _rates(estimator, x), {"steps": steps})
    return arrays


def _check(estimator: PointEstimator, arrays: Arrays) -> None:
    for name, network in _networks(estimator).items():
        saved_weights.check(network, name, arrays)
    probes.check("schedule", lambda x: _rates(estimator, x), arrays, "The schedule")


def _networks(estimator: PointEstimator) -> dict[str, Any]:
    theta, encoder, _ = jax.tree.map(np.asarray, estimator.trainer.state.parameters)
    return {"decoder": theta.network} | ({} if encoder is None else {"encoder": encoder})


def _rates(estimator: PointEstimator, inputs: Arrays) -> Arrays:
    schedule: Any = estimator.learning_rate
    return {"learning_rate": np.array([float(schedule(int(step))) for step in inputs["steps"]])}
