"""From a formula and a table to design matrices, for training rows and for new ones."""

import ast
import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from platewise.errors import DataError, FormulaError, listed
from platewise.io.partition import checksum
from platewise.io.pieces import Pieces
from platewise.io.tables.table import Table
from platewise.mixed.formula import admissible, coding, evaluation, limits, variables
from platewise.mixed.formula.expansion import Terms
from platewise.mixed.formula.expressions import PI, State
from platewise.mixed.formula.parser import NO_TERMS, Formula, Side

_KINDS = "~kinds"


class Matrix(NamedTuple):
    """Columns with their names, and for a linear predictor the sum of its offsets, if any.

    Attributes:
        is_implied: Whether it has no formula, and is there only to carry precision weights.
    """

    names: list[str]
    values: np.ndarray
    offset: np.ndarray | None = None
    is_implied: bool = False

    @property
    def offsets(self) -> np.ndarray:
        return np.broadcast_to(0.0 if self.offset is None else self.offset, len(self.values))


class Matrices(NamedTuple):
    """The design of some rows.

    Attributes:
        mean: That of eta.
        blocks: For each grouping factor, the columns of its effects. They are correlated only
            within a block.
        sides: Those of the extras that have a formula, by role.
    """

    mean: Matrix
    blocks: list[list[Matrix]]
    sides: dict[str, Matrix]


class TrainingRows(NamedTuple):
    """The rows that a fit uses.

    Attributes:
        batches: Those rows.
        num_rows: Their number.
        left_out: The numbers of the others.
        gaps: How many of those lack each column.
        digest: If it was asked for, a checksum of each batch's cells.
    """

    batches: Pieces[Table]
    num_rows: int
    left_out: np.ndarray
    gaps: dict[str, int]
    digest: list[int]


def complete_rows(table: Table, columns: list[str]) -> tuple[Table, dict[str, int]]:
    """Keep the rows that have every column, and count the gaps in each."""
    gaps = {name: count for name in columns if (count := int(table.missing(name).sum()))}
    return table.where(evaluation.is_complete(table, gaps)), gaps


def positive_rows(column: str, table: Table) -> Table:
    """Leave out the rows of weight 0."""
    values = table.numbers(column)
    if values.min(initial=0) < 0:
        least = f"{values.min():g} in {table.place(values.argmin())}"
        raise DataError(f"Weights cannot be negative, but {column!r} is {least}.")
    return table.where(values > 0)


def usable_rows(formula: Formula, table: Table) -> tuple[Table, dict[str, int]]:
    """Apply one row mask for the whole formula, and count the gaps in each column."""
    complete, gaps = complete_rows(table, formula.columns)
    admissible.require_whole_branches(formula, table, gaps)
    for name in formula.weights:
        complete = positive_rows(name, complete)
    return complete, gaps


def training_rows(
    formula: Formula, batches: Pieces[Table], *, digest: bool = False
) -> TrainingRows:
    """Keep the usable rows, and refuse a table that leaves none."""

    def survey(table: Table) -> tuple[Table, np.ndarray, dict[str, int], int]:
        usable, gaps = usable_rows(formula, table)
        is_left_out = np.ones(len(table), bool)
        is_left_out[usable.rows] = False
        left_out = table.source.number(np.flatnonzero(is_left_out))
        return usable, left_out, gaps, checksum(usable, formula.columns) if digest else 0

    surveyed = batches.map(survey)
    counts, left_out, gaps, checksums = zip(
        *surveyed.over(lambda x: (len(x[0]), *x[1:])), strict=True
    )
    left_out, gaps = np.concatenate(left_out), dict(sum(map(Counter, gaps), Counter()))
    if not sum(counts):
        if not len(left_out):
            raise DataError("The table has no rows.")
        if empty := [name for name, count in gaps.items() if count == len(left_out)]:
            raise DataError(f"Column {listed(empty)} is empty.")
        causes = [f"a missing value in one of {listed(gaps)}"] * bool(gaps)
        causes += [f"a weight of zero in {name!r}" for name in formula.weights]
        raise DataError(f"Every row has {', or '.join(causes)}.")
    usable = surveyed.map(lambda each: each[0])
    usable = dataclasses.replace(usable, each=lambda each=usable.each: filter(len, each()))
    return TrainingRows(
        batches=usable, num_rows=sum(counts), left_out=left_out, gaps=gaps, digest=list(checksums)
    )


