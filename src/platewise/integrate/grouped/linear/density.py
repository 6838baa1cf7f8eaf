"""A `ChunkDensity` for a formula with at most one grouping factor."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from platewise.integrate.grouped import importance
from platewise.integrate.grouped.contract import Contribution, Request
from platewise.integrate.grouped.linear import layout
from platewise.integrate.grouped.linear.model import FormulaModel, as_lanes
from platewise.model.derived import Derive
from platewise.model.latent_gaussian import Expansion, Factor, LatentGaussian
from platewise.runtime.pytrees import map_arrays

_ROWS_IN_A_STAND_IN = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearDensity:
    """Several values of theta are more lanes of one call."""

    derive: Derive
    expansion: Callable[..., Expansion]
    is_quadratic: bool
    fallback: np.ndarray
    block: int
    min_threaded_rows = layout.ROWS_IN_A_CALL

    def request(self, number: int, **options: Any) -> Request:
        return Request.of(number, len(self.fallback), **options)

    def __call__(
        self,
        chunk: layout.Chunk,
        thetas: np.ndarray,
        seeds: np.ndarray,
        modes: np.ndarray,
        request: Request,
    ) -> Contribution:
        model = FormulaModel(self.expansion, chunk, thetas, seeds, is_quadratic=self.is_quadratic)
        guess = as_lanes(modes, len(thetas))
        found = importance.estimate(model, thetas.shape[1], guess, np.zeros_like(guess), request)

        def by_theta(array: np.ndarray) -> np.ndarray:
            split = array.reshape(*array.shape[:-1], len(thetas), -1)
            return split.transpose(-2, *range(array.ndim - 1), -1)

        found = map_arrays(by_theta, found)
        total = np.zeros((len(thetas), 1 + thetas.shape[1]))
        total[:, 0] = found.log_evidence.sum(axis=1)
        if request.gradient:
            total[:, 1:] = found.score.sum(axis=2, dtype=float)
        return Contribution(total=total, by_lane=found)


def factor_of(model: LatentGaussian) -> Factor:
    """With no factor, some rows at a time stand in for a group, whose one z has no effect."""
    rows = np.arange(len(model.fixed))
    stand_in = Factor(rows // _ROWS_IN_A_STAND_IN, np.empty((0, len(rows))))
    return model.factors[0] if model.factors else stand_in


def lay_out(
    model: LatentGaussian, derive: Derive, rng: np.random.Generator | None, pilot_size: int
) -> tuple[LinearDensity, list[layout.Part], list[layout.Part]]:
    """Return the density, all the chunks, and those of a random sample of `pilot_size` groups."""
    factor, dtype = factor_of(model), np.float32 if model.allows_single else np.float64
    every = np.arange(factor.level.max() + 1)
    batches = np.split(rng.permutation(every) if rng else every, [pilot_size])
    pilot, rest = layout.pack(model, factor, batches, dtype)
    largest = max(part.chunk.columns.shape[1] * part.chunk.fixed.shape[2] for part in pilot + rest)
    density = LinearDensity(
        derive=derive,
        expansion=model.expansion,
        is_quadratic=model.is_gaussian or not model.factors,
        fallback=np.zeros(max(len(factor.columns), 1), dtype),
        block=max(layout.ROWS_IN_A_CALL // largest, 1),
    )
    return density, pilot + rest, pilot
