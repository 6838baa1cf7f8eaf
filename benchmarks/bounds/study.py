"""Compare the five bounds against K, with diagonal Gaussians throughout.

Each result is added to a file as it is made, so a run that was stopped carries on from there.
One worker runs on each core. The file's seconds are its processor time for compiling and training.
"""

import argparse
import functools
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

lazy import jax
lazy import numpy as np

from benchmarks import ROOT
from benchmarks.harness import Outcomes
lazy import platewise as pw
lazy from benchmarks.bounds.report import report
lazy from benchmarks.common import movielens, regression
lazy from platewise.inference import methods
lazy from platewise.inference.job import Job
lazy from platewise.inference.stochastic import bound_fit
lazy from platewise.inference.stochastic.bounds.training import estimate_bound
lazy from platewise.model.hierarchy import densities

COUNTS = (1, 5, 10, 15, 50)
METHODS = [("elbo", 1)] + [
    (name, count)
    for count in COUNTS
    for name in ("local-iw", "local-ais", "global-iw", "global-ais")
]
REGRESSIONS = [
    f"{size} {groups} {pattern}"
    for groups in (10, 100, 1000)
    for size in (5, 20)
    for pattern in ("balanced", "unbalanced")
]
MOVIELENS = ["movielens 20", "movielens all"]
SEEDS, STEPS = 3, 1000


@functools.cache
def table_of(case: str, folder: str | None) -> Any:
    if case in MOVIELENS:
        return movielens.load(str(folder), 20 if case.endswith("20") else None)
    size, groups, pattern = case.split()
    return regression.simulate(int(size), int(groups), getattr(regression, pattern.upper()))


def problem(case: str, folder: str | None) -> tuple[Any, Any]:
    return (movielens if case in MOVIELENS else regression).hierarchy(table_of(case, folder))


def evidence(case: str, folder: str | None) -> dict[str, Any]:
    """MovieLens has no independent evidence, so it gets that of the default fit."""
    if case in MOVIELENS:
        found = pw.fit(*problem(case, folder)).summary().to_dict()
        return {"values": [found["log_evidence"]], "errors": [found["monte_carlo_error"]]}
    value, error = regression.log_evidence(table_of(case, folder))
    return {"values": [value], "errors": [error]}


def bounds(case: str, name: str, count: int, folder: str | None) -> dict[str, Any]:
    """Train and measure alone, without the checks and draws of a whole fit."""
    model, data = problem(case, folder)
    most_draws = int(np.clip(2e6 / len(data.group), 32, 1024))

    def train(seed: int, steps: int) -> tuple[float, Any]:
        method = methods.named(name)(count, covariance="diagonal", steps=steps)
        start = time.process_time()
        trainer = bound_fit.trained(np.random.default_rng(seed), job, method)[0]
        return time.process_time() - start, trainer

    with jax.enable_x64():
        job = Job(densities(model, ml=False), data, log_concave=True)
        compiling, found = train(0, 1)[0], []
        for seed in range(SEEDS if len(data.sizes) <= 100 else SEEDS - 1):
            seconds, trainer = train(seed, STEPS)
            value, error = estimate_bound(
                np.random.default_rng(seed), trainer, most_draws, job.executor
            )
            found.append((value, error, compiling + seconds))
    jax.clear_caches()
    return dict(zip(("values", "errors", "seconds"), zip(*found, strict=True), strict=True))


def work(case: str, name: str, count: int, folder: str | None) -> dict[str, Any]:
    found = evidence(case, folder) if name == "evidence" else bounds(case, name, count, folder)
    return {"case": case, "method": name, "K": count} | found


def take_a_core(cores: Any) -> None:
    """This must precede JAX's first thread, which is why the module's imports are lazy."""
    if hasattr(os, "sched_setaffinity"):
        core = cores.get()
        cores.put(core)
        os.sched_setaffinity(0, {core})


def run(cases: list[str], folder: str | None, path: Path) -> list[dict[str, Any]]:
    """Return the results for `cases`, working out those that the file lacks."""
    results = Outcomes(path, "case", "method", "K")
    tasks = [(case, *method) for case in cases for method in [("evidence", 0), *METHODS]]
    context = multiprocessing.get_context("spawn")
    cores = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))(0)
    queue = context.Queue()
    for core in cores:
        queue.put(core)
    with ProcessPoolExecutor(len(cores), context, take_a_core, (queue,)) as pool:
        futures = [pool.submit(work, *task, folder) for task in tasks if task not in results.found]
        for future in as_completed(futures):
            results.add(future.result())
    return [each for each in results.found.values() if each["case"] in cases]


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--movielens", help="the folder of ml-latest-small (default: skip it)")
    parser.add_argument("--results", type=Path, default=Path("bounds.jsonl"))
    parser.add_argument("--figures", type=Path, default=ROOT / "docs")
    options = parser.parse_args()
    chosen = REGRESSIONS + (MOVIELENS if options.movielens else [])
    measured = run(chosen, options.movielens, options.results)

    report(measured, chosen, options.figures)
