"""Simulated tables with one grouping factor and many small groups."""

import dataclasses

import numpy as np
import pandas as pd

PREDICTORS = ("x1", "x2", "x3", "x4")
SHAPE = 3


@dataclasses.dataclass(frozen=True)
class Panel:
    """y ~ x1 + x2 + x3 + x4, with group effects on the intercept and the first predictors.

    Attributes:
        sd: The standard deviation of each group effect. Every correlation is 0.4.
        skewed: Group sizes are lognormal, from one row to many thousands, instead of
            geometric with a mean of eight.
        messy: The rows are shuffled and the groups have text ids.
    """

    family: str
    groups: int
    sd: tuple[float, ...]
    seed: int
    skewed: bool = False
    messy: bool = False

    @property
    def slopes(self) -> tuple[str, ...]:
        return PREDICTORS[: len(self.sd) - 1]

    @property
    def formula(self) -> str:
        return f"y ~ {' + '.join(PREDICTORS)} + ({' + '.join(['1', *self.slopes])} | g)"

    def simulate(self) -> pd.DataFrame:
        rng, size = np.random.default_rng(self.seed), len(self.sd)
        if self.skewed:
            sizes = np.ceil(rng.lognormal(1.5, 2.0, self.groups)).astype(int)
        else:
            sizes = rng.geometric(1 / 8, self.groups)
        group = np.repeat(np.arange(self.groups), sizes)
        x = rng.standard_normal((len(group), len(PREDICTORS)))
        covariance = np.where(np.eye(size), 1, 0.4) * np.outer(self.sd, self.sd)
        effects = rng.multivariate_normal(np.zeros(size), covariance, self.groups)[group]
        eta = -1 + x @ [0.7, -0.5, 0.3, 0] + effects[:, 0]
        eta += np.sum(effects[:, 1:] * x[:, : size - 1], axis=1)
        if self.family == "poisson":
            y = rng.poisson(np.exp(eta))
        elif self.family == "negative_binomial":
            y = rng.poisson(rng.gamma(SHAPE, np.exp(eta) / SHAPE))
        elif self.family == "gamma":
            y = rng.gamma(SHAPE, np.exp(eta) / SHAPE)
        elif self.family == "gaussian":
            y = rng.normal(eta).round(5)
        else:
            y = (rng.random(len(eta)) < 1 / (1 + np.exp(-eta))).astype(int)
        table = pd.DataFrame(x.round(5), columns=list(PREDICTORS)).assign(g=group, y=y)
        if self.messy:
            ids = np.array([f"site-{each:x}" for each in rng.permutation(self.groups)])
            table = table.assign(g=ids[group]).sample(frac=1, random_state=self.seed)
        return table


PANELS = {
    "binary-small": Panel("bernoulli", 60, (1.5,), seed=1),
    "binary-10k": Panel("bernoulli", 10_000, (1.5, 0.8), seed=1),
    "binary-40k": Panel("bernoulli", 40_000, (1.5, 0.8), seed=1),
    "binary-100k": Panel("bernoulli", 100_000, (1.5, 0.8), seed=1),
    "counts-1": Panel("poisson", 100_000, (1.2,), seed=2, messy=True),
    "counts-3-skewed": Panel("poisson", 20_000, (0.9, 0.4, 0.3), seed=3, skewed=True, messy=True),
    "binary-4": Panel("bernoulli", 50_000, (1.2, 0.8, 0.6, 0.5), seed=4, messy=True),
    "gaussian-100k": Panel("gaussian", 100_000, (1.5, 0.8), seed=5),
    "gamma-20k": Panel("gamma", 20_000, (0.8,), seed=6),
    "overdispersed-20k": Panel("negative_binomial", 20_000, (0.8,), seed=7),
}
