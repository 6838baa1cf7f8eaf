"""Pictures of a mixed model's fit."""

import re
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from platewise.errors import ModelError, require_choice
from platewise.inference.verdict import LIMITS
from platewise.io.pieces import Pieces
from platewise.io.tables import dates
from platewise.mixed.families import outcomes
from platewise.mixed.fitted import Fitted
from platewise.mixed.formula import design
from platewise.mixed.formula.groupings import groups_in
from platewise.mixed.postfit import groups, prediction, residuals
from platewise.mixed.postfit.averages import Averages, By
from platewise.montecarlo.quantiles import ndtri
from platewise.report.summary import INTERVAL
from platewise.report.text import plot_text

_KINDS = "coefficients", "groups", "check", "residuals", "effect", "convergence"
_MAX_NAMED, _MAX_DRAWN, _MAX_AVERAGED = 40, 2000, 500
_BARS, _SIMULATIONS, _GRID = 30, 200, 25
_CHECKS = {
    "probe_residual": "Departure from a Gaussian",
    "interval_error": "Monte Carlo error of an interval's width",
    "pareto_k": "Pareto k",
    "failed_share": "Draws that could not be computed",
    "r_hat": "R-hat - 1",
    "divergent": "Divergent trajectories",
    "series_move": "Move by the series, in sd",
    "effective_draws": "Effective draws",
    "worst_group_effective_size": "Worst group's effective particles",
}
_FLOORS = "effective_draws", "worst_group_effective_size"


def draw(fitted: Fitted, kind: str, data: Any, predictor: str | None, by: By | None) -> Figure:
    require_choice("plot", kind, _KINDS)
    if (predictor, by) != (None, None) and kind != "effect":
        raise ModelError("Only the effect plot takes a predictor, or `by`.")
    if kind == "coefficients":
        frame = fitted.summary.to_frame()
        figure, [axes] = _panels(1, 6.5, min(1.2 + 0.28 * len(frame), 30))
        _intervals(axes, list(frame.index), frame[["estimate", "lower", "upper"]].to_numpy())
    elif kind == "groups":
        figure = _groups(fitted)
    elif kind == "check":
        figure = _check(fitted, data)
    elif kind == "residuals":
        figure = _residuals(fitted, data)
    elif kind == "effect":
        figure = _effect(fitted, data, predictor, by)
    else:
        figure = _convergence(fitted)
    if fitted.summary.verdict != "ok":
        figure.suptitle(f"The verdict is {fitted.summary.verdict}", color="C3")
    return figure


