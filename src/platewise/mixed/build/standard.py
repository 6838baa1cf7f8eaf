"""The blocks in orthonormal coordinates, and the averages over all rows that a model needs."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from platewise.errors import DataError, listed
from platewise.io.moments import Moments
from platewise.io.pieces import Pieces
from platewise.mixed.build import basis
from platewise.mixed.build.basis import Basis
from platewise.mixed.build.blocks import Block
from platewise.mixed.formula.design import Matrix


class Standard(NamedTuple):
    """The blocks, with the columns of each matrix replaced by those of its basis.

    Attributes:
        plain: The blocks as they were, which are quicker to read.
        fixed: The basis of eta's columns.
        effects: Those of the blocks of group effects, for all factors.
        sides: Those of the extras that have a formula, by role.
    """

    blocks: Pieces[Block]
    plain: Pieces[Block]
    num_rows: int
    fixed: Basis
    effects: list[Basis]
    sides: dict[str, Basis]

    @staticmethod
    def of(blocks: Pieces[Block]) -> Standard:
        design = blocks.first.design
        found = blocks.over(lambda block: [Moments.of(x.values) for x in block.design.every])
        moments = [Moments.joined(each) for each in zip(*found, strict=True)]
        bases = [basis.of(x.names, own) for x, own in zip(design.every, moments, strict=True)]
        count = sum(map(len, design.blocks))
        for matrix, own in zip(itertools.chain(*design.blocks), bases[1:], strict=False):
            _require_variation(matrix, own)

        def orthonormal(block: Block) -> Block:
            pairs = zip(block.design.every, bases, strict=True)
            every = [Matrix(x.names, own.orthonormal(x.values)) for x, own in pairs]
            return block._replace(design=block.design.with_every(every))

        sides = dict(zip(design.sides, bases[1 + count :], strict=True))
        return Standard(
            blocks.map(orthonormal), blocks, moments[0].num_rows, bases[0], bases[1:][:count], sides
        )

    def mean(self, total: Callable[[Block], Any]) -> Any:
        """Return the mean over all rows of something, given its total over a block."""
        return self.blocks.total(total) / self.num_rows


def _require_variation(matrix: Matrix, own: Basis) -> None:
    varies = np.zeros(len(matrix.names), bool)
    varies[own.kept] = (own.sd > 0) | (own.mean == 1)
    if not varies.all():
        names = [name for name, fine in zip(matrix.names, varies, strict=True) if not fine]
        raise DataError(
            f"The group effect {listed(names)} is constant, or a combination of the others in "
            "its term. Remove it."
        )
