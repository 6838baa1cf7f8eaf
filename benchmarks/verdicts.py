"""Can `ok` be trusted? Fit hard problems, and score their means and intervals against references.

    python benchmarks/verdicts.py [--seeds 0 5] [--only TEXT] [--out FILE] [--share I N] [--ml]

An `ok` is wrong if a mean is more than 0.2 sd off, or a 95% interval more than 12% too wide or
narrow, beyond two of the reference's standard errors. On an unidentified problem it always is.
With --ml, the estimates of maxima that say `ok` are compared with quadrature, where that applies.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import hard_densities
import hard_problems
import hard_scores
import numpy as np
import pandas as pd
from hard_marginals import Marginals
from hard_scores import Scores
lazy import hard_reference
lazy import quadrature

import platewise as pw

REFERENCES = Path(__file__).with_name("hard_references.jsonl")


class Outcome(NamedTuple):
    """A fit and its scores. `is_wrong` is whether it says `ok` and should not."""

    name: str
    seed: int
    ml: bool
    verdict: str
    cause: str
    tier: str = ""
    seconds: float = 0.0
    is_wrong: bool = False
    reference_passed: bool = True
    scores: Scores = Scores()

    def flat(self) -> dict[str, Any]:
        fields = self._asdict()
        del fields["scores"]
        return fields | self.scores.flat() | {"is_exact": self.scores.are_exact}


def names(seeds: range) -> list[str]:
    numbers = range(len(hard_densities.RECIPES))
    own = [f"{hard_densities.KIND}/{number}/{seed}" for number in numbers for seed in seeds]
    return hard_problems.names(seeds) + own


def _kind(name: str) -> str:
    return name.split("/")[0]


def _is_identified(name: str) -> bool:
    return _kind(name) != hard_problems.UNIDENTIFIED


def _records(path: Path | None) -> list[dict[str, Any]]:
    return [*map(json.loads, path.read_text().splitlines())] if path and path.exists() else []


def _append(path: Path, record: dict[str, Any]) -> None:
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")


def references() -> dict[str, dict[str, Any]]:
    return {each["name"]: each for each in _records(REFERENCES)}


def marginals(reference: dict[str, Any]) -> Marginals:
    return Marginals(*(np.array(reference[field]) for field in Marginals._fields))


def _add_reference(name: str) -> None:
    if _kind(name) == hard_densities.KIND:
        found = hard_densities.posterior(*hard_densities.build(name))
    else:
        found = hard_reference.posterior(hard_problems.build(name))
    _append(REFERENCES, {"name": name} | found)


def _by_quadrature(name: str, start: np.ndarray) -> Marginals:
    """A maximum has no limits to compare, since ours allow for few groups."""
    recipe, y, x, groups = hard_problems.build(name)
    problem = quadrature.Problem(y, x, x[:, : recipe.effects], groups[0])
    found = quadrature.maximise(problem, recipe.family, start, (0, 300, 60)[recipe.effects])
    return Marginals.exact(np.c_[found.estimates, found.standard_errors, [[0, 1]] * len(start)])


def _suits_quadrature(name: str) -> bool:
    if _kind(name) == hard_densities.KIND:
        return False
    recipe = hard_problems.build(name).recipe
    is_plain = recipe.family in ("bernoulli", "poisson") and recipe.link is None
    return is_plain and recipe.effects <= 2 and len(recipe.levels) == 1


def fit(name: str, **options: Any) -> Any:
    if _kind(name) == hard_densities.KIND:
        recipe, data = hard_densities.build(name)
        model = pw.from_numpyro(recipe.model, "groups", index="group", rows=["y"])
        return pw.fit(model, data, **options)
    problem = hard_problems.build(name)
    family, link = problem.recipe.family, problem.recipe.link
    return pw.fit(problem.formula, problem.table, family=family, link=link, **options)


def judge(name: str, *, ml: bool = False, seed: int = 0) -> Outcome:
    start = time.perf_counter()
    try:
        summary = fit(name, ml=ml, seed=seed).summary()
    except pw.PlatewiseError as error:
        return Outcome(name=name, seed=seed, ml=ml, verdict="refused", cause=str(error))
    seconds, is_ok = round(time.perf_counter() - start, 2), summary.verdict == "ok"
    scores, is_right, passed = Scores(), False, True
    if _is_identified(name) and not ml:
        known = references()[name]
        scores = hard_scores.compare(summary.parameters, marginals(known))
        is_right, passed = scores.are_right, known["passed"]
    elif _is_identified(name) and is_ok:
        known = _by_quadrature(name, np.array([each[0] for each in summary.parameters.values()]))
        every = hard_scores.compare(summary.parameters, known)
        scores = Scores(mean=every.mean, sd=every.sd)
        is_right = scores.mean.excess <= hard_scores.MAX_MEAN_ERROR
    return Outcome(
        name=name,
        seed=seed,
        ml=ml,
        verdict=summary.verdict,
        cause=" ".join(problem.cause for problem in summary.problems),
        tier=summary.inference,
        seconds=seconds,
        is_wrong=is_ok and not is_right,
        reference_passed=passed,
        scores=scores,
    )


def _is_few_gaussian(name: str) -> bool:
    is_few = _kind(name) == hard_problems.FEW_GROUPS
    return is_few and hard_problems.build(name).recipe.family == "gaussian"


def report(table: pd.DataFrame) -> str:
    is_ok, is_identified = table.verdict == "ok", table.name.map(_is_identified)
    is_few = table.name.map(_is_few_gaussian) & ~table.ml
    parts = dict(list(table.groupby(table.name.map(_kind), sort=False)))
    parts |= {"all": table, "few groups, Gaussian": table[is_few]}
    tallies = pd.DataFrame({kind: hard_scores.tally(each) for kind, each in parts.items()}).T
    is_matched = is_few & is_ok & table.is_exact
    lines = [
        tallies.to_string(float_format="{:.3g}".format, na_rep=""),
        f"Identifiable problems that are ok: {is_ok[is_identified].sum()} of {is_identified.sum()}"
        f" ({is_ok[is_identified].mean():.1%})",
        f"Few Gaussian groups, ok and with sds, widths and limits within 10%: {is_matched.sum()}"
        f" of {is_few.sum()}",
    ]
    lists = {"Wrong ok": table.is_wrong, "Not ok": is_identified & ~is_ok}
    lists["Few Gaussian groups, unmatched"] = is_few & ~is_matched
    lines += [f"{title}: {', '.join(table.name[rows]) or 'none'}" for title, rows in lists.items()]
    return "\n".join(lines)


def _chosen(options: argparse.Namespace) -> list[str]:
    """The problems of one recipe go to one share, since they use one compiled program."""
    chosen = [x for x in names(range(*options.seeds)) if any(part in x for part in options.only)]
    if options.ml:
        chosen = [x for x in chosen if not _is_identified(x) or _suits_quadrature(x)]
    index, count = options.share
    recipes = list(dict.fromkeys(name.rpartition("/")[0] for name in chosen))[index::count]
    return [name for name in chosen if name.rpartition("/")[0] in recipes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seeds", type=int, nargs=2, default=(0, 5), help="the range of the problems' seeds")
    add("--only", nargs="+", default=[""], help="parts of the problems' names")
    add("--seed", type=int, default=0, help="the fits' seed")
    add("--out", type=Path, help="keep the outcomes here, and fit none that it has already")
    add("--share", type=int, nargs=2, default=(0, 1), help="do share I of N, counting from 0")
    add("--references", action="store_true", help=f"only add those that {REFERENCES.name} lacks")
    add("--ml", action="store_true")
    options = parser.parse_args()
    if not 0 <= options.share[0] < options.share[1]:
        parser.error("--share I N needs an I from 0 to N - 1.")
    chosen, known = _chosen(options), references()
    lacking = [x for x in chosen if _is_identified(x) and x not in known and not options.ml]
    if options.references:
        for name in lacking:
            _add_reference(name)
        return
    kept = _records(options.out)
    outcomes = {x["name"]: x for x in kept if (x["seed"], x["ml"]) == (options.seed, options.ml)}
    chosen = [name for name in chosen if name not in lacking]
    for name in chosen:
        if name not in outcomes:
            outcomes[name] = judge(name, ml=options.ml, seed=options.seed).flat()
            print(json.dumps(outcomes[name]), flush=True)
            if options.out:
                _append(options.out, outcomes[name])
    if chosen:
        print(report(pd.DataFrame([outcomes[name] for name in chosen])))
    if lacking:
        print(f"Left out, until --references adds theirs: {len(lacking)} problems.")


if __name__ == "__main__":
    main()