def learn_state(formula: Formula, table: Table) -> State:
    """Decide which variables are factors, and learn their levels and what each call needs."""
    admissible.require_plain_meaning(formula)
    state: State = {PI: {"constant": True}} if formula.has_constant_pi else {}
    contrasts = 0
    for variable in formula.variables:
        if variables.is_boolean(variable, table):
            state[variable.text] = {"boolean": True}
        elif variables.is_factor(variable, table):
            levels = variables.learn_levels(variable, table, state)
            if len(levels) < 2:
                raise DataError(
                    f"{variable.text} is {levels[0]!r} in every row. Remove it from the formula."
                )
            # Each contrast is a column somewhere, and the levels of many wide factors fill memory.
            contrasts += len(levels) - 1
            if contrasts > limits.MAX_COLUMNS + limits.MAX_EFFECTS_IN_ALL:
                raise admissible.too_many_columns(((variable,),), state)
    admissible.require_room(formula, state, 1)
    admissible.require_margins(formula, state)
    with np.errstate(all="ignore"):
        for each in (*formula.variables, *formula.offsets):
            if not isinstance(each.node, ast.Name):
                variables.values(each, table, state)
    numeric = [x for x in formula.variables if "levels" not in state.get(x.text, {})]
    names = [name for each in (*numeric, *formula.offsets) for name in each.columns]
    return state | {_KINDS: {name: table.kind(name) for name in names}}


def require_same_kinds(table: Table, state: State) -> None:
    """Refuse numbers for dates or the reverse, since spreadsheets count days from another year."""
    for name, kind in state.get(_KINDS, {}).items():
        if name not in table.source.assigned and table.kind(name) != kind:
            raise DataError(f"Column {name!r} held {kind} in the fit, so give it as {kind} here.")


@np.errstate(all="ignore")
def matrices(formula: Formula, table: Table, state: State) -> Matrices:
    """Build the design of a table's rows, none of which may have a missing value."""
    admissible.require_room(formula, state, len(table))
    values = {each.text: variables.values(each, table, state) for each in formula.variables}
    blocks: dict[tuple[str, ...], list[Matrix]] = {each: [] for each in formula.groupings}
    for term in formula.mean.group_terms:
        whole = _encode(term.terms, values, table)
        single = [Matrix([name], whole.values[:, [j]]) for j, name in enumerate(whole.names)]
        blocks[term.grouping] += [whole] if term.correlated else single
        if twice := repeated(name for block in blocks[term.grouping] for name in block.names):
            raise FormulaError(
                f"The group effect {listed(twice)} appears twice. Write (0 + x | g) for a slope "
                "without an intercept."
            )

    def regression(side: Side) -> Matrix:
        offsets = [evaluation.numbers(each, table, state) for each in side.offsets]
        return _encode(side.fixed, values, table)._replace(offset=sum(offsets) if offsets else None)

    sides = {role: regression(side) for role, side in formula.sides.items()}
    for name in formula.precisions:
        offset = sides["dispersion"].offsets + _log_sigma_offset(name, table)
        is_implied = formula.sides["dispersion"] == NO_TERMS
        sides["dispersion"] = sides["dispersion"]._replace(offset=offset, is_implied=is_implied)
    return Matrices(mean=regression(formula.mean), blocks=list(blocks.values()), sides=sides)


def _log_sigma_offset(column: str, table: Table) -> np.ndarray:
    """Return -log(w) / 2, since a precision w divides its row's variance.

    It is NaN in a new row with no precision, whose mean needs none.
    """
    offset = np.full(len(table), np.nan)
    if column in table.source.columns and (given := ~table.missing(column)).any():
        precisions = table.where(given).numbers(column)
        offset[given] = -np.log(np.where(precisions > 0, precisions, np.nan)) / 2
    return offset


def spans(sizes: Iterable[int]) -> list[slice]:
    """Return the places of parts of these sizes that lie end to end."""
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _encode(terms: Terms, values: dict[str, Any], table: Table) -> Matrix:
    texts = [[each.text for each in term] for term in terms]
    names, columns = coding.encode(texts, values, len(table))
    evaluation.require_moderate(names, columns.T, table)
    return Matrix(names, columns.T)
