"""A mixed model's checkpoint, which is the journal of its sweeps."""

import functools

import numpy as np

from platewise.fitting.journal import Journal
from platewise.io import archive
from platewise.io.checkpoints import Checkpoint, fingerprint
from platewise.mixed.model import MixedModel


def journal(file: Checkpoint, model: MixedModel, seed: int) -> Journal:
    """Return the entries that the file has for this fit, and keep new ones in it."""
    settings = {"family": [model.family.name, model.family.link], "ml": model.parameters.ml}
    settings |= {"priors": [f"{term.label} {term.distribution}" for term in model.terms]}
    settings |= {"processes": file.cluster.processes, "names": model.names.every, "seed": seed}
    settings["rows"] = model.rows.over(functools.partial(fingerprint, {}))
    entries = []
    if (found := file.claim(fingerprint(settings, ()))) is not None:
        with archive.explaining(f"Cannot carry on from {str(file.path)!r}"):
            entries = np.split(found.arrays["entries"], found.arrays["ends"][:-1])

    def keep(entries: list[np.ndarray]) -> None:
        ends = np.cumsum(list(map(len, entries)))
        if file.is_due:
            file.write(lambda: ({}, {"entries": np.concatenate(entries), "ends": ends}))

    return Journal(entries, keep, file.refusal("Its first sweep has another result."))
