"""How often a maximum's 95% intervals cover, with five groups of 20 whose sd equals sigma.

The model is `y ~ treated + x + (1 | g)`, with the treatment given by group and x varying within
groups. The group sd is 1, on the link's scale for a Bernoulli or a Poisson response.
"""

import numpy as np
import pandas as pd
from scipy.special import expit

import platewise as pw

FORMULA = "y ~ treated + x + (1 | g)"
TRUTH = {"Intercept": 0.3, "treated": 0.5, "x": 0.4, "sd(Intercept|g)": 1.0, "sigma": 1.0}
CASES = {
    "gaussian-ml": {"ml": True},
    "gaussian-reml": {"reml": True},
    "bernoulli-ml": {"ml": True, "family": "bernoulli"},
    "poisson-ml": {"ml": True, "family": "poisson"},
}


def simulate(seed: int, family: str, groups: int, rows: int) -> pd.DataFrame:
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(groups), rows)
    treated, x = g % 2, rng.normal(size=len(g))
    eta = TRUTH["Intercept"] + TRUTH["treated"] * treated + TRUTH["x"] * x
    eta += rng.normal(0, TRUTH["sd(Intercept|g)"], groups)[g]
    y = {
        "gaussian": lambda: rng.normal(eta, TRUTH["sigma"]),
        "bernoulli": lambda: rng.binomial(1, expit(eta)),
        "poisson": lambda: rng.poisson(np.exp(eta)),
    }[family]()
    return pd.DataFrame({"y": y, "treated": treated, "x": x, "g": g})


def study(case: str, sets: int, groups: int = 5, rows: int = 20) -> pd.DataFrame:
    """Return a row for each data set: whether it is `ok`, and whether each interval covers."""
    options, found = CASES[case], []
    for seed in range(sets):
        table = simulate(seed, options.get("family", "gaussian"), groups, rows)
        summary = pw.fit(FORMULA, table, **options).summary()
        covers = {name: x.lower <= TRUTH[name] <= x.upper for name, x in summary.parameters.items()}
        found.append({"ok": summary.verdict == "ok"} | covers)
    return pd.DataFrame(found)
