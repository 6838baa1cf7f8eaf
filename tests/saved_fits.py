"""A small fit of every kind, the user's code that each needs, and a question for each.

tests/stored holds their files, and what each fit answered before it was saved.

    python tests/saved_fits.py store VERSION KIND...   adds to those, for a new format version
    python tests/saved_fits.py answer                  loads them all, and prints their answers
"""

import json
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.stats import norm

import platewise as pw

STORED = Path(__file__).with_name("stored")
ANSWERS = STORED / "answers.json"

RNG = np.random.default_rng(0)
GROUP = np.repeat(np.arange(4), 6)
X = RNG.normal(size=24)
Y = 1 + X + RNG.normal(size=4)[GROUP] + RNG.normal(size=24)
CELLS = RNG.normal(size=(200, 1)) + 0.3 * RNG.normal(size=(200, 3))

LOGISTIC = pw.Family(
    name="logistic",
    support="real",
    link="identity",
    log_likelihood=lambda y, eta, log_scale: (
        jax.scipy.stats.logistic.logpdf((y - eta) * jnp.exp(-log_scale)) - log_scale
    ),
    draw=lambda rng, eta, log_scale: rng.logistic(eta, np.exp(log_scale)),
    extras=[pw.Extra("scale")],
    log_concave=True,
)
HIERARCHY = pw.Hierarchy(
    global_start={"spread": 1.0},
    global_support={"spread": dist.constraints.positive},
    local_start=0.0,
    global_prior=lambda theta: -theta["spread"],
    local_prior=lambda z, theta: norm.logpdf(z, 1, theta["spread"]),
    row_likelihood=lambda row, z, theta: norm.logpdf(row["y"], z + row["x"]),
)


def decoder(activation=jax.nn.silu, width=4, seed=0):
    return eqx.nn.MLP(2, 3, width, 1, activation, key=jax.random.key(seed))


def numpyro_model(spread=1.0, noise=dist.Normal):
    def model(group, x, y, weights):
        mean = numpyro.sample("mean", dist.Normal(0, 5))
        with numpyro.plate("groups", len(np.unique(group))):
            z = numpyro.sample("z", dist.Normal(mean, spread))
        numpyro.sample("y", noise(z[group] + weights.sum() * x, 1.0), obs=y)

    return pw.from_numpyro(model, "groups", index="group", rows=["x", "y"])


def scaled(group, y):
    with numpyro.handlers.scale(scale=3.0):
        spread = numpyro.sample("spread", dist.HalfNormal(1))
    with numpyro.plate("groups", len(np.unique(group))):
        z = numpyro.sample("z", dist.Normal(1, spread))
    numpyro.sample("y", dist.Normal(z[group], 1.0), obs=y)


SCALED = pw.from_numpyro(scaled, "groups", index="group", rows=["y"])


def arguments(rows=slice(None)):
    return {"group": GROUP[rows], "x": X[rows], "y": Y[rows], "weights": np.array([0.3125, 0.6875])}


def groups(rows=slice(None)):
    return pw.Groups({"x": X[rows], "y": Y[rows]}, GROUP[rows])


def code_of(kind):
    return {
        "family": lambda: {"family": LOGISTIC},
        "module": lambda: {"decoder": decoder(seed=1)},
        "hierarchy": lambda: {"model": HIERARCHY},
        "numpyro": lambda: {"model": numpyro_model()},
        "scaled": lambda: {"model": SCALED},
    }.get(kind, dict)()


def fitted(kind):
    table = {"y": Y, "x": X, "g": GROUP}
    return {
        "mixed": lambda: pw.fit("y ~ scale(x) + (1 | g)", table),
        "maximum": lambda: pw.fit("y ~ x + (1 | g)", table, ml=True),
        "family": lambda: pw.fit("y ~ 0 + x", table, family=LOGISTIC),
        "deep": lambda: pw.fit(pw.DeepLatent(2, (4,)), CELLS, epochs=30),
        "module": lambda: pw.fit(pw.DeepLatent(2, decoder=decoder()), CELLS, epochs=30),
        "hierarchy": lambda: pw.fit(HIERARCHY, groups()),
        "numpyro": lambda: pw.fit(numpyro_model(), arguments()),
        "scaled": lambda: pw.fit(SCALED, {"group": GROUP, "y": Y}),
    }[kind]()


def answer(kind, fit):
    """Return numbers that owe nothing to a generator, which another version may change."""
    if kind in ("mixed", "family"):
        found = fit.predict({"x": X[::6], "g": GROUP[::6]})
    elif kind == "maximum":
        found = fit.fitted.coefficients.describe(np.array([[1.0, 0], [1, 2]]))
    elif kind in ("deep", "module"):
        means = fit.fitted.decoder.means_at(np.eye(2, dtype="f"), np.empty((2, 0), "f"))
        found = fit.fitted.scaling.restore(means)
    else:
        found = np.hstack(
            [x.std(axis=0) for x in jax.tree.leaves([fit.draws(), fit.local_draws()])]
        )
    return np.ravel(found).tolist()


def kind_of(path):
    return path.stem.split("-")[1]


def opened(path):
    return pw.load(path, **code_of(kind_of(path)))


if __name__ == "__main__":
    if sys.argv[1] == "store":
        answers = json.loads(ANSWERS.read_text()) if ANSWERS.exists() else {}
        for kind in sys.argv[3:]:
            fit, name = fitted(kind), f"v{sys.argv[2]}-{kind}"
            answers[name] = answer(kind, fit)
            fit.save(STORED / f"{name}.pw")
        ANSWERS.write_text(json.dumps(answers, indent=1, sort_keys=True) + "\n")
    else:
        print(json.dumps({x.stem: answer(kind_of(x), opened(x)) for x in STORED.glob("*.pw")}))
