"""The pieces in orthonormal coordinates, and the averages over all rows that a model needs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from platewise.errors import DataError, listed
from platewise.io.moments import Moments
from platewise.io.pieces import Pieces
from platewise.mixed.build import basis
from platewise.mixed.build.basis import Basis
from platewise.mixed.build.parameters import joined
from platewise.mixed.build.pieces import Piece
from platewise.mixed.formula.design import Matrix

# In standard deviations of a group slope's column.
_FAR = 3
_MATRICES = {"is_leaf": lambda node: isinstance(node, Matrix)}
_each = functools.partial(jax.tree.map, **_MATRICES)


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
        matrices, structure = jax.tree.flatten(design, **_MATRICES)
        # Only a plain list comes back from another process as it was sent.
        found = plain.over(
            lambda piece: [Moments.of(x.values) for x in jax.tree.leaves(piece.design, **_MATRICES)]
        )
        moments = [Moments.joined(each) for each in zip(*found, strict=True)]
        names = [matrix.names for matrix in matrices]
        bases = structure.unflatten(map(basis.of, names, moments, strict=True))
        _each(_require_variation, design.blocks, bases.blocks)

        def orthonormal(piece: Piece) -> Piece:
            design = _each(
                lambda x, b: x._replace(values=b.orthonormal(x.values)), piece.design, bases
            )
            return piece._replace(design=design)

        return Standard(
            pieces=plain.map(orthonormal),
            plain=plain,
            num_rows=moments[0].num_rows,
            fixed=bases.mean,
            factors=bases.blocks,
            sides=bases.sides,
        )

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


def _require_variation(matrix: Matrix, block: Basis) -> None:
    varies = np.zeros(len(matrix.names), bool)
    varies[block.kept] = (block.sd > 0) | (block.mean == 1)
    if constant := [matrix.names[j] for j in np.flatnonzero(~varies)]:
        raise DataError(
            f"The group effect {listed(constant)} is constant, or a combination of the others in "
            "its term. Remove it."
        )
