"""Large panels from Parquet, in any row order, by one process or by two.

    python -m benchmarks scale sizes FOLDER 1e6 1e7 1e8
    python -m benchmarks scale processes FOLDER 1e7 --effects 4
    python -m benchmarks scale kill FOLDER 1e7

FOLDER keeps the tables, which take 22 bytes a row. Each has a tenth as many groups as rows. This
needs Linux, for `taskset` and for its count of the bytes that cross the loopback interface.
"""

import argparse
import math
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

lazy import numpy as np
lazy import pandas as pd

from benchmarks.harness import Run, elsewhere, platewise_fit, timed

COEFFICIENTS, SD, CORRELATION = (-1, 0.7, -0.5, 0.3, 0), (1.5, 0.8, 0.6, 0.5), 0.4
_ROWS_IN_A_FILE = 2_000_000
_EXCHANGES = """
import sys, time, numpy as np, platewise as pw
cluster, sums = pw.Cluster.join(sys.argv[1], 2, int(sys.argv[2])), np.ones(int(sys.argv[3]))
cluster.total(sums)
print(flush=True), sys.stdin.readline()
for _ in range(1000):
    cluster.total(sums)
print(flush=True), sys.stdin.readline()
"""


def write(path: Path, rows: int, size: int) -> None:
    """Every group has one row for certain, and all rows are in random order."""
    rng, count, slopes = np.random.default_rng(rows), rows // 10, COEFFICIENTS
    covariance = np.outer(SD[:size], SD[:size]) * np.where(np.eye(size), 1, CORRELATION)
    effects = rng.multivariate_normal(np.zeros(size), covariance, count)
    groups = rng.permutation(np.r_[np.arange(count), rng.integers(count, size=rows - count)])
    path.mkdir(parents=True)
    for number, group in enumerate(np.array_split(groups, -(-rows // _ROWS_IN_A_FILE))):
        x, b = rng.standard_normal((len(group), 4), np.float32), effects[group]
        eta = slopes[0] + x @ slopes[1:] + b[:, 0] + np.sum(b[:, 1:] * x[:, : size - 1], axis=1)
        table = pd.DataFrame(x, columns=["x1", "x2", "x3", "x4"])
        table = table.assign(g=group, y=(rng.logistic(size=len(eta)) < eta).astype(np.int8))
        table.to_parquet(path / f"{number:03}.parquet", index=False, use_dictionary=["y"])


def command(folder: Path, rows: int, size: int, options: list[str]) -> list[str]:
    if not (path := folder / f"panel-{rows}-{size}").exists():
        elsewhere(write, path, rows, size)
    formula = f"y ~ x1 + x2 + x3 + x4 + ({' + '.join(['1', 'x1', 'x2', 'x3'][:size])} | g)"
    return [*platewise_fit(path, formula, "bernoulli"), "--json", *options]


def described(run: Run) -> str:
    found = run.checked().answer["parameters"]
    size = sum(name.startswith("sd(") for name in found)
    truth = *COEFFICIENTS, *SD[:size], *[CORRELATION] * math.comb(size, 2)
    errors = [(x["estimate"] - t) / x["sd"] for x, t in zip(found.values(), truth, strict=True)]
    return (
        f"{run.answer['rows']:,} rows, {run.answer['groups']['g']:,} groups: {run.seconds:.1f} s, "
        f"{run.megabytes:.0f} MB, {run.answer['verdict']}, {run.answer['diagnostics']}, "
        f"standard errors from the truth {[round(each, 2) for each in errors]}"
    )


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def as_two(fit: list[str]) -> list[list[str]]:
    place = ["--coordinator", free_address(), "--processes", "2", "--process-id"]
    return [["taskset", "-c", number, *fit, *place, number] for number in "01"]


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def by_two(fit: list[str]) -> Run:
    first, second = as_two(fit)
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(subprocess.run, second, check=True)
        run = timed(first)
        other.result()
    return run


def exchange(numbers: int) -> str:
    """Measure one exchange of a sweep's sums, with all the protocol's own bytes."""
    address, pipes = free_address(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    commands = [[sys.executable, "-c", _EXCHANGES, address, each, str(numbers)] for each in "01"]
    pair, marks = [subprocess.Popen(each, bufsize=0, **pipes) for each in commands], []
    for _ in range(2):
        for process in pair:
            while process.stdout.readline().strip():
                pass
        marks.append((loopback_bytes(), time.perf_counter()))
        for process in pair:
            process.stdin.write(b"\n")
    for process in pair:
        process.communicate()
    size, seconds = (after - before for before, after in zip(*marks, strict=True))
    return f"{numbers} numbers: {size / 1000:.0f} bytes in all, {seconds:.2f} ms"


def processes(fit: list[str]) -> None:
    one, before = timed(["taskset", "-c", "0", *fit]), loopback_bytes()
    print("One process:", described(one), flush=True)
    two = by_two(fit)
    print("Two processes:", described(two))
    print(f"{one.seconds / two.seconds:.2f}x, {loopback_bytes() - before:,} bytes exchanged in all")
    # A value, and for nine derived parameters a score, its fourth powers and its outer product.
    print(exchange(1 + 2 * 9 + 9**2))


def kill(fit: list[str]) -> None:
    """Kill each process in turn, a while after the checkpoint has changed, and then finish."""
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint, written = Path(scratch, "run"), 0
        fit = [*fit, "--checkpoint", str(checkpoint)]
        for victim in (1, 0):
            pair = [subprocess.Popen(x, stderr=subprocess.PIPE, text=True) for x in as_two(fit)]
            while not checkpoint.exists() or checkpoint.stat().st_size <= written:
                assert all(each.poll() is None for each in pair), "It ended before it was killed."
                time.sleep(0.1)
            written, start = checkpoint.stat().st_size, time.perf_counter()
            pair[victim].kill()
            message, status = pair[1 - victim].communicate()[1], pair[1 - victim].returncode
            seconds = time.perf_counter() - start
            print(f"Killed {victim}. After {seconds:.1f} s, status {status}: {message[-600:]}")
        print("Resumed:", described(resumed := by_two(fit)))
    print("Never stopped:", described(straight := by_two(fit[:-2])))
    print("The same answer:", resumed.answer == straight.answer)


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", choices=["sizes", "processes", "kill"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", type=float, nargs="+")
    parser.add_argument("--effects", type=int, choices=[2, 3, 4], default=2)
    given, options = parser.parse_known_args()
    studies = {"sizes": lambda fit: print(described(timed(fit)), flush=True)}
    for rows in given.rows:
        fit = command(given.folder, int(rows), given.effects, options)
        (studies | {"processes": processes, "kill": kill})[given.study](fit)
