"""The training rows as numbers, in pieces that each hold whole groups."""

import math
from typing import NamedTuple

import numpy as np

from platewise.errors import DataError
from platewise.io import partition
from platewise.io.pieces import AT_ONCE, Pieces
from platewise.io.tables.table import Table
from platewise.mixed.families import Family, Response
from platewise.mixed.formula import admissible, design, spellings
from platewise.mixed.formula.design import Matrices
from platewise.mixed.formula.expressions import State
from platewise.mixed.formula.groupings import Grouping, groups_in, is_constant_within
from platewise.mixed.formula.parser import INSTEAD_OF_SAMPLING, NO_TERMS, Formula
from platewise.mixed.predictor import OF_RESPONSE
from platewise.mixed.signature import Signature
from platewise.runtime import spill
from platewise.runtime.cluster import Cluster

# A piece's steps hold at most about this many bytes for each number that it has.
_BYTES_FOR_A_NUMBER = 96
# Survey weights and inverse variances have means in this range only once they are scaled to 1.
_NEAR_ONE = 0.5, 2


class Piece(NamedTuple):
    """Some whole groups' rows. For each factor, it numbers its groups from 0.

    Attributes:
        places: Each row's place among all the training rows.
    """

    design: Matrices
    response: Response
    groups: list[np.ndarray]
    places: np.ndarray


class Grouped(NamedTuple):
    """The pieces, and their groups.

    Attributes:
        groupings: Those of all pieces. Each piece's groups follow the last one's.
        firsts: For each of this process's pieces, the number there of its first group.
    """

    pieces: Pieces[Piece]
    groupings: list[Grouping]
    firsts: list[int]

    def signature(self, kept: np.ndarray) -> Signature:
        def sums(piece: Piece, first: int) -> np.ndarray:
            x, groups = piece.design.mean.values, [first + each for each in piece.groups]
            return Signature.sums(piece.response, x, kept, groups, piece.places)

        return Signature.of(self.pieces.map(sums, self.firsts).total(np.asarray))


def count_for(formula: Formula, state: State, num_rows: int, memory: float | None) -> int:
    """Return how many pieces leave half of the memory for everything else."""
    width = admissible.require_room(formula, state, 1) + len(formula.columns)
    return math.ceil(2 * AT_ONCE * _BYTES_FOR_A_NUMBER * width * num_rows / spill.budget(memory))


