"""Fit a deep model: check everything, train within the budget, and keep the best decoder."""

import dataclasses
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from platewise.deep import checkpoint as checkpoints
from platewise.deep import examples, held_out, model, storage, summary
from platewise.deep.checkpoint import Checkpoint, Run
from platewise.deep.decoder import Decoder
from platewise.deep.evaluation import Progress
from platewise.deep.held_out import HeldOut
from platewise.deep.model import Marginals, Model, Theta
from platewise.deep.result import DeepFit
from platewise.deep.scaling import Data, Scaling
from platewise.deep.spec import DeepLatent, method_of
from platewise.deep.spectrum import Spectrum
from platewise.deep.storage import Fitted
from platewise.errors import DataError, ModelError, listed, require_whole_number
from platewise.fitting.ascent import Ascent, State
from platewise.fitting.budget import Budget
from platewise.fitting.methods import MCMCEM, AnyMethod
from platewise.fitting.rules import ByChains, ByEncoder
from platewise.fitting.stacks import SEGMENT
from platewise.fitting.verdict import Problem
from platewise.io.files import PathLike

_USUAL_STEPS = 3000
_USUAL_EPOCHS = 30, 1000
# New chains, or a new encoder, would spoil a trained decoder before they had caught up with it.
_HEAD_START_EPOCHS, _HEAD_START_STEPS = 4, 600
_FIRST_CHECK_BY = 0.3


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of `platewise.fit` that only a deep model takes."""

    covariates: Any = None
    drop: Sequence[str] | str = ()
    start: DeepFit | None = None
    checkpoint: PathLike | None = None
    held_out: float | None = None


@jax.enable_x64(False)
def fit(
    spec: DeepLatent,
    source: Any,
    options: Options,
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
    name, chosen = method_of(method)
    rng, start = np.random.default_rng(seed), options.start
    scaling, data, marginals, theta, problems = _begin(rng, spec, source, options)
    joint = model.model_of(scaling, marginals, theta)

    digest, earlier = checkpoints.fingerprint({}, data), start.fitted.split if start else None
    kept_out, rows, leaks = held_out.split(rng, data, options.held_out, digest, earlier)
    size = min(batch_size or _usual_batch_size(len(rows)), len(rows))
    ascent = prepare(rng, spec, scaling, joint, theta, data, rows, chosen, size, budget)
    if start is not None:
        ascent.head_start = max(_HEAD_START_EPOCHS * ascent.epoch, _HEAD_START_STEPS)
        ascent.steps = ascent.steps and ascent.steps + ascent.head_start
    checks = HeldOut(data.take(kept_out), seed) if len(kept_out) else None
    run, file = Run(ascent, checks, budget.started), None
    if options.checkpoint is not None:
        rate = ascent.learning_rate
        rates = [float(rate(10**power)) for power in range(6)] if callable(rate) else rate
        settings = {"method": repr(chosen), "run": [ascent.steps, budget.minutes, rates, size]}
        settings |= spec.settings() | {"seed": seed, "held_out": len(kept_out), "data": digest}
        identity = checkpoints.fingerprint(settings, (scaling.units, ascent.state.carried[:2]))
        file = Checkpoint(Path(options.checkpoint).expanduser(), identity)
        file.resume(run)
    _train(run, Decoder(joint, theta, spec.latent), size, file, progress, budget)

    theta = checks.best[0] if checks is not None and checks.falls else ascent.theta
    decoder, rng = Decoder(joint, theta, spec.latent), np.random.default_rng([seed, 1])
    spectrum = Spectrum.of(decoder.mean_jacobian(rng, data.covariates) * scaling.units[1][:, None])
    typical = decoder.typical_curvature(rng, data.covariates)
    report = summary.of(spec, name, run, decoder, scaling, spectrum, len(data.x), len(rows))
    report = dataclasses.replace(report, problems=problems + leaks + report.problems)
    split = held_out.Split("" if leaks else digest, kept_out.tolist())
    return DeepFit(Fitted(spec, scaling, decoder, typical, spectrum, report, split))


def prepare(
    rng: np.random.Generator,
    spec: DeepLatent,
    scaling: Scaling,
    joint: Model,
    theta: Theta,
    data: Data,
    rows: np.ndarray,
    method: AnyMethod,
    batch_size: int,
    budget: Budget,
) -> Ascent:
    """Set up training on some rows. Chains start from the prior."""
    batches, joint = model.deal(data, rows, batch_size), jax.device_put(joint)
    epoch, slots = batches.filled.shape
    if isinstance(method, MCMCEM):
        rule = ByChains(joint, method)
        carried = rule.first(theta, rng.standard_normal((epoch, spec.latent, slots), np.float32))
    else:
        rule = ByEncoder(joint, method)
        carried = rule.first(theta, model.first_encoder(rng, spec, scaling, data), spec.latent)
    usual = epoch * int(np.clip(-(-_USUAL_STEPS // epoch), *_USUAL_EPOCHS))
    # A step changes each output in proportion to the number of weights that feed it.
    width = max(spec.hidden, default=1) if spec.decoder is None else 200
    rate = budget.learning_rate or min(1e-3 * math.sqrt(800 / width), 0.02)
    state, seed = State.first(carried, np.float32), int(rng.integers(2**63))
    return Ascent(rule, batches, state, seed, rate, **budget.of_run(epoch, usual))


def _usual_batch_size(examples: int) -> int:
    return 256 if examples > 8192 else 128 if examples > 1024 else 64


def _begin(
    rng: np.random.Generator, spec: DeepLatent, source: Any, options: Options
) -> tuple[Scaling, Data, Marginals, Theta, list[Problem]]:
    """Read the data. A fit that starts from another keeps that one's columns and units."""
    if options.start is None:
        cells = examples.for_training(source, options.covariates, options.drop)
        scaling = Scaling.of(spec, *cells)
        data, theta = scaling.apply(*cells), model.first_theta(rng, spec, scaling)
        return scaling, data, Marginals.of(scaling, data), theta, scaling.problems(cells[0], data)
    if not isinstance(options.start, DeepFit):
        raise ModelError("start must be another fit of a deep model. Open a saved one with load.")
    old = options.start.fitted
    for name, value in old.spec.settings().items():
        if spec.settings()[name] != value:
            raise ModelError(f"To start from that fit, the model needs its {name}: {value!r}.")
    try:
        weights = storage.by_number("theta", old.decoder.theta)
        theta = storage.like(model.first_theta(rng, spec, old.scaling), "theta", weights)
    except storage.MismatchError as error:
        raise ModelError("The fit to start from has a decoder of another shape.") from error
    if kept := set(old.scaling.form.names or []) & set(map(str, np.atleast_1d(options.drop))):
        raise DataError(f"The fit to start from models {listed(sorted(kept))}, so it must stay.")
    (cells, data), marginals = old.prepared(source, options.covariates), old.decoder.model.marginals
    if (changed := (marginals.gain == 0) & (np.abs(data.x - marginals.eta) > 1e-6)).any():
        raise DataError(
            f"The fit to start from took a column as constant, but {cells.first(changed)}."
        )
    return old.scaling, data, marginals, theta, old.scaling.problems(cells, data)


