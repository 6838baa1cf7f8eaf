"""How far each response is from what a fit expects of it."""

from typing import Any

import numpy as np

from platewise.io.table import Table
from platewise.mixed import prediction
from platewise.mixed.fitted import Fitted
from platewise.mixed.predictor import GroupChoice
from platewise.montecarlo.streams import stream

_SIMULATIONS, _FEWEST_SIMULATIONS, _MOST_NUMBERS = 500, 50, 2e7


def of(fitted: Fitted, table: Table, groups: GroupChoice, seed: int) -> dict[str, np.ndarray]:
    """Return each row's response, its mean, their difference, and its rank among simulations.

    The rank, with ties broken at random, is uniform under the model whatever its family (Dunn and
    Smyth, 1996).
    """
    predictor, found = fitted.predictor, np.full((3, len(table)), np.nan)
    formula = predictor.formula
    labels = [name for name in formula.grouping_columns if name in table.source.names]
    also = [*formula.response.columns, *formula.weights, *labels]
    if (new := predictor.rows(table, groups, also)) is not None:
        rows, outcome = new.table.rows, predictor.response(new.table)
        how: dict[str, Any] = {"scale": "response", "observation": False, "progress": None}
        mean = prediction.predict(predictor, table, fitted.effects, groups=groups, seed=seed, **how)
        mean = mean[0]["mean"][rows] * (1 if outcome.trials is None else outcome.trials)
        observed = predictor.observed(new.table)
        count = int(np.clip(_MOST_NUMBERS / len(table), _FEWEST_SIMULATIONS, _SIMULATIONS))
        count = min(count, predictor.num_draws)
        drawn = prediction.simulate(predictor, new.table, fitted.effects, groups, count, seed)[rows]
        below, ties = (np.sum(test(drawn.T, observed), axis=0) for test in (np.less, np.equal))
        rank = below + (ties + 1) * stream(seed, "ties").random(len(rows))
        found[:, rows] = observed, mean, rank / (count + 1)
    observed, mean, quantile = found
    return {"observed": observed, "mean": mean, "residual": observed - mean, "quantile": quantile}
