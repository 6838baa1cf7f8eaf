"""Do a job in Bambi. Its interpreter may be older than ours, so nothing here is a lazy import."""

import bambi
import pandas as pd

from benchmarks.operations.worker import CHAINS, DRAWS, NAMES, WARMUP, Answer, Job, named, serve


def fit_bambi(job: Job) -> Answer:
    # A dense matrix of rows by groups would not fit in memory.
    bambi.config.SPARSE_DOT = True
    table = pd.read_csv(f"{job['folder']}/data.csv")
    model = bambi.Model(job["formula"], table, family=job["options"]["family"])
    effort = {"tune": WARMUP, "draws": DRAWS, "chains": CHAINS, "cores": CHAINS}
    found = model.fit(inference_method="nutpie", random_seed=0, progressbar=False, **effort)
    return named(found.posterior[name].mean() for name in [*NAMES[:4], "1|g_sigma"])


if __name__ == "__main__":
    serve(fit_bambi)
