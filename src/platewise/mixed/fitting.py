"""Fit a formula to a table."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from platewise.errors import DataError, listed
from platewise.fitting import engine
from platewise.fitting.engine import Result
from platewise.fitting.verdict import Problem
from platewise.io.table import Table
from platewise.mixed import design, estimates, model, notes, priors, recovery, response
from platewise.mixed.families import Family
from platewise.mixed.formula import Formula
from platewise.mixed.model import MixedModel
from platewise.mixed.prediction import Predictor
from platewise.mixed.result import MixedFit
from platewise.report.summary import Summary, describe

# A peak this many nats below another holds under 1% of the posterior.
_NEGLIGIBLE = 5.0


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
        remarks += notes.influential_priors(len(grouping), mixed.far_from_zero)
    table.release()
    del matrices

    result = _solve(mixed, group, functools.partial(engine.run, ml=ml, seed=seed, **options))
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


def _solve(mixed: MixedModel, group: np.ndarray, run: Callable[..., Result]) -> Result:
    """Run the engine from each start, in double precision if single does not settle."""

    def from_start(start: np.ndarray) -> Result:
        hierarchy = dataclasses.replace(mixed.hierarchy, global_start=start)
        if mixed.single_precision:
            result = run(hierarchy, mixed.data(group, np.float32))
            if result.settled:
                return result
        return run(hierarchy, mixed.data(group, np.float64))

    best, *others = sorted(map(from_start, mixed.starts), key=lambda result: -result.value)
    for other in others:
        apart = np.abs(other.centre - best.centre) > best.draws.std(axis=0) / 2
        if apart.any() and other.value > best.value - _NEGLIGIBLE:
            cause = "The posterior has two separate peaks, and this is only the larger."
            step = f"Centre {listed(mixed.far_from_zero)} with center()."
            best = best._replace(problems=[*best.problems, Problem("unreliable", cause, step)])
    return best
