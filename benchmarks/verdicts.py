"""Can `ok` be trusted? Fit hard problems, and compare each with NUTS or quadrature.

    python benchmarks/verdicts.py [--seeds 0 5] [--only TEXT] [--ml]

References are kept in hard_references.jsonl, and any that it lacks are computed and added.
With --ml, maxima that say `ok` are compared with quadrature, where that applies.
"""

import argparse
import functools
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import hard_densities
import hard_problems
import numpy as np
import pandas as pd

import platewise as pw

REFERENCES = Path(__file__).with_name("hard_references.jsonl")
MOST_ERROR = 0.5


class Outcome(NamedTuple):
    """A fit, with its worst error of an estimate in sds, and its worst ratio of sds."""

    name: str
    verdict: str
    tier: str
    error: float
    sd_ratio: float
    reference_passed: bool
    seconds: float
    cause: str


def names(seeds: range) -> list[str]:
    numbers = range(len(hard_densities.RECIPES))
    own = [f"{hard_densities.KIND}/{number}/{seed}" for number in numbers for seed in seeds]
    return hard_problems.names(seeds) + own


def reference(name: str) -> dict[str, Any]:
    for line in REFERENCES.read_text().splitlines():
        if (kept := json.loads(line))["name"] == name:
            return kept
    if name.startswith(hard_densities.KIND):
        found = hard_densities.posterior(*hard_densities.build(name))
    else:
        import hard_reference

        found = hard_reference.posterior(hard_problems.build(name))
    with REFERENCES.open("a") as file:
        print(json.dumps({"name": name} | found), file=file)
    return found


def _by_quadrature(name: str, start: np.ndarray) -> dict[str, Any]:
    import quadrature

    recipe, y, x, groups = hard_problems.build(name)
    problem = quadrature.Problem(y, x, x[:, : recipe.effects], groups[0])
    found = quadrature.maximise(problem, recipe.family, start, (0, 300, 60)[recipe.effects])
    return {"mean": found.estimates, "sd": found.standard_errors, "passed": True}


def _suits_quadrature(name: str) -> bool:
    recipe = None if name.startswith(hard_densities.KIND) else hard_problems.build(name).recipe
    plain = recipe is not None and recipe.family in ("bernoulli", "poisson")
    return plain and recipe.effects <= 2 and len(recipe.levels) == 1


def fit(name: str, *, ml: bool = False) -> Any:
    if name.startswith(hard_densities.KIND):
        recipe, data = hard_densities.build(name)
        return pw.fit(
            pw.from_numpyro(recipe.model, "groups", index="group", rows=["y"]), data, ml=ml
        )
    problem = hard_problems.build(name)
    return pw.fit(problem.formula, problem.table, family=problem.recipe.family, ml=ml)


def judge(name: str, *, ml: bool = False) -> Outcome:
    known, start = None if ml else reference(name), time.perf_counter()
    outcome = functools.partial(
        Outcome, name, reference_passed=known is not None and known["passed"]
    )
    try:
        summary = fit(name, ml=ml).summary()
    except pw.PlatewiseError as error:
        return outcome("refused", "", np.nan, np.nan, seconds=0, cause=str(error))
    seconds, error, ratio = time.perf_counter() - start, np.nan, np.nan
    estimates, sd = np.array([each[:2] for each in summary.parameters.values()], float).T
    if known := known or (summary.verdict == "ok" and _by_quadrature(name, estimates)):
        error = np.abs((estimates - known["mean"]) / known["sd"]).max()
        ratio = max(sd / known["sd"], key=lambda each: abs(np.log(each)))
    cause = " ".join(problem.cause for problem in summary.problems)
    return outcome(summary.verdict, summary.inference, error, ratio, seconds=seconds, cause=cause)


def tally(outcomes: pd.DataFrame) -> pd.Series:
    ok, passed = outcomes.verdict == "ok", outcomes.reference_passed
    counts = {"problems": len(ok), "ok": ok.sum(), "reference passes": passed.sum()}
    counts |= {
        "ok of those": (ok & passed).sum(),
        "wrong ok": (~(outcomes.error[ok] <= MOST_ERROR)).sum(),
    }
    counts |= {"least sd": outcomes.sd_ratio[ok].min(), "most sd": outcomes.sd_ratio[ok].max()}
    return pd.Series(
        counts | {"worst ok": outcomes.error[ok].max(), "s": outcomes.seconds.median()}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 5))
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the problems' names")
    parser.add_argument("--ml", action="store_true")
    options, outcomes = parser.parse_args(), []
    for name in names(range(*options.seeds)):
        if any(map(name.__contains__, options.only)) and (
            not options.ml or _suits_quadrature(name)
        ):
            outcomes.append(judge(name, ml=options.ml))
            print(json.dumps(outcomes[-1]._asdict()), flush=True)
    table = pd.DataFrame(outcomes)
    kinds = table.groupby(table.name.str.split("/").str[0], sort=False).apply(tally)
    print(pd.concat([kinds, tally(table).to_frame("all").T]).round(2).to_string())


if __name__ == "__main__":
    main()
