"""A mixed model's draws, for ArviZ."""

from typing import Any

import numpy as np

from platewise.mixed.fitted import Fitted
from platewise.mixed.postfit import prediction
from platewise.mixed.predictor import index_of
from platewise.montecarlo.streams import stream
from platewise.report import arviz
from platewise.report.arviz import Variable
lazy from platewise.mixed.postfit import pointwise


def groups_and_labels(
    fitted: Fitted, count: int, data: Any, unit: str, seed: int
) -> tuple[dict[str, dict[str, Variable]], dict[str, Any]]:
    predictor, rng, labels = fitted.predictor, stream(seed, "joint effects"), {}
    columns = zip(fitted.summary.parameters, fitted.draws[:count].T, strict=True)
    variables = {name: Variable(column.copy(), {}) for name, column in columns}
    joint = [each.joint(rng, count) for each in fitted.effects()]
    dimensions = ["effect_group" if name == "effect" else name for name in fitted.summary.groups]
    for j, (factor, span) in enumerate(zip(fitted.summary.groups, predictor.spans, strict=True)):
        which = f"({factor})" * (len(joint) > 1)
        name = f"group_effects{which}" + "_" * (f"group_effects{which}" in variables)
        draws = np.einsum("ef,gfs->sge", predictor.to_orthonormal[span, span], joint[j].draws)
        variables[name] = Variable(draws, {0: dimensions[j], 1: f"effect{which}"})
        labels[dimensions[j]] = predictor.group_labels(j)
        labels[f"effect{which}"] = predictor.effect_names[j]
    groups = {"posterior": variables}
    is_at_hand = fitted.table is not None and fitted.summary.rows <= arviz.MAX_ROWS_UNASKED
    if data is not None or is_at_hand or unit != "rows":
        new, name, along = fitted.training_rows(data), predictor.formula.response.text, "row"
        while along in labels:
            along += "_"
        index, by_row = index_of(new.table)[new.table.rows], {0: along}
        # A coordinate needs single labels, each once.
        is_plain = index.is_unique and index.nlevels == 1
        labels[along] = index.to_numpy() if is_plain else new.table.rows
        factor = None if unit == "rows" else pointwise.independent_factor(predictor, new, unit)
        along = along if factor is None else dimensions[factor]
        fitted = fitted._replace(effects=lambda: [*joint])
        values = np.vstack([*pointwise.batches(fitted, new, factor, count, seed)])
        drawn = prediction.simulate(fitted, new.table, "known", count, seed)
        drawn, observed = drawn[new.table.rows].T, predictor.observed(new.table)
        if predictor.family.is_discrete and not (observed % 1).any():
            drawn, observed = drawn.astype(int), observed.astype(int)
        groups["log_likelihood"] = {name: Variable(values.T, {0: along})}
        groups["posterior_predictive"] = {name: Variable(drawn, by_row)}
        groups[arviz.OBSERVED] = {name: Variable(observed[None], by_row)}
    return groups, labels
