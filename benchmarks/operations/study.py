"""Time every public operation, on a small and a large input, beside the fastest peer.

A time is that of a whole process, with an empty compilation cache. A case runs if its name holds
any WORD. Each result is written as it comes, in place of that case's last one.

To hold the run to about 20 minutes, most cases take one of the two interfaces, and a large input
gets the two peers that are likeliest to be fastest. A peer is stopped at --patience times our time,
or sooner once it is slower than both platewise and another peer. We are stopped after a minute.

The peers in R need data.table and jsonlite, and lme4, glmmTMB, ordinal or emmeans.
"""

import argparse
import functools
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import Outcomes, timed
from benchmarks.operations import cases, report
from benchmarks.operations.cases import CASES, PEERS, SAVED, Case, Job
from benchmarks.operations.tables import SIZES, imputation_error

Outcome = dict[str, Any]
RESULTS = Path(tempfile.gettempdir(), "platewise-operations.jsonl")
MAX_SECONDS, LARGE_PEERS = 60, 2
KEPT = ("inside", "verdict", "bound", "log_likelihood", "effective_draws")


def execute(command: list[str], limit: float) -> Outcome:
    """Return the `status` (finished, stopped or failed), `seconds`, and `answer` or `error`."""
    run = timed(command, limit, quiet=True)
    details = {"finished": {"answer": run.answer}, "stopped": {}, "failed": {"error": run.error}}
    return {"seconds": round(run.seconds, 3), "status": run.status} | details[run.status]


def distance(estimates: dict[str, float], ours: dict[str, Any]) -> dict[str, float]:
    """Return the worst distance of a fixed effect, and of a group sd, in our standard errors."""
    found: dict[str, float] = {}
    for name, parameter in ours.items():
        if name in estimates and parameter["sd"]:
            kind = "sd" if name.startswith("sd(") else "fixed"
            gap = abs(float(estimates[name]) - parameter["estimate"]) / parameter["sd"]
            found[kind] = round(max(found.get(kind, 0), math.inf if math.isnan(gap) else gap), 3)
    return found


class Bench:
    """One run's inputs, saved fits and peers' results, each made when it is first needed."""

    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self.folder, self.options = folder, options
        self.shapes: dict[Path, str] = {}
        self.saved: set[tuple[str, Path]] = set()
        self.raced: dict[str, Outcome] = {}

    def race(self, case: Case, size: str) -> dict[str, Any]:
        job = self.job(case, size, case.job) | {"needs": case.needs}
        commands = {"Python": cases.in_library(job), "command": cases.on_command_line(job)}
        ours = {
            interface: self.attempt("platewise", case, size, command, MAX_SECONDS)
            for interface, command in commands.items()
            if command and (self.options.thorough or interface in case.interfaces)
        }
        finished = [each for each in ours.values() if each["status"] == "finished"]
        our_seconds = max((each["seconds"] for each in finished), default=10.0)
        reference = finished[0]["answer"].get("parameters", {}) if finished else {}
        peers, limit = {}, self.options.patience * our_seconds
        for name in case.peers:
            if not is_installed(name, self.python(name)):
                peers[name] = {"status": "absent"}
                continue
            tried = sum(each["status"] in ("finished", "stopped") for each in peers.values())
            if size == "large" and tried >= LARGE_PEERS and not self.options.thorough:
                break
            peers[name] = found = self.peer(name, case, size, job, limit)
            if found["status"] == "finished":
                limit = min(limit, max(found["seconds"], our_seconds))
        return {
            "case": case.name,
            "size": size,
            "input": self.shapes[Path(job["folder"])],
            "ours": {name: _record(each, {}) for name, each in ours.items()},
            "peers": {name: _record(each, reference) for name, each in peers.items()},
        }

    def peer(self, name: str, case: Case, size: str, job: Job, limit: float) -> Outcome:
        """A peer does not repeat a fit for each of our ways to the same answer."""
        command = cases.in_peer(name, self.python(name), cases.for_peers(job))
        old = self.raced.get(key := json.dumps(command))
        if old is None or (old["status"] == "stopped" and old["seconds"] < 0.8 * limit):
            self.raced[key] = self.attempt(name, case, size, command, limit)
        return self.raced[key]

    def attempt(
        self, tool: str, case: Case, size: str, command: list[str], limit: float
    ) -> Outcome:
        if failure := self.prepare(tool, case, size):
            return failure
        folder = self.folder / case.table.name(size)
        for old in folder.glob("out.*"):
            old.unlink()
        outcome = execute(command, limit)
        if case.name == "deep impute" and outcome["status"] == "finished":
            outcome["imputation_error"] = imputation_error(folder, folder / "out.npy")
        return outcome

    def prepare(self, tool: str, case: Case, size: str) -> Outcome | None:
        """Have the tool save the fits that the case opens. Return only a failure."""
        tool, folder = cases.SAVERS.get(tool), self.folder / case.table.name(size)
        missing = [name for name in case.needs if (tool, folder / name) not in self.saved]
        if tool is None or not missing:
            return None
        jobs = [self.job(case, size, SAVED[name]) | {"keep": name} for name in missing]
        is_ours = tool == "platewise"
        command = cases.in_library(*jobs) if is_ours else cases.in_peer(tool, sys.executable, *jobs)
        outcome = execute(command, MAX_SECONDS)
        if outcome["status"] != "finished":
            return {
                "status": "failed",
                "error": f"Making its fit: {outcome.get('error', 'stopped')}",
            }
        self.saved |= {(tool, folder / name) for name in missing}
        return None

    def job(self, case: Case, size: str, job: Job) -> Job:
        folder = self.folder / case.table.name(size)
        if folder not in self.shapes:
            folder.mkdir()
            self.shapes[folder] = case.table.write(size, folder)
        job = job | {"folder": str(folder)}
        return job | {"epochs": job["epochs"][size]} if "epochs" in job else job

    def python(self, peer: str) -> str:
        return self.options.bambi_python if peer == "Bambi" else sys.executable


