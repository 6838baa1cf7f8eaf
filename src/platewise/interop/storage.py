"""A fit of a `Hierarchy` or a NumPyro model with its rows, and as a file has it.

docs/file-format.md describes the file. Without its rows a fit cannot draw the fitted groups' z, so
the file keeps some draws. Those of new groups need only the model and the draws of theta.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from platewise.errors import DataError
from platewise.inference.result import Result
from platewise.integrate.grouped import latents
from platewise.interop.front_end import Reader, first, named_leaves
from platewise.io.archive import container, probes
from platewise.io.archive.container import Arrays, Contents
from platewise.io.archive.schema import Shapes, conformed, require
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


@dataclasses.dataclass(frozen=True)
class Live:
    """A fit that can still draw its groups' z afresh. `Saved` answers the same questions."""

    result: Result
    reader: Reader

    @property
    def positions(self) -> np.ndarray:
        return self.result.draws

    @property
    def num_local_draws(self) -> int:
        return len(self.positions)

    @property
    def particles(self) -> int | None:
        """How many each fitted z is resampled from, or None if weighting could not reach it."""
        result = self.result
        resamples = getattr(result.draw_locals, "func", None) is latents.resampled
        return result.density.num_particles if result.density and resamples else None

    def local_draws(self, num_draws: int, seed: int) -> PyTree:
        z = self.result.local_draws(seed, num_draws)
        return self.reader.local_values(self.positions[:num_draws], z)

    def log_likelihoods(self, num_draws: int, seed: int) -> Arrays:
        z = functools.partial(self.result.local_draws, seed, num_draws)
        return self.reader.log_likelihoods(self.positions[:num_draws], z)

    def dims(self, name: str, *, local: bool) -> dict[int, str]:
        return self.reader.dims(name, local=local)

    def to_file(self, summary: Summary, draws: PyTree) -> Contents:
        """Draw the fitted groups as `local_draws` would by default, and probe the model."""
        model, theta, [groups] = self.result.model, self.positions, summary.groups.values()
        assert model is not None
        affordable = _MAX_NUMBERS // groups // len(model.local_start)
        count = int(np.clip(affordable, _MIN_DRAWS, USUAL_DRAWS))
        z, points = self.result.local_draws(0, count), np.arange(probes.COUNT)
        document, arrays = self.reader.record(theta[points], z[points, :, points % groups])
        document |= {
            "summary": summary.to_dict(),
            "ml": model.global_density.prior is None,
            "particles": self.particles,
        }
        arrays |= {"positions": theta, "local_start": model.local_start}
        for level, values in (("theta", draws), ("z", self.reader.local_values(theta[:count], z))):
            leaves, document[level] = named_leaves(values, level), []
            for name, leaf in leaves:
                dims = self.dims(name, local=level == "z")
                document[level].append([name, [dims.get(axis) for axis in range(leaf.ndim - 1)]])
            arrays |= container.numbered(level, [leaf for _, leaf in leaves])
        return Contents(document, arrays)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Saved:
    """The parts of a file that both front ends share.

    Attributes:
        theta: The draws of the global variables, which `read` gives by name.
        z: The same for the fitted groups' variables.
        positions: The draws of theta, unconstrained.
    """

    contents: Contents
    variables: dict[str, list[_Variable]]
    summary: Summary
    theta: PyTree
    z: PyTree
    positions: np.ndarray
    local_start: np.ndarray
    particles: int | None
    ml: bool

    @staticmethod
    def read(contents: Contents) -> Saved:
        document, array = conformed(contents.document, _DOCUMENT), Shapes(contents.arrays)
        positions, start = array("positions", "theta size"), array("local_start", "local_size")
        draws = {"theta": {}, "z": {}}
        for level, variables in draws.items():
            for number, (name, _) in enumerate(document[level]):
                variables[name] = array(f"{level}.{number}", f"{level} ...", "biuf")
        require(0 < array.sizes.get("z", 0) <= len(positions), "it lacks the groups' draws")
        count = document["particles"]
        require(count is None or 0 < count <= MAX_PARTICLES, "its particles are out of range")
        return Saved(
            contents=contents,
            variables={level: document[level] for level in draws},
            summary=summary_of(document),
            theta=draws["theta"],
            z=draws["z"],
            positions=positions,
            local_start=start,
            particles=count,
            ml=document["ml"],
        )

    @property
    def num_local_draws(self) -> int:
        return len(self.contents.arrays["z.0"])

    def local_draws(self, num_draws: int, seed: int) -> PyTree:
        if num_draws > self.num_local_draws:
            raise DataError(
                f"A saved fit holds no rows, and only {self.num_local_draws:,} draws of its "
                "groups. For more, pass its data to local_draws."
            )
        return first(self.z, num_draws)

    def log_likelihoods(self, num_draws: int, seed: int) -> Arrays:
        return {}

    def dims(self, name: str, *, local: bool) -> dict[int, str]:
        axes = dict(self.variables["z" if local else "theta"])[name]
        return {axis: dim for axis, dim in enumerate(axes) if dim is not None}

    def to_file(self, summary: Summary, draws: PyTree) -> Contents:
        return self.contents
