"""How far each response is from what a fit expects of it."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from platewise.io.tables.table import Table
from platewise.mixed.effects import Drawn, Effects
from platewise.mixed.fitted import Fitted
from platewise.mixed.formula import design
from platewise.mixed.postfit import population, prediction
from platewise.mixed.predictor import GroupChoice, Predictor, Rows
from platewise.mixed.signature import are_close
from platewise.montecarlo.streams import stream

_SIMULATIONS, _MIN_SIMULATIONS, _MAX_NUMBERS = 500, 50, 2e7
# The groups' effects are drawn for every draw up to the one that is chosen.
_CANDIDATE_DRAWS = 16


class Residuals(NamedTuple):
    """A value for each row of a table, which is missing where the row lacks a column.

    Attributes:
        quantile: The response's rank among simulated ones, with ties broken at random.
        simulated_mean: The mean under which they were simulated. The rank is independent of it,
            and not of `mean`, which a short group's own rows pull towards themselves.
    """

    observed: np.ndarray
    mean: np.ndarray
    quantile: np.ndarray
    simulated_mean: np.ndarray


def of(fitted: Fitted, table: Table, groups: GroupChoice, seed: int) -> Residuals:
    """Return ranks that are uniform under the model, whatever its family (Dunn and Smyth, 1996).

    A row that was fitted has drawn its group's effects towards itself, so its rank in the
    posterior predictive distribution would be too central. But one joint draw of the posterior
    has the same distribution with the data as the true values have. Such rows are therefore ranked
    given one draw, which makes their ranks independent too.
    """
    predictor, found = fitted.predictor, np.full((len(Residuals._fields), len(table)), np.nan)
    formula = predictor.formula
    labels = [name for name in formula.grouping_columns if name in table.source.names]
    also = [*formula.response.columns, *formula.weights, *labels]
    if (new := predictor.rows(table, groups, also)) is None:
        return Residuals(*found)
    rows, trials = new.table.rows, predictor.response(new.table).trials
    trials, observed = 1 if trials is None else trials, predictor.observed(new.table)
    how: dict[str, Any] = {"scale": "response", "observation": False, "progress": None}
    parts = predictor, table, fitted.effects, fitted.coefficients
    mean = prediction.predict(*parts, groups=groups, seed=seed, **how)[0]["mean"][rows]
    count = int(np.clip(_MAX_NUMBERS / len(table), _MIN_SIMULATIONS, _SIMULATIONS))
    count = min(count, predictor.num_draws)

    drawn, centre = np.empty((len(rows), count)), mean.copy()
    was_fitted = _were_fitted(fitted, new) if groups == "known" else np.zeros(len(rows), bool)
    if not was_fitted.all():
        others = new.table.where(~was_fitted)
        simulated = prediction.simulate(predictor, others, fitted.effects, groups, count, seed)
        drawn[~was_fitted] = simulated[others.rows]
    if was_fitted.any():
        (held, effects), own = _one_draw(fitted, count, seed), new.table.where(was_fitted)
        drawn[was_fitted] = prediction.simulate(held, own, lambda: effects, groups, count, seed)[
            own.rows
        ]
        samplers = prediction.joint_samplers(stream(seed, "joint effects"), new, lambda: effects, 1)
        drawing = held.draw(new, np.flatnonzero(was_fitted), samplers, 1)
        centre[was_fitted] = population.means(held, drawing)[:, 0]

    below, ties = (np.sum(test(drawn.T, observed), axis=0) for test in (np.less, np.equal))
    rank = below + (ties + 1) * stream(seed, "ties").random(len(rows))
    found[:, rows] = observed, mean * trials, rank / (count + 1), centre * trials
    return Residuals(*found)


def _one_draw(fitted: Fitted, count: int, seed: int) -> tuple[Predictor, list[Effects]]:
    """Repeat one joint draw of the parameters and the effects `count` times."""
    rng = stream(seed, "one draw")
    # A maximum's first draw is the maximum itself, and its others are wide enough for intervals.
    draw = int(rng.integers(min(_CANDIDATE_DRAWS, count))) if fitted.coefficients is None else 0
    chosen = (each.joint(rng, draw + 1).draws[..., draw:] for each in fitted.effects())
    effects: list[Effects] = [Drawn(np.broadcast_to(x, (*x.shape[:2], count))) for x in chosen]
    return fitted.predictor.held_at(draw), effects


def _were_fitted(fitted: Fitted, new: Rows) -> np.ndarray:
    """Flag the training rows, in any order. Without their table, only all of them are known."""
    predictor, none = fitted.predictor, np.zeros(len(new.table), bool)
    if fitted.is_prior or not predictor.groupings:
        return none
    outcome = predictor.response(new.table)
    counts = ~none if outcome.weights is None else outcome.weights > 0
    if fitted.table is None:
        if counts.sum() != fitted.summary.rows or any(x[counts].min() < 0 for x in new.groups):
            return none
        mean, own = outcome.total(outcome.values) / outcome.total(outcome.trials), fitted.signature
        return counts if own is None or are_close([mean], own.response[:1]) else none
    training = predictor.rows(design.usable_rows(predictor.formula, fitted.table)[0], "known")
    assert training is not None
    matches = _keys(predictor, new).isin(_keys(predictor, training)) & counts
    # A few new rows of counts or labels are bound to equal training rows by chance.
    return matches if matches.sum() in (counts.sum(), fitted.summary.rows) else none


def _keys(predictor: Predictor, new: Rows) -> pd.MultiIndex:
    """Know a row by a hash of its values, and by how many equal rows come before it."""
    values = np.column_stack([predictor.observed(new.table), new.stacked()])
    # A spline's last digits depend on the rows that are computed with it.
    mantissas, exponents = np.frexp(values)
    columns = np.column_stack([np.ldexp(mantissas.round(7), exponents), *new.groups])
    hashes = pd.util.hash_pandas_object(pd.DataFrame(columns), index=False)  # type: ignore[attr-defined]
    return pd.MultiIndex.from_arrays([hashes, hashes.groupby(hashes).cumcount()])
