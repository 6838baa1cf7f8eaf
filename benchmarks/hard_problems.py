"""Seeded mixed models that are hard to fit, each kind for a reason of its own."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

Draw = Callable[[np.random.Generator, np.ndarray], np.ndarray]

DRAWS: dict[str, Draw] = {
    "gaussian": lambda rng, eta: rng.normal(eta),
    "bernoulli": lambda rng, eta: rng.binomial(1, expit(eta)),
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta)),
    "negative_binomial": lambda rng, eta: rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, len(eta))),
    "gamma": lambda rng, eta: np.exp(eta) * rng.gamma(2, 0.5, len(eta)),
    "cauchy": lambda rng, eta: eta + rng.standard_cauchy(len(eta)),
    "t": lambda rng, eta: eta + rng.standard_t(2, len(eta)),
    "lognormal": lambda rng, eta: rng.lognormal(eta, 1.5),
    "bursts": lambda rng, eta: rng.poisson(rng.lognormal(eta, 1.5)),
    "zeros": lambda rng, eta: rng.poisson(np.exp(eta)) * (rng.random(len(eta)) < 0.4),
    "step": lambda _, eta: (eta > 0).astype(int),
}


class Recipe(NamedTuple):
    """How to simulate a table, and the family that is then fitted to it.

    Attributes:
        levels: Of each grouping factor. Their groups' sizes are uneven.
        sd: For each factor, the range from which the effects' true sd is drawn.
        fixed: The number of fixed columns, with the intercept.
        effects: How many of them the first factor also has.
        truth: The key in `DRAWS` of the real response, if it is not the family.
        tails: The degrees of freedom of the true effects.
        silent_level: Whether the last column marks a fifth of the rows, whose responses are all 0.
    """

    family: str
    rows: int
    levels: tuple[int, ...]
    sd: tuple[tuple[float, float], ...]
    intercept: tuple[float, float] = (-1, 1)
    fixed: int = 2
    effects: int = 1
    truth: str | None = None
    tails: float = 1e6
    silent_level: bool = False


NONE, USUAL, HUGE = (0, 0), (0.4, 1.2), (4, 12)
RECIPES: dict[str, list[Recipe]] = {
    "huge variance": [
        Recipe("bernoulli", 200, (40,), (HUGE,)),
        Recipe("bernoulli", 200, (20,), ((3, 6),), effects=2),
        Recipe("poisson", 200, (40,), ((2.5, 4),), (-3, 0)),
        Recipe("gaussian", 200, (40,), ((30, 3000),)),
    ],
    "zero variance": [
        Recipe("bernoulli", 200, (40,), (NONE,)),
        Recipe("poisson", 200, (20,), (NONE,), (0, 3), effects=2),
        Recipe("gaussian", 200, (20,), (NONE,), effects=2),
        Recipe("gamma", 200, (40,), (NONE,)),
    ],
    "rare events": [
        Recipe("bernoulli", 600, (60,), ((0.5, 2),), (-6.5, -4.5)),
        Recipe("bernoulli", 200, (20,), (USUAL,), (-5, -3.5), effects=2),
        Recipe("poisson", 200, (40,), ((0.5, 2),), (-5.5, -3.5)),
        Recipe("negative_binomial", 200, (40,), (USUAL,), (-4.5, -3)),
    ],
    "separation": [
        Recipe("bernoulli", 200, (40,), (NONE,), (-0.2, 0.2), truth="step"),
        Recipe("bernoulli", 200, (20,), (USUAL,), effects=2, truth="step"),
        Recipe("bernoulli", 200, (40,), (USUAL,), silent_level=True),
        Recipe("poisson", 200, (40,), (USUAL,), silent_level=True),
    ],
    "three groups": [
        Recipe("bernoulli", 60, (3,), ((0.2, 3),)),
        Recipe("poisson", 60, (3,), ((0.05, 1.5),), (0, 3), effects=2),
        Recipe("gaussian", 60, (3,), ((0.05, 5),)),
        Recipe("gaussian", 60, (3,), ((0.05, 5),), effects=2),
    ],
    "heavy tails": [
        Recipe("gaussian", 200, (40,), (USUAL,), truth="cauchy", tails=1.5),
        Recipe("student_t", 100, (40,), ((1, 5),), truth="cauchy"),
        Recipe("student_t", 100, (20,), (USUAL,), effects=2, truth="t", tails=2),
        Recipe("bernoulli", 200, (40,), (USUAL,), tails=1),
    ],
    "many effects, few rows": [
        Recipe("gaussian", 60, (20,), (USUAL,), fixed=4, effects=4),
        Recipe("bernoulli", 60, (20,), (USUAL,), fixed=3, effects=3),
        Recipe("poisson", 60, (15,), ((0.3, 0.7),), fixed=4, effects=4),
        Recipe("bernoulli", 60, (6,), (USUAL,), fixed=14),
        Recipe("gaussian", 60, (6,), (USUAL,), fixed=14),
    ],
    "wrong family": [
        Recipe("poisson", 200, (40,), (USUAL,), (0, 3), truth="bursts"),
        Recipe("poisson", 200, (20,), (USUAL,), (1, 3), effects=2, truth="zeros"),
        Recipe("negative_binomial", 200, (40,), (USUAL,), (0, 2), truth="poisson"),
        Recipe("zero_inflated_poisson", 100, (20,), (USUAL,), (-1, 2), truth="negative_binomial"),
        Recipe("gaussian", 200, (20,), (USUAL,), effects=2, truth="lognormal"),
    ],
    "two factors": [
        Recipe("bernoulli", 200, (30, 12), (USUAL, (3, 8))),
        Recipe("bernoulli", 200, (30, 12), (USUAL, USUAL), (-4.5, -3)),
        Recipe("poisson", 200, (30, 3), (NONE, USUAL)),
        Recipe("gaussian", 200, (30, 3), ((5, 100), NONE)),
        Recipe("student_t", 100, (30, 6), (USUAL, USUAL), truth="t"),
    ],
}


class Problem(NamedTuple):
    """A simulated table. `x` starts with the intercept, and `groups` has each factor's numbers."""

    recipe: Recipe
    y: np.ndarray
    x: np.ndarray
    groups: tuple[np.ndarray, ...]

    @property
    def formula(self) -> str:
        names = ["1", *(f"x{j}" for j in range(1, self.recipe.fixed))]
        first = " + ".join(names[: self.recipe.effects])
        return f"y ~ {' + '.join(names)} + ({first} | g)" + " + (1 | h)" * (len(self.groups) > 1)

    @property
    def table(self) -> pd.DataFrame:
        columns = {f"x{j}": column for j, column in enumerate(self.x.T) if j}
        return pd.DataFrame({"y": self.y} | columns | dict(zip("gh", self.groups, strict=False)))


