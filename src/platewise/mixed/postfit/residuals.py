"""How far each response is from what a fit expects of it."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from platewise.io.tables.table import Table
from platewise.mixed.effects import Drawn, Effects
from platewise.mixed.fitted import Fitted
from platewise.mixed.formula import design
from platewise.mixed.postfit import population, prediction
from platewise.mixed.predictor import Design, GroupChoice, Predictor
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
    predictor, formula = fitted.predictor, fitted.predictor.formula
    found = Residuals(**{name: np.full(len(table), np.nan) for name in Residuals._fields})
    labels = [name for name in formula.grouping_columns if name in table.source.names]
    also = [*formula.response.columns, *formula.weights, *labels]
    if (new := predictor.rows(table, groups, also)) is None:
        return found
    rows, trials = new.table.rows, predictor.response(new.table).trials
    trials, observed = 1 if trials is None else trials, predictor.observed(new.table)
    mean = prediction.predict(fitted, table, groups=groups, seed=seed)[0]["mean"][rows]
    count = int(np.clip(_MAX_NUMBERS / len(table), _MIN_SIMULATIONS, _SIMULATIONS))
    count = min(count, predictor.num_draws)

    drawn, centre = np.empty((len(rows), count)), mean.copy()
    was_fitted = _were_fitted(fitted, new) if groups == "known" else np.zeros(len(rows), bool)
    if not was_fitted.all():
        others = new.table.where(~was_fitted)
        drawn[~was_fitted] = prediction.simulate(fitted, others, groups, count, seed)[others.rows]
    if was_fitted.any():
        held, seen = _one_draw(fitted, count, seed), new.table.where(was_fitted)
        drawn[was_fitted] = prediction.simulate(held, seen, groups, count, seed)[seen.rows]
        samplers = held.joint_samplers(stream(seed, "joint effects"), new, 1)
        linear = held.predictor.draw(new, np.flatnonzero(was_fitted), samplers, 1)
        centre[was_fitted] = population.means(held.predictor, linear)[:, 0]

    below, ties = (np.sum(test(drawn.T, observed), axis=0) for test in (np.less, np.equal))
    rank = below + (ties + 1) * stream(seed, "ties").random(len(rows))
    found.observed[rows], found.mean[rows] = observed, mean * trials
    found.quantile[rows], found.simulated_mean[rows] = rank / (count + 1), centre * trials
    return found


def _one_draw(fitted: Fitted, count: int, seed: int) -> Fitted:
    """Repeat one joint draw of the parameters and the effects `count` times."""
    rng = stream(seed, "one draw")
    # A maximum's first draw is the maximum itself, and its others are wide enough for intervals.
    draw = int(rng.integers(min(_CANDIDATE_DRAWS, count))) if fitted.coefficients is None else 0
    chosen = (each.joint(rng, draw + 1).draws[..., draw:] for each in fitted.effects())
    effects: list[Effects] = [Drawn(np.broadcast_to(x, (*x.shape[:2], count))) for x in chosen]
    return fitted._replace(predictor=fitted.predictor.held_at(draw), effects=lambda: effects)


def _were_fitted(fitted: Fitted, new: Design) -> np.ndarray:
    """Flag the training rows, in any order. Without their table, only all of them are known."""
    predictor, none = fitted.predictor, np.zeros(len(new.table), bool)
    if fitted.is_prior or not predictor.groupings:
        return none
    outcome = predictor.response(new.table)
    counts = ~none if outcome.weights is None else outcome.weights > 0
    if fitted.table is None:
        if counts.sum() != fitted.summary.rows or any(x[counts].min() < 0 for x in new.groups):
            return none
        mean = outcome.total(outcome.values) / outcome.total(outcome.trials)
        is_same = fitted.signature is None or are_close([mean], fitted.signature.response[:1])
        return counts if is_same else none
    training = predictor.rows(design.usable_rows(predictor.formula, fitted.table)[0], "known")
    assert training is not None
    matches = _keys(predictor, new).isin(_keys(predictor, training)) & counts
    # A few new rows of counts or labels are bound to equal training rows by chance.
    return matches if matches.sum() in (counts.sum(), fitted.summary.rows) else none


def _keys(predictor: Predictor, new: Design) -> pd.MultiIndex:
    """Know a row by a hash of its values, and by how many equal rows come before it."""
    values = np.column_stack([predictor.observed(new.table), new.stacked()])
    # A spline's last digits depend on the rows that are computed with it.
    mantissas, exponents = np.frexp(values)
    columns = np.column_stack([np.ldexp(mantissas.round(7), exponents), *new.groups])
    hashes = pd.util.hash_pandas_object(pd.DataFrame(columns), index=False)  # type: ignore[attr-defined]
    return pd.MultiIndex.from_arrays([hashes, hashes.groupby(hashes).cumcount()])
