"""Do a job in a Python peer. Each argument is a job, as JSON.

A maximum comes with its coefficients' standard errors, as ours does.
"""

import importlib
import sys
from typing import Any

import numpy as np
lazy import mixedlm
lazy import numpyro
lazy import pandas as pd
lazy from sklearn.impute import IterativeImputer

from benchmarks.operations.worker import (
    CHAINS,
    DRAWS,
    PREDICTORS,
    WARMUP,
    Answer,
    Job,
    clocked,
    named,
    serve,
)
lazy from benchmarks.common import nuts

GPBOOST_NAMES = {"student_t": "t", "lognormal": "gaussian"}


def read(job: Job) -> Any:
    table = pd.read_csv(f"{job['folder']}/data.csv")
    is_log = job.get("options", {}).get("family") == "lognormal"
    return table.assign(y=np.log(table.y)) if is_log else table


def design(table: Any) -> np.ndarray:
    return np.column_stack([np.ones(len(table)), table[PREDICTORS]])


def import_gpboost() -> Any:
    """It would spend longer on importing scikit-learn, which it can do without, than on a fit."""
    sys.modules.setdefault("sklearn", None)  # type: ignore[arg-type]
    return importlib.import_module("gpboost")


def fit_gpboost(job: Job) -> Answer:
    gpboost = import_gpboost()
    table, family, weights = read(job), job["options"]["family"], None
    likelihood, y = GPBOOST_NAMES.get(family, family), table.y.to_numpy(float)
    if family in ("bernoulli", "binomial"):
        likelihood += "_" + job["options"].get("link", "logit")
    if family == "binomial":
        weights = y + table.failures.to_numpy()
        y = y / weights
    groups = table.filter(["g", "h"])
    # With two factors its default is conjugate gradients, which are slower on these tables.
    options = {"weights": weights, "matrix_inversion_method": "cholesky"}
    model = gpboost.GPModel(likelihood=likelihood, group_data=groups, **options)
    model.fit(y=y, X=design(table))
    fixed = model.get_coef(std_err=True, format_pandas=False)[0]
    variances = model.get_cov_pars(format_pandas=False)[-groups.shape[1] :]
    answer = named([*fixed, *np.sqrt(variances)])
    if name := job.get("keep", "out" if job["do"] == "fit and save" else None):
        answer |= clocked(lambda: model.save_model(f"{job['folder']}/{name}.json"))
    return answer


def ask_gpboost(job: Job) -> Answer:
    gpboost = import_gpboost()

    def load() -> Any:
        return gpboost.GPModel(model_file=f"{job['folder']}/{job['needs'][0]}.json")

    def predict() -> None:
        table = read(job)
        model.predict(group_data_pred=table[["g"]], X_pred=design(table), predict_var=True)

    def group_effects() -> None:
        # A model that was loaded refuses `predict_training_data_random_effects`.
        groups = np.unique(model.group_data)
        inputs = {"group_data_pred": groups, "X_pred": np.zeros((len(groups), 1 + len(PREDICTORS)))}
        model.predict(predict_response=False, predict_var=True, **inputs)

    if job["do"] == "load":
        return clocked(load)
    model = load()
    operations = {
        "save": lambda: model.save_model(f"{job['folder']}/out.json"),
        "predict": predict,
        "group effects": group_effects,
    }
    return clocked(operations[job["do"]])


def fit_mixedlm(job: Job) -> Answer:
    table, family = read(job), job["options"]["family"]
    if family in ("gaussian", "lognormal"):
        control, reml = mixedlm.lmerControl(calc_derivs=False), job["options"].get("reml", False)
        fit = mixedlm.lmer(job["formula"], table, REML=reml, control=control)
    else:
        kind = mixedlm.families.Poisson if family == "poisson" else mixedlm.families.Binomial
        control = mixedlm.glmerControl(optimizer="bobyqa")
        fit = mixedlm.glmer(job["formula"], table, family=kind(), control=control)
    fit.vcov()
    sd = np.sqrt(np.diag(np.atleast_2d(fit.VarCorr().groups["g"].cov)))
    answer = named([*fit.fixef().values(), sd[0]])
    answer["estimates"] |= {"sd(x1|g)": float(sd[1])} if len(sd) > 1 else {}
    return answer


def fit_nuts(job: Job) -> Answer:
    numpyro.set_host_device_count(CHAINS)
    numpyro.enable_validation(False)
    table = read(job)
    x, effort = design(table), {"warmup": WARMUP, "draws": DRAWS, "chains": CHAINS}
    data = table.y.to_numpy(), x, x[:, :1], table.g.factorize()[0]
    draws = nuts.sample(*data, family=job["options"]["family"], **effort)["parameters"]
    effective = float(numpyro.diagnostics.effective_sample_size(draws).min())
    return named(draws.mean(axis=(0, 1))[: x.shape[1] + 1]) | {"effective_draws": effective}


def impute_iteratively(job: Job) -> Answer:
    """It has no saved fit, so it learns from the examples that it fills."""
    gappy = np.load(f"{job['folder']}/gappy.npy")
    imputer = IterativeImputer(max_iter=3)
    return clocked(lambda: np.save(f"{job['folder']}/out.npy", imputer.fit_transform(gappy)))


def run(job: Job) -> Answer:
    return {
        "GPBoost": fit_gpboost if "formula" in job else ask_gpboost,
        "mixedlm": fit_mixedlm,
        "NUTS": fit_nuts,
        "IterativeImputer": impute_iteratively,
    }[job["peer"]](job)


if __name__ == "__main__":
    serve(run)
