"""Fit a formula to a table."""

import functools
from typing import Any

import numpy as np

from platewise.errors import DataError, listed
from platewise.fitting import engine
from platewise.io.table import Table
from platewise.mixed import design, estimates, model, notes, priors, recovery, response
from platewise.mixed.families import Family
from platewise.mixed.formula import Formula
from platewise.mixed.prediction import Predictor
from platewise.mixed.result import MixedFit
from platewise.report.summary import Summary, describe


def fit(
    formula: Formula, table: Table, family: Family, *, ml: bool, seed: int, **options: Any
) -> MixedFit:
    """Check everything, fit, and put the answer in the user's terms."""
    complete, dropped = design.training_rows(formula, table)
    outcome, remarks = response.read(formula.response, complete, family)
    grouping, group = design.learn_grouping(formula, complete)
    state = design.learn_state(formula, complete)
    matrices = design.matrices(formula, complete, state)
    mixed = model.build(matrices, outcome, family, ml=ml)
    names = estimates.names(matrices, mixed, formula.group_name, has_sigma=family.has_sigma)
    if repeated := [name for name in dict.fromkeys(names.every) if names.every.count(name) > 1]:
        raise DataError(f"Two parameters would be called {listed(repeated)}. Rename the column.")
    remarks += notes.omissions(len(table) - len(complete), dropped, names.left_out)
    remarks += notes.lookalike_levels(state)
    remarks += notes.one_sided_levels(formula, complete, state, outcome, family)
    if not ml:
        remarks += notes.influential_priors(group, mixed.far_from_zero, family)
    table.release()
    del matrices

    options |= {"other_starts": mixed.other_starts, "log_concave": True}
    run = functools.partial(engine.run, mixed.hierarchy, ml=ml, seed=seed, **options)
    single = mixed.suits_single_precision(outcome, group, family)
    result = run(mixed.data(group, np.float32 if single else np.float64))
    if single and not result.settled:
        result = run(mixed.data(group, np.float64))
    if ml:
        result = estimates.examine_maximum(mixed, result, names, has_sigma=family.has_sigma)
    with np.errstate(over="ignore", invalid="ignore"):
        natural = mixed.parameters.natural(result.draws)
        draws = estimates.reported(natural, mixed.parameters.blocks)
    values = estimates.wald(mixed.parameters, result) if ml else map(describe, draws.T)
    summary = Summary(
        model={"formula": formula.text, "family": family.name},
        rows=len(group),
        groups={formula.group_name: len(grouping)},
        parameters=dict(zip(names.every, values, strict=True)),
        dropped=dropped,
        notes=remarks,
        priors={} if ml else priors.describe(mixed.prior, mixed.fixed, names.every),
        **result._replace(value=result.value + mixed.constant).outcome(),
    )
    predictor = Predictor(
        formula=formula,
        family=family,
        state=state,
        grouping=grouping,
        kept=mixed.fixed.kept,
        aliases=mixed.fixed.aliases,
        effect_names=names.effects,
        coefficients=natural.coefficients,
        loadings=natural.loadings,
        to_orthonormal=np.linalg.inv(mixed.parameters.group_triangle),
    )
    effects = functools.partial(recovery.group_effects, result, mixed.parameters, seed)
    return MixedFit(summary, draws, predictor, effects)
