"""Draws of the linear predictors of any rows. They need NumPy only."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from platewise.errors import DataError, ModelError, nearest
from platewise.io.table import Table
from platewise.mixed import design, response, weights
from platewise.mixed.design import Grouping, Regression
from platewise.mixed.effects import Sampler
from platewise.mixed.expressions import State
from platewise.mixed.families import Family, Response
from platewise.mixed.formula import Formula

GroupChoice = Literal["known", "new", "zero"]

# The response learns its labels apart from the terms, which may use the same column.
OF_RESPONSE = "~"
_NUMBERS_AT_ONCE = 2**17


class Linear(NamedTuple):
    """The fixed part of a linear predictor.

    Attributes:
        kept: Which columns have a coefficient.
        aliases: The others, as the combinations of those that they were in training.
        coefficients: Their draws.
    """

    kept: np.ndarray
    aliases: np.ndarray
    coefficients: np.ndarray

    @staticmethod
    def of_one_number(draws: np.ndarray) -> Linear:
        return Linear(np.ones(1, bool), np.empty((1, 0)), draws)

    def columns(self, regression: Regression, table: Table) -> np.ndarray:
        """Return the kept columns and the offset, refusing a row that needs any other."""
        names, values = regression.columns
        x, others = values[:, self.kept], values[:, ~self.kept]
        allowed = 1e-5 * (np.abs(x) @ np.abs(self.aliases) + np.abs(others)) + 1e-9
        if len(wrong := np.argwhere(np.abs(others - x @ self.aliases) > allowed)):
            name = names[np.flatnonzero(~self.kept)[wrong[0, 1]]]
            raise DataError(
                f"Cannot predict {table.place(wrong[0, 0])}: it needs the effect of {name!r}, "
                "which the training data could not tell from the others."
            )
        offset = np.zeros(len(x)) if regression.offset is None else regression.offset
        return np.column_stack([x, offset])

    def at(self, columns: np.ndarray | None, rows: np.ndarray, count: int) -> np.ndarray:
        """Return `count` draws for each row. Without columns, one row stands for all."""
        draws = self.coefficients[:count].T
        return draws if columns is None else columns[rows, :-1] @ draws + columns[rows, -1:]


class Rows(NamedTuple):
    """The design of the complete rows of a table.

    Attributes:
        columns: For eta and then each extra, what `Linear.at` takes.
        z: The columns of all the group effects.
        groups: For each factor, each row's group, or -1 if the fit did not see it.
    """

    table: Table
    columns: list[np.ndarray | None]
    z: np.ndarray
    groups: list[np.ndarray]

    def batches(self, count: int) -> Iterator[np.ndarray]:
        """Yield as many rows at a time as keep `count` draws of them in the processor's cache."""
        size, every = max(_NUMBERS_AT_ONCE // count, 1), np.arange(len(self.table))
        return (every[at : at + size] for at in every[::size])


class Drawing(NamedTuple):
    """Draws for some rows.

    Attributes:
        eta: With the known groups' effects.
        unseen: The rows' z for the effects that it lacks, or None if there are none.
    """

    eta: np.ndarray
    extras: list[np.ndarray]
    unseen: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Predictor:
    """What a fit keeps in order to predict, apart from the known groups' effects.

    Attributes:
        state: What the formula's terms learned from the training rows.
        effect_names: Those of each grouping factor.
        linears: Eta's, and then each extra's.
        loadings: Draws of a factor of the covariance of all the effects of a row.
        to_orthonormal: Maps a row of the group design to the columns that `Effects` take.
        num_draws: How many draws the known groups' effects have.
    """

    formula: Formula
    family: Family
    state: State
    groupings: list[Grouping]
    effect_names: list[list[str]]
    linears: list[Linear]
    loadings: np.ndarray
    to_orthonormal: np.ndarray
    num_draws: int

    @functools.cached_property
    def spans(self) -> list[slice]:
        """Each factor's part of a row's effects."""
        ends = np.cumsum([0, *map(len, self.effect_names)]).tolist()
        return list(map(slice, ends, ends[1:], strict=False))

    def rows(self, table: Table, groups: GroupChoice, also: Sequence[str] = ()) -> Rows | None:
        """Prepare the rows that have every column needed, and those in `also`, if any has."""
        if groups not in (choices := ("known", "new", "zero")):
            raise ModelError(f"groups cannot be {groups!r}. {nearest(str(groups), choices)}")
        labels = self.formula.grouping_columns * (groups == "known")
        if absent := set(labels) - set(table.source.names):
            raise DataError(
                f"The data have no column {min(absent)!r}. {table.suggestion(min(absent))} "
                "To predict for unseen groups without it, set groups to 'new'."
            )
        table, _ = design.complete_rows(table, [*self.formula.predictors, *labels, *also])
        for name in set(self.formula.precisions) & set(also):
            table = weights.positive_rows(name, table)
        if not len(table):
            return None
        matrices = design.matrices(self.formula, table, self.state)
        sides = [matrices.mean, *(matrices.sides.get(str(x.role)) for x in self.family.extras)]
        columns = [x and own.columns(x, table) for own, x in zip(self.linears, sides, strict=True)]
        blocks = (block.values for factor in matrices.blocks for block in factor)
        z = np.hstack([np.empty((len(table), 0)), *blocks]) * (groups != "zero")
        found = [x.find(table) if labels else np.full(len(table), -1) for x in self.groupings]
        return Rows(table, columns, z, found)

    def response(self, table: Table) -> Response:
        learned = copy.deepcopy(self.state.get(OF_RESPONSE, {}))
        return response.read(self.formula, table, self.family, learned)[0]

    def observed(self, table: Table) -> np.ndarray:
        """Return the response as it is simulated: an ordered one is its level's place, from 1."""
        return self.response(table).values + bool(self.family.levels)

    def draw(self, new: Rows, rows: np.ndarray, known: Sequence[Sampler], count: int) -> Drawing:
        """`known` has a sampler for each factor, if any row's group is known."""
        pairs = zip(self.linears, new.columns, strict=True)
        (eta, *extras), unseen = (
            (own.at(columns, rows, count) for own, columns in pairs),
            new.z[rows],
        )
        for span, groups, sampler in zip(self.spans, new.groups, known, strict=False):
            if (seen := groups[rows] >= 0).any():
                seen = slice(None) if seen.all() else seen
                columns = unseen[seen, span] @ self.to_orthonormal[span, span]
                eta[seen] += sampler(groups[rows[seen]], columns)
                unseen[seen, span] = 0
        return Drawing(eta, extras, unseen if unseen.any() else None)
