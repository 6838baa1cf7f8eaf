"""The cases, and the command that does each in each tool.

A job is a dictionary that every tool understands. `do` names the operation, `options` are those of
`platewise.fit`, and `folder` holds the input and the saved fits.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import in_python, in_r
from benchmarks.operations.tables import Rows, Wide

Job = dict[str, Any]
PYTHON, COMMAND = ("Python",), ("command",)
BOTH = PYTHON + COMMAND
IN_R = "peers.R"


class Peer(NamedTuple):
    """`worker` is a module of this folder, or `IN_R`, and then the `packages` are R's."""

    worker: str
    packages: tuple[str, ...]


PEERS = {
    **{name: Peer(IN_R, (name,)) for name in ("lme4", "glmmTMB", "ordinal", "stats")},
    "emmeans": Peer(IN_R, ("emmeans", "lme4")),
    "GPBoost": Peer("peers", ("gpboost",)),
    "mixedlm": Peer("peers", ("mixedlm",)),
    "NUTS": Peer("peers", ("numpyro",)),
    "Bambi": Peer("bambi_peer", ("bambi", "nutpie")),
    "IterativeImputer": Peer("peers", ("sklearn",)),
    "SVI": Peer("svi", ("numpyro",)),
    "VAE": Peer("vae", ("equinox", "optax")),
}
# Whose saved fits each tool opens.
SAVERS = {name: name for name in ("platewise", "lme4", "GPBoost", "VAE")} | {"emmeans": "lme4"}


class Case(NamedTuple):
    """One operation.

    Attributes:
        peers: The likeliest to be the fastest comes first.
        interfaces: Those that are timed unless the run is thorough.
        needs: The fits that each tool must have saved beforehand, from `SAVED`.
    """

    section: str
    name: str
    table: Rows | Wide
    job: Job
    peers: tuple[str, ...] = ()
    interfaces: tuple[str, ...] = PYTHON
    note: str = ""
    needs: tuple[str, ...] = ()


# The peers that maximise each family's likelihood. mixedlm cannot estimate a count's shape, and
# lme4's gamma is not a maximum of the likelihood.
FAMILIES = {
    "gaussian": ("GPBoost", "lme4", "mixedlm"),
    "student_t": ("GPBoost", "glmmTMB"),
    "lognormal": ("GPBoost", "lme4", "mixedlm"),
    "gamma": ("GPBoost", "glmmTMB"),
    "beta": ("GPBoost", "glmmTMB"),
    "bernoulli": ("GPBoost", "mixedlm", "lme4", "glmmTMB"),
    "binomial": ("GPBoost", "glmmTMB", "lme4"),
    "ordinal": ("ordinal",),
    "poisson": ("GPBoost", "mixedlm", "lme4", "glmmTMB"),
    "negative_binomial": ("GPBoost", "glmmTMB"),
    "zero_inflated_poisson": ("GPBoost", "glmmTMB"),
    "zero_inflated_negative_binomial": ("GPBoost", "glmmTMB"),
    "hurdle_poisson": ("glmmTMB",),
    "hurdle_negative_binomial": ("glmmTMB",),
}
# With all the groups, these and their peers would take minutes.
FEWER_GROUPS = dict.fromkeys(
    ["beta", *(x for x in FAMILIES if x.endswith("_negative_binomial"))], 8000
)
MCMC = {"gaussian": ("NUTS",), "poisson": ("NUTS", "Bambi")}
COUNTS, BOUNDED, WIDE = Rows("poisson"), Rows("bernoulli", groups=700), Wide()
NO_PEER = "No installed peer does this."
STEPS, PARTICLES = 800, 8
DEEP = {"latent": 8, "hidden": 64, "epochs": {"small": 50, "large": 8}, "batch_size": 128}


def fit(table: Rows, formula: str = "", do: str = "fit", **options: Any) -> Job:
    options = {"family": table.family, **options}
    return {"do": do, "formula": formula or table.formula, "options": options}


def deep_fit(method: str) -> Job:
    return {"do": "deep fit", "method": method, **DEEP}


_REDUCED = COUNTS.formula.replace(" + x3", "")
SAVED = {
    "full": fit(COUNTS, ml=True),
    "reduced": fit(COUNTS, _REDUCED, ml=True),
    "posterior": fit(COUNTS),
    "reduced-posterior": fit(COUNTS, _REDUCED),
    "deep": deep_fit("mcmc-em"),
}


