"""Default fits in a process of their own, which has imported nothing for other tests.

Arguments: `imports FOLDER` or `workers`. It prints JSON.
"""

import itertools
import json
import multiprocessing
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import platewise as pw
from platewise.runtime import settings, threads

FAMILIES = "gaussian", "bernoulli", "poisson", "negative_binomial"
ONE_FACTOR, CROSSED = "y ~ x + f + (1 | g)", "y ~ x + (1 | g) + (1 | h)"


def table(family, size=240):
    rng, rows = np.random.default_rng(0), np.arange(size)
    x, g, h = rng.normal(size=size), rows // 12, rows % 12
    eta = x / 2 + rng.normal(0, 0.7, size)[g] + rng.normal(0, 0.5, size)[h]
    y = {
        "gaussian": rng.normal(eta),
        "bernoulli": rng.logistic(eta) > 0,
        "poisson": rng.poisson(np.exp(eta)),
        "negative_binomial": rng.poisson(rng.gamma(2, np.exp(eta) / 2)),
    }[family]
    return pd.DataFrame({"y": y, "x": x, "f": rng.choice(["a", "b"], size), "g": g, "h": h})


def imports(folder):
    """Return the first step after which each package was loaded."""
    found, path = {}, Path(folder, "fit.pw")

    def note(step):
        for name in list(sys.modules):
            found.setdefault(name.partition(".")[0], step)

    cases = list(itertools.product((ONE_FACTOR, CROSSED), FAMILIES, (True, False)))
    fits = []
    for formula, family, ml in cases:
        fits.append(pw.fit(formula, table(family), family=family, ml=ml))
        str(fits[-1].summary())
        note(f"fit of {formula}, {family}, {ml=}")
    for (formula, family, ml), fit in zip(cases, fits, strict=True):
        fit.save(path)
        for each in (fit, pw.load(path)):
            each.predict(data := table(family))
            each.contrast({"x": 1}, {"x": 0}, data)
            each.group_effects()
        if not ml:
            fit.loo()
        note(f"questions of {formula}, {family}, {ml=}")
    return found


def estimates(formula):
    fit = pw.fit(formula, table("poisson"), family="poisson", ml=formula == CROSSED)
    return fit.summary().to_frame()["estimate"].tolist()


def workers():
    """Return the estimates by where they were found, and the cores that a worker would use."""
    formulas, found, cores = [ONE_FACTOR, CROSSED] * 2, {}, []
    # The threads come first, so that they race for the lazy imports too.
    with ThreadPoolExecutor(4) as pool:
        found["threads"] = list(pool.map(estimates, formulas))
    found["alone"] = list(map(estimates, formulas[:2])) * 2
    for method in {"fork", "spawn"} & set(multiprocessing.get_all_start_methods()):
        stop = threading.Event()
        (busy := threading.Thread(target=take_locks, args=[stop])).start()
        with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
            results = pool.map(estimates, formulas)
            stop.set()
            found[method] = list(results)
            cores.append(pool.submit(threads.num_cores).result())
        busy.join()
    return {"estimates": found, "cores": cores}


def take_locks(stop):
    """Start and end as fits do, so that a fork is likely to come while a lock is held."""
    while not stop.is_set():
        with settings.one_blas_thread():
            pass


if __name__ == "__main__":
    print(json.dumps({"imports": imports, "workers": workers}[sys.argv[1]](*sys.argv[2:])))
