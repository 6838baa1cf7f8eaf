"""Race platewise against its peers, as whole processes, with accuracy beside every time.

    uv run --group benchmarks python benchmarks/race.py [PANEL ...] [--no-peers] [--patience N]

glmmTMB needs R with the packages glmmTMB, data.table and jsonlite, and is skipped without it.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).parent
REPEATS = 3
# By the number of effects: the nodes an axis, and those for the Hessian.
NODES = {1: (21, 21), 2: (13, 13), 3: (9, 6), 4: (7, 5)}
PEERS = ("mixedlm", "glmmTMB")
LIBRARY = """
import json, sys, platewise
fit = platewise.fit(sys.argv[1], sys.argv[3], family=sys.argv[2], ml=True)
print(json.dumps(fit.summary().to_dict()))
"""


class Run(NamedTuple):
    seconds: float
    megabytes: float
    answer: dict[str, Any] | None
    stopped: bool


def timed(command: list[str], limit: float = math.inf) -> Run:
    """Run a command with an empty compilation cache, for at most `limit` seconds."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as output:
        environment = os.environ | {"XDG_CACHE_HOME": cache}
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, env=environment)
        timer = threading.Timer(min(limit, threading.TIMEOUT_MAX), process.kill)
        timer.daemon = True
        timer.start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        timer.cancel()
        output.seek(0)
        answer = None if status else json.load(output)
        return Run(seconds, usage.ru_maxrss / 1024, answer, seconds >= limit)


def elsewhere(function: Any, *arguments: Any) -> Any:
    """Call in another process. A child's peak memory starts from that of its parent."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def write_panel(name: str, path: str) -> tuple[str, str, int]:
    from panels import PANELS

    table = PANELS[name].simulate()
    table.to_csv(path, index=False)
    return PANELS[name].formula, PANELS[name].family, len(table)


def by_quadrature(name: str, start: list[float]) -> tuple[list[float], list[float], float]:
    import numpy as np
    import pandas as pd
    import quadrature
    from panels import PANELS, PREDICTORS

    panel, table = PANELS[name], PANELS[name].simulate()
    x, size = np.column_stack([np.ones(len(table)), table[list(PREDICTORS)]]), len(panel.sd)
    problem = quadrature.Problem(table.y.to_numpy(), x, x[:, :size], pd.factorize(table.g)[0])
    found = quadrature.maximise(problem, panel.family, np.array(start), *NODES[size])
    return found.estimates.tolist(), found.standard_errors.tolist(), found.log_likelihood


def reported(answer: dict[str, Any], field: str) -> list[float]:
    return [parameter[field] for parameter in answer["parameters"].values()]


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
    python, ours = sys.executable, ["-m", "platewise", "fit", path, "--json"]
    ours += ["--formula", formula, "--family", family]
    mine = {
        "platewise `--ml`": [python, *ours, "--ml"],
        "platewise `ml=True`, Python": [python, "-c", LIBRARY, formula, family, path],
        "platewise posterior": [python, *ours],
    }
    peers = {"mixedlm": [python, str(HERE / "peers.py"), "mixedlm", name, path]}
    if shutil.which("Rscript"):
        peers["glmmTMB"] = ["Rscript", str(HERE / "glmmtmb.R"), formula, family, path]
    if name == "binary-10k":
        peers["NumPyro NUTS"] = [python, str(HERE / "peers.py"), "nuts", name, path]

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
    rivals = [middle[tool] for tool in PEERS if tool in middle]
    fastest = min((run for run in rivals if run.answer or run.stopped), default=None)

    print(f"\n### {name}\n\n{rows:,} rows, {family}, `{formula}`\n")
    print("| Tool | Seconds | Speed | MB | Error | sd error | log L error | Verdict |")
    print("|---" * 8 + "|")
    for tool, run in middle.items():
        speed = ""
        if fastest and run.answer:
            speed = f"{'over ' * fastest.stopped}{fastest.seconds / run.seconds:.1f}x"
        absent = ["stopped" if run.stopped else "failed", "", "", ""]
        cells = accuracy(run.answer, truth) if run.answer else absent
        cells = [tool, f"{run.seconds:.1f}", speed, f"{run.megabytes:.0f}", *cells]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("panels", nargs="*", help="names from panels.py (default: all)")
    parser.add_argument("--no-peers", action="store_true", help="time platewise alone")
    parser.add_argument(
        "--patience", type=float, default=math.inf, help="stop a peer at this many times our time"
    )
    options = parser.parse_args()
    from panels import PANELS

    with tempfile.TemporaryDirectory() as folder:
        for panel_name in options.panels or PANELS:
            race(
                panel_name,
                f"{folder}/panel.csv",
                with_peers=not options.no_peers,
                patience=options.patience,
            )
