"""The pieces in orthonormal coordinates, and the averages over all rows that a model needs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from platewise.errors import DataError, listed
from platewise.io.moments import Moments
from platewise.io.pieces import Pieces
from platewise.mixed.build import basis
from platewise.mixed.build.basis import Basis
from platewise.mixed.build.parameters import joined
from platewise.mixed.build.pieces import Piece
from platewise.mixed.formula.design import Matrix


class Standard(NamedTuple):
    """The pieces, with the columns of each matrix replaced by those of its basis.

    Attributes:
        plain: The pieces as they were, which are quicker to read.
        fixed: The basis of eta's columns.
        effects: Those of the blocks of correlated group effects, for all factors.
        num_blocks: How many of those each factor has.
        sides: Those of the extras that have a formula, by role.
    """

    pieces: Pieces[Piece]
    plain: Pieces[Piece]
    num_rows: int
    fixed: Basis
    effects: list[Basis]
    num_blocks: list[int]
    sides: dict[str, Basis]

    @staticmethod
    def of(plain: Pieces[Piece]) -> Standard:
        design = plain.first.design
        found = plain.over(lambda piece: [Moments.of(x.values) for x in piece.design.every])
        moments = [Moments.joined(each) for each in zip(*found, strict=True)]
        bases = [basis.of(x.names, each) for x, each in zip(design.every, moments, strict=True)]
        end = len(bases) - len(design.sides)
        for matrix, each in zip(design.every[1:end], bases[1:end], strict=True):
            _require_variation(matrix.names, each)

        def orthonormal(piece: Piece) -> Piece:
            pairs = zip(piece.design.every, bases, strict=True)
            every = [Matrix(x.names, each.orthonormal(x.values)) for x, each in pairs]
            return piece._replace(design=piece.design.with_every(every))

        return Standard(
            pieces=plain.map(orthonormal),
            plain=plain,
            num_rows=moments[0].num_rows,
            fixed=bases[0],
            effects=bases[1:end],
            num_blocks=list(map(len, design.blocks)),
            sides=dict(zip(design.sides, bases[end:], strict=True)),
        )

    @property
    def blocks(self) -> tuple[int, ...]:
        """The number of effects in each block."""
        return tuple(len(each.names) for each in self.effects)

    @property
    def effect_means(self) -> np.ndarray:
        return joined(each.mean for each in self.effects)

    @property
    def effect_scales(self) -> np.ndarray:
        """The sd of each group effect's column, or 1 for an intercept."""
        return joined(np.where(each.sd > 0, each.sd, 1) for each in self.effects)

    def mean(self, total: Callable[[Piece], np.ndarray]) -> np.ndarray:
        """Return the mean over all rows of something, given its total over a piece."""
        return self.pieces.total(total) / self.num_rows


def _require_variation(names: list[str], block: Basis) -> None:
    varies = np.zeros(len(names), bool)
    varies[block.kept] = (block.sd > 0) | (block.mean == 1)
    if constant := [names[j] for j in np.flatnonzero(~varies)]:
        raise DataError(
            f"The group effect {listed(constant)} is constant, or a combination of the others in "
            "its term. Remove it."
        )