def _train(
    run: Run,
    decoder: Decoder,
    batch_size: int,
    file: Checkpoint | None,
    progress: Progress | None,
    budget: Budget,
) -> None:
    ascent, checks, deadline = run.ascent, run.held_out, run.ascent.deadline
    may_stop = budget.epochs is None and budget.minutes is None
    while ascent.done < 1 and not (may_stop and checks and checks.is_hopeless):
        if progress is not None:
            progress("Training", round(1000 * ascent.done), 1000)
        due = checks.due(decoder, batch_size, ascent.head_start) if checks else math.inf
        late = ascent.done >= 0.5
        tally = ascent.advance(
            int(min(due - ascent.step, SEGMENT)) if due > ascent.step else SEGMENT
        )
        run.total, run.late = run.total.plus(tally), run.late.plus(tally) if late else run.late
        if checks is not None and (ascent.step > ascent.head_start or ascent.done == 1):
            # Under a deadline, one early check tells how long to leave for the last.
            early = ascent.steps is None and not checks.history and ascent.done > _FIRST_CHECK_BY
            if ascent.step >= due or ascent.done == 1 or early:
                started = time.monotonic()
                checks.check(ascent.step, dataclasses.replace(decoder, theta=ascent.theta))
                ascent.deadline = deadline - 1.3 * (time.monotonic() - started)
        if file is not None:
            file.write(run)
    if file is not None and os.path.exists(file.path):
        file.write(run, now=True)