def _families() -> Iterator[Case]:
    for family, peers in FAMILIES.items():
        table = Rows(family, groups=FEWER_GROUPS.get(family, COUNTS.groups))
        interfaces = BOTH if family == "poisson" else PYTHON
        yield Case(
            "Maximum likelihood", f"ml {family}", table, fit(table, ml=True), peers, interfaces
        )
        note = "" if family in MCMC else "Not raced against MCMC, which would take too long."
        interfaces, peers = BOTH if family == "poisson" else COMMAND, MCMC.get(family, ())
        yield Case("Posterior", f"posterior {family}", table, fit(table), peers, interfaces, note)


def _models() -> Iterator[Case]:
    for name, table, options, peers in [
        ("slopes", Rows("bernoulli", "slopes", 12_500), {}, ("mixedlm", "glmmTMB", "lme4")),
        ("nested", Rows("poisson", "nested"), {}, ("GPBoost", "glmmTMB", "lme4")),
        ("crossed", Rows("bernoulli", "crossed"), {}, ("GPBoost", "glmmTMB", "lme4")),
        ("no groups", Rows("bernoulli", "none"), {}, ("stats",)),
        ("probit", Rows("bernoulli"), {"link": "probit"}, ("GPBoost", "lme4")),
    ]:
        job = fit(table, ml=True, **options)
        yield Case("Other models", f"ml {name}", table, job, peers, COMMAND)
    table = Rows("gaussian")
    yield Case("Other models", "reml", table, fit(table, reml=True), ("lme4", "mixedlm"), COMMAND)
    job = fit(table, do="profile", ml=True)
    yield Case("Other models", "profile", table, job, ("lme4",), COMMAND)
    job, peers = fit(COUNTS, do="own family", ml=True), FAMILIES["poisson"]
    yield Case("Other models", "own family", COUNTS, job, peers)
    for name in ("hierarchy", "numpyro"):
        note = "The peer's priors are those of a formula."
        yield Case("Other models", name, COUNTS, fit(COUNTS, do=name), ("NUTS",), note=note)


def _methods() -> Iterator[Case]:
    note = f"Both take {STEPS} steps on all the groups, with K = {PARTICLES} except for the ELBO."
    for method, interfaces in {
        "elbo": PYTHON,
        "local-iw": COMMAND,
        "local-ais": PYTHON,
        "global-iw": COMMAND,
        "global-ais": PYTHON,
    }.items():
        # NumPyro weights each group by itself only if the global parameters are points.
        job = fit(BOUNDED, method=method, ml=method == "local-iw")
        job["options"] |= {"batch_size": BOUNDED.groups} if "global" not in method else {}
        job["tuning"] = {"steps": STEPS, "particles": 1 if method == "elbo" else PARTICLES}
        yield Case("Methods", f"method {method}", BOUNDED, job, ("SVI",), interfaces, note)
    job, note = fit(BOUNDED, method="mcmc-em", ml=True), "The peers find the maximum by Laplace."
    yield Case("Methods", "method mcmc-em", BOUNDED, job, FAMILIES["bernoulli"], COMMAND, note)


def _questions() -> Iterator[Case]:
    note = "The time inside is that of a fit's first save, which finds the groups' effects."
    job = fit(COUNTS, do="fit and save", ml=True)
    yield Case("A saved fit", "fit and save", COUNTS, job, ("GPBoost", "lme4"), PYTHON, note)
    at_means = "emmeans sets the other predictors to their means, and does not average over rows."
    for name, peers, interfaces, note in [
        ("load", ("lme4", "GPBoost"), PYTHON, ""),
        ("save", ("lme4", "GPBoost"), PYTHON, ""),
        ("summary", ("lme4",), BOTH, ""),
        ("simulate", ("lme4",), COMMAND, "Ten data sets. lme4 holds the parameters still."),
        ("group effects", ("lme4", "GPBoost"), BOTH, ""),
        ("marginal effects", ("emmeans",), BOTH, at_means),
        ("contrast", ("emmeans",), BOTH, at_means),
        ("icc", (), COMMAND, NO_PEER),
        ("plot", ("lme4",), COMMAND, "The groups' effects."),
        ("arviz", (), PYTHON, NO_PEER),
    ]:
        yield Case("A saved fit", name, COUNTS, {"do": name}, peers, interfaces, note, ("full",))
    peers = "lme4", "GPBoost"
    note = "lme4 gives no limits, and GPBoost a variance in their place."
    yield Case("A saved fit", "predict", COUNTS, {"do": "predict"}, peers, BOTH, note, ("full",))
    job, needs = {"do": "compare"}, ("full", "reduced")
    yield Case("A saved fit", "compare", COUNTS, job, ("lme4",), BOTH, needs=needs)
    table, needs = COUNTS._replace(groups=2100), ("posterior", "reduced-posterior")
    note = "By cross-validation of rows and of groups. Not raced, since a peer would need MCMC."
    yield Case("A saved fit", "compare posteriors", table, job, (), COMMAND, note, needs)


