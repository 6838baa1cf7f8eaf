"""What the studies share: timing a process, keeping outcomes in a file, and Markdown tables.

It imports nothing large, because a child's peak memory starts from that of its parent.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

Record = dict[str, Any]

UNIT = [sys.executable, "-c", "import pandas"]
"""The process whose time is the unit of a small fit's."""

_SCRIPT = """
import json, sys, pandas, platewise
_, path, formula, family, *flags = sys.argv
fit = platewise.fit(formula, pandas.read_csv(path), family=family, ml="--ml" in flags)
print(fit.summary(), json.dumps(fit.summary().to_dict()), sep="\\n")
"""


class Run(NamedTuple):
    """A whole process, from its start to its end.

    Attributes:
        megabytes: Its peak resident memory.
        answer: The last JSON object that it printed, or an empty one. It is None if the process
            failed or was stopped.
        error: The last error that a quiet process printed, if it failed.
    """

    seconds: float
    processor_seconds: float
    megabytes: float
    answer: Record | None
    stopped: bool
    error: str

    @property
    def status(self) -> str:
        if self.answer is not None:
            return "finished"
        return "stopped" if self.stopped else "failed"

    def checked(self) -> Run:
        """End the study unless this process finished."""
        if self.answer is None:
            raise SystemExit(f"A timed process {self.status}. {self.error}")
        return self


def in_python(module: str, *arguments: object, python: str = sys.executable) -> list[str]:
    return [python, "-m", module, *map(str, arguments)]


def in_r(script: Path, *arguments: object) -> list[str]:
    return ["Rscript", str(script), *map(str, arguments)]


def platewise_fit(data: str | Path, formula: str, family: str) -> list[str]:
    return in_python("platewise", "fit", data, "--formula", formula, "--family", family)


def platewise_script(data: str, formula: str, family: str) -> list[str]:
    """The same from Python, where pandas reads the table. Of the flags it takes only `--ml`."""
    return [sys.executable, "-c", _SCRIPT, data, formula, family]


def glmm_fit(data: str, formula: str, family: str, nodes: int = 1) -> list[str]:
    return in_python("benchmarks.common.glmm_peer", data, formula, family, nodes)


def in_turns(commands: dict[str, list[str]], rounds: int) -> dict[str, Run]:
    """Return each command's median run. They take turns, so that drift falls on all alike."""
    runs = [{name: timed(command) for name, command in commands.items()} for _ in range(rounds)]
    return {
        name: sorted((each[name] for each in runs), key=lambda run: run.seconds)[rounds // 2]
        for name in commands
    }


def timed(
    command: list[str], limit: float = math.inf, *, cache: str | None = None, quiet: bool = False
) -> Run:
    """Run a command, and stop it after `limit` seconds.

    Its compilation caches are empty, unless `cache` is a folder that an earlier run filled.
    `quiet` keeps its standard error from the terminal.
    """
    with (
        tempfile.TemporaryDirectory() as empty,
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
    ):
        environment, start = _with_cache(cache or empty), time.perf_counter()
        process = subprocess.Popen(
            command, stdout=output, stderr=errors if quiet else None, env=environment
        )
        timer = threading.Timer(min(limit, threading.TIMEOUT_MAX), process.kill)
        timer.daemon = True
        timer.start()
        _, failed, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        timer.cancel()
        output.seek(0)
        errors.seek(0)
        return Run(
            seconds=seconds,
            processor_seconds=usage.ru_utime + usage.ru_stime,
            megabytes=usage.ru_maxrss / 1024,
            answer=None if failed else _last_object(output.read()),
            stopped=seconds >= limit,
            error=_last_error(errors.read()) if failed and quiet else "",
        )


def _with_cache(folder: str) -> dict[str, str]:
    """Point platewise, Numba and PyTensor at one folder, and JAX at none of its own."""
    environment = os.environ | {
        "XDG_CACHE_HOME": folder,
        "NUMBA_CACHE_DIR": folder,
        "PYTENSOR_FLAGS": f"base_compiledir={folder}",
    }
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    return environment


def _last_object(output: str) -> Record:
    """Return the last object that starts a line. A peer's own code may print before it."""
    start = f"\n{output}".rfind("\n{")
    return json.JSONDecoder().raw_decode(output, start)[0] if start >= 0 else {}


def _last_error(text: str) -> str:
    """Python's is its last line. R's runs from "Error" to "Execution halted"."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if lines[-1:] == ["Execution halted"]:
        first = max((at for at, line in enumerate(lines) if line.startswith("Error")), default=0)
        return " ".join(lines[first:-1])[:300]
    return lines[-1][:300] if lines else "It ended with no message."


def elsewhere[T](function: Callable[..., T], *arguments: object) -> T:
    """Call in a new process, which imports and compiles afresh and keeps its memory to itself."""
    with ProcessPoolExecutor(1, get_context("spawn"), _claim_every_core) as process:
        return process.submit(function, *arguments).result()


def _claim_every_core() -> None:
    """In a pool's worker, platewise would take one."""
    os.environ.setdefault("OMP_NUM_THREADS", str(os.process_cpu_count()))


def reported(summary: Record, field: str) -> list[float]:
    """Return one field of every parameter, from the JSON of a platewise summary."""
    return [parameter[field] for parameter in summary["parameters"].values()]


class Outcomes:
    """Records that are appended to a file as they are made, so that a stopped study can resume.

    `found` has the latest record for each tuple of values of the `key` fields. With no path,
    nothing is written.
    """

    def __init__(self, path: Path | None, *key: str) -> None:
        self.path, self.key = path, key
        lines = path.read_text().splitlines() if path and path.exists() else []
        self.found = {self._key_of(each): each for each in map(json.loads, filter(None, lines))}

    def add(self, record: Record) -> None:
        self.found[self._key_of(record)] = record
        if self.path:
            with self.path.open("a") as file:
                file.write(json.dumps(record) + "\n")

    def _key_of(self, record: Record) -> tuple:
        return tuple(record[field] for field in self.key)


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(*names: str) -> str:
    return f"{row(*names)}\n{'|---' * len(names)}|"


def print_row(*cells: object) -> None:
    """Show a row at once, since the next may be minutes away."""
    print(row(*cells), flush=True)
