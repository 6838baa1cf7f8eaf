"""Find a maximum with glmm, and print its estimates as JSON, in platewise's order and units.

Arguments: CSV FORMULA FAMILY NODES. One node is Laplace's approximation. glmm is spared the
refits for likelihood-ratio tables and the pass for Satterthwaite's degrees of freedom.
"""

import json
import sys

import glmm
import numpy as np
import pandas as pd

FAMILIES = {"bernoulli": "binomial", "negative_binomial": "negativebinomial"}
# From glmm's dispersion to sigma or the shape.
POWERS = {"gaussian": 0.5, "gamma": -1, "negative_binomial": 1}

if __name__ == "__main__":
    path, formula, family, nodes = sys.argv[1:]
    fit = glmm.fit(
        pd.read_csv(path),
        formula,
        FAMILIES.get(family, family),
        nagq=int(nodes),
        reml=False,
        satterthwaite=False,
        anova_test="Wald",
    )
    estimates, places = [*fit.beta], [formula.index(f"| {name})") for name, _ in fit.re_groups]
    for sd, correlations in map(fit.stddev_corr, np.argsort(places).tolist()):
        estimates += [*sd, *correlations[np.triu_indices(len(sd), 1)]]
    estimates += [fit.dispersion ** POWERS[family]] if family in POWERS else []
    print(json.dumps({"estimates": estimates, "log_likelihood": fit.loglik}))
