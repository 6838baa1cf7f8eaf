"""Race platewise against its peers, as whole processes, with accuracy beside every time.

Speeds are against the fastest peer's maximum, and against glmm's quadrature. Errors are from our
own adaptive quadrature or, for a family that it lacks, from glmm's with our standard errors.
glmmTMB needs R with the packages glmmTMB, data.table and jsonlite, and is skipped without it.
"""

import argparse
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

lazy import numpy as np
lazy import pandas as pd
lazy from reference import quadrature
lazy from reference.panels import PANELS, PREDICTORS

from benchmarks.harness import (
    Run,
    elsewhere,
    glmm_fit,
    header,
    in_python,
    in_r,
    in_turns,
    platewise_fit,
    platewise_script,
    print_row,
    reported,
    timed,
)

R_PEERS, PYTHON_PEERS = Path(__file__).with_name("peers.R"), "benchmarks.race.peers"
# By the number of effects: the nodes an axis, and those for the Hessian.
NODES = {1: (21, 21), 2: (13, 13), 3: (9, 6), 4: (7, 5)}
GLMM_NODES = {1: 9, 2: 7, 3: 5}
BY_QUADRATURE = "bernoulli", "poisson"
ML, LAPLACE, QUADRATURE = "platewise `--ml`", "glmm", "glmm, quadrature"
SLOW = "mixedlm", "glmmTMB", "NUTS"

Truth = tuple[list[float], list[float], float]
"""The exact estimates, their standard errors, and the log-likelihood."""


def write_panel(name: str, path: str) -> tuple[str, str, int]:
    table = PANELS[name].simulate()
    table.to_csv(path, index=False)
    return PANELS[name].formula, PANELS[name].family, len(table)


def by_quadrature(name: str, start: list[float]) -> Truth:
    panel, table = PANELS[name], PANELS[name].simulate()
    x, size = np.column_stack([np.ones(len(table)), table[list(PREDICTORS)]]), len(panel.sd)
    problem = quadrature.Problem(table.y.to_numpy(), x, x[:, :size], pd.factorize(table.g)[0])
    found = quadrature.maximise(problem, panel.family, np.array(start), *NODES[size])
    return found.estimates.tolist(), found.standard_errors.tolist(), found.log_likelihood


def accuracy(answer: dict[str, Any], truth: Truth) -> list[str]:
    """Return the worst estimate's error in standard errors, ours of the sd, and that of log L."""
    ours = "parameters" in answer
    found = reported(answer, "estimate") if ours else answer["estimates"]
    cells = [f"{max(abs(a - b) / se for a, b, se in zip(found, *truth[:2], strict=True)):.2f}"]
    gap = f"{answer['log_likelihood'] - truth[2]:+.2f}" if "log_likelihood" in answer else ""
    if not ours:
        return [*cells, "", gap, ""]
    ratios = [sd / se for sd, se in zip(reported(answer, "sd"), truth[1], strict=True)]
    return [*cells, f"{max(abs(ratio - 1) for ratio in ratios):.1%}", gap, answer["verdict"]]


def contest(name: str, table: tuple[str, str, str], options: argparse.Namespace) -> dict[str, Run]:
    """Time platewise and glmm in turns, and then each slow peer once."""
    (path, formula, family), ours = table, [*platewise_fit(*table), "--json"]
    quick = {
        ML: [*ours, "--ml"],
        "platewise `ml=True`, Python": [*platewise_script(*table), "--ml"],
        "platewise posterior": ours,
        LAPLACE: glmm_fit(*table),
    }
    if family != "gaussian" and (nodes := GLMM_NODES.get(len(PANELS[name].sd))):
        quick[QUADRATURE] = glmm_fit(*table, nodes)
    slow = {}
    if family in BY_QUADRATURE:
        slow["mixedlm"] = in_python(PYTHON_PEERS, "mixedlm", name, path)
        if shutil.which("Rscript"):
            slow["glmmTMB"] = in_r(R_PEERS, formula, family, path)
    if name == "binary-10k":
        slow["NUTS"] = in_python(PYTHON_PEERS, "nuts", name, path)

    def chosen(commands: dict[str, list[str]]) -> dict[str, list[str]]:
        return {x: commands[x] for x in commands if not any(word in x for word in options.skip)}

    runs = in_turns(chosen(quick), options.rounds)
    limit = options.patience * runs[ML].checked().seconds
    return runs | {tool: timed(command, limit) for tool, command in chosen(slow).items()}


def truth_of(name: str, runs: dict[str, Run]) -> Truth | None:
    family, ours = PANELS[name].family, runs[ML].checked().answer or {}
    if family in BY_QUADRATURE:
        return elsewhere(by_quadrature, name, reported(ours, "estimate"))
    exact = runs.get(LAPLACE if family == "gaussian" else QUADRATURE)
    if exact is None or exact.answer is None:
        return None
    return exact.answer["estimates"], reported(ours, "sd"), exact.answer["log_likelihood"]


def race(name: str, path: str, options: argparse.Namespace) -> None:
    formula, family, rows = elsewhere(write_panel, name, path)
    runs = contest(name, (path, formula, family), options)
    truth = truth_of(name, runs)
    maximisers = [runs[x] for x in (LAPLACE, QUADRATURE, "mixedlm", "glmmTMB") if x in runs]
    fastest = min((run for run in maximisers if run.answer or run.stopped), default=None)

    print(f"\n### {name}\n\n{rows:,} rows, {family}, `{formula}`\n")
    errors = "Error", "sd error", "log L error", "Verdict"
    print(header("Tool", "Seconds", "Speed", "Against quadrature", "MB", *errors))
    for tool, run in runs.items():
        speeds = [
            f"{'over ' * peer.stopped}{peer.seconds / run.seconds:.2f}x"
            if peer and peer.status != "failed" and run.answer
            else ""
            for peer in (fastest, runs.get(QUADRATURE))
        ]
        cells = accuracy(run.answer, truth) if run.answer and truth else [run.status, "", "", ""]
        print_row(tool, f"{run.seconds:.2f}", *speeds, f"{run.megabytes:.0f}", *cells)


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("panels", nargs="*", choices=PANELS, help="default: all")
    optional = [*SLOW, LAPLACE, "quadrature", "posterior"]
    parser.add_argument("--skip", nargs="+", default=[], choices=optional, help="leave these out")
    parser.add_argument("--rounds", type=int, default=3, help="the runs of platewise and glmm")
    parser.add_argument(
        "--patience",
        type=float,
        default=math.inf,
        help="stop a slow peer at this multiple of ours",
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for panel_name in options.panels or PANELS:
            race(panel_name, f"{folder}/panel.csv", options)
