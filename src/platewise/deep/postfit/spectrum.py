"""How much a decoder uses each direction of its latent space."""

import dataclasses
from typing import Any

import numpy as np

USED = 0.01
"""A direction is used if its singular value is above this share of the largest."""


@dataclasses.dataclass(frozen=True)
class Spectrum:
    """The singular values of the mean of d E[x | z] / dz over the prior, in the user's units.

    Attributes:
        singular_values: One for each latent coordinate, from the largest down.
        axes: The matching directions of z, as rows.
    """

    singular_values: np.ndarray
    axes: np.ndarray

    @staticmethod
    def of(jacobian: np.ndarray) -> Spectrum:
        cells, size = jacobian.shape
        square = np.pad(np.nan_to_num(jacobian), [(0, max(size - cells, 0)), (0, 0)])
        effects, values, axes = np.linalg.svd(square, full_matrices=False)
        # Each direction raises the cell that it moves most.
        largest = effects[np.abs(effects).argmax(axis=0), np.arange(size)]
        return Spectrum(values, axes * np.where(largest < 0, -1, 1)[:, None])

    @property
    def used(self) -> int:
        """Count the directions above 1% of the largest."""
        return int(np.sum(self.singular_values > USED * self.singular_values[0]))

    def to_dict(self) -> dict[str, Any]:
        return {"singular_values": self.singular_values.tolist(), "used": self.used}

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.singular_values, dtype)

    def __repr__(self) -> str:
        values = np.array2string(self.singular_values, 100, 3, separator=" ", threshold=5000)
        return f"{self.used} of {len(self.axes)} directions are used. Singular values:\n{values}"
