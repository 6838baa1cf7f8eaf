"""Race platewise against tuned NumPyro on MovieLens, as whole processes with no cache.

    uv run python benchmarks/movielens_race.py FOLDER [--no-peers]

`movielens_nuts.json` holds the mean and sd of mu and then psi, from 16,000 draws of NumPyro's NUTS.
"""

import json
import sys
from pathlib import Path
from typing import Any

from race import Run, timed

HERE = Path(__file__).parent
SEEDS = 3
OURS = {
    "default": "platewise, default",
    "local-iw": 'platewise, `LocalIW(16, covariance="diagonal", steps=600)`',
}
PEERS = {"semidais": "`AutoSemiDAIS`", "nuts": "NUTS, to 400 effective draws"}


def fit(name: str, folder: str, seed: int) -> dict[str, Any]:
    import movielens
    import numpy as np

    import platewise as pw

    method = None if name == "default" else pw.LocalIW(16, covariance="diagonal", steps=600)
    found = pw.fit(*movielens.hierarchy(movielens.load(folder)), method=method, seed=seed)
    summary, draws = found.summary().to_dict(), np.hstack([found.draws()[k] for k in ("mu", "psi")])
    return {
        "bound": summary.get("bound", summary.get("log_evidence")),
        "error": summary["monte_carlo_error"],
        "verdict": summary["verdict"],
        "mean": draws.mean(axis=0).tolist(),
        "sd": draws.std(axis=0).tolist(),
    }


def row(tool: str, runs: list[Run]) -> str:
    """Give the median time, and the worst of each error over the runs."""
    import numpy as np

    answers = [run.answer for run in runs if run.answer]
    if len(answers) < len(runs):
        return f"| {tool} | failed |"
    truth = json.loads((HERE / "movielens_nuts.json").read_text())
    mean, sd = (np.array([answer[key] for answer in answers]) for key in ("mean", "sd"))
    times = [a.get("training_seconds", run.seconds) for a, run in zip(answers, runs, strict=True)]
    lowest = min(answers, key=lambda answer: answer.get("bound", 0))
    cells = [
        f"{np.median(times):.1f}",
        f"{lowest['bound']:.1f} ± {lowest['error']:.1f}" if "bound" in lowest else "",
        f"{np.abs((mean - truth['mean']) / truth['sd']).max():.2f}",
        f"{np.abs(sd / truth['sd'] - 1).max():.0%}",
        ", ".join(sorted({answer.get("verdict", "") for answer in answers})),
    ]
    return f"| {tool} | {' | '.join(cells)} |"


def race(folder: str, *, with_peers: bool) -> None:
    runs: dict[str, list[Run]] = {tool: [] for tool in OURS.values()}
    waiting = list(PEERS.items()) if with_peers else []
    for seed in range(SEEDS):
        for name, tool in OURS.items():
            runs[tool].append(timed([sys.executable, __file__, folder, name, str(seed)]))
        for name, tool in waiting[seed : seed + 1]:
            runs[tool] = [timed([sys.executable, str(HERE / "movielens_peers.py"), name, folder])]
    print("| Tool | Seconds | Bound or evidence | Mean error | sd error | Verdict |")
    print("|---" * 6 + "|", *(row(*each) for each in runs.items()), sep="\n")


if __name__ == "__main__":
    match sys.argv[1:]:
        case [folder, name, seed]:
            print(json.dumps(fit(name, folder, int(seed))))
        case [folder, *flag] if flag in ([], ["--no-peers"]):
            race(folder, with_peers=not flag)
        case _:
            raise SystemExit(__doc__)
