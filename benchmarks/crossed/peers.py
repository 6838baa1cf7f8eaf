"""Run one Python peer on a CSV of y, predictors, and the factors a and b. Print JSON.

Arguments: gpboost|nuts FAMILY CSV
"""

import contextlib
import json
import sys
import time
from typing import Any

import numpy as np
import pandas as pd
lazy import gpboost
lazy import jax
lazy import jax.numpy as jnp
lazy import numpyro
lazy import numpyro.distributions as dist
lazy from numpyro.infer import MCMC, NUTS, init_to_median

WARMUP, DRAWS, CHAINS = 300, 300, 2


def fit_gpboost(family: str, y: np.ndarray, x: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    likelihood = "gaussian" if family == "gaussian" else "bernoulli_logit"
    model = gpboost.GPModel(group_data=groups, likelihood=likelihood)
    model.fit(y=y, X=x)
    scales = np.sqrt(np.ravel(model.get_cov_pars()))
    estimates = [*np.ravel(model.get_coef()), *np.roll(scales, -(family == "gaussian"))]
    return {"estimates": estimates, "log_likelihood": -model.get_current_neg_log_likelihood()}


def fit_nuts(_: str, y: np.ndarray, x: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    """A chain on each core, in single precision, with platewise's default priors.

    A factor is centred if its levels have 50 rows on average, which is the faster way for it.
    """
    numpyro.set_host_device_count(CHAINS)
    mean, sd = x[:, 1:].mean(axis=0), x[:, 1:].std(axis=0, ddof=1)
    counts, centre = groups.max(axis=0) + 1, np.log(y.mean() / (1 - y.mean()))

    def model(y: Any, standard: Any, groups: Any) -> None:
        raw = numpyro.sample("raw", dist.Normal(jnp.zeros(x.shape[1]), 2.5))
        scales = numpyro.sample("sd", dist.FoldedDistribution(dist.StudentT(3, 0, 2.5)).expand([2]))
        eta = centre + raw[0] + standard @ raw[1:]
        for j, count in enumerate(counts):
            inside, outside = (scales[j], 1) if len(y) >= 50 * count else (1, scales[j])
            effects = numpyro.sample(f"effects {j}", dist.Normal(jnp.zeros(count), inside))
            eta += (outside * effects)[groups[j]]
        intercept = centre + raw[:1] - (mean / sd) @ raw[1:]
        numpyro.deterministic("parameters", jnp.concatenate([intercept, raw[1:] / sd, scales]))
        numpyro.sample("y", dist.Bernoulli(logits=eta), obs=y)

    kernel, data = NUTS(model, init_strategy=init_to_median), (y, (x[:, 1:] - mean) / sd, groups.T)
    mcmc = MCMC(kernel, num_warmup=WARMUP, num_samples=DRAWS, num_chains=CHAINS, progress_bar=False)
    mcmc.warmup(jax.random.key(0), *data)
    jax.block_until_ready(mcmc.post_warmup_state)
    started = time.perf_counter()
    mcmc.run(mcmc.post_warmup_state.rng_key, *data)
    draws = np.asarray(mcmc.get_samples(group_by_chain=True)["parameters"], float)
    return {
        "estimates": draws.mean(axis=(0, 1)).tolist(),
        "sd": draws.std(axis=(0, 1)).tolist(),
        "effective": numpyro.diagnostics.effective_sample_size(draws).tolist(),
        "sampling_seconds": time.perf_counter() - started,
    }


if __name__ == "__main__":
    tool, family, path = sys.argv[1:]
    table = pd.read_csv(path)
    groups = np.column_stack([pd.factorize(table[name])[0] for name in "ab"])
    x = np.column_stack([np.ones(len(table)), table.drop(columns=["y", "a", "b"])])
    fit = {"gpboost": fit_gpboost, "nuts": fit_nuts}[tool]
    with contextlib.redirect_stdout(sys.stderr):
        answer = fit(family, table.y.to_numpy(float), x, groups)
    print(json.dumps(answer))
