"""From a formula and a table to design matrices, for training rows and for new ones."""

import dataclasses
from typing import Any, NamedTuple

import formulaic
import numpy as np
import pandas as pd
from formulaic.parser.types import Factor, Term

from platewise.errors import DataError, FormulaError, listed
from platewise.io import labels
from platewise.io.table import Table
from platewise.mixed import expressions, limits, sizes, variables
from platewise.mixed.expansion import Terms
from platewise.mixed.expressions import Expression, State
from platewise.mixed.formula import Formula, Side


class Matrix(NamedTuple):
    """Columns with their names."""

    names: list[str]
    values: np.ndarray


class Regression(NamedTuple):
    """The fixed columns of a linear predictor, and the sum of its offsets or None."""

    columns: Matrix
    offset: np.ndarray | None


class Matrices(NamedTuple):
    """The design of some rows.

    Attributes:
        mean: That of eta.
        blocks: For each grouping factor, the columns of its effects. They are correlated only
            within a block.
        sides: Those of the extras that have a formula, by role.
    """

    mean: Regression
    blocks: list[list[Matrix]]
    sides: dict[str, Regression]


@dataclasses.dataclass(frozen=True)
class Grouping:
    """The known groups. Group i has level `codes[i, j]` of grouping column j."""

    columns: tuple[str, ...]
    levels: list[list[str]]
    numeric: list[bool]
    codes: np.ndarray

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def name(self) -> str:
        return ":".join(self.columns)

    def labels(self) -> list[np.ndarray]:
        """Return each grouping column's label for every group."""
        return [np.array(each, object)[self.codes[:, j]] for j, each in enumerate(self.levels)]

    def find(self, table: Table) -> np.ndarray:
        """Return each row's group, or -1 if it is not known."""
        found = [
            labels.match(table.labels(name), levels, known_numeric=numeric)
            for name, levels, numeric in zip(self.columns, self.levels, self.numeric, strict=True)
        ]
        known = pd.MultiIndex.from_arrays(list(self.codes.T))
        return known.get_indexer(pd.MultiIndex.from_arrays(found))


def groups_in(columns: tuple[str, ...], table: Table) -> tuple[Grouping, np.ndarray]:
    """Number the groups in the order of their labels, so that the rows' order is irrelevant."""
    found = [table.labels(name) for name in columns]
    group = found[0].codes
    for more in found[1:]:
        group = np.unique(group * len(more.levels) + more.codes, return_inverse=True)[1]
    codes = np.zeros((group.max() + 1, len(found)), np.int64)
    codes[group] = np.column_stack([each.codes for each in found])
    levels, numeric = [each.levels for each in found], [each.numeric for each in found]
    return Grouping(columns, levels, numeric, codes), group


def learn_groupings(formula: Formula, table: Table) -> tuple[list[Grouping], list[np.ndarray]]:
    """Return each grouping factor, and each row's group in it."""
    found = [groups_in(columns, table) for columns in formula.groupings]
    for grouping, _ in found:
        if len(grouping) < 2:
            raise DataError(
                f"The grouping factor {grouping.name!r} has only one level, so variation "
                "between groups cannot be estimated."
            )
    return [grouping for grouping, _ in found], [group for _, group in found]


def complete_rows(table: Table, columns: list[str]) -> tuple[Table, dict[str, int]]:
    """Keep the rows that have every column, and count the gaps in each."""
    missing = {name: table.missing(name) for name in columns}
    keep = ~np.logical_or.reduce([np.zeros(len(table), bool), *missing.values()])
    return table.where(keep), {
        name: int(gaps.sum()) for name, gaps in missing.items() if gaps.any()
    }


def training_rows(formula: Formula, table: Table) -> tuple[Table, dict[str, int]]:
    """Apply one row mask for the whole formula, and refuse a table that leaves nothing."""
    complete, gaps = complete_rows(table, formula.columns)
    if not len(table):
        raise DataError("The table has no rows.")
    if empty := [name for name, count in gaps.items() if count == len(table)]:
        raise DataError(f"Column {listed(empty)} is empty.")
    if not len(complete):
        raise DataError(f"Every row has a missing value in one of {listed(gaps)}.")
    for name in formula.weights:
        weights = complete.numbers(name)
        if weights.min() < 0 or not weights.any():
            least = f"{weights.min():g} in {complete.place(weights.argmin())}"
            raise DataError(f"Weights cannot be negative or all zero, but {name!r} is {least}.")
        complete = complete.where(weights > 0)
    return complete, gaps


def learn_state(formula: Formula, table: Table) -> State:
    """Decide which variables are factors. The first call of `matrices` learns the rest."""
    state: State = {}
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
            if contrasts > limits.MOST_COLUMNS + limits.MOST_EFFECTS_IN_ALL:
                raise sizes.too_many_columns(((variable,),), state)
    return state


@np.errstate(all="ignore")
def matrices(formula: Formula, table: Table, state: State) -> Matrices:
    """Build the design of a table's rows, none of which may have a missing value."""
    sizes.require_room(formula, state, len(table))
    values = {each.text: _values(each, table, state) for each in formula.variables}
    blocks: dict[tuple[str, ...], list[Matrix]] = {each: [] for each in formula.groupings}
    for term in formula.mean.group_terms:
        names, columns = _encode(term.terms, values, table)
        single = [Matrix([name], columns[:, [j]]) for j, name in enumerate(names)]
        blocks[term.grouping] += [Matrix(names, columns)] if term.correlated else single
        names = [name for block in blocks[term.grouping] for name in block.names]
        if repeated := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
            raise FormulaError(
                f"The group effect {listed(repeated)} appears twice. Write (0 + x | g) for a slope "
                "without an intercept."
            )

    def regression(side: Side) -> Regression:
        offset = None
        for each in side.offsets:
            offset = expressions.numbers(each, table, state) + (0 if offset is None else offset)
        return Regression(_encode(side.fixed, values, table), offset)

    sides = {role: regression(side) for role, side in formula.sides.items()}
    return Matrices(regression(formula.mean), list(blocks.values()), sides)


def _values(variable: Expression, table: Table, state: State) -> Any:
    try:
        return variables.values(variable, table, state)
    except np.linalg.LinAlgError as error:
        raise DataError(f"The values in {variable.text} are too extreme. Rescale them.") from error


def _encode(terms: Terms, values: dict[str, Any], table: Table) -> Matrix:
    """Have formulaic code the factors and multiply out the terms, from ready-made values."""
    if not terms:
        return Matrix([], np.zeros((len(table), 0)))
    # formulaic knows a factor by its text, and a column may be called 1. None has a back quote.
    intercept = [Factor("1 #`", eval_method="literal")]
    lookups = [[Factor(each.text, eval_method="lookup") for each in term] for term in terms]
    ordered: Any = formulaic.SimpleFormula([Term(factors or intercept) for factors in lookups])
    spec = formulaic.ModelSpec(
        formula=ordered,
        na_action="ignore",  # type: ignore[arg-type]
        output="numpy",
    )
    encoded: Any = spec.get_model_matrix(pd.DataFrame(index=range(len(table))), context=values)
    names = [variables.plain_name(name) for name in encoded.model_spec.column_names]
    columns = np.asarray(encoded, np.float64)
    expressions.require_moderate(names, columns, table)
    return Matrix(names, columns)
