"""Means and covariances, which can be taken in pieces and then put together."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Moments(NamedTuple):
    """Those of some columns. The covariance divides by the number of rows."""

    num_rows: int
    mean: np.ndarray
    covariance: np.ndarray

    @staticmethod
    @np.errstate(over="ignore", invalid="ignore")
    def of(columns: np.ndarray) -> Moments:
        # The first row is a shift that is exact for a constant column, where the mean is not.
        centred = columns - columns[0]
        shift = np.ones(len(columns)) @ centred / len(columns)
        centred -= shift
        covariance = centred.T @ centred / len(columns)
        return Moments(num_rows=len(columns), mean=columns[0] + shift, covariance=covariance)

    @staticmethod
    @np.errstate(over="ignore", invalid="ignore")
    def joined(pieces: Iterable[Sequence[Any]]) -> Moments:
        counts, means, covariances = map(np.array, zip(*pieces, strict=True))
        shares, gaps = counts / counts.sum(), means - means[0]
        shift = shares @ gaps
        between = (gaps - shift).T * shares @ (gaps - shift)
        within = np.tensordot(shares, covariances, 1)
        return Moments(int(counts.sum()), mean=means[0] + shift, covariance=within + between)

    @property
    def sd(self) -> np.ndarray:
        """The standard deviations, dividing by one less than the number of rows."""
        return np.sqrt(np.diag(self.covariance) * self.num_rows / max(self.num_rows - 1, 1))
