"""Seeded mixed models that are hard to fit, each kind for a reason of its own."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

Draw = Callable[[np.random.Generator, np.ndarray], np.ndarray]

TRIALS = 6
_CHANCES = {"logit": expit, "probit": ndtr, "cloglog": lambda eta: -np.expm1(-np.exp(eta))}


def _with_zeros(draw: Draw, least: int = 0) -> Draw:
    """Three rows in ten are zero, and the others are counts from `least`."""
    return lambda rng, eta: np.maximum(draw(rng, eta), least) * (rng.random(len(eta)) > 0.3)


def _negative_binomial(rng: np.random.Generator, eta: np.ndarray) -> np.ndarray:
    return rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, len(eta)))


DRAWS: dict[str, Draw] = {
    "gaussian": lambda rng, eta: rng.normal(eta),
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta)),
    "negative_binomial": _negative_binomial,
    "gamma": lambda rng, eta: np.exp(eta) * rng.gamma(2, 0.5, len(eta)),
    "cauchy": lambda rng, eta: eta + rng.standard_cauchy(len(eta)),
    "t": lambda rng, eta: eta + rng.standard_t(2, len(eta)),
    "lognormal": lambda rng, eta: rng.lognormal(eta, 1.5),
    "bursts": lambda rng, eta: rng.poisson(rng.lognormal(eta, 1.5)),
    "zeros": lambda rng, eta: rng.poisson(np.exp(eta)) * (rng.random(len(eta)) < 0.4),
    "step": lambda _, eta: (eta > 0).astype(int),
    "zero_inflated_negative_binomial": _with_zeros(_negative_binomial),
    "hurdle_poisson": _with_zeros(lambda rng, eta: rng.poisson(np.exp(eta)), least=1),
    "hurdle_negative_binomial": _with_zeros(_negative_binomial, least=1),
}
# These take the inverse of the link as well.
_LINKED_DRAWS = {
    "bernoulli": lambda rng, eta, chance: rng.binomial(1, chance(eta)),
    "binomial": lambda rng, eta, chance: rng.binomial(TRIALS, chance(eta)),
    "beta": lambda rng, eta, chance: rng.beta(8 * chance(eta), 8 - 8 * chance(eta)),
    "ordinal": lambda rng, eta, chance: np.sum(
        rng.random(len(eta)) > chance(np.c_[[-1, 0.2, 1.5]] - eta), axis=0
    ),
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
        link: That of a family of probabilities, if it is not the logit.
        between: How many of the last columns are constant in each group. The very last is a
            treatment, given to every other group.
        even: Whether the groups have equal sizes after all.
        nested: Whether the second factor's groups are unions of the first's. It is then they
            that the `between` columns describe.
        also_fixed: Whether the first factor is among the fixed terms as well.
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
    link: str | None = None
    between: int = 0
    even: bool = False
    nested: bool = False
    also_fixed: bool = False


NONE, USUAL, HUGE = (0, 0), (0.4, 1.2), (4, 12)
SMALL = (0.3, 0.3)
FEW_GROUPS, EVERY_FAMILY, UNIDENTIFIED = "few groups", "every family", "unidentified"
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
    FEW_GROUPS: [
        Recipe("gaussian", 180, (6,), (SMALL,), fixed=14, between=1, even=True),
        Recipe("gaussian", 120, (4,), (SMALL,), fixed=14, between=1, even=True),
        Recipe("gaussian", 120, (4,), (SMALL,), fixed=10, between=1, even=True),
        Recipe("gaussian", 450, (15,), (SMALL,), fixed=14, between=5, even=True),
        Recipe("gaussian", 150, (5,), ((0.7, 3),), fixed=11, between=1),
        Recipe("gaussian", 240, (8,), ((0.2, 1),), fixed=14, between=4),
        Recipe("gaussian", 300, (10,), (SMALL,), fixed=12, between=1),
        Recipe("gaussian", 180, (6,), (SMALL,), fixed=12, effects=2, between=1),
        Recipe("gaussian", 360, (12, 4), (SMALL, SMALL), fixed=12, between=1, nested=True),
        Recipe("gaussian", 240, (8, 5), (SMALL, USUAL), fixed=12, between=1),
        Recipe("bernoulli", 180, (6,), ((0.3, 0.8),), fixed=14, between=1, even=True),
        Recipe("bernoulli", 300, (10,), (USUAL,), fixed=12, between=3),
        Recipe("poisson", 120, (4,), (SMALL,), (0, 2), fixed=11, between=1, even=True),
        Recipe("poisson", 240, (8,), ((0.1, 0.6),), (0, 2), fixed=14, between=3),
    ],
    EVERY_FAMILY: [
        Recipe(family, 16 * groups, (groups,), (sd,), intercept, fixed=5, link=link, between=1)
        for family, link, groups, sd, intercept in [
            ("lognormal", None, 6, USUAL, (-1, 1)),
            ("binomial", None, 6, USUAL, (-3, 0)),
            ("binomial", "cloglog", 8, USUAL, (-3, -1)),
            ("bernoulli", "probit", 6, USUAL, (-1, 1)),
            ("bernoulli", "cloglog", 8, USUAL, (-2, 0)),
            ("ordinal", None, 6, USUAL, (-1, 1)),
            ("ordinal", "probit", 8, SMALL, (-1, 1)),
            ("beta", None, 6, SMALL, (-1, 1)),
            ("hurdle_poisson", None, 6, USUAL, (0, 2)),
            ("hurdle_negative_binomial", None, 7, USUAL, (0, 2)),
            ("zero_inflated_negative_binomial", None, 8, USUAL, (0, 2)),
        ]
    ],
    UNIDENTIFIED: [
        Recipe("gaussian", 200, (20,), (USUAL,), effects=2, between=1),
        Recipe("bernoulli", 200, (20,), (USUAL,), effects=2, between=1),
        Recipe("gaussian", 60, (60,), (USUAL,)),
        Recipe("gaussian", 200, (20, 20), (USUAL, USUAL), nested=True),
        Recipe("poisson", 200, (20, 20), (USUAL, USUAL), nested=True),
        Recipe("gaussian", 120, (6,), (USUAL,), also_fixed=True),
        Recipe("poisson", 120, (6,), (USUAL,), also_fixed=True),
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
        terms = [*names, *["C(g)"] * self.recipe.also_fixed, f"({first} | g)"]
        response = "cbind(y, failures)" if self.recipe.family == "binomial" else "y"
        return f"{response} ~ {' + '.join(terms)}" + " + (1 | h)" * (len(self.groups) > 1)

    @property
    def table(self) -> pd.DataFrame:
        columns = {f"x{j}": column for j, column in enumerate(self.x.T) if j}
        if self.recipe.family == "binomial":
            columns["failures"] = TRIALS - self.y
        return pd.DataFrame({"y": self.y} | columns | dict(zip("gh", self.groups, strict=False)))


def names(seeds: range) -> list[str]:
    """Name each problem by its kind, its recipe's number and its seed."""
    return [
        f"{kind}/{number}/{seed}"
        for kind, recipes in RECIPES.items()
        for number, recipe in enumerate(recipes)
        for seed in seeds
        if seed < 3 or not _has_three_seeds(kind, recipe)
    ]