def _deep() -> Iterator[Case]:
    note = "The peer trains the same decoder for the same epochs, as a VAE or for `iwae` an IWAE."
    for method, interfaces in {
        "mcmc-em": BOTH,
        "vae": PYTHON,
        "iwae": COMMAND,
        "ais": PYTHON,
    }.items():
        name = f"deep fit {method}"
        yield Case("Deep models", name, WIDE, deep_fit(method), ("VAE",), interfaces, note)
    encoder = f"On up to {WIDE.most_new:,} new examples. The VAE relies on its encoder."
    for name, peers, interfaces, note in [
        ("load", ("VAE",), PYTHON, ""),
        ("save", ("VAE",), PYTHON, ""),
        ("evaluate", ("VAE",), BOTH, encoder),
        ("embed", ("VAE",), BOTH, encoder),
        ("impute", ("VAE", "IterativeImputer"), BOTH, encoder),
        ("reconstruct", ("VAE",), COMMAND, encoder),
        ("sample", ("VAE",), COMMAND, ""),
        ("spectrum", (), COMMAND, NO_PEER),
        ("bracket", (), PYTHON, NO_PEER),
    ]:
        name = f"deep {name}"
        yield Case("Deep models", name, WIDE, {"do": name}, peers, interfaces, note, ("deep",))


CASES = [*_families(), *_models(), *_methods(), *_questions(), *_deep()]


def in_library(*jobs: Job) -> list[str]:
    return in_python("benchmarks.operations.ours", *map(json.dumps, jobs))


def for_peers(job: Job) -> Job:
    """Leave out our front end or method, where a peer has only one way to that fit."""
    if job["do"] == "deep fit" and job["method"] != "iwae":
        return job | {"method": "vae"}
    return job | {"do": "fit"} if job["do"] in ("own family", "hierarchy", "numpyro") else job


def in_peer(name: str, python: str, *jobs: Job) -> list[str]:
    worker, arguments = PEERS[name].worker, [json.dumps(job | {"peer": name}) for job in jobs]
    if worker == IN_R:
        return in_r(Path(__file__).with_name(worker), *arguments)
    return in_python(f"benchmarks.operations.{worker}", *arguments, python=python)


def on_command_line(job: Job) -> list[str] | None:
    """Return None if the command line cannot do the job."""
    folder, start = job["folder"], in_python("platewise")
    data, out = f"{folder}/data.csv", f"{folder}/out"
    if job["do"] in ("fit", "profile", "fit and save"):
        options = job["options"] | job.get("tuning", {}) | {"profile": job["do"] == "profile"}
        options |= {"out": f"{out}.pw"} if job["do"] == "fit and save" else {}
        return [*start, "fit", data, "--json", "--formula", job["formula"], *_flags(options)]
    if job["do"] == "deep fit":
        options = {name: job[name] for name in ("method", *DEEP)}
        return [*start, "deep", "fit", f"{folder}/data.npy", "--json", *_flags(options)]
    saved, new = [f"{folder}/{name}.pw" for name in job["needs"]], f"{folder}/new.npy"
    words = {
        "summary": ["summary", *saved],
        "predict": ["predict", *saved, data, "--out", f"{out}.csv"],
        "simulate": ["simulate", *saved, data, "--draws", "10", "--out", f"{out}.csv"],
        "group effects": ["groups", *saved],
        "marginal effects": ["effects", *saved, data],
        "contrast": ["contrast", *saved, data, "--first", "x3=1", "--second", "x3=0"],
        "icc": ["groups", *saved, "--icc"],
        "plot": ["plot", *saved, "--kind", "groups", "--out", f"{out}.png"],
        "compare": ["compare", *saved, *["--data", data] * ("posterior" in job["needs"])],
        "deep evaluate": ["deep", "evaluate", *saved, new, "--json"],
        "deep embed": ["deep", "embed", *saved, new, "--out", f"{out}.npy"],
        "deep impute": ["deep", "impute", *saved, f"{folder}/gappy.npy", "--out", f"{out}.npy"],
        "deep reconstruct": ["deep", "reconstruct", *saved, new, "--out", f"{out}.npy"],
        "deep sample": ["deep", "sample", *saved, "--count", "1000", "--out", f"{out}.npy"],
        "deep spectrum": ["deep", "spectrum", *saved],
    }.get(job["do"])
    return words and [*start, *words]


def _flags(options: dict[str, Any]) -> list[str]:
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
        if value is not False
    ]
