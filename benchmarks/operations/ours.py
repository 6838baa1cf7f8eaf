"""Do a job in platewise's Python interface. Each argument is a job, as JSON."""

from typing import Any

import numpy as np
lazy import jax.numpy as jnp
lazy import pandas as pd
lazy from jax.lax import lgamma
lazy from jax.scipy import stats
lazy from numpyro.distributions import constraints
lazy from reference.numpyro_models import regression

import platewise as pw
from benchmarks.operations.worker import NAMES, PREDICTORS, Answer, Job, clocked, serve

BOUNDS = {
    "elbo": "ELBO",
    "local-iw": "LocalIW",
    "local-ais": "LocalAIS",
    "global-iw": "GlobalIW",
    "global-ais": "GlobalAIS",
}


def fit_formula(job: Job) -> Answer:
    options, folder = dict(job["options"]), job["folder"]
    if "tuning" in job:
        options["method"] = getattr(pw, BOUNDS[options["method"]])(**job["tuning"])
    if job["do"] == "own family":
        options["family"] = own_poisson()
    fit = pw.fit(job["formula"], f"{folder}/data.csv", **options)
    fit = fit.with_profile() if job["do"] == "profile" else fit
    return fit.summary().to_dict() | save(job, fit)


def save(job: Job, fit: Any) -> Answer:
    name = job.get("keep", "out" if job["do"] == "fit and save" else None)
    return clocked(lambda: fit.save(f"{job['folder']}/{name}.pw")) if name else {}


def own_poisson() -> pw.Family:
    return pw.Family(
        name="own poisson",
        support="count",
        link="log",
        log_likelihood=lambda y, eta: y * eta - jnp.exp(eta) - lgamma(y + 1.0),
        draw=lambda rng, eta: rng.poisson(np.exp(eta)),
        log_concave=True,
    )


def poisson_hierarchy() -> pw.Hierarchy:
    """The model of `numpyro_models.regression`, as three log densities."""

    def prior(theta: dict[str, Any]) -> Any:
        return stats.norm.logpdf(jnp.append(theta["beta"], theta["sd"]), 0, 2.5).sum() + np.log(2)

    def likelihood(row: dict[str, Any], z: Any, theta: dict[str, Any]) -> Any:
        return stats.poisson.logpmf(row["y"], jnp.exp(row["x"] @ theta["beta"] + z))

    return pw.Hierarchy(
        global_start={"beta": np.zeros(1 + len(PREDICTORS)), "sd": 1.0},
        global_support={"sd": constraints.positive},
        local_start=0.0,
        global_prior=prior,
        local_prior=lambda z, theta: stats.norm.logpdf(z, 0, theta["sd"]),
        row_likelihood=likelihood,
    )


def fit_functions(job: Job) -> Answer:
    table = pd.read_csv(f"{job['folder']}/data.csv")
    x = np.column_stack([np.ones(len(table)), table[PREDICTORS]])
    y, group = table.y.to_numpy(), pd.factorize(table.g)[0]
    if job["do"] == "hierarchy":
        fit = pw.fit(poisson_hierarchy(), pw.Groups({"x": x, "y": y}, group))
    else:
        model = pw.from_numpyro(regression, "groups", index="g", rows=["x", "y"])
        fit = pw.fit(model, (group, x, y, "poisson", 1))
    draws = fit.draws()
    columns = zip(NAMES, np.column_stack([draws["beta"], draws["sd"]]).T.tolist(), strict=False)
    found = {name: {"estimate": np.mean(each), "sd": np.std(each)} for name, each in columns}
    return {"parameters": found, "verdict": fit.verdict}


def fit_deep(job: Job) -> Answer:
    options = {name: job[name] for name in ("method", "epochs", "batch_size")}
    model = pw.DeepLatent(job["latent"], (job["hidden"],))
    fit = pw.fit(model, f"{job['folder']}/data.npy", **options)
    return {"verdict": fit.verdict} | save(job, fit)


def ask(job: Job) -> Answer:
    folder, name = job["folder"], job["do"].removeprefix("deep ")
    paths = [f"{folder}/{name}.pw" for name in job["needs"]]
    if name == "load":
        return clocked(lambda: pw.load(paths[0]))
    fits: list[Any] = [pw.load(path) for path in paths]
    fit, data, new, out = fits[0], f"{folder}/data.csv", f"{folder}/new.npy", f"{folder}/out"
    operations = {
        "save": lambda: fit.save(f"{out}.pw"),
        "summary": lambda: print(fit.summary()),
        "predict": lambda: fit.predict(data),
        "simulate": lambda: fit.simulate(data, 10),
        "group effects": lambda: fit.group_effects(),
        "marginal effects": lambda: fit.marginal_effects(data=data),
        "contrast": lambda: fit.contrast({"x3": 1}, {"x3": 0}, data),
        "icc": lambda: fit.icc(),
        "plot": lambda: fit.plot("groups").savefig(f"{out}.png"),
        "arviz": lambda: fit.to_arviz(),
        "compare": lambda: pw.compare(fits, data if "posterior" in job["needs"] else None),
        "evaluate": lambda: fit.evaluate(new).to_dict(),
        "embed": lambda: np.save(out, fit.embed(new)),
        "impute": lambda: np.save(out, fit.impute(f"{folder}/gappy.npy")),
        "reconstruct": lambda: np.save(out, fit.reconstruct(new)),
        "sample": lambda: np.save(out, fit.sample(1000)),
        "spectrum": lambda: fit.spectrum(),
        "bracket": lambda: fit.bracket(),
    }
    return clocked(operations[name])


def run(job: Job) -> Answer:
    if job["do"] in ("hierarchy", "numpyro"):
        return fit_functions(job)
    if job["do"] == "deep fit":
        return fit_deep(job)
    return fit_formula(job) if "formula" in job else ask(job)


if __name__ == "__main__":
    serve(run)
