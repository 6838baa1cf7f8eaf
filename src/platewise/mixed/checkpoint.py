"""A mixed model's checkpoint, which is the journal of its sweeps."""

from typing import Any

import numpy as np

from platewise.io.archive import container
from platewise.io.archive.checkpoints import Checkpoint, fingerprint
from platewise.runtime.journal import Journal


def journal(file: Checkpoint, job: list[Any]) -> Journal:
    """Return the entries that the file has for this fit, and keep new ones in it."""
    settings = {"job": job, "processes": file.cluster.processes}
    entries = []
    if (found := file.claim(fingerprint(settings, ()))) is not None:
        with container.explaining(f"Cannot carry on from {str(file.path)!r}"):
            entries = np.split(found.arrays["entries"], found.arrays["ends"][:-1])

    def keep(entries: list[np.ndarray]) -> None:
        ends = np.cumsum(list(map(len, entries)))
        if file.is_due:
            file.write(lambda: ({}, {"entries": np.concatenate(entries), "ends": ends}))

    return Journal(entries, keep, file.refusal("Its first sweep has another result."))
