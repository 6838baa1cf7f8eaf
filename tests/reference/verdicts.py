"""Fit a hard problem, and score its means and intervals against a reference.

An `ok` is wrong if a mean is more than 0.2 sd off, or a 95% interval more than 12% too wide or
narrow, beyond two of the reference's standard errors. On an unidentified problem it always is.
The estimates of a maximum that says `ok` are compared with quadrature, where that applies.
"""

import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import platewise as pw

from . import hard_densities, hard_problems, hard_scores, quadrature
from .hard_marginals import Marginals
from .hard_scores import Scores

REFERENCES = Path(__file__).parent / "stored/hard_references.jsonl"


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
    densities = [f"{hard_densities.KIND}/{number}/{seed}" for number in numbers for seed in seeds]
    return hard_problems.names(seeds) + densities


def kind_of(name: str) -> str:
    return name.split("/")[0]


def is_identified(name: str) -> bool:
    return kind_of(name) != hard_problems.UNIDENTIFIED


def references() -> dict[str, dict[str, Any]]:
    return {each["name"]: each for each in map(json.loads, REFERENCES.read_text().splitlines())}


def marginals(reference: dict[str, Any]) -> Marginals:
    return Marginals(*(np.array(reference[field]) for field in Marginals._fields))


def _by_quadrature(name: str, start: np.ndarray) -> Marginals:
    """A maximum has no limits to compare, since ours allow for few groups."""
    recipe, y, x, groups = hard_problems.build(name)
    problem = quadrature.Problem(y, x, x[:, : recipe.effects], groups[0])
    found = quadrature.maximise(problem, recipe.family, start, (0, 300, 60)[recipe.effects])
    return Marginals.exact(np.c_[found.estimates, found.standard_errors, [[0, 1]] * len(start)])


def suits_quadrature(name: str) -> bool:
    if kind_of(name) == hard_densities.KIND:
        return False
    recipe = hard_problems.build(name).recipe
    is_plain = recipe.family in ("bernoulli", "poisson") and recipe.link is None
    return is_plain and recipe.effects <= 2 and len(recipe.levels) == 1


def fit(name: str, **options: Any) -> Any:
    if kind_of(name) == hard_densities.KIND:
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
    if is_identified(name) and not ml:
        known = references()[name]
        scores = hard_scores.compare(summary.parameters, marginals(known))
        is_right, passed = scores.are_right, known["passed"]
    elif is_identified(name) and is_ok:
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