def names(seeds: range) -> list[str]:
    """Name each problem by its kind, its recipe's number and its seed."""
    return [
        f"{kind}/{number}/{seed}"
        for kind, recipes in RECIPES.items()
        for number in range(len(recipes))
        for seed in seeds
    ]


def build(name: str) -> Problem:
    """Simulate a problem, again if need be until its response has two values."""
    kind, number, _ = name.split("/")
    recipe, rng = RECIPES[kind][int(number)], np.random.default_rng(zlib.crc32(name.encode()))
    while np.ptp((problem := _simulate(rng, recipe)).y) == 0:
        pass
    return problem


def _simulate(rng: np.random.Generator, recipe: Recipe) -> Problem:
    x = np.c_[np.ones(recipe.rows), rng.normal(size=(recipe.rows, recipe.fixed - 1))]
    if recipe.silent_level:
        x[:, -1] = np.arange(recipe.rows) % 5 == 0
    slopes = rng.choice([-0.7, 0.7], recipe.fixed - 1) / np.sqrt(recipe.fixed - 1)
    eta, groups = x @ np.r_[rng.uniform(*recipe.intercept), slopes], []
    for count, (low, high), size in zip(
        recipe.levels, recipe.sd, (recipe.effects, 1), strict=False
    ):
        others = rng.choice(count, recipe.rows - count, p=rng.dirichlet(np.full(count, 2)))
        groups.append(rng.permutation(np.r_[np.arange(count), others]))
        sd = low and np.exp(rng.uniform(np.log(low), np.log(high)))
        effects = sd * rng.standard_t(recipe.tails, (count, size))
        eta = eta + np.sum(x[:, :size] * effects[groups[-1]], axis=1)
    y = DRAWS[recipe.truth or recipe.family](rng, eta).astype(float)
    return Problem(recipe, y * (1 - x[:, -1]) if recipe.silent_level else y, x, tuple(groups))
