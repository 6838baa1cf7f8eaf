"""Draws of the linear predictors of any rows. They need NumPy only."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pandas as pd

from platewise.errors import DataError, ModelError, nearest
from platewise.io.tables.table import Table
from platewise.mixed.effects import Sampler
from platewise.mixed.families import Family, Response, outcomes
from platewise.mixed.formula import design
from platewise.mixed.formula.design import Matrix
from platewise.mixed.formula.expressions import State
from platewise.mixed.formula.groupings import Grouping
from platewise.mixed.formula.parser import Formula
from platewise.montecarlo.lattice import normal_points

GroupChoice = Literal["known", "new", "zero"]

# The response learns its labels apart from the terms, which may use the same column.
OF_RESPONSE = "~"
_NUMBERS_AT_ONCE = 2**17


def index_of(table: Table) -> pd.Index:
    """Return the index of all its source's rows: a frame's own, or else their numbers from 0."""
    source = table.source
    if source.index is not None:
        return source.index.copy()
    return pd.RangeIndex(first := source.number(0), first + source.num_rows)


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
        return Linear(kept=np.ones(1, bool), aliases=np.empty((1, 0)), coefficients=draws)

    def columns(self, matrix: Matrix, table: Table) -> np.ndarray:
        """Return the kept columns and the offset, refusing a row that needs any other."""
        names, values = matrix.names, matrix.values
        if self.kept.all():
            return np.column_stack([values, matrix.offsets])
        if len(wrong := np.argwhere(self._misfit(values) > self._allowance(values))):
            raise DataError(
                f"Cannot predict {table.place(wrong[0, 0])}: {self._needs(names, wrong[0, 1])}"
            )
        return np.column_stack([values[:, self.kept], matrix.offsets])

    def require_estimable(self, first: Matrix, second: Matrix) -> None:
        """Refuse a difference of two designs that needs a column with no coefficient.

        What `columns` allows for rounding would hide a small step, so it shrinks with the step.
        """
        change = first.values - second.values
        size = np.maximum(np.abs(first.values), np.abs(second.values)).max(axis=0)
        share = (np.abs(change) / np.where(size > 0, size, 1)).max(axis=1, keepdims=True)
        if len(wrong := np.argwhere(self._misfit(change) > share * self._allowance(size[None]))):
            needs = self._needs(first.names, wrong[0, 1])
            raise DataError(f"Cannot estimate this effect: {needs}")

    def _misfit(self, values: np.ndarray) -> np.ndarray:
        return np.abs(values[:, ~self.kept] - values[:, self.kept] @ self.aliases)

    def _allowance(self, values: np.ndarray) -> np.ndarray:
        sizes = np.abs(values[:, self.kept]) @ np.abs(self.aliases) + np.abs(values[:, ~self.kept])
        return 1e-5 * sizes + 1e-9

    def _needs(self, names: list[str], alias: np.intp) -> str:
        name = names[np.flatnonzero(~self.kept)[alias]]
        return (
            f"it needs the effect of {name!r}, which the training data could not tell from the "
            "others."
        )

    def at(self, columns: np.ndarray | None, rows: np.ndarray, count: int) -> np.ndarray:
        """Return `count` draws for each row. Without columns, one row stands for all."""
        draws = self.coefficients[:count].T
        return draws if columns is None else columns[rows, :-1] @ draws + columns[rows, -1:]


class Design(NamedTuple):
    """The design of the complete rows of a table.

    Attributes:
        columns: For eta and then each extra, what `Linear.at` takes.
        z: The columns of all the group effects.
        groups: For each factor, each row's group, or -1 if the fit did not see it.
        aliased: For eta and then each extra, its whole design if some column has no coefficient.
    """

    table: Table
    columns: list[np.ndarray | None]
    z: np.ndarray
    groups: list[np.ndarray]
    aliased: list[Matrix | None]

    def has_no_group(self, rows: np.ndarray) -> np.ndarray:
        """Flag the rows none of whose groups the fit saw."""
        return np.all([np.ones(len(rows), bool), *(x[rows] < 0 for x in self.groups)], axis=0)

    def stacked(self) -> np.ndarray:
        """Return every column that has a coefficient or an effect, and the offsets."""
        return np.hstack([*(x for x in self.columns if x is not None), self.z])

    def slopes_to(self, moved: Design, steps: np.ndarray) -> Design:
        """Return the difference quotients. As a design, they give the slopes of eta."""

        def quotient(before: Any, after: Any) -> Any:
            return None if before is None else (after - before) / steps[:, None]

        columns = list(map(quotient, self.columns, moved.columns, strict=True))
        return self._replace(columns=columns, z=quotient(self.z, moved.z))

    def batches(self, count: int) -> Iterator[np.ndarray]:
        """Yield as many rows at a time as keep `count` draws of them in the processor's cache."""
        size, every = max(_NUMBERS_AT_ONCE // count, 1), np.arange(len(self.table))
        return (every[at : at + size] for at in every[::size])


class LinearDraws(NamedTuple):
    """Draws of the linear predictors of some rows.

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
        return design.spans(map(len, self.effect_names))

    @functools.cached_property
    def is_linear(self) -> bool:
        """Whether the mean response is eta itself."""
        eta = np.array([[-1.5, 0.5, 2.0]])
        extras = [np.full_like(eta, 0.7)] * len(self.family.extras)
        return self.family.link == "identity" and np.array_equal(
            self.family.expected(eta, *extras), eta
        )

    def group_labels(self, factor: int) -> list[str]:
        return list(map(":".join, zip(*self.groupings[factor].labels(), strict=True)))

    def noise(self, seed: int) -> np.ndarray:
        """Return a standard normal vector, as long as a row's effects, for each draw."""
        size = len(self.to_orthonormal)
        return normal_points(np.random.default_rng(seed), self.num_draws, size or 1)[:, :size]

    def held_at(self, draw: int) -> Predictor:
        """Return a predictor all of whose draws of the parameters are that one."""

        def held(draws: np.ndarray) -> np.ndarray:
            return np.repeat(draws[draw : draw + 1], self.num_draws, axis=0)

        linears = [x._replace(coefficients=held(x.coefficients)) for x in self.linears]
        return dataclasses.replace(self, linears=linears, loadings=held(self.loadings))

    def rows(self, table: Table, groups: GroupChoice, also: Sequence[str] = ()) -> Design | None:
        """Prepare the rows that have every column needed, and those in `also`, if any has."""
        if groups not in (choices := get_args(GroupChoice)):
            raise ModelError(f"groups cannot be {groups!r}. {nearest(str(groups), choices)}")
        labels = self.formula.grouping_columns * (groups == "known")
        if absent := min(set(labels) - set(table.source.names), default=None):
            raise DataError(
                f"The data have no column {absent!r}. {nearest(absent, table.source.names)} "
                "To predict for unseen groups without it, set groups to 'new'."
            )
        table, _ = design.complete_rows(table, [*self.formula.predictors, *labels, *also])
        for name in set(self.formula.precisions) & set(also):
            table = design.positive_rows(name, table)
        if not len(table):
            return None
        design.require_same_kinds(table, self.state)
        matrices = design.matrices(self.formula, table, self.state)
        sides = [matrices.mean, *(matrices.sides.get(str(x.role)) for x in self.family.extras)]
        pairs = list(zip(self.linears, sides, strict=True))
        columns = [side and linear.columns(side, table) for linear, side in pairs]
        blocks = (block.values for factor in matrices.blocks for block in factor)
        z = np.hstack([np.empty((len(table), 0)), *blocks]) * (groups != "zero")
        found = [x.find(table) if labels else np.full(len(table), -1) for x in self.groupings]
        aliased = [x if x and not linear.kept.all() else None for linear, x in pairs]
        return Design(table=table, columns=columns, z=z, groups=found, aliased=aliased)

    def require_estimable(self, first: Design, second: Design) -> None:
        """Refuse to compare two settings of some rows, if the training data could not."""
        for linear, one, other in zip(self.linears, first.aliased, second.aliased, strict=True):
            if one and other:
                linear.require_estimable(one, other)

    def response(self, table: Table) -> Response:
        learned = copy.deepcopy(self.state.get(OF_RESPONSE, {}))
        return self.family.read(self.formula, table, learned)[0]

    def observed(self, table: Table) -> np.ndarray:
        return self.scored(self.response(table).values)

    def scored(self, values: np.ndarray) -> np.ndarray:
        """Put a family's values on the response's own scale. An ordered one counts its levels."""
        levels = self.family.levels
        return outcomes.scores(levels)[values.astype(int)] if levels else values

    def draw(
        self, new: Design, rows: np.ndarray, known: Sequence[Sampler], count: int
    ) -> LinearDraws:
        """`known` has a sampler for each factor, if any row's group is known."""
        pairs = zip(self.linears, new.columns, strict=True)
        eta, *extras = (linear.at(columns, rows, count) for linear, columns in pairs)
        unseen = new.z[rows]
        for span, groups, sampler in zip(self.spans, new.groups, known, strict=False):
            if (seen := groups[rows] >= 0).any():
                seen = slice(None) if seen.all() else seen
                columns = unseen[seen, span] @ self.to_orthonormal[span, span]
                eta[seen] += sampler(groups[rows[seen]], columns)
                unseen[seen, span] = 0
        return LinearDraws(eta=eta, extras=extras, unseen=unseen if unseen.any() else None)
