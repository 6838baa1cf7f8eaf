"""Race platewise against its peers, as whole processes, with accuracy beside every time.

glmmTMB needs R with the packages glmmTMB, data.table and jsonlite, and is skipped without it.
"""

import argparse
import math
import shutil
import sys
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
    header,
    in_python,
    in_r,
    platewise_fit,
    print_row,
    reported,
    timed,
)

R_PEERS, PYTHON_PEERS = Path(__file__).with_name("peers.R"), "benchmarks.race.peers"
REPEATS = 3
# By the number of effects: the nodes an axis, and those for the Hessian.
NODES = {1: (21, 21), 2: (13, 13), 3: (9, 6), 4: (7, 5)}
PEERS = ("mixedlm", "glmmTMB")
LIBRARY = """
import json, sys, platewise
fit = platewise.fit(sys.argv[1], sys.argv[3], family=sys.argv[2], ml=True)
print(json.dumps(fit.summary().to_dict()))
"""


def write_panel(name: str, path: str) -> tuple[str, str, int]:
    table = PANELS[name].simulate()
    table.to_csv(path, index=False)
    return PANELS[name].formula, PANELS[name].family, len(table)


def by_quadrature(name: str, start: list[float]) -> tuple[list[float], list[float], float]:
    panel, table = PANELS[name], PANELS[name].simulate()
    x, size = np.column_stack([np.ones(len(table)), table[list(PREDICTORS)]]), len(panel.sd)
    problem = quadrature.Problem(table.y.to_numpy(), x, x[:, :size], pd.factorize(table.g)[0])
    found = quadrature.maximise(problem, panel.family, np.array(start), *NODES[size])
    return found.estimates.tolist(), found.standard_errors.tolist(), found.log_likelihood


def accuracy(answer: dict[str, Any], truth: tuple[list[float], list[float], float]) -> list[str]:
    """Return the worst estimate's error in standard errors, and ours of the sd and likelihood."""
    ours = "parameters" in answer
    found = reported(answer, "estimate") if ours else answer["estimates"]
    cells = [f"{max(abs(a - b) / se for a, b, se in zip(found, *truth[:2], strict=True)):.2f}"]
    if not ours:
        return [*cells, "", "", ""]
    ratios = [sd / se for sd, se in zip(reported(answer, "sd"), truth[1], strict=True)]
    gap = f"{answer['log_likelihood'] - truth[2]:+.2f}" if "log_likelihood" in answer else ""
    return [*cells, f"{max(abs(ratio - 1) for ratio in ratios):.1%}", gap, answer["verdict"]]


def race(name: str, path: str, *, with_peers: bool, patience: float) -> None:
    formula, family, rows = elsewhere(write_panel, name, path)
    ours = [*platewise_fit(path, formula, family), "--json"]
    mine = {
        "platewise `--ml`": [*ours, "--ml"],
        "platewise `ml=True`, Python": [sys.executable, "-c", LIBRARY, formula, family, path],
        "platewise posterior": ours,
    }
    peers = {"mixedlm": in_python(PYTHON_PEERS, "mixedlm", name, path)}
    if shutil.which("Rscript"):
        peers["glmmTMB"] = in_r(R_PEERS, formula, family, path)
    if name == "binary-10k":
        peers["NumPyro NUTS"] = in_python(PYTHON_PEERS, "nuts", name, path)

    # Our repeats lie between the peers' runs, so that a machine's drift falls on both alike.
    runs: dict[str, list[Run]] = {tool: [] for tool in mine}
    waiting = list(peers.items()) if with_peers else []
    for _ in range(REPEATS):
        for tool, command in mine.items():
            runs[tool].append(timed(command))
        for tool, command in waiting[:1]:
            runs[tool] = [timed(command, patience * runs["platewise `--ml`"][-1].seconds)]
        waiting = waiting[1:]
    middle = {
        tool: sorted(each, key=lambda run: run.seconds)[len(each) // 2]
        for tool, each in runs.items()
    }
    first = runs["platewise `--ml`"][0].answer
    if first is None:
        raise SystemExit(f"platewise failed on {name}.")
    truth = elsewhere(by_quadrature, name, reported(first, "estimate"))
    maximisers = [middle[tool] for tool in PEERS if tool in middle]
    fastest = min((run for run in maximisers if run.answer or run.stopped), default=None)

    print(f"\n### {name}\n\n{rows:,} rows, {family}, `{formula}`\n")
    print(header("Tool", "Seconds", "Speed", "MB", "Error", "sd error", "log L error", "Verdict"))
    for tool, run in middle.items():
        speed = ""
        if fastest and run.answer:
            speed = f"{'over ' * fastest.stopped}{fastest.seconds / run.seconds:.1f}x"
        absent = [run.status, "", "", ""]
        cells = accuracy(run.answer, truth) if run.answer else absent
        print_row(tool, f"{run.seconds:.1f}", speed, f"{run.megabytes:.0f}", *cells)


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("panels", nargs="*", choices=PANELS, help="default: all")
    parser.add_argument("--no-peers", action="store_true", help="time platewise alone")
    parser.add_argument(
        "--patience", type=float, default=math.inf, help="stop a peer at this many times our time"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for panel_name in options.panels or PANELS:
            race(
                panel_name,
                f"{folder}/panel.csv",
                with_peers=not options.no_peers,
                patience=options.patience,
            )
