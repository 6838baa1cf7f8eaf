"""The fit of a `Hierarchy` or a NumPyro model as a document and arrays, and as it is once loaded.

docs/file-format.md describes them. Without its rows a fit cannot draw the fitted groups' z, so
the file keeps some draws. Those of new groups need only the model and the draws of theta.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from platewise.errors import DataError
from platewise.inference import new_groups
from platewise.inference.result import Result
from platewise.integrate.grouped import latents
from platewise.interop import readers
from platewise.interop.readers import Reader
from platewise.io.archive import container, probes
from platewise.io.archive.container import Contents
from platewise.io.archive.schema import Shapes, conformed, require
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities
from platewise.report.saved import summary_of
from platewise.report.summary import Summary
from platewise.runtime.pytrees import PyTree

USUAL_DRAWS = 1000
MAX_PARTICLES = 2**20

# The groups' draws are fewer once they would take 64 MB.
_MAX_NUMBERS, _MIN_DRAWS = 2**23, 128


class _Variable(NamedTuple):
    name: str
    dims: list[str | None]


_DOCUMENT = {"theta": list[_Variable], "z": list[_Variable], "ml": bool, "particles": int | None}


def num_particles(result: Result) -> int | None:
    """Return how many each fitted z is resampled from, or None if weighting could not reach it."""
    resamples = getattr(result.draw_locals, "func", None) is latents.resampled
    return result.sweeps.particles.number if result.sweeps and resamples else None


def contents_of(summary: Summary, draws: PyTree, result: Result, reader: Reader) -> Contents:
    """Draw the fitted groups as `local_draws` would by default, and probe the model."""
    model, [groups] = result.model, summary.groups.values()
    assert model is not None
    count = int(np.clip(_MAX_NUMBERS // groups // len(model.local_start), _MIN_DRAWS, USUAL_DRAWS))
    z, points = result.local_draws(0, count), np.arange(probes.COUNT)
    document, arrays = reader.record(result.draws[points], z[points, :, points % groups])
    document |= {
        "summary": summary.to_dict(),
        "ml": model.global_density.prior is None,
        "particles": num_particles(result),
    }
    arrays |= {"positions": result.draws, "local_start": model.local_start}
    for level, values in (("theta", draws), ("z", reader.local_values(result.draws[:count], z))):
        leaves, document[level] = readers.named_leaves(values, level), []
        for name, leaf in leaves:
            dims = reader.dims(name, local=level == "z")
            document[level].append([name, [dims.get(axis) for axis in range(leaf.ndim - 1)]])
        arrays |= container.numbered(level, [leaf for _, leaf in leaves])
    return Contents(document, arrays)


class Saved(NamedTuple):
    """The parts of a file that both front ends share.

    Attributes:
        leaves: For `theta` and for `z`, each variable's name and its draws.
        dims: For the same, each variable's named axes.
        positions: The draws of theta, unconstrained.
        particles: What `num_particles` gave for the fit.
    """

    contents: Contents
    summary: Summary
    leaves: dict[str, list[tuple[str, np.ndarray]]]
    dims: dict[str, dict[str, dict[int, str]]]
    positions: np.ndarray
    local_start: np.ndarray
    ml: bool
    particles: int | None

    @staticmethod
    def read(contents: Contents) -> Saved:
        document, array = conformed(contents.document, _DOCUMENT), Shapes(contents.arrays)
        positions, start = array("positions", "theta size"), array("local_start", "local_size")
        leaves, dims = {"theta": [], "z": []}, {"theta": {}, "z": {}}
        for level in leaves:
            for number, (name, axes) in enumerate(document[level]):
                leaves[level].append((name, array(f"{level}.{number}", f"{level} ...", "biuf")))
                dims[level][name] = {axis: dim for axis, dim in enumerate(axes) if dim is not None}
        require(0 < array.sizes.get("z", 0) <= len(positions), "it lacks the groups' draws")
        count = document["particles"]
        require(count is None or 0 < count <= MAX_PARTICLES, "its particles are out of range")
        rest = positions, start, document["ml"], count
        return Saved(contents, summary_of(document), leaves, dims, *rest)


NewGroups = Callable[[Any], tuple[Reader, Groups, Densities]]
"""Checks the data of new groups. It returns their reader, and their data and model."""


@dataclasses.dataclass(frozen=True)
class Loaded:
    """Where a loaded fit gets its draws of z. `z` has those of the fitted groups."""

    saved: Saved
    z: PyTree
    for_new: NewGroups

    @property
    def num_own_draws(self) -> int:
        return len(self.saved.leaves["z"][0][1])

    def local_draws(self, num_draws: int, data: Any, seed: int) -> PyTree:
        saved = self.saved
        if data is None:
            if num_draws > self.num_own_draws:
                raise DataError(
                    f"A saved fit holds no rows, and only {self.num_own_draws:,} draws of its "
                    "groups. For more, pass its data to local_draws."
                )
            return readers.first(self.z, num_draws)
        reader, new, model = self.for_new(data)
        model, positions = model._replace(local_start=saved.local_start), saved.positions
        z = new_groups.draw(model, positions, saved.particles, seed, num_draws, new)
        return reader.local_values(positions[:num_draws], z)

    def log_likelihoods(self, num_draws: int, seed: int) -> dict[str, np.ndarray]:
        return {}

    def dims(self, name: str, *, local: bool) -> dict[int, str]:
        return self.saved.dims["z" if local else "theta"][name]

    def contents(self, summary: Summary, draws: PyTree) -> Contents:
        return self.saved.contents
