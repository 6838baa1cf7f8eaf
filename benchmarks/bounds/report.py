"""The table and the figure."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import ticker

from benchmarks.harness import header, print_row

STYLES = {
    "elbo": {"label": "ELBO", "color": "black", "marker": "*", "markersize": 9, "zorder": 3},
    "local-iw": {"label": "LocalIW", "color": "#0072B2", "marker": "o"},
    "local-ais": {"label": "LocalAIS", "color": "#D55E00", "marker": "s"},
    "global-iw": {"label": "GlobalIW", "color": "#56B4E9", "marker": "o", "linestyle": "--"},
    "global-ais": {"label": "GlobalAIS", "color": "#E69F00", "marker": "s", "linestyle": "--"},
}
Results = list[dict[str, Any]]


def title(case: str) -> str:
    match case.split():
        case [size, groups, pattern]:
            return f"d = {size}, {int(groups):,} groups, {pattern}"
        case [_, most]:
            return f"MovieLens, {most} ratings"
    raise ValueError(case)


def curve(results: Results, case: str, method: str) -> tuple[np.ndarray, np.ndarray]:
    """Return K, and at each K every seed's gap to the evidence."""
    mine = sorted((each for each in results if each["case"] == case), key=lambda each: each["K"])
    [evidence] = mine[0]["values"]
    counts, values = (
        np.array([each[key] for each in mine if each["method"] == method])
        for key in ("K", "values")
    )
    return counts, evidence - values


def draw(results: Results, cases: list[str], path: Path) -> None:
    rows = -(-len(cases) // 4)
    figure, grid = plt.subplots(rows, 4, figsize=(13, 2.7 * rows), layout="constrained")
    for axes, case in zip(grid.flat, cases, strict=False):
        for method, style in STYLES.items():
            counts, gaps = curve(results, case, method)
            middle = np.median(gaps, axis=1)
            reach = middle - gaps.min(axis=1), gaps.max(axis=1) - middle
            axes.errorbar(counts, middle, reach, **{"markersize": 4} | style)
        # A run that diverged leaves the panel, and does not flatten the rest.
        axes.set(xscale="log", ylim=(0, 1.3 * curve(results, case, "elbo")[1].max()))
        axes.set_title(title(case), size=10)
        axes.set_xlabel("K")
        axes.xaxis.set_major_locator(ticker.FixedLocator(counts.tolist()))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    for axes in grid.flat[len(cases) :]:
        axes.remove()
    figure.supylabel("log evidence minus bound, nats")
    figure.legend(*grid.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(path, dpi=90)


def report(results: Results, cases: list[str], folder: Path) -> None:
    """Print each bound's gap at the largest K, as the median over seeds, and draw the figure."""
    print(header("Model", "Log evidence", *(style["label"] for style in STYLES.values())))
    for case in cases:
        [truth] = [each for each in results if (each["case"], each["K"]) == (case, 0)]
        gaps = [f"{np.median(curve(results, case, method)[1][-1]):.1f}" for method in STYLES]
        value = f"{truth['values'][0]:.2f} ± {truth['errors'][0]:.2f}"
        print_row(title(case), value, *gaps)
    draw(results, cases, folder / "bounds-by-k.png")
