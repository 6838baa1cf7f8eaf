"""The groups' effects, stored without the rows but together with the uncertainty of theta.

Both forms give draws of z'b, for any vector z, that line up with the fit's draws of theta.
The effects are those of the orthonormal group design, so single precision is enough even for a
slope on a predictor that is far from zero.
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated

import numpy as np
lazy from jaxtyping import Float, Int

NUM_DRAWS = 2048

type Codes = Int[np.ndarray, " rows"]
type Columns = Float[np.ndarray, "rows effects"]
type Noise = Float[np.ndarray, "draws effects"]
type Draws = Float[np.ndarray, "rows draws"]
Sampler = Callable[[Codes, Columns], Draws]


@dataclasses.dataclass(frozen=True)
class Drawn:
    """A draw of every group's effects for each draw of theta. It assumes nothing."""

    draws: Annotated[np.ndarray, "groups effects draws"]

    def sampler(self, _: Noise | None) -> Sampler:
        return lambda groups, columns: np.einsum("re,res->rs", columns, self.draws[groups])

    def joint(self, _: np.random.Generator, count: int) -> Drawn:
        return Drawn(self.draws[..., :count])


@dataclasses.dataclass(frozen=True)
class Expanded:
    """Effects that are slightly skewed, and linear in theta within each of a few regions.

        b = mean + slope t + root (e + skew : (e e' - I) / 6)

    Here t is a draw's standardised distance from its region's centre, from `deviations`, and e
    is standard normal. The last term is the Cornish-Fisher expansion, shrunk to keep the variance.
    """

    mean: Annotated[np.ndarray, "regions groups effects"]
    slope: Annotated[np.ndarray, "regions groups effects theta"]
    root: Annotated[np.ndarray, "regions groups effects effects"]
    skew: Annotated[np.ndarray, "regions groups effects effects effects"]
    regions: Annotated[np.ndarray, "draws"]
    deviations: Annotated[np.ndarray, "draws theta"]

    def sampler(self, noise: Noise) -> Sampler:
        squares = noise[:, :, None] * noise[:, None] - np.eye(noise.shape[1])
        terms = [np.ones(len(noise)), self.deviations, noise, squares.reshape(len(noise), -1)]
        basis = np.column_stack(terms)
        bases = [basis[self.regions == region].T.copy() for region in range(len(self.mean))]
        order = np.argsort(np.argsort(self.regions, kind="stable"))

        def sample(groups: Codes, columns: Columns) -> Draws:
            parts = [self._weights(r, groups, columns) @ each for r, each in enumerate(bases)]
            return parts[0] if len(parts) == 1 else np.hstack(parts).take(order, axis=1)

        return sample

    def joint(self, rng: np.random.Generator, count: int) -> Drawn:
        """Draw all groups together. Given theta they are independent, so each has its own noise."""
        _, groups, size = self.mean.shape
        draws = np.empty((groups, size, count), self.root.dtype)
        for region in np.unique(self.regions[:count]):
            members = np.flatnonzero(self.regions[:count] == region)
            shared = np.column_stack([np.ones(len(members)), self.deviations[members]]).T
            for some in np.array_split(np.arange(groups), -(-groups // 256)):
                noise = rng.standard_normal((len(some), size, len(members)), np.float32)
                squares = noise[:, :, None] * noise[:, None] - np.eye(size)[:, :, None]
                local = np.hstack([noise, squares.reshape(len(some), size**2, -1)])
                columns = (np.tile(each, (len(some), 1)) for each in np.eye(size))
                weights = np.stack([self._weights(region, some, each) for each in columns], axis=1)
                values = weights[..., : len(shared)] @ shared + weights[..., len(shared) :] @ local
                draws[some[:, None], :, members] = values.swapaxes(1, 2)
        return Drawn(draws)

    def _weights(self, region: int, groups: Codes, columns: Columns) -> np.ndarray:
        linear = np.einsum("re,ref->rf", columns, self.root[region, groups])
        quadratic = np.einsum("re,refg->rfg", linear, self.skew[region, groups]) / 6
        quadratic = quadratic.reshape(len(groups), -1)
        variance, added = np.sum(linear**2, axis=1), 2 * np.sum(quadratic**2, axis=1)
        shrink = np.sqrt(variance / np.maximum(variance + added, 1e-300))[:, None]
        weights = [
            np.einsum("re,re->r", columns, self.mean[region, groups])[:, None],
            np.einsum("re,ret->rt", columns, self.slope[region, groups]),
            shrink * linear,
            shrink * quadratic,
        ]
        return np.hstack(weights)


Effects = Drawn | Expanded
LazyEffects = Callable[[], list[Effects]]
"""Gives each factor's effects. They cost more sweeps, so they wait until needed."""
