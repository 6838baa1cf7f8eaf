"""A training run on disk, with its chains and its optimiser, so that it can carry on exactly."""

import dataclasses
import functools
import time
from typing import Any

import jax
import numpy as np

from platewise.deep import saved_weights
from platewise.deep.saved_weights import by_number, like
from platewise.deep.train.held_out import HeldOut
from platewise.deep.train.recipe import Recipe
from platewise.errors import ModelError
from platewise.inference.stochastic.ascent import Ascent, Tally
from platewise.io.archive import container, probes
from platewise.io.archive.checkpoints import Checkpoint
from platewise.io.archive.container import Arrays

_PROBED_RATES, _PROBED_STEPS = 256, 10**5


@dataclasses.dataclass
class Run:
    """Everything that changes in training.

    Attributes:
        recipe: The ascent, and how far its opening has come.
        held_out: The checks, if there are any.
        started: When the run would have started, had it never been stopped.
        total: The counts over all steps.
        late: Those over the second half.
    """

    recipe: Recipe
    held_out: HeldOut | None
    started: float
    total: Tally = Tally()  # noqa: RUF009
    late: Tally = Tally()  # noqa: RUF009

    @property
    def ascent(self) -> Ascent:
        return self.recipe.ascent


def force_type(file: Checkpoint | None, usual: str) -> str:
    """Return the type that the run began with. It was chosen by timing, which can change."""
    saved = file and file.found and file.found.document.get("force_type")
    return saved if saved in ("float32", "bfloat16") else usual


def write(file: Checkpoint, run: Run, *, now: bool = False) -> None:
    """Keep the run if that is due."""
    if now or file.cluster.agreed(file.is_due):
        file.write(functools.partial(_contents, run))


def resume(file: Checkpoint, run: Run, fingerprint: str) -> None:
    """Put a new run where the file says, if there is a file."""
    if (found := file.claim(fingerprint)) is None:
        return
    with container.explaining(f"Cannot carry on from {str(file.path)!r}"):
        _restore(run, found.document, found.arrays)
        try:
            _check(run.ascent, found.arrays)
        except ModelError as error:
            raise file.refusal(error) from error


def _contents(run: Run) -> tuple[dict[str, Any], Arrays]:
    ascent, checks = run.ascent, run.held_out
    document: dict[str, Any] = {
        "force_type": run.recipe.rule.model.force_type,  # type: ignore[attr-defined]
        "seconds": time.monotonic() - run.started,
        "place": [ascent.step, ascent.done, ascent.head_start, run.recipe.opened],
        # Numbers are text where a run that diverged may have some that JSON lacks.
        "tallies": [list(map(str, each)) for each in (run.total, run.late)],
        "checks": None,
    }
    arrays = by_number("state", ascent.whole_state) | _probed(ascent)
    if checks is not None and checks.history:
        document["checks"] = [[[at, str(x)] for at, x in checks.history], checks.falls]
        arrays |= by_number("checks", (checks.best, checks.last))
    return document, arrays


def _restore(run: Run, document: dict[str, Any], arrays: Arrays) -> None:
    ascent, checks = run.ascent, run.held_out
    ascent.step, ascent.done, ascent.head_start, opened = document["place"]
    if opened:
        run.recipe.end_opening()
    run.recipe.opened = opened
    ascent.restore(like(ascent.whole_state, "state", arrays))
    ascent.deadline -= document["seconds"]
    run.started -= document["seconds"]
    run.total, run.late = (Tally(*map(float, each)) for each in document["tallies"])
    if checks is not None and document["checks"]:
        history, checks.falls = document["checks"]
        checks.history, values = [(at, float(x)) for at, x in history], np.empty(len(checks.data.x))
        checks.best, checks.last = like(((ascent.theta, values), values), "checks", arrays)


def _probed(ascent: Ascent) -> Arrays:
    """Record the user's code, which no fingerprint sees: modules, and a schedule."""
    arrays, covariates = {}, ascent.batches.covariates.shape[1]
    for name, network in _networks(ascent).items():
        arrays |= saved_weights.probed(network, name, covariates)
    if callable(ascent.learning_rate):
        steps = np.linspace(0, (ascent.steps or _PROBED_STEPS) - 1, _PROBED_RATES).astype(int)
        arrays |= probes.record("schedule", lambda x: _rates(ascent, x), {"steps": steps})
    return arrays


def _check(ascent: Ascent, arrays: Arrays) -> None:
    for name, network in _networks(ascent).items():
        saved_weights.check(network, name, arrays)
    probes.check("schedule", lambda x: _rates(ascent, x), arrays, "The schedule")


def _networks(ascent: Ascent) -> dict[str, Any]:
    theta, learned = jax.tree.map(np.asarray, ascent.state.carried[:2])
    return {"decoder": theta.network} | ({} if learned is None else {"encoder": learned[0]})


def _rates(ascent: Ascent, inputs: Arrays) -> Arrays:
    schedule: Any = ascent.learning_rate
    return {"learning_rate": np.array([float(schedule(int(step))) for step in inputs["steps"]])}