def build(
    formula: Formula,
    family: Family,
    state: State,
    training: design.TrainingRows,
    count: int,
    cluster: Cluster,
) -> Grouped:
    """Cut the rows into at least `count` pieces, and apply what `state` has learned to each."""
    each_has = -(-count // cluster.processes)
    tables = partition.by_group(training.batches, formula.grouping_columns, each_has, cluster)

    def piece(table: Table) -> tuple[Piece, list[Grouping]]:
        found = [groups_in(columns, table) for columns in formula.groupings]
        outcome = family.read(formula, table, state[OF_RESPONSE])[0]
        numbers = table.source.number(table.rows)
        places = numbers - np.searchsorted(training.left_out, numbers)
        matrices, groups = design.matrices(formula, table, state), [group for _, group in found]
        built = Piece(design=matrices, response=outcome, groups=groups, places=places)
        return built, [grouping for grouping, _ in found]

    both = tables.map(piece).stored()
    pieces = both.map(lambda each: each[0])
    local, ends = zip(*both.map(lambda x: (x[1], _extremes(x[0].response))).each(), strict=True)
    _require_variation(formula.response.text, both.gathered(list(ends)))
    groupings = [
        Grouping.joined(
            columns, both.gathered([(x[j].levels, x[j].numeric, x[j].codes) for x in local])
        )
        for j, columns in enumerate(formula.groupings)
    ]
    for grouping in groupings:
        _require_groups(formula, grouping)
    _require_suitable(formula, family, pieces, groupings)
    counts = [len(each[0]) if each else 0 for each in local]
    before = sum(cluster.gather(sum(counts))[: cluster.process_id])
    firsts = np.cumsum([before, *counts])[:-1].tolist()
    return Grouped(pieces=pieces, groupings=groupings, firsts=firsts)


def require_response(
    formula: Formula, family: Family, pieces: Pieces[Piece], groupings: list[Grouping]
) -> None:
    """Make the checks of `build` again, for pieces that were given another response."""
    _require_variation(formula.response.text, pieces.over(lambda x: _extremes(x.response)))
    _require_suitable(formula, family, pieces, groupings)


def _require_suitable(
    formula: Formula, family: Family, pieces: Pieces[Piece], groupings: list[Grouping]
) -> None:
    if formula.weights and "weight_type" not in formula.texts:
        _require_plain_weights(formula.weights[0], family, pieces)
    if not family.is_discrete and any(each.role == "dispersion" for each in family.extras):
        _require_variation_within(formula, pieces, groupings)


def _require_groups(formula: Formula, grouping: Grouping) -> None:
    verbatim = {name for term in formula.mean.group_terms for name in term.verbatim}
    for j, name in enumerate(grouping.columns):
        if not (grouping.numeric[j] or name in verbatim):
            spellings.require_distinct(name, grouping.levels[j].tolist())
    if len(grouping) < 2:
        raise DataError(
            f"The grouping factor {grouping.name!r} has only one level, so variation "
            "between groups cannot be estimated."
        )


def _extremes(response: Response) -> np.ndarray:
    """Return the greatest value and its negative, and the most failures and trials."""
    values, trials = response.values, np.ones(1) if response.trials is None else response.trials
    return np.array([values.max(), -values.min(), (trials - values).max(), trials.max()])


def _require_variation(text: str, extremes: list[np.ndarray]) -> None:
    """Refuse a response that is constant, given the `_extremes` of its pieces."""
    greatest, minus_least, failures, trials = np.max(extremes, axis=0)
    if trials == 1:
        if greatest == -minus_least:
            raise DataError(f"The response {text} has the same value in every row.")
    elif not (greatest and failures):
        lacking = "failures" if greatest else "successes"
        raise DataError(f"{text} has no {lacking}, so there is nothing to fit.")


def _require_plain_weights(column: str, family: Family, pieces: Pieces[Piece]) -> None:
    """Refuse weights of no stated type, if their type decides the standard errors.

    A binomial's weights are plainly trials only if some row has both outcomes.
    """

    def sums(piece: Piece) -> np.ndarray:
        values, trials, frequencies = response = piece.response
        has_both = frequencies is None and (values > 0) & (values < trials)
        count = response.total(trials if frequencies is None else None)
        return np.array([count, len(values), np.sum(has_both)])

    total, num_rows, shares = pieces.total(sums)
    if not (shares or _NEAR_ONE[0] <= (mean := total / num_rows) <= _NEAR_ONE[1]):
        other = ", or 'precision' if they divide its variance, as lmer's do" * family.rescales
        raise DataError(
            f"The weights in {column!r} have a mean of {mean:,.4g}, so the standard errors depend "
            "on what they are. Set weight_type (--weight-type) to 'frequency' if they say how "
            f"many times a row was observed{other}. {INSTEAD_OF_SAMPLING}"
        )


def _require_variation_within(
    formula: Formula, pieces: Pieces[Piece], groupings: list[Grouping]
) -> None:
    """If intercepts fit repeated rows exactly, the likelihood has no bound as sigma falls."""

    def sums(piece: Piece) -> np.ndarray:
        columns = piece.response.values, piece.design.mean.offsets
        varies = [not all(is_constant_within(g, x) for x in columns) for g in piece.groups]
        return np.array([piece.response.total(), *varies])

    if not formula.sides.get("dispersion", NO_TERMS).fixed:
        return
    (total, *varies), terms = pieces.total(sums), formula.mean.group_terms
    for grouping, does_vary in zip(groupings, varies, strict=True):
        has_intercept = any(x.grouping == grouping.columns and () in x.terms for x in terms)
        if has_intercept and not does_vary and total > len(grouping) * (1 + 1e-6):
            advice = "Keep one row for each group, and leave out its group term."
            if formula.weights and not formula.precisions:
                advice = "These weights repeat rows. For inverse variances, set weight_type to "
                advice += "'precision'."
            raise DataError(
                f"{formula.response.text} never varies within a group of {grouping.name!r}, so "
                f"the group intercepts fit it exactly and leave no residual. {advice}"
            )
