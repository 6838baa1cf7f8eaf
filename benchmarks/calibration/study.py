"""How often 95% intervals hold the truth, on sets of short binary groups drawn from the prior.

lme4 needs R with that package and data.table.
"""

import argparse
import io
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import platewise as pw
from benchmarks.harness import header, in_r, print_row

PRIORS = {"Intercept": "Normal(0, 1)", "x": "Normal(0, 1)", "sd": "HalfNormal(2)"}
SIZES = np.tile([1, 2, 3, 4], 25)


def simulate(seed: int) -> tuple[np.ndarray, pd.DataFrame]:
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(len(SIZES)), SIZES)
    truth, x = np.r_[rng.normal(size=2), 2 * abs(rng.normal())], rng.normal(size=len(g))
    eta = truth[0] + truth[1] * x + truth[2] * rng.normal(size=len(SIZES))[g]
    return truth, pd.DataFrame({"set": seed, "y": 1 * (rng.logistic(eta) > 0), "x": x, "g": g})


def show(tool: str, truths: np.ndarray, limits: np.ndarray, note: str) -> None:
    """A set without limits is left out of that parameter's share."""
    covered = (limits[..., 0] <= truths) & (truths <= limits[..., 1])
    shares = covered.sum(axis=0) / np.isfinite(limits).all(axis=2).sum(axis=0)
    print_row(tool, *(f"{share:.1%}" for share in shares), note)


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sets", type=int, nargs="?", default=300)
    count = parser.parse_args().sets
    truths, tables = zip(*map(simulate, range(count)), strict=True)
    with tempfile.TemporaryDirectory() as folder:
        pd.concat(tables).to_csv(path := f"{folder}/sets.csv", index=False)
        command = in_r(Path(__file__).with_name("peers.R"), path)
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as peer:
            summaries = [
                pw.fit("y ~ x + (1 | g)", table, family="bernoulli", priors=PRIORS).summary()
                for table in tables
            ]
            print(f"A share's standard error is {np.sqrt(0.95 * 0.05 / count):.1%}.\n")
            print(header("Tool", "Intercept", "Slope", "Group sd", ""))
            limits = np.array([each.to_frame()[["lower", "upper"]] for each in summaries])
            note = f"{sum(each.verdict == 'ok' for each in summaries)} are `ok`"
            show("platewise", np.array(truths), limits, note)
            limits = np.genfromtxt(io.StringIO(peer.communicate()[0])).reshape(count, 3, 2)
    note = f"{np.isnan(limits).any(axis=(1, 2)).sum()} lack a limit"
    show("lme4", np.array(truths), limits, note)
