"""Fit MovieLens, and print one JSON object. Arguments: default|local-iw FOLDER SEED"""

import json
import sys
from typing import Any

import numpy as np

import platewise as pw
from benchmarks.common import movielens


def fit(name: str, folder: str, seed: int) -> dict[str, Any]:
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


if __name__ == "__main__":
    name, folder, seed = sys.argv[1:]
    print(json.dumps(fit(name, folder, int(seed))))
