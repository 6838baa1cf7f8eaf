"""Race platewise against tuned NumPyro on MovieLens, as whole processes with no cache.

`long_nuts.json` holds the mean and sd of mu and then psi, from 16,000 draws of NumPyro's NUTS.
"""

import argparse
import json
from pathlib import Path

lazy import numpy as np

from benchmarks.harness import Run, header, in_python, print_row, timed

HERE = Path(__file__).parent
SEEDS = 3
OURS = {
    "default": "platewise, default",
    "local-iw": 'platewise, `LocalIW(16, covariance="diagonal", steps=600)`',
}
PEERS = {"semidais": "`AutoSemiDAIS`", "nuts": "NUTS, to 400 effective draws"}


def described(runs: list[Run]) -> list[str]:
    """Give the median time, and the worst of each error over the runs."""
    answers = [run.answer for run in runs if run.answer]
    if len(answers) < len(runs):
        return ["failed"]
    truth = json.loads((HERE / "long_nuts.json").read_text())
    mean, sd = (np.array([answer[key] for answer in answers]) for key in ("mean", "sd"))
    times = [a.get("training_seconds", run.seconds) for a, run in zip(answers, runs, strict=True)]
    lowest = min(answers, key=lambda answer: answer.get("bound", 0))
    return [
        f"{np.median(times):.1f}",
        f"{lowest['bound']:.1f} ± {lowest['error']:.1f}" if "bound" in lowest else "",
        f"{np.abs((mean - truth['mean']) / truth['sd']).max():.2f}",
        f"{np.abs(sd / truth['sd'] - 1).max():.0%}",
        ", ".join(sorted({answer.get("verdict", "") for answer in answers})),
    ]


def race(folder: str, *, with_peers: bool) -> None:
    runs: dict[str, list[Run]] = {tool: [] for tool in OURS.values()}
    waiting = list(PEERS.items()) if with_peers else []
    for seed in range(SEEDS):
        for name, tool in OURS.items():
            runs[tool].append(timed(in_python("benchmarks.movielens.ours", name, folder, seed)))
        for name, tool in waiting[seed : seed + 1]:
            runs[tool] = [timed(in_python("benchmarks.movielens.peers", name, folder))]
    print(header("Tool", "Seconds", "Bound or evidence", "Mean error", "sd error", "Verdict"))
    for tool, each in runs.items():
        print_row(tool, *described(each))


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="the folder of ml-latest-small")
    parser.add_argument("--no-peers", action="store_true", help="time platewise alone")
    options = parser.parse_args()
    race(options.folder, with_peers=not options.no_peers)