def _has_three_seeds(kind: str, recipe: Recipe) -> bool:
    is_costly = kind == FEW_GROUPS and recipe.family != "gaussian"
    return is_costly or kind in (EVERY_FAMILY, UNIDENTIFIED)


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
    beta, groups, effects = np.r_[rng.uniform(*recipe.intercept), slopes], [], []
    for count, (low, high), size in zip(
        recipe.levels, recipe.sd, (recipe.effects, 1), strict=False
    ):
        is_outer = recipe.nested and len(groups) == 1
        groups.append(groups[0] % count if is_outer else _grouping(rng, recipe, count))
        sd = low and np.exp(rng.uniform(np.log(low), np.log(high)))
        effects.append(sd * rng.standard_t(recipe.tails, (count, size)))
    if recipe.between:
        group = groups[recipe.nested]
        by_group = rng.normal(size=(group.max() + 1, recipe.between - 1))
        x[:, -recipe.between :] = np.c_[by_group[group], group % 2]
    eta = x @ beta
    for each, group in zip(effects, groups, strict=True):
        eta = eta + np.sum(x[:, : each.shape[1]] * each[group], axis=1)
    if (truth := recipe.truth or recipe.family) in DRAWS:
        y = DRAWS[truth](rng, eta).astype(float)
    else:
        y = _LINKED_DRAWS[truth](rng, eta, _CHANCES[recipe.link or "logit"]).astype(float)
    return Problem(recipe, y * (1 - x[:, -1]) if recipe.silent_level else y, x, tuple(groups))


def _grouping(rng: np.random.Generator, recipe: Recipe, count: int) -> np.ndarray:
    if recipe.even:
        return np.arange(recipe.rows) % count
    others = rng.choice(count, recipe.rows - count, p=rng.dirichlet(np.full(count, 2)))
    return rng.permutation(np.r_[np.arange(count), others])
