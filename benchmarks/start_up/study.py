"""Where the time of a first fit goes: importing, compiling, and the fit itself.

A second fit in the same process compiles nothing, so its time is that of the fit itself.
"""

import argparse
import importlib
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import elsewhere, header, print_row
lazy from benchmarks.operations.cases import CASES

FAMILIES = "gaussian", "poisson", "bernoulli", "beta", "hurdle_negative_binomial"


def stages(data: str, formula: str | None, options: dict[str, Any]) -> list[float]:
    marks = [time.perf_counter()]
    importlib.import_module("platewise.mixed.fitting" if formula else "platewise.deep.fitting")
    pw = importlib.import_module("platewise")

    for _ in range(2):
        marks.append(time.perf_counter())
        pw.fit(formula or pw.DeepLatent(8, (64,)), data, **options)
    imported, first, second = (
        marks[1] - marks[0],
        marks[2] - marks[1],
        time.perf_counter() - marks[2],
    )
    return [imported, first - second, second]


def main(parser: argparse.ArgumentParser) -> None:
    parser.parse_args()
    print(header("Operation", "Rows", "Importing", "Compiling", "Fitting"))
    named = {case.name: case for case in CASES}
    chosen = [("ml poisson", "small"), *((f"ml {each}", "large") for each in FAMILIES)]
    for name, size in [*chosen, ("deep fit mcmc-em", "large")]:
        job = named[name].job
        with tempfile.TemporaryDirectory() as folder:
            rows = named[name].table.write(size, Path(folder))
            if "formula" in job:
                task = f"{folder}/data.csv", job["formula"], job["options"]
            else:
                options = {"epochs": job["epochs"][size], "batch_size": job["batch_size"]}
                task = f"{folder}/data.npy", None, options
            cells = (f"{each:.1f}" for each in elsewhere(stages, *task))
        print_row(name, rows, *cells)
