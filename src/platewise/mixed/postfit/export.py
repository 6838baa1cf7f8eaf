"""A mixed model's draws, for ArviZ."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
lazy import xarray

from platewise.mixed.fitted import Fitted
from platewise.mixed.formula.groupings import Grouping
from platewise.mixed.postfit import prediction
from platewise.mixed.predictor import index_of
from platewise.montecarlo.streams import stream
from platewise.report import arviz
from platewise.report.arviz import Variable
lazy from platewise.mixed.postfit import pointwise


def tree(
    fitted: Fitted,
    count: int,
    data: Any,
    unit: str,
    coords: Mapping[str, Any] | None,
    dims: Mapping[str, Sequence[str]] | None,
    seed: int,
) -> xarray.DataTree:
    predictor, rng, labels = fitted.predictor, stream(seed, "joint effects"), {}
    columns = zip(fitted.summary.parameters, fitted.draws[:count].T, strict=True)
    variables = {name: Variable(column.copy(), {}) for name, column in columns}
    joint = [each.joint(rng, count) for each in fitted.effects()]
    for j, (grouping, span) in enumerate(zip(predictor.groupings, predictor.spans, strict=True)):
        which = f"({grouping.name})" * (len(joint) > 1)
        name = f"group_effects{which}" + "_" * (f"group_effects{which}" in variables)
        draws = np.einsum("ef,gfs->sge", predictor.to_orthonormal[span, span], joint[j].draws)
        variables[name] = Variable(draws, {0: _dimension(grouping), 1: f"effect{which}"})
        labels[_dimension(grouping)] = group_labels(grouping)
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
        values = np.vstack(
            [*pointwise.batches(predictor, new, lambda: [*joint], unit, count, seed)]
        )
        if unit != "rows":
            along = _dimension(
                predictor.groupings[pointwise.independent_factor(predictor, new, unit)]
            )
        drawn = prediction.simulate(predictor, new.table, lambda: [*joint], "known", count, seed)
        drawn, observed = drawn[new.table.rows].T, predictor.observed(new.table)
        if predictor.family.is_discrete and not (observed % 1).any():
            drawn, observed = drawn.astype(int), observed.astype(int)
        groups["log_likelihood"] = {name: Variable(values.T, {0: along})}
        groups["posterior_predictive"] = {name: Variable(drawn, by_row)}
        groups[arviz.OBSERVED] = {name: Variable(observed[None], by_row)}
    return arviz.tree(fitted.summary, groups, labels, coords, dims)


def group_labels(grouping: Grouping) -> list[str]:
    return list(map(":".join, zip(*grouping.labels(), strict=True)))


def _dimension(grouping: Grouping) -> str:
    return "effect_group" if grouping.name == "effect" else grouping.name
