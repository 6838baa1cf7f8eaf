"""A training run on disk, with its chains and its optimiser, so that it can carry on exactly."""

import dataclasses
import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from platewise.deep.held_out import HeldOut
from platewise.deep.recipe import Recipe
from platewise.deep.storage import by_number, like
from platewise.errors import FileError
from platewise.fitting.ascent import Ascent, Tally
from platewise.io import archive, files

_LEAST_SECONDS = 5.0
_SHARE_OF_TIME = 0.01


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
    """The file of one run. It is written often enough to lose little, for 1% of the time."""

    path: Path
    fingerprint: str
    due: float = dataclasses.field(default_factory=lambda: time.monotonic() + _LEAST_SECONDS)

    def write(self, run: Run, *, now: bool = False) -> None:
        if (started := time.monotonic()) < self.due and not now:
            return
        ascent, checks = run.ascent, run.held_out
        document = {
            "kind": "checkpoint",
            "fingerprint": self.fingerprint,
            "seconds": started - run.started,
            "place": [ascent.step, ascent.done, ascent.head_start, run.recipe.opened],
            "tallies": [run.total, run.late],
            "checks": [checks.history, checks.falls] if checks and checks.history else None,
        }
        arrays = by_number("state", ascent.state)
        if checks is not None:
            arrays |= by_number("checks", (checks.best, checks.last))
        archive.write(self.path, document, arrays)
        cost = time.monotonic() - started
        self.due = started + max(_LEAST_SECONDS, cost / _SHARE_OF_TIME)

    def resume(self, run: Run) -> None:
        """Put a new run where the file says, if there is a file."""
        files.check_output(self.path)
        if not os.path.exists(self.path):
            return
        document, arrays = archive.read(self.path)
        if document.get("fingerprint") != self.fingerprint:
            raise FileError(
                f"{str(self.path)!r} is not a checkpoint of a run with these data and options. "
                "Repeat that run to finish it, or delete the file to start afresh."
            )
        ascent, checks = run.ascent, run.held_out
        ascent.step, ascent.done, ascent.head_start, opened = document["place"]
        if opened:
            run.recipe.end_opening()
        ascent.state, run.recipe.opened = like(ascent.state, "state", arrays), opened
        ascent.deadline -= document["seconds"]
        run.started -= document["seconds"]
        run.total, run.late = (Tally(*each) for each in document["tallies"])
        if checks is not None and document["checks"]:
            history, checks.falls = document["checks"]
            checks.history, values = list(map(tuple, history)), np.empty(len(checks.data.x))
            checks.best, checks.last = like(((ascent.theta, values), values), "checks", arrays)
