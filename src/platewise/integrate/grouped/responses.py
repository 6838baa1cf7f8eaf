"""The likelihoods of several responses of one design, as more lanes of one call."""

import dataclasses
from typing import NamedTuple

import numpy as np

from platewise.integrate.grouped.contract import Contribution
from platewise.integrate.grouped.marginal import Marginal
from platewise.integrate.marginal_density import Particles
from platewise.model.derived import Derive
from platewise.model.latent_gaussian import LatentGaussian
from platewise.runtime.pytrees import map_arrays

# Longer calls leave the interpreter free for the other threads' work on their responses.
_BLOCKS_IN_A_CALL = 5


class Sweeps(NamedTuple):
    """A `Sweep` of each of some responses, which are the first axis.

    Attributes:
        log_evidence: Each group's.
        effective_size: Each group's effective number of particles, or 0 if no mode was found.
    """

    position: np.ndarray
    value: np.ndarray
    gradient: np.ndarray
    log_evidence: np.ndarray
    effective_size: np.ndarray
    modes: np.ndarray

    def of(self, chosen: np.ndarray) -> Sweeps:
        return Sweeps._make(each[chosen] for each in self)

    def update(self, chosen: np.ndarray, new: Sweeps) -> None:
        for ours, theirs in zip(self, new, strict=True):
            ours[chosen] = theirs


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResponseLanes:
    """log p(y | theta) for each response y, of a table that fills one chunk."""

    layout: Marginal

    @staticmethod
    def of(models: list[LatentGaussian], derive: Derive) -> ResponseLanes:
        """The models may differ only in y."""
        y = map_arrays(lambda *each: np.stack(each, axis=1), *(x.rows.y for x in models))
        stacked = models[0]._replace(rows=models[0].rows._replace(y=y))
        return ResponseLanes(layout=Marginal.of_formula(stacked, derive))

    @np.errstate(all="ignore")
    def sweep(
        self,
        responses: np.ndarray,
        positions: np.ndarray,
        modes: np.ndarray | None,
        particles: Particles,
        *,
        gradient: bool = True,
    ) -> Sweeps:
        """Sweep the numbered responses, each at its position and from its groups' modes."""
        density, [part] = self.layout.density, self.layout.parts
        derived, rows = density.derive(positions), part.chunk.rows
        request = density.request(particles.number, gradient=gradient)
        if modes is None:
            modes = np.tile(self.layout.modes[part.number], (len(responses), 1, 1))

        def call(some: np.ndarray) -> Contribution:
            y = map_arrays(lambda each: each.take(responses[some], axis=1), rows.y)
            chunk = dataclasses.replace(part.chunk, rows=rows._replace(y=y))
            seeds = np.full(len(some), particles.seed, np.uint32)
            return density(chunk, derived.theta[some], seeds, modes[some].swapaxes(0, 1), request)

        count = -(-len(responses) // (_BLOCKS_IN_A_CALL * density.block))
        found = map(call, np.array_split(np.arange(len(responses)), count))
        total, by_lane = map_arrays(lambda *each: np.concatenate(each), *found)
        value, slope = derived.log_density(total[:, 0], total[:, 1:] if gradient else None)
        return Sweeps(
            position=positions,
            value=value,
            gradient=slope,
            log_evidence=by_lane.log_evidence,
            effective_size=by_lane.effective_size,
            modes=by_lane.mode,
        )