def _record(outcome: Outcome, reference: dict[str, Any]) -> Outcome:
    answer = outcome.get("answer", {})
    record = {name: value for name, value in outcome.items() if name != "answer"}
    record |= {name: answer[name] for name in KEPT if answer.get(name) is not None}
    gaps = distance(answer.get("estimates", {}), reference)
    return record | {"distance": gaps} if gaps else record


@functools.cache
def is_installed(peer: str, python: str) -> bool:
    """Load the peer's packages, which also spares its first timing a cold disk."""
    worker, packages = PEERS[peer]
    command = [python, "-c", f"import {', '.join(packages)}"]
    if worker == cases.IN_R:
        loads = [f"loadNamespace('{name}')" for name in (*packages, "data.table", "jsonlite")]
        command = ["Rscript", "-e", "; ".join(loads)]
    if shutil.which(command[0]) is None:
        return False
    return subprocess.run(command, capture_output=True).returncode == 0


def run(chosen: list[Case], options: argparse.Namespace, results: Outcomes) -> None:
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        # Matplotlib's list of fonts is made once for an installation, and so is not timed.
        os.environ["MPLCONFIGDIR"] = f"{folder}/matplotlib"
        subprocess.run([sys.executable, "-c", "import matplotlib.font_manager, jax"], check=True)
        bench = Bench(Path(folder), options)
        for case in chosen:
            for size in [options.size] if options.size else SIZES:
                result = bench.race(case, size)
                results.add(result)
                minutes = (time.perf_counter() - started) / 60
                print(f"[{minutes:4.1f} min] {report.line(result)}", file=sys.stderr, flush=True)


def main(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("words", nargs="*", metavar="WORD", help="parts of the cases' names (default: all)")
    add("--size", choices=SIZES, help="one size only")
    add("--patience", type=float, default=3, help="stop a peer at this many times our time")
    add("--thorough", action="store_true", help="both interfaces and every peer, in every case")
    add("--bambi-python", default=sys.executable, help="an interpreter with Bambi and nutpie")
    add("--results", type=Path, default=RESULTS, help=f"the file of results (default: {RESULTS})")
    add("--report", action="store_true", help="run nothing, and print that file's tables")
    add("--list", action="store_true", help="run nothing, and print the cases")
    options = parser.parse_args()
    for word in options.words:
        if not any(word in case.name for case in CASES):
            parser.error(f"No case has {word!r} in its name. See --list.")
    chosen = [case for case in CASES if any(word in case.name for word in options.words or [""])]
    if options.list:
        for case in chosen:
            print(f"{case.name} ({', '.join(case.interfaces)}): {', '.join(case.peers) or 'alone'}")
        return
    results = Outcomes(options.results, "case", "size")
    if not options.report:
        run(chosen, options, results)
    elif not options.results.exists():
        parser.error(f"There are no results in {options.results}.")
    sizes = [options.size] if options.size else SIZES
    print(report.tables(results.found, chosen, sizes))
