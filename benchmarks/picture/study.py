"""The README's picture: one posterior from platewise, from NUTS and from two approximations.

The Laplace estimate needs R with lme4.
"""

import argparse
import subprocess

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

import platewise as pw
from benchmarks import ROOT
from benchmarks.common import nuts

PICTURE = ROOT / "docs" / "posterior.png"
FORMULA, SD = "y ~ x + (1 | g)", "sd(Intercept|g)"
GROUPS, ROWS = 500, 3
GLMER = f"rows <- read.csv('stdin'); cat(lme4::glmer({FORMULA}, rows, binomial)@theta)"


def simulate() -> pd.DataFrame:
    rng, g = np.random.default_rng(0), np.repeat(np.arange(GROUPS), ROWS)
    x = rng.normal(size=len(g))
    eta = -1 + x + 2 * rng.normal(size=GROUPS)[g]
    return pd.DataFrame({"y": 1 * (rng.logistic(eta) > 0), "x": x, "g": g})


def by_nuts(table: pd.DataFrame) -> np.ndarray:
    x = np.c_[np.ones(len(table)), table["x"]]
    data = table["y"].to_numpy(), x, x[:, :1], table["g"].to_numpy()
    found = nuts.sample(*data, family="bernoulli", warmup=1000, draws=20_000, chains=1)
    return found["parameters"][..., 2].ravel()


def by_laplace(table: pd.DataFrame) -> float:
    command, text = ["Rscript", "-e", GLMER], table.to_csv(index=False)
    return float(subprocess.check_output(command, input=text, text=True))


def draw(
    reference: np.ndarray, default: pw.MixedFit, mean_field: pw.MixedFit, laplace: float
) -> Figure:
    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    axes.hist(reference, 50, density=True, color="0.8", label=f"NUTS, {len(reference):,} draws")
    fits = {"platewise": (default, "#0072B2"), "Mean-field VI": (mean_field, "#D55E00")}
    every = np.concatenate([reference, mean_field.draws()[SD], [laplace]])
    grid = np.linspace(every.min() - 0.05, every.max(), 400)
    for name, (fit, colour) in fits.items():
        density = stats.gaussian_kde(fit.draws()[SD])(grid)
        axes.plot(grid, density, color=colour, lw=2.5, label=f"{name} (verdict: {fit.verdict})")
    axes.axvline(laplace, color="black", ls="--", label="Laplace's estimate (lme4)")
    axes.set(xlabel="Standard deviation of the groups' effects", ylabel="Posterior density")
    axes.set(yticks=[], xlim=grid[[0, -1]], title=f"{GROUPS} groups of {ROWS} binary rows")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def main(parser: argparse.ArgumentParser) -> None:
    parser.parse_args()
    table = simulate()
    default = pw.fit(FORMULA, table, family="bernoulli")
    mean_field = pw.fit(FORMULA, table, family="bernoulli", method=pw.ELBO(covariance="diagonal"))
    laplace, reference = by_laplace(table), by_nuts(table)
    draw(reference, default, mean_field, laplace).savefig(PICTURE, dpi=110)
    print(f"NUTS: {reference.mean():.3f}, sd {reference.std():.3f}. Laplace: {laplace:.3f}")
    for name, fit in (("Default", default), ("Mean-field", mean_field)):
        print(f"{name}: {fit.draws()[SD].mean():.3f}, sd {fit.draws()[SD].std():.3f}")
