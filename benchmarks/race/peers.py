"""Run one Python peer on a panel's CSV, and print its estimates as JSON.

Arguments: mixedlm|nuts PANEL CSV
"""

import json
import sys

import numpy as np
import pandas as pd
from reference.panels import PANELS, PREDICTORS, Panel
lazy import mixedlm

lazy from benchmarks.common import nuts


def fit_mixedlm(panel: Panel, table: pd.DataFrame) -> list[float]:
    family = mixedlm.families.Poisson if panel.family == "poisson" else mixedlm.families.Binomial
    control = mixedlm.glmerControl(optimizer="bobyqa")
    fit = mixedlm.glmer(panel.formula, table, family=family(), control=control)
    covariance = np.asarray(fit.VarCorr().groups["g"].cov)
    sd = np.sqrt(np.diag(covariance))
    correlations = (covariance / np.outer(sd, sd))[np.triu_indices(len(sd), 1)]
    return [*map(float, fit.fixef().values()), *sd, *correlations]


def fit_nuts(panel: Panel, table: pd.DataFrame) -> list[float]:
    x = np.column_stack([np.ones(len(table)), table[list(PREDICTORS)]])
    data = table.y.to_numpy(), x, x[:, : len(panel.sd)], pd.factorize(table.g)[0]
    draws = nuts.sample(*data, family=panel.family, warmup=500, draws=1000, chains=1)
    return draws["parameters"].mean(axis=(0, 1)).tolist()


if __name__ == "__main__":
    tool, name, path = sys.argv[1:]
    fit = {"mixedlm": fit_mixedlm, "nuts": fit_nuts}[tool]
    print(json.dumps({"estimates": fit(PANELS[name], pd.read_csv(path))}))
