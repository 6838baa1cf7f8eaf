"""What a summary should say about the data, whatever the verdict."""

import itertools

import numpy as np

from platewise.errors import listed
from platewise.io.tables.table import Table
from platewise.mixed.build.model import MixedModel
from platewise.mixed.families import Family
from platewise.mixed.formula import variables
from platewise.mixed.formula.design import TrainingRows
from platewise.mixed.formula.expressions import State
from platewise.mixed.formula.parser import Formula
from platewise.mixed.predictor import OF_RESPONSE

_FEW_GROUPS = 5


def omissions(formula: Formula, training: TrainingRows, model: MixedModel) -> list[str]:
    """Say which rows and columns were left out."""
    notes, gaps = [], training.gaps
    if num_rows := len(training.left_out):
        counts = ", ".join(f"{count:,} in {name!r}" for name, count in gaps.items())
        causes = [f"missing values: {counts}"] * bool(gaps)
        causes += ["a weight of 0" for _ in formula.weights]
        notes.append(f"Dropped {num_rows:,} of the rows for {', or '.join(causes)}.")
    sides = [(x.extra.name, x.basis.left_out) for x in model.extras if x.basis]
    if columns := model.fixed.left_out + [f"{extra}_{x}" for extra, each in sides for x in each]:
        names = listed(columns, most=50)
        notes.append(f"Left out as constant, empty or a combination of earlier columns: {names}.")
    return notes


def one_sided_levels(formula: Formula, table: Table, state: State, family: Family) -> list[str]:
    """Name the levels of fixed factors whose outcomes are all at an end of the support."""
    sides = family.response_type.ends
    single = (term[0] for term in formula.mean.fixed if len(term) == 1)
    factors = {x: levels for x in single if (levels := state.get(x.text, {}).get("levels"))}

    def totals(batch: Table) -> list[np.ndarray]:
        values, trials, _ = family.read(formula, batch, state[OF_RESPONSE])[0]
        others, found = [values, (1 if trials is None else trials) - values][: len(sides)], []
        for variable, levels in factors.items():
            codes = variables.codes(variable, batch, state)
            found += [np.bincount(codes, each, len(levels)) for each in others]
        return found

    notes, found = [], zip(*table.over(totals), strict=True) if sides and factors else []
    for (variable, side), each in zip(itertools.product(factors, sides), found, strict=False):
        if alike := [factors[variable][j] for j in np.flatnonzero(sum(each) == 0)]:
            notes.append(f"Every outcome is {side} where {variable.text} is {listed(alike)}.")
    return notes


def influential_priors(model: MixedModel) -> list[str]:
    """Say where the priors, and not the data, are likely to decide."""
    notes = []
    for name, count in model.groups.items():
        which = f" of {name}" * (len(model.groups) > 1)
        if count < _FEW_GROUPS:
            notes.append(
                f"With only {count} groups{which}, their spread rests largely on its prior."
            )
    if far_from_zero := model.far_from_zero:
        notes.append(
            f"The group intercepts are at zero, far from the values of {listed(far_from_zero)}, "
            "so they constrain the group slopes. center() avoids this."
        )
    return notes
