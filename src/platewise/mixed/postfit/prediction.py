"""Each row's prediction, and simulated responses."""

import numpy as np

from platewise.errors import DataError, require_choice
from platewise.io.tables.table import Table
from platewise.mixed.families.links import LINKS, OF_PROBABILITY
from platewise.mixed.families.outcomes import chances_up_to
from platewise.mixed.fitted import Fitted
from platewise.mixed.formula.groupings import groups_in
from platewise.mixed.postfit import population
from platewise.mixed.predictor import GroupChoice, LinearDraws, Predictor
from platewise.montecarlo.streams import stream
from platewise.report.summary import INTERVAL
from platewise.runtime.progress import Progress
from platewise.runtime.settings import one_blas_thread, usual_arithmetic
from platewise.runtime.threads import in_parallel


@one_blas_thread()
@usual_arithmetic()
def predict(
    fitted: Fitted,
    table: Table,
    *,
    groups: GroupChoice,
    seed: int,
    scale: str = "response",
    observation: bool = False,
    progress: Progress | None = None,
) -> tuple[dict[str, np.ndarray], int]:
    """Return each row's mean and limits, and how many rows are in unseen groups."""
    predictor, maximum = fitted.predictor, fitted.coefficients
    require_choice("scale", scale, ["response"] if observation else ["response", "link"])
    family, count = predictor.family, predictor.num_draws
    levels = family.levels if scale == "response" else ()
    names = ["mean", "lower", "upper", *(f"P({level})" for level in levels)]
    result = np.full((len(names), len(table)), np.nan)
    new = predictor.rows(table, groups, _trial_columns(predictor, table) if observation else ())
    if new is None:
        return dict(zip(names, result, strict=True)), 0
    # Each row is summarised alone, so all groups can share one set of draws.
    noise, samplers = predictor.noise(seed), []
    if any(each.max() >= 0 for each in new.groups):
        pairs = zip(fitted.effects(), predictor.spans, strict=True)
        samplers = [effects.sampler(noise[:, span]) for effects, span in pairs]
    fresh = np.einsum("sef,sf->es", predictor.loadings[:count], noise)
    trials = family.draw_arguments(predictor.formula, new.table) if observation else []
    is_linear = scale == "link" or predictor.is_linear

    def chances(eta: np.ndarray, *extras: np.ndarray) -> np.ndarray:
        return np.diff(chances_up_to(family.link, eta, *extras), axis=0, prepend=0, append=1)

    def estimates(linear: LinearDraws, eta: np.ndarray, values: np.ndarray) -> np.ndarray:
        """`eta` and the `values` of the mean response have draws of the unseen effects."""
        if is_linear:
            return linear.eta.mean(axis=1)[None]
        if levels:
            return np.vstack([values.mean(axis=1), chances(eta, *linear.extras).mean(axis=2)])
        # A bounded mean is averaged well enough by the draws themselves, and far sooner.
        if linear.unseen is None or family.link in OF_PROBABILITY:
            return values.mean(axis=1)[None]
        return population.estimate(predictor, linear, population.means(predictor, linear))[None]

    def plug_in(linear: LinearDraws) -> np.ndarray:
        mean = linear.eta[:, 0] if is_linear else population.at_maximum(predictor, linear)
        each = population.at_maximum(predictor, linear, chances) if levels else []
        return np.array([mean, *each])

    @np.errstate(all="ignore")
    def summarise(rows: np.ndarray) -> np.ndarray:
        linear = predictor.draw(new, rows, samplers, count)
        eta, extras, unseen = linear
        eta = eta if unseen is None else eta + unseen @ fresh
        values = eta if scale == "link" else family.expected(eta, *extras)
        means = estimates(linear, eta, values)
        # The values may be eta itself, whose order is still needed.
        limits = interval(values.copy())
        if maximum is not None and (has_no_group := new.has_no_group(rows)).any():
            means = np.where(has_no_group, plug_in(linear), means)
            is_exact = has_no_group & ~new.z[rows].any(axis=1)
            if is_linear or family.mean is None:
                inverse = LINKS["identity" if is_linear else family.link].inverse
                columns = np.asarray(new.columns[0])[rows[is_exact]]
                described = maximum.describe(columns[:, :-1], columns[:, -1])
                limits[is_exact] = inverse(np.reshape(described, (-1, 4))[:, 2:])
        if scale == "response" and family.link == "log":
            # Beyond its own limit, a mean is a matter of groups far rarer than any that was seen.
            means = np.minimum(means, limits[:, 1])
        if observation:
            given = zip(*np.broadcast_arrays(eta, *extras, *(x[rows] for x in trials)), strict=True)
            # A generator for each row makes its limits the same in any table.
            drawn = [_draw(predictor, stream(seed, "observations"), *x) for x in given]
            limits = interval(np.array(drawn))
            means[0] *= trials[0][rows, 0] if trials else 1
        return np.array([means[0], *limits.T, *means[1:]])

    batches = list(new.batches(count))
    for index, values in enumerate(in_parallel(summarise, batches)):
        result[:, new.table.rows[batches[index]]] = values
        if progress is not None:
            progress("Predicting", index + 1, len(batches))
    unseen = np.any([each < 0 for each in new.groups], axis=0).sum() if groups == "known" else 0
    return dict(zip(names, result, strict=True)), int(unseen)