def _panels(count: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    columns = min(count, 3)
    rows = -(-count // columns)
    figure = Figure((width * columns, height * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _intervals(
    axes: Axes, labels: list[str] | None, values: np.ndarray, *, zero: bool = True
) -> None:
    places, (estimate, lower, upper) = -np.arange(len(values)), values.T
    if zero:
        axes.axvline(0, color="0.7", linewidth=0.8)
    axes.hlines(places, lower, upper, linewidth=1.5 if labels else 0.5, alpha=0.6)
    axes.plot(estimate, places, "o", markersize=4 if labels else 1, color="midnightblue")
    axes.set_yticks(places if labels else [], [plot_text(each) for each in labels or []])
    axes.set(ylim=(0.3 - len(values), 0.7), xlabel="estimate and 95% interval")


def _groups(fitted: Fitted) -> Figure:
    counts, found = fitted.summary.groups, []
    for factor in counts or [None]:
        frame = groups.group_effects(fitted, factor).sort_values("estimate", ascending=False)
        found += [(factor, *each) for each in frame.groupby("effect", sort=True)]
    named = max((count for count in counts.values() if count <= _MAX_NAMED), default=0)
    figure, panels = _panels(len(found), 4, max(1.2 + 0.17 * named, 3.5))
    for axes, (factor, effect, frame) in zip(panels, found, strict=True):
        count, columns = len(frame), frame.columns[: frame.columns.get_loc("effect")]
        frame = frame.iloc[np.unique(np.linspace(0, count - 1, _MAX_DRAWN).round().astype(int))]
        labels = list(map(":".join, frame[columns].to_numpy())) if count <= _MAX_NAMED else None
        _intervals(axes, labels, frame[["estimate", "lower", "upper"]].to_numpy())
        ylabel = "" if labels else f"{count:,} groups"
        axes.set(title=plot_text(f"{effect} | {factor}"), ylabel=ylabel)
    return figure


def _check(fitted: Fitted, data: Any) -> Figure:
    """Set the response's histogram, and the spread of the groups' means, beside simulated ones."""
    predictor, family = fitted.predictor, fitted.predictor.family
    table = design.training_rows(predictor.formula, Pieces.of(fitted.read(data))).batches.first
    observed = predictor.observed(table)
    count = min(_SIMULATIONS, predictor.num_draws, max(int(2e7 / len(table)), 20))
    drawn = prediction.simulate(fitted, table, "known", count, 0)[table.rows]
    figure, panels = _panels(1 + bool(predictor.groupings), 5, 3.6)
    name = plot_text(predictor.formula.response.text)

    binned = np.column_stack([observed, drawn])
    if family.levels:
        # Each level has a bar, however unevenly the values are spaced.
        order = np.argsort(values := outcomes.scores(family.levels))
        binned = order[np.searchsorted(values, binned, sorter=order)] + 1
    ends = np.quantile(binned[:, 1:], [0.005, 0.995], method="nearest")
    low, high = np.quantile(binned[:, 0], [0.002, 0.998], method="nearest")
    low, high = min(low, ends[0]), max(high, ends[1])
    edges = np.linspace(low, high, _BARS + 1)
    if family.is_discrete:
        width = max((high - low + 1) // _BARS, 1)
        edges = np.arange(low, high + width + 1, width) - 0.5
        panels[0].locator_params("x", integer=True)
    counts = [np.histogram(np.clip(each, low, high), edges)[0] for each in binned.T]
    middles, (lower, median, upper) = (edges[1:] + edges[:-1]) / 2, _spread(np.array(counts[1:]).T)
    panels[0].bar(middles, counts[0], 0.9 * np.diff(edges), color="0.8", label="observed")
    errors = median - lower, upper - median
    panels[0].errorbar(middles, median, errors, fmt="o", markersize=3, label="simulated, 95%")
    panels[0].set(xlabel=name, ylabel="rows")
    if family.levels:
        panels[0].set_xticks(range(1, len(family.levels) + 1), list(map(plot_text, family.levels)))
    panels[0].legend(frameon=False)

    if predictor.groupings:
        grouping = max(predictor.groupings, key=len)
        group = groups_in(grouping.columns, table)[1]
        means = [np.sort(np.bincount(group, x) / np.bincount(group)) for x in (observed, *drawn.T)]
        ranks, (lower, _, upper) = np.arange(len(means[0])) + 1, _spread(np.array(means[1:]).T)
        panels[1].fill_between(ranks, lower, upper, alpha=0.3, label="simulated, 95%")
        panels[1].plot(ranks, means[0], color="0.2", label="observed")
        panels[1].set(xlabel=plot_text(f"{grouping.name}, in order"), ylabel=f"mean of {name}")
        panels[1].locator_params("x", integer=True)
        panels[1].legend(frameon=False)
    return figure


def _spread(draws: np.ndarray) -> np.ndarray:
    return np.quantile(draws, [INTERVAL[0], 0.5, INTERVAL[1]], axis=1)


def _residuals(fitted: Fitted, data: Any) -> Figure:
    """Put the quantiles on a normal scale, where a trend, a fan or a heavy tail stands out."""
    figure, (trend, tails) = _panels(2, 5, 3.6)
    found = residuals.of(fitted, fitted.read(data), "known", 0)
    kept = ~np.isnan(found.quantile)
    scores, stride = ndtri(found.quantile[kept]), -(-kept.sum() // _MAX_DRAWN) or 1
    normal = ndtri((np.arange(len(scores)) + 0.5) / max(len(scores), 1))
    trend.axhline(0, color="0.7", linewidth=0.8)
    trend.plot(found.simulated_mean[kept][::stride], scores[::stride], ".", markersize=3, alpha=0.6)
    trend.set(xlabel="expected response", ylabel="quantile residual")
    tails.axline((0, 0), slope=1, color="0.7", linewidth=0.8)
    tails.plot(normal, np.sort(scores))
    tails.set(xlabel="normal quantile", ylabel="quantile residual")
    return figure


def _effect(fitted: Fitted, data: Any, name: str | None, by: By | None) -> Figure:
    """Set one predictor to each of its values in every row, and average the expected response."""
    predictor, table = fitted.predictor, fitted.read(data)
    if not (name := name or next(iter(predictor.formula.predictors), None)):
        raise ModelError("The formula has no predictor whose effect could be drawn.")
    table = design.complete_rows(table, predictor.formula.predictors)[0]
    some = table.where(np.random.default_rng(0).permutation(len(table)) < _MAX_AVERAGED)
    over = Averages(fitted, some, groups="new", scale="response", seed=0)
    held, parts = over.split(by, table)
    levels, (figure, [axes]) = over.levels(name), _panels(1, 6, 3.8)
    grid = levels or np.linspace(table.numbers(name).min(), table.numbers(name).max(), _GRID)
    found = [part.describe(part.at({name: value})) for part in parts.values() for value in grid]
    (mean, _, lower, upper), whose = np.transpose(found), "population " * bool(predictor.groupings)
    label = plot_text(f"{whose}mean of {predictor.formula.response.text}, with a 95% interval")
    if levels:
        names = [f"{x}" + f", {held} {at}" * bool(held) for at in parts for x in levels]
        _intervals(axes, names, np.column_stack([mean, lower, upper]), zero=False)
        axes.set(xlabel=label, ylabel=plot_text(name))
        return figure
    lines = []
    for middle, low, high in np.reshape([mean, lower, upper], (3, -1, _GRID)).swapaxes(0, 1):
        axes.fill_between(grid, low, high, alpha=0.3 / len(parts) ** 0.5)
        lines += axes.plot(grid, middle)
    axes.set(xlabel=plot_text(name), ylabel=label)
    cell = str(table.source.columns[name][table.rows[0]].as_py())
    if (written := re.match(dates.WRITTEN, cell)) and written["date"]:
        # Matplotlib too counts days from 1970.
        axes.xaxis_date()
        axes.tick_params("x", labelrotation=30)
    if held:
        names = [plot_text(str(at)) for at in parts]
        axes.legend(lines, names, title=plot_text(held), frameon=False)
    return figure


def _convergence(fitted: Fitted) -> Figure:
    """The draws are independent and have no trace, so this shows the checks and their shape."""
    figure, (checks, shapes) = _panels(2, 5.5, 3.8)
    labels, shares = [], []
    for key, label in _CHECKS.items():
        if (value := fitted.summary.diagnostics.get(key)) is not None:
            value, limit = value - (key == "r_hat"), LIMITS[key]
            labels.append(f"{label}: {value:.4g}")
            shares.append(limit / max(value, 1e-9) if key in _FLOORS else max(value, 0) / limit)
    colours = ["C0" if share <= 1 else "C3" for share in shares]
    checks.barh(labels, np.minimum(shares, 2), 0.5, color=colours)
    checks.axvline(1, color="C3", linestyle="--")
    checks.set(xlim=(0, 2), xlabel="share of the limit", title="Checks")
    checks.invert_yaxis()

    levels = np.linspace(0.005, 0.995, 100)
    normal = ndtri(levels)
    standard = (fitted.draws - fitted.draws.mean(axis=0)) / (fitted.draws.std(axis=0) + 1e-300)
    quantiles = np.quantile(standard, levels, axis=0)
    gaps = np.abs(quantiles - normal[:, None]).max(axis=0) * (np.ptp(fitted.draws, axis=0) > 0)
    shapes.plot(normal, quantiles, color="0.75", linewidth=0.8)
    names, furthest = list(fitted.summary.parameters), np.argsort(-gaps)[:4]
    lines = shapes.plot(normal, quantiles[:, furthest])
    shapes.legend(lines, [plot_text(names[j]) for j in furthest], frameon=False, fontsize="small")
    shapes.set(xlabel="normal quantile", ylabel="standardised draw", title="Shape of the draws")
    return figure
