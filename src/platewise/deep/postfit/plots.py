"""Pictures of a deep fit. Images are drawn as images, and tables as maps of standardised cells."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from platewise.deep import examples
from platewise.deep.postfit.spectrum import USED, Spectrum
from platewise.errors import DataError, ModelError, require_choice
from platewise.report.text import plot_text
lazy from platewise.deep.result import DeepFit

_KINDS = "spectrum", "training", "sample", "embed", "reconstruct", "impute"
_MISSING = 0.85, 0.45, 0.2
_IMAGES, _ROWS, _NAMED_COLUMNS = 8, 30, 40


def draw(fit: DeepFit, kind: str, x: Any, options: dict[str, Any]) -> Figure:
    require_choice("plot", kind, _KINDS)
    if kind == "spectrum":
        return spectra({"": fit.spectrum()})
    if kind == "training":
        return _training(fit)
    if kind == "sample":
        drawn = fit.sample(options.pop("num_examples", 64), **options)
        rows = np.array_split(drawn, -(-len(drawn) // _IMAGES) if _image_shape(fit) else 1)
        return _panels(fit, [("", row) for row in rows])
    if x is None:
        raise DataError(f"The {kind} plot needs some examples.")
    if kind == "embed":
        return _embedding(fit.embed(x, **options))

    scaling, size = fit.fitted.scaling, fit.fitted.spec.latent
    forms = scaling.form, scaling.covariate_form
    cells, covariates = examples.matched(x, options.get("covariates"), *forms)
    # Examples with gaps come first where they are the point.
    complete = ~np.isnan(cells.values).any(axis=1) & (kind == "impute")
    shown = np.argsort(complete, kind="stable")[: _IMAGES if _image_shape(fit) else _ROWS]
    x = cells.values[shown]
    options = options | {"covariates": covariates.values[shown] if covariates.shape[0] else None}
    panels = [("data", scaling.restore(fit.fitted.prepared(x, options["covariates"])[1].x))]
    if kind == "impute":
        draws = options.pop("draws", None) or 3
        panels.append(("mean", fit.impute(x, **options)))
        return _panels(fit, panels + [("draw", each) for each in fit.impute(x, draws, **options)])
    counts = options.pop("components", None)
    counts = np.unique(np.geomspace(1, size, 7).round().astype(int)) if counts is None else counts
    counts = np.atleast_1d(counts).tolist()
    stack = fit.reconstruct(x, counts, **options)
    return _panels(
        fit, panels + [(f"K = {k}", each) for k, each in zip(counts, stack, strict=True)]
    )


def spectra(named: Mapping[str, Spectrum]) -> Figure:
    """Draw some spectra side by side, on one scale."""
    figure = Figure((4.5 * len(named), 3.2), layout="constrained")
    grid = figure.subplots(1, len(named), sharey=True, squeeze=False)[0]
    for axes, (name, spectrum) in zip(grid, named.items(), strict=True):
        values = spectrum.singular_values
        axes.plot(np.arange(1, len(values) + 1), values, ".-")
        if values[0] > 0:
            axes.set_yscale("log", nonpositive="mask")
            axes.axhline(USED * values[0], color="grey", linestyle=":")
        title = f"{spectrum.used} of {len(values)} directions used"
        axes.set(xlabel="direction", title=f"{plot_text(name)}\n{title}" if name else title)
        axes.xaxis.get_major_locator().set_params(integer=True)
    grid[0].set_ylabel("singular value")
    return figure


def _one_axes(**labels: str) -> tuple[Figure, Axes]:
    figure = Figure((5, 4), layout="constrained")
    return figure, figure.add_subplot(**labels)


def _training(fit: DeepFit) -> Figure:
    if (checks := fit.summary().held_out) is None:
        raise ModelError("No examples were held out, so there is no training curve.")
    figure, axes = _one_axes(xlabel="epoch", ylabel="held-out log-likelihood")
    axes.plot(*np.transpose(checks["history"]), "o-")
    axes.axvline(checks["epoch"], color="grey", linestyle=":", label="kept")
    axes.legend()
    return figure


def _embedding(points: np.ndarray) -> Figure:
    several = points.shape[1] > 1
    figure, axes = _one_axes(xlabel="component 1", ylabel="component 2" if several else "examples")
    if several:
        axes.scatter(*points[:, :2].T, s=6, alpha=0.6, linewidths=0)
    else:
        axes.hist(points[:, 0], bins="auto")
    return figure


def _image_shape(fit: DeepFit) -> tuple[int, ...] | None:
    """Return the shape to draw an example in. A long unnamed vector may be a flattened square."""
    form = fit.fitted.scaling.form
    shape = tuple(size for size in form.shape if size > 1)
    if len(shape) == 2 or (len(shape) == 3 and shape[2] == 3):
        return shape
    side = math.isqrt(math.prod(shape))
    return (side, side) if shape == (side**2,) and side >= 8 and form.names is None else None


def _panels(fit: DeepFit, panels: list[tuple[str, np.ndarray]]) -> Figure:
    shape = _image_shape(fit)
    return _maps(fit, panels) if shape is None else _images(panels, shape)


def _images(panels: list[tuple[str, np.ndarray]], shape: tuple[int, ...]) -> Figure:
    columns = max(len(images) for _, images in panels)
    reference = panels[0][1] if np.isfinite(panels[0][1]).any() else panels[-1][1]
    low, high = np.nanmin(reference), np.nanmax(reference)
    figure = Figure((0.8 * columns + 0.8, 0.8 * len(panels)), layout="compressed")
    grid = figure.subplots(len(panels), columns, squeeze=False)
    for row, (label, images) in zip(grid, panels, strict=True):
        for axes in row:
            axes.set(xticks=[], yticks=[], frame_on=False)
        row[0].set_ylabel(label, rotation=0, ha="right", va="center")
        for axes, image in zip(row, images, strict=False):
            light = np.clip((image.reshape(*shape[:2], -1) - low) / (high - low or 1), 0, 1)
            axes.imshow(np.where(np.isnan(light).any(axis=2, keepdims=True), _MISSING, light))
    return figure


def _maps(fit: DeepFit, panels: list[tuple[str, np.ndarray]]) -> Figure:
    tables = [values.reshape(len(values), -1) for _, values in panels]
    every, names = np.concatenate(tables), fit.columns
    centre, unit = np.nanmean(every, axis=0), np.nanstd(every, axis=0)
    width = min(max(0.2 * every.shape[1], 1.8), 8)
    figure = Figure((width * len(panels) + 1.5, 5), layout="constrained")
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    colours = colormaps["PRGn"].with_extremes(bad=_MISSING)
    for axes, (label, _), table in zip(grid, panels, tables, strict=True):
        cells = (table - centre) / np.where(unit > 0, unit, 1)
        axes.imshow(cells, colours, vmin=-3, vmax=3, aspect="auto", interpolation="nearest")
        axes.set_title(label)
        if names is not None and len(names) <= _NAMED_COLUMNS:
            labels = [plot_text(name[:20]) for name in names]
            axes.set_xticks(range(len(names)), labels, rotation=90, size=8)
    grid[0].set_ylabel("example")
    figure.colorbar(grid[0].images[0], ax=grid, label="sd from the column's mean")
    return figure
