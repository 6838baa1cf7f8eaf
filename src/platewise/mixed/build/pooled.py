"""A rough fit without groups, which gives the response its units and the search its start."""

import math
from typing import NamedTuple

import numpy as np

from platewise.errors import DataError
from platewise.io.moments import Moments
from platewise.mixed.build.pieces import Piece
from platewise.mixed.build.standard import Standard
from platewise.mixed.families import Family
from platewise.mixed.families.links import LINKS

_ROWS = 20_000


class PooledFit(NamedTuple):
    """How the response is standardised. Coefficients are those of the orthonormal design.

    Attributes:
        centre: The eta that suits it as a whole, less the mean offset.
        spread: Its standard deviation, if the link is the identity, and otherwise 1.
        subtracted: If the family rescales it, the coefficients of a fit to subtract.
        unit: And what the rest is divided by.
        start: The first coefficients, beyond those.
    """

    centre: float
    spread: float
    subtracted: np.ndarray
    unit: float
    start: np.ndarray

    @staticmethod
    def of(standard: Standard, family: Family) -> PooledFit:
        def sums(piece: Piece) -> np.ndarray:
            parts = family.response_type.mean_parts(piece.response)
            return np.r_[parts, piece.design.mean.offsets.sum()]

        total, count, offset = standard.plain.total(sums) / standard.num_rows
        centre, spread = family.response_type.centre(family.link, total / count) - offset, 1.0
        if family.link == "identity":
            moments = standard.plain.over(lambda x: Moments.of(x.response.values[:, None]))
            spread = float(Moments.joined(moments).sd[0])
        fit = _coefficients(standard, family, centre)
        zeros = np.zeros_like(fit)
        if not family.rescales:
            return PooledFit(centre=centre, spread=spread, subtracted=zeros, unit=1.0, start=fit)
        unit = math.sqrt(standard.mean(lambda x: np.sum(_residual(x, x.response.values, fit) ** 2)))
        if not unit > 1e-12 * spread:
            raise DataError("The fixed effects fit the response exactly, leaving nothing to model.")
        return PooledFit(centre=centre, spread=spread, subtracted=fit, unit=unit, start=zeros)

    def residuals(self, piece: Piece) -> Piece:
        """Standardise the response, which then has no offset."""
        values = _residual(piece, piece.response.values, self.subtracted) / self.unit
        design = piece.design._replace(mean=piece.design.mean._replace(offset=None))
        return piece._replace(response=piece.response._replace(values=values), design=design)


def _residual(piece: Piece, y: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    return y - piece.design.mean.offsets - piece.design.mean.values @ coefficients


def _coefficients(standard: Standard, family: Family, centre: float) -> np.ndarray:
    if family.rescales or family.response_type.is_measurement:
        return _least_squares(standard, "identity" if family.rescales else family.link)
    constant = np.linalg.inv(standard.fixed.triangle).T @ standard.fixed.mean * centre
    return constant if family.response_type.is_ordered else _scoring(standard, family, constant)


def _least_squares(standard: Standard, link: str) -> np.ndarray:
    """Fit the response's link less its offset. Two passes mend one that is far from zero."""

    def improved(old: np.ndarray) -> np.ndarray:
        def products(piece: Piece) -> np.ndarray:
            y = LINKS[link].forward(piece.response.values)
            return _residual(piece, y, old) @ piece.design.mean.values

        return old + standard.mean(products)

    return improved(improved(np.zeros(len(standard.fixed.mean))))


def _scoring(standard: Standard, family: Family, start: np.ndarray) -> np.ndarray:
    """Take Fisher's scoring steps towards matching the means of some of the rows."""
    link, stride = LINKS[family.link], -(-standard.num_rows // _ROWS)

    def sample(piece: Piece) -> list[np.ndarray]:
        (y, trials, _), mean = piece.response, piece.design.mean
        trials = np.broadcast_to(1.0 if trials is None else trials, len(y))
        x, *rest = (each[::stride].copy() for each in (mean.values, y, trials, mean.offsets))
        return [standard.fixed.orthonormal(x), *rest]

    x, y, trials, offset = map(np.concatenate, zip(*standard.plain.over(sample), strict=True))
    coefficients = start
    for _ in range(6):
        eta = np.clip(x @ coefficients + offset, -30, 30)
        mean = trials * link.inverse(eta)
        slope = (trials * link.inverse(eta + 1e-4) - mean) / 1e-4
        # The ridge keeps a coefficient that predicts perfectly from running away.
        gradient = (y - mean) @ x - (coefficients - start)
        step = np.linalg.solve(x.T * slope @ x + np.eye(len(start)), gradient)
        coefficients = coefficients + step / max(np.abs(x @ step).max() / 3, 1)
    # An outlying row that was not among these must not overflow.
    change = coefficients - start
    largest = max(standard.pieces.over(lambda x: np.abs(x.design.mean.values @ change).max()))
    return start + change / max(largest / (15 if family.link in ("logit", "log") else 3), 1)
