"""The pieces in orthonormal coordinates, and the averages over all rows that a model needs."""

import itertools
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
from platewise.mixed.families import Response
from platewise.mixed.formula.design import Matrices, Matrix

# In standard deviations of a group slope's column.
_FAR = 3


class Standard(NamedTuple):
    """The pieces, with the columns of each matrix replaced by those of its basis.

    Attributes:
        plain: The pieces as they were, which are quicker to read.
        fixed: The basis of eta's columns.
        factors: For each factor, those of its blocks of correlated effects.
        sides: Those of the extras that have a formula, by role.
    """

    pieces: Pieces[Piece]
    plain: Pieces[Piece]
    num_rows: int
    fixed: Basis
    factors: list[list[Basis]]
    sides: dict[str, Basis]

    @staticmethod
    def of(plain: Pieces[Piece]) -> Standard:
        design = plain.first.design
        matrices = _flat(design)
        # Only a plain list comes back from another process as it was sent.
        found = plain.over(lambda piece: [Moments.of(x.values) for x in _flat(piece.design)])
        moments = [Moments.joined(each) for each in zip(*found, strict=True)]
        bases = list(map(basis.of, (matrix.names for matrix in matrices), moments, strict=True))
        fixed, factors, sides = _nested(design, bases)
        for each in zip(itertools.chain(*design.blocks), itertools.chain(*factors), strict=True):
            _require_variation(*each)

        def orthonormal(piece: Piece) -> Piece:
            both = zip(_flat(piece.design), bases, strict=True)
            new = [x._replace(values=each.orthonormal(x.values)) for x, each in both]
            return piece._replace(design=Matrices._make(_nested(design, new)))

        return Standard(
            pieces=plain.map(orthonormal),
            plain=plain,
            num_rows=moments[0].num_rows,
            fixed=fixed,
            factors=factors,
            sides=sides,
        )

    def with_response(self, response: Response) -> Standard:
        """Give rows that are in one piece another response."""
        both = (Pieces.of(x.first._replace(response=response)) for x in (self.pieces, self.plain))
        return self._replace(pieces=next(both), plain=next(both))

    @property
    def effects(self) -> list[Basis]:
        return [block for factor in self.factors for block in factor]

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

    @property
    def is_far_from_zero(self) -> np.ndarray:
        """Flag the group slopes whose columns lie far from zero, among a factor's several."""
        widths = [sum(len(block.names) for block in factor) for factor in self.factors]
        is_shared = np.array([width > 1 for width in widths for _ in range(width)], bool)
        sd = joined(each.sd for each in self.effects)
        return is_shared & (sd > 0) & (_FAR * sd < np.abs(self.effect_means))

    def mean(self, total: Callable[[Piece], np.ndarray]) -> np.ndarray:
        """Return the mean over all rows of something, given its total over a piece."""
        return self.pieces.total(total) / self.num_rows


def _flat(design: Matrices) -> list[Matrix]:
    sides = (design.sides[role] for role in sorted(design.sides))
    return [design.mean, *itertools.chain(*design.blocks), *sides]


def _nested[Item](
    design: Matrices, flat: list[Item]
) -> tuple[Item, list[list[Item]], dict[str, Item]]:
    """Arrange one item for each of the `_flat` matrices as the design has them."""
    rest = iter(flat[1:])
    blocks = [[next(rest) for _ in factor] for factor in design.blocks]
    return flat[0], blocks, dict(zip(sorted(design.sides), rest, strict=True))


def _require_variation(matrix: Matrix, block: Basis) -> None:
    varies = np.zeros(len(matrix.names), bool)
    varies[block.kept] = (block.sd > 0) | (block.mean == 1)
    if constant := [matrix.names[j] for j in np.flatnonzero(~varies)]:
        raise DataError(
            f"The group effect {listed(constant)} is constant, or a combination of the others in "
            "its term. Remove it."
        )