def simulate(
    fitted: Fitted, table: Table, groups: GroupChoice, count: int, seed: int
) -> np.ndarray:
    """Draw whole data sets, as (row, draw). The rows of one unseen group share its effects."""
    predictor, rng = fitted.predictor, stream(seed, "simulations")
    result = np.full((table.source.num_rows, count), np.nan)
    labelled = [x.columns for x in predictor.groupings if set(x.columns) <= set(table.source.names)]
    labels = [name for columns in labelled for name in columns] * (groups != "zero")
    new = predictor.rows(table, groups, _trial_columns(predictor, table) + labels)
    if new is None:
        return result
    samplers = fitted.joint_samplers(rng, new, count)
    fresh, trials = [], predictor.family.draw_arguments(predictor.formula, new.table)
    for grouping, span, found in zip(predictor.groupings, predictor.spans, new.groups, strict=True):
        # Without its column, every row is a group of its own.
        group = np.arange(len(found))
        if labels and grouping.columns in labelled:
            group = groups_in(grouping.columns, new.table)[1]
        distinct, group = np.unique(np.where(found < 0, group, -1), return_inverse=True)
        standard = rng.standard_normal((len(distinct), span.stop - span.start, count))
        effects = np.einsum("sef,gfs->ges", predictor.loadings[:count, span, span], standard)
        fresh.append((span, group, effects))
    for rows in new.batches(count):
        eta, extras, unseen = predictor.draw(new, rows, samplers, count)
        for span, group, effects in fresh:
            if unseen is not None:
                eta += np.einsum("re,res->rs", unseen[:, span], effects[group[rows]])
        given = np.broadcast_arrays(eta, *extras, *(each[rows] for each in trials))
        result[new.table.rows[rows]] = _draw(predictor, rng, *given)
    return result


def interval(draws: np.ndarray) -> np.ndarray:
    """Return each row's limits. Selecting in place is far faster than `np.quantile`."""
    rank = max(round(INTERVAL[0] * draws.shape[1] - 0.5), 0)
    draws.partition(rank, axis=1)
    draws[:, rank + 1 :].partition(-1 - rank, axis=1)
    return draws[:, [rank, -1 - rank]]


@np.errstate(over="ignore")
def _draw(predictor: Predictor, rng: np.random.Generator, *given: np.ndarray) -> np.ndarray:
    return predictor.scored(np.asarray(predictor.family.draw(rng, *given), float))


def _trial_columns(predictor: Predictor, table: Table) -> list[str]:
    needed = predictor.family.response_type.columns_to_draw(predictor.formula)
    if absent := [name for name in needed if name not in table.source.names]:
        what = "precision" if predictor.formula.precisions else "number of trials"
        raise DataError(f"A new response needs its {what}, and so the column {absent[0]!r}.")
    return needed
