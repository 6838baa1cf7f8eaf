"""Seeded NumPyro models with awkward posteriors of z, and their answers by quadrature.

Each has z = mean + scale * noise, with mean ~ Normal(0, 2) and scale ~ HalfNormal(2).
"""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

from . import hard_marginals

KIND = "own densities"
_EDGES = 2 * np.sinh(np.linspace(-5, 5, 2002))


class Recipe(NamedTuple):
    """Each distribution is given twice: as NumPyro has it, and as SciPy has it."""

    groups: int
    scale: float
    effects: tuple[Callable, Callable]
    rows: tuple[Callable, Callable]

    def model(self, group: np.ndarray, y: np.ndarray) -> None:
        mean = numpyro.sample("mean", dist.Normal(0, 2))
        scale = numpyro.sample("scale", dist.HalfNormal(2))
        with numpyro.plate("groups", self.groups):
            z = numpyro.sample("z", self.effects[0](mean, scale))
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", self.rows[0](z[group]), obs=y)


_NORMAL, _CAUCHY = (dist.Normal, stats.norm), (dist.Cauchy, stats.cauchy)
RECIPES = [
    # Two rows that conflict give z two modes.
    Recipe(30, 1, _CAUCHY, (lambda z: dist.Cauchy(z, 0.5), lambda z: stats.cauchy(z, 0.5))),
    # A funnel, written centred.
    Recipe(8, 0.01, _NORMAL, (dist.Normal, stats.norm)),
    # The rows cannot tell z from -z, nor the mean from its negative.
    Recipe(20, 1, _NORMAL, (lambda z: dist.Normal(z**2, 0.5), lambda z: stats.norm(z**2, 0.5))),
    # A group of zeros puts no bound on a z whose prior has a heavy tail.
    Recipe(
        30,
        1,
        _CAUCHY,
        (lambda z: dist.Bernoulli(logits=z), lambda z: stats.bernoulli(special.expit(z))),
    ),
]


def build(name: str) -> tuple[Recipe, dict[str, np.ndarray]]:
    """Return a recipe, and the arguments of its model."""
    recipe, rng = RECIPES[int(name.split("/")[1])], np.random.default_rng(zlib.crc32(name.encode()))
    z = recipe.effects[1](rng.normal(), recipe.scale).rvs(recipe.groups, random_state=rng)
    group = np.repeat(np.arange(recipe.groups), [2, 4] * (recipe.groups // 2))
    return recipe, {"group": group, "y": recipe.rows[1](z[group]).rvs(random_state=rng) * 1.0}


def posterior(recipe: Recipe, data: dict[str, np.ndarray]) -> dict[str, Any]:
    """Sum over cells of z, on a grid of the mean and the log scale that closes in on the mass."""
    rows = recipe.rows[1]((_EDGES[1:] + _EDGES[:-1]) / 2)
    by_row = getattr(rows, "logpmf" if hasattr(rows, "pmf") else "logpdf")(data["y"][:, None])
    by_group = np.array([by_row[data["group"] == j].sum(axis=0) for j in range(recipe.groups)])
    likelihood = np.exp(by_group - by_group.max(axis=1, keepdims=True))
    edges, ranges = np.r_[-np.inf, _EDGES[1:-1], np.inf], [(-8, 8), (-8, 3)]
    for count in (41, 61, 81):
        mean, log_scale = np.meshgrid(*(np.linspace(*each, count) for each in ranges))
        points = np.stack([mean.ravel(), log_scale.ravel()])
        values = np.stack([points[0], np.exp(points[1])])
        masses = np.diff(recipe.effects[1](*values[:, :, None]).cdf(edges))
        log_density = np.log(masses @ likelihood.T + 1e-300).sum(axis=1)
        log_density += points[1] - np.sum(values**2, axis=0) / 8
        inside, cell = (
            points[:, log_density > log_density.max() - 12],
            np.ptp(points, axis=1) / count,
        )
        ranges = list(zip(inside.min(axis=1) - cell, inside.max(axis=1) + cell, strict=True))
    weights = special.softmax(log_density).reshape(count, count)
    axes = (mean[0], weights.sum(axis=0)), (np.exp(log_scale[:, 0]), weights.sum(axis=1))
    found = hard_marginals.Marginals.exact([hard_marginals.of_nodes(*each) for each in axes])
    return found.rounded() | {"passed": True}
