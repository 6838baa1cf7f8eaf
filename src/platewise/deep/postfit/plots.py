"""Pictures of a deep fit. Images are drawn as images, and tables as maps of standardised cells."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from platewise.deep.examples import Form
from platewise.deep.postfit.spectrum import USED, Spectrum
from platewise.errors import ModelError
from platewise.report.text import plot_text

_MISSING = 0.85, 0.45, 0.2
_IMAGES, _ROWS, _NAMED_COLUMNS = 8, 30, 40

type Panels = list[tuple[str, np.ndarray]]
"""Stacks of examples, each with its label."""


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


def training(checks: dict[str, Any] | None) -> Figure:
    if checks is None:
        raise ModelError("No examples were held out, so there is no training curve.")
    figure, axes = _one_axes(xlabel="epoch", ylabel="held-out log-likelihood")
    axes.plot(*np.transpose(checks["history"]), "o-")
    axes.axvline(checks["epoch"], color="grey", linestyle=":", label="kept")
    axes.legend()
    return figure


def embedding(points: np.ndarray) -> Figure:
    several = points.shape[1] > 1
    figure, axes = _one_axes(xlabel="component 1", ylabel="component 2" if several else "examples")
    if several:
        axes.scatter(*points[:, :2].T, s=6, alpha=0.6, linewidths=0)
    else:
        axes.hist(points[:, 0], bins="auto")
    return figure


def _image_shape(form: Form) -> tuple[int, ...] | None:
    """Return the shape to draw an example in. A long unnamed vector may be a flattened square."""
    shape = tuple(size for size in form.shape if size > 1)
    if len(shape) == 2 or (len(shape) == 3 and shape[2] == 3):
        return shape
    side = math.isqrt(math.prod(shape))
    return (side, side) if shape == (side**2,) and side >= 8 and form.names is None else None


def num_shown(form: Form) -> int:
    return _IMAGES if _image_shape(form) else _ROWS


def sample(form: Form, drawn: np.ndarray) -> Figure:
    rows = np.array_split(drawn, -(-len(drawn) // _IMAGES) if _image_shape(form) else 1)
    return side_by_side(form, [("", row) for row in rows])


def side_by_side(form: Form, panels: Panels) -> Figure:
    shape = _image_shape(form)
    return _maps(form.names, panels) if shape is None else _images(panels, shape)


def _images(panels: Panels, shape: tuple[int, ...]) -> Figure:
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


def _maps(names: list[str] | None, panels: Panels) -> Figure:
    tables = [values.reshape(len(values), -1) for _, values in panels]
    every = np.concatenate(tables)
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
