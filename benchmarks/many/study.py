"""Maxima of many Poisson responses of 1,000 rows in 50 groups, by `fit_many` and by loops.

Each is timed in a new process, after its imports and one fit. glmm has 7 nodes, and runs both as
it comes and spared the refits for its likelihood-ratio tables. Processor seconds leave out those of
any workers.
"""

import argparse
import functools
import time
from collections.abc import Callable

lazy import glmm
lazy import numpy as np
lazy import pandas as pd

from benchmarks.harness import elsewhere, header, print_row
lazy import platewise as pw

FORMULA = "~ x + (1 | g)"
ROWS, GROUPS = 1000, 50

type Fitter = Callable[[pd.DataFrame, np.ndarray], np.ndarray]


def simulated(count: int) -> tuple[pd.DataFrame, np.ndarray]:
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=ROWS), rng.integers(GROUPS, size=ROWS)
    effects = rng.uniform(0.2, 0.8, count) * rng.normal(size=(GROUPS, count))
    eta = rng.normal(0.5, 0.5, count) + np.outer(x, rng.normal(0, 0.3, count)) + effects[g]
    return pd.DataFrame({"x": x, "g": pd.Categorical(g)}), rng.poisson(np.exp(eta))


def at_once(data: pd.DataFrame, responses: np.ndarray) -> np.ndarray:
    """Return each response's coefficients, and then their standard errors."""
    found = pw.fit_many(FORMULA, data, responses=responses, family="poisson", ml=True)
    return found[["estimate", "sd"]].to_numpy().T.reshape(2, -1, 3)[:, :, :2]


def by_glmm(data: pd.DataFrame, responses: np.ndarray, **options: str) -> np.ndarray:
    columns = {"x": data["x"].to_numpy(), "g": data["g"].astype(str).to_numpy()}
    fit = functools.partial(glmm.fit, formula="y" + FORMULA, family="poisson", nagq=7, **options)
    return np.array([[fit(columns | {"y": y}).beta for y in responses.T]])


def timed(fitter: Fitter, count: int) -> tuple[float, float, np.ndarray]:
    data, responses = simulated(count)
    fitter(data, responses[:, :1])
    start, processor = time.perf_counter(), time.process_time()
    found = fitter(data, responses)
    return time.perf_counter() - start, time.process_time() - processor, found


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--responses", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=3, help="the quickest is shown")
    options = parser.parse_args()
    fitters: dict[str, Fitter] = {
        "`fit_many`": at_once,
        "glmm": by_glmm,
        "glmm, Wald tests only": functools.partial(by_glmm, anova_test="Wald"),
    }
    rounds = [
        [elsewhere(timed, fitter, options.responses) for fitter in fitters.values()]
        for _ in range(options.rounds)
    ]
    estimates, errors = rounds[0][0][2]
    print(header("", "Seconds", "Processor seconds", "Worst coefficient's distance, in sd"))
    for name, runs in zip(fitters, zip(*rounds, strict=True), strict=True):
        seconds, processor, found = min(runs, key=lambda run: run[0])
        distance = np.abs((found[0] - estimates) / errors).max()
        print_row(name, f"{seconds:.2f}", f"{processor:.2f}", f"{distance:.4f}")
