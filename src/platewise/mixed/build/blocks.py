"""The training rows as numbers, in pieces that each hold whole groups."""

import math
from typing import NamedTuple

import numpy as np

from platewise.errors import DataError
from platewise.io import partition
from platewise.io.pieces import AT_ONCE, Pieces
from platewise.io.tables.table import Table
from platewise.mixed.families import Family, Response
from platewise.mixed.formula import design, sizes, spellings, weights
from platewise.mixed.formula.design import Matrices
from platewise.mixed.formula.expressions import State
from platewise.mixed.formula.groupings import Grouping, groups_in
from platewise.mixed.formula.parser import NO_TERMS, Formula
from platewise.mixed.predictor import OF_RESPONSE
from platewise.mixed.signature import Signature
from platewise.runtime import spill
from platewise.runtime.cluster import Cluster

# At their peak, a piece's steps hold about this many bytes for each number that it has.
_BYTES_FOR_A_NUMBER = 96


class Block(NamedTuple):
    """One piece. For each factor, it numbers its groups from 0.

    Attributes:
        places: Each row's place among all the training rows.
    """

    design: Matrices
    response: Response
    groups: list[np.ndarray]
    places: np.ndarray


class Grouped(NamedTuple):
    """The blocks, and their groups.

    Attributes:
        groupings: Those of all blocks. Each block's groups follow the last one's.
        firsts: For each of this process's blocks, the number there of its first group.
    """

    blocks: Pieces[Block]
    groupings: list[Grouping]
    firsts: list[int]

    def signature(self, kept: np.ndarray) -> Signature:
        def sums(block: Block, first: int) -> np.ndarray:
            x, groups = block.design.mean.values, [first + each for each in block.groups]
            return Signature.sums(block.response, x, kept, groups, block.places)

        return Signature.of(self.blocks.map(sums, self.firsts).total(np.asarray))


def count_for(formula: Formula, state: State, num_rows: int, memory: float | None) -> int:
    """Return how many pieces leave half of the memory for everything else."""
    width = sizes.require_room(formula, state, 1) + len(formula.columns)
    return math.ceil(2 * AT_ONCE * _BYTES_FOR_A_NUMBER * width * num_rows / spill.budget(memory))


def build(
    formula: Formula,
    family: Family,
    state: State,
    training: design.Training,
    count: int,
    cluster: Cluster,
) -> Grouped:
    """Cut the rows into at least `count` pieces, and apply what `state` has learned to each."""
    each_has = -(-count // cluster.processes)
    tables = partition.by_group(training.batches, formula.grouping_columns, each_has, cluster)

    def block(table: Table) -> tuple[Block, list[Grouping]]:
        found = [groups_in(columns, table) for columns in formula.groupings]
        outcome = family.read(formula, table, state[OF_RESPONSE])[0]
        numbers = table.source.number(table.rows)
        places = numbers - np.searchsorted(training.left_out, numbers)
        matrices, groups = design.matrices(formula, table, state), [group for _, group in found]
        return Block(matrices, outcome, groups, places), [grouping for grouping, _ in found]

    both = tables.map(block).stored()
    own, ends = zip(*both.map(lambda x: (x[1], _extremes(x[0].response))).each(), strict=True)
    _require_variation(formula.response.text, both.gathered(list(ends)))
    groupings = [
        Grouping.joined(
            columns, both.gathered([(x[j].levels, x[j].numeric, x[j].codes) for x in own])
        )
        for j, columns in enumerate(formula.groupings)
    ]
    verbatim = {name for term in formula.mean.group_terms for name in term.verbatim}
    for grouping in groupings:
        for name, levels, numeric in zip(
            grouping.columns, grouping.levels, grouping.numeric, strict=True
        ):
            if not (numeric or name in verbatim):
                spellings.require_distinct(name, levels.tolist())
        if len(grouping) < 2:
            raise DataError(
                f"The grouping factor {grouping.name!r} has only one level, so variation "
                "between groups cannot be estimated."
            )
    if formula.weights and "weight_type" not in formula.texts:
        _require_plain_weights(formula.weights[0], family, both.map(lambda x: x[0].response))
    if not family.is_discrete and any(each.role == "dispersion" for each in family.extras):
        _require_variation_within(formula, both.map(lambda each: each[0]), groupings)
    counts = [len(each[0]) if each else 0 for each in own]
    before = sum(cluster.gather(sum(counts))[: cluster.process_id])
    return Grouped(
        both.map(lambda each: each[0]), groupings, np.cumsum([before, *counts])[:-1].tolist()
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


def _require_plain_weights(column: str, family: Family, responses: Pieces[Response]) -> None:
    """A binomial's weights are plainly trials only if some row has both outcomes."""

    def sums(own: Response) -> np.ndarray:
        if own.weights is not None:
            return np.array([own.total(), len(own.values), 0])
        mixed = (own.values > 0) & (own.values < own.trials)
        return np.array([own.total(own.trials), len(own.values), mixed.sum()])

    total, num_rows, shares = responses.total(sums)
    if not shares:
        weights.require_near_one(column, total / num_rows, may_be_precisions=family.rescales)


def _require_variation_within(
    formula: Formula, blocks: Pieces[Block], groupings: list[Grouping]
) -> None:
    """If intercepts fit repeated rows exactly, the likelihood has no bound as sigma falls."""

    def sums(block: Block) -> np.ndarray:
        varies = []
        for group in block.groups:
            member = np.zeros(group.max() + 1, int)
            member[group] = np.arange(len(group))
            columns = block.response.values, block.design.mean.offsets
            varies.append(any((each != each[member[group]]).any() for each in columns))
        return np.array([block.response.total(), *varies])

    if not formula.sides.get("dispersion", NO_TERMS).fixed:
        return
    (total, *varies), terms = blocks.total(sums), formula.mean.group_terms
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
