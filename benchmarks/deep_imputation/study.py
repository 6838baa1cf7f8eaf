"""Fill hidden cells by the default deep fit, by a VAE, and by scikit-learn's iterative imputer.

Each figure is the root mean squared error in the hidden cells. The table's columns are standardised
first. Both deep models impute by HMC, which suits the VAE better than its encoder would.
"""

import argparse
import time
import warnings
from collections.abc import Callable

import numpy as np
from sklearn import datasets
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import IterativeImputer, SimpleImputer

import platewise as pw
from benchmarks.harness import header, print_row

SEEDS = 3
Case = tuple[pw.DeepLatent, np.ndarray, np.ndarray, np.ndarray]


def table(rng: np.random.Generator) -> Case:
    """Wisconsin's 569 tumours by 30 measurements, with a fifth of all cells hidden at random."""
    truth = datasets.load_breast_cancer().data
    truth = (truth - truth.mean(axis=0)) / truth.std(axis=0)
    gappy = np.where(rng.random(truth.shape) < 0.2, np.nan, truth)
    return pw.DeepLatent(16), gappy, gappy, truth


def digits(rng: np.random.Generator) -> Case:
    """The package's digits, as 0 or 1. The lower halves of 297 new ones are hidden."""
    train, truth = np.split(rng.permutation(pw.demo_digits() > 8).astype(float), [1500])
    gappy = truth.copy()
    gappy[:, 4:] = np.nan
    return pw.DeepLatent(16, likelihood="bernoulli"), train, gappy, truth


def deep(method: str) -> Callable[..., np.ndarray]:
    return lambda model, train, x, seed: pw.fit(model, train, method=method, seed=seed).impute(x)


def peer(make: Callable[[int], object]) -> Callable[..., np.ndarray]:
    def impute(_: pw.DeepLatent, train: np.ndarray, x: np.ndarray, seed: int) -> np.ndarray:
        flat = [each.reshape(len(each), -1) for each in ((x,) if x is train else (train, x))]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            return make(seed).fit_transform(np.vstack(flat))[-len(x) :].reshape(x.shape)

    return impute


def trees(seed: int) -> IterativeImputer:
    forest = ExtraTreesRegressor(50, max_features=0.5, min_samples_leaf=2, random_state=seed)
    return IterativeImputer(forest, max_iter=4, skip_complete=True)


IMPUTERS = {
    "platewise, default": deep("mcmc-em"),
    "platewise, `vae`": deep("vae"),
    "`IterativeImputer`": peer(lambda _: IterativeImputer(max_iter=20, skip_complete=True)),
    "The same, with extra trees": peer(trees),
    "Column means": peer(lambda _: SimpleImputer()),
}
CASES = {"table": table, "digits": digits}


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", nargs="*", choices=CASES, help="default: both")
    for case in parser.parse_args().cases or CASES:
        print("\n" + header(case, "Error", "Range over seeds", "Seconds"))
        for name, impute in IMPUTERS.items():
            errors, start = [], time.perf_counter()
            for seed in range(SEEDS):
                model, train, gappy, truth = CASES[case](np.random.default_rng(seed))
                misses = (impute(model, train, gappy, seed) - truth)[np.isnan(gappy)]
                errors.append(np.sqrt(np.mean(misses**2)))
            seconds = (time.perf_counter() - start) / SEEDS
            spread = f"{min(errors):.3f} to {max(errors):.3f}"
            print_row(name, f"{np.mean(errors):.3f}", spread, f"{seconds:.0f}")
