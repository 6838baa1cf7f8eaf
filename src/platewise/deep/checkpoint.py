"""A training run on disk, with its chains and its optimiser, so that it can carry on exactly."""

import dataclasses
import hashlib
import json
import os
import time
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from platewise.deep import storage
from platewise.deep.held_out import HeldOut
from platewise.deep.recipe import Recipe
from platewise.deep.storage import by_number, like
from platewise.errors import FileError, ModelError
from platewise.fitting.ascent import Ascent, Tally
from platewise.io import archive, files
from platewise.io.archive import Arrays, Contents
from platewise.io.files import PathLike
from platewise.io.probes import Probe

_LEAST_SECONDS = 5.0
_SHARE_OF_TIME = 0.01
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


def fingerprint(settings: dict[str, Any], arrays: Any) -> str:
    """Identify a run by its options, its data and its first parameters."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    for leaf in jax.tree.leaves(arrays):
        digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


@dataclasses.dataclass
class Checkpoint:
    """The file of one run. It is written often enough to lose little, for 1% of the time.

    Attributes:
        path: The file.
        found: What it held at the start, until the run has taken that over.
        identity: The run's `fingerprint` and `force_type`.
        due: When it is next written.
    """

    path: Path
    found: Contents | None
    identity: dict[str, str] = dataclasses.field(default_factory=dict)
    due: float = 0.0
    _has_warned: bool = False

    @staticmethod
    def open(path: PathLike, *inputs: PathLike) -> "Checkpoint":
        """Refuse a path that cannot be written, or that holds anything but a checkpoint."""
        files.check_output(path, *inputs)
        try:
            found = archive.read(path) if os.path.exists(files.real(path)) else None
        except FileError as error:
            raise FileError(
                f"Cannot use the checkpoint. {error} Move it to start afresh."
            ) from error
        if found is not None and found.document["kind"] != "checkpoint":
            raise FileError(f"{str(path)!r} is a saved fit, and not a checkpoint. Name another.")
        return Checkpoint(files.real(path), found)

    def force_type(self, usual: str) -> str:
        """Return the type that the run began with. It was chosen by timing, which can change."""
        saved = self.found and self.found.document.get("force_type")
        return saved if saved in ("float32", "bfloat16") else usual

    def write(self, run: Run, *, now: bool = False) -> None:
        """Keep the run if that is due. If it cannot be kept, it is still worth finishing."""
        if (started := time.monotonic()) < self.due and not now:
            return
        ascent, checks = run.ascent, run.held_out
        document: dict[str, Any] = {
            "kind": "checkpoint",
            **self.identity,
            "seconds": started - run.started,
            "place": [ascent.step, ascent.done, ascent.head_start, run.recipe.opened],
            # Numbers are text where a run that diverged may have some that JSON lacks.
            "tallies": [list(map(str, each)) for each in (run.total, run.late)],
            "checks": None,
        }
        arrays = by_number("state", ascent.state) | _probed(ascent)
        if checks is not None and checks.history:
            document["checks"] = [[[at, str(x)] for at, x in checks.history], checks.falls]
            arrays |= by_number("checks", (checks.best, checks.last))
        try:
            archive.write(self.path, document, arrays)
        except FileError as error:
            if not self._has_warned:
                warnings.warn(f"{error} Training goes on without it.", RuntimeWarning, stacklevel=2)
            self._has_warned = True
        cost = time.monotonic() - started
        self.due = started + max(_LEAST_SECONDS, cost / _SHARE_OF_TIME)

    def resume(self, run: Run, fingerprint: str, force_type: str) -> None:
        """Put a new run where the file says, if there is a file."""
        found, self.found, self.due = self.found, None, time.monotonic() + _LEAST_SECONDS
        self.identity = {"fingerprint": fingerprint, "force_type": force_type}
        if found is None:
            return
        other = f"{str(self.path)!r} is not a checkpoint of a run with these data and options."
        advice = "Repeat that run to finish it, or delete the file to start afresh."
        if found.document.get("fingerprint") != fingerprint:
            raise FileError(f"{other} {advice}")
        with archive.explaining(f"Cannot carry on from {str(self.path)!r}"):
            _restore(run, found.document, found.arrays)
            try:
                _check(run.ascent, found.arrays)
            except ModelError as error:
                raise FileError(f"{other} {error} {advice}") from error


def _restore(run: Run, document: dict[str, Any], arrays: Arrays) -> None:
    ascent, checks = run.ascent, run.held_out
    ascent.step, ascent.done, ascent.head_start, opened = document["place"]
    if opened:
        run.recipe.end_opening()
    ascent.state, run.recipe.opened = like(ascent.state, "state", arrays), opened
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
        arrays |= storage.probed(network, name, covariates)
    if callable(ascent.learning_rate):
        steps = np.linspace(0, (ascent.steps or _PROBED_STEPS) - 1, _PROBED_RATES).astype(int)
        arrays |= Probe.of(lambda x: _rates(ascent, x), {"steps": steps}).arrays("schedule")
    return arrays


def _check(ascent: Ascent, arrays: Arrays) -> None:
    for name, network in _networks(ascent).items():
        storage.check(network, name, arrays)
    Probe.read("schedule", arrays).check(lambda x: _rates(ascent, x), "The schedule")


def _networks(ascent: Ascent) -> dict[str, Any]:
    theta, learned, *_ = ascent.state.carried
    return {"decoder": theta.network} | ({} if learned is None else {"encoder": learned[0]})


def _rates(ascent: Ascent, inputs: Arrays) -> Arrays:
    schedule: Any = ascent.learning_rate
    return {"learning_rate": np.array([float(schedule(int(step))) for step in inputs["steps"]])}
