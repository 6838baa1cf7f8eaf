"""Race the default deep fit against a VAE and an IWAE, for the same time, on the same examples.

Each fit has a process of its own, and its seconds are that process's. Its decoder is copied at
even intervals, and the copy that is best on the validation examples is scored on the test ones.
Results are kept in a folder, so a race that was stopped carries on.
"""

import argparse
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
lazy from scipy.stats import sem
lazy from sklearn.datasets import load_breast_cancer

import platewise as pw
from benchmarks.common import digits
from benchmarks.harness import Outcomes, Record, elsewhere, header, print_row
lazy from platewise.deep.fitting import examined
lazy from platewise.deep.train.recipe import DeepTraining
lazy from platewise.io import arrays

COPIES, VALIDATION, TEST = 6, 384, 1024
QUICK = {"chains": 2, "temperatures": 32}
BASELINES = {
    "VAE": {"method": "vae"},
    "IWAE, K = 50": {"method": pw.LocalIW(50), "batch_size": 128},
}
# The best of the settings that were tried, by the validation images.
TUNED = {
    ("mnist", "VAE"): {"learning_rate": 1.5e-3, "regularisation": 0.8},
    ("mnist", "IWAE"): {"learning_rate": 2.5e-3, "regularisation": 0.55},
}


class Case(NamedTuple):
    """`splits` takes a folder, and returns the training, validation and test examples."""

    model: pw.DeepLatent
    minutes: float
    splits: Callable[[Path], list[np.ndarray]]


def clothes(folder: Path) -> list[np.ndarray]:
    """Fashion-MNIST, from the four files that its makers publish."""
    train, test = (arrays.read(folder / f"{x}-images-idx3-ubyte.gz") for x in ("train", "t10k"))
    return [*np.split(train, [50_000]), test]


def tumours(_: Path) -> list[np.ndarray]:
    return thirds(load_breast_cancer().data)


def thirds(table: np.ndarray) -> list[np.ndarray]:
    cuts = [int(share * len(table)) for share in (0.6, 0.75)]
    return np.split(np.random.default_rng(0).permutation(table), cuts)


CASES = {
    "mnist": Case(digits.LARGE, 20, digits.binarized),
    "clothes": Case(pw.DeepLatent(64, likelihood="bernoulli", binarise=True), 3, clothes),
    "tumours": Case(pw.DeepLatent(16), 0.5, tumours),
    "counts": Case(
        pw.DeepLatent(16, likelihood="poisson"),
        0.5,
        lambda _: thirds(pw.demo_digits().reshape(-1, 64)),
    ),
}


def contest(
    name: str, folder: Path, options: dict[str, Any], started: float, saved: Path
) -> Record:
    case, copies, advance = CASES[name], [], DeepTraining.advance
    train, validation, test = case.splits(folder)

    def copying(run: DeepTraining, max_steps: int) -> None:
        if run.estimator.done > (len(copies) + 1) / COPIES:
            copies.append(run.estimator.theta)
        advance(run, max_steps)

    with mock.patch.object(DeepTraining, "advance", copying):
        fit = pw.fit(case.model, train, minutes=case.minutes, **options)
    seconds = time.time() - started
    copies.append(fit.fitted.decoder.theta)
    fit.save(saved)

    fits = []
    for theta in copies:
        decoder = dataclasses.replace(fit.fitted.decoder, theta=theta)
        typical, spectrum = examined(decoder, fit.fitted.scaling, np.zeros((1, 0), np.float32), 0)
        parts = {"decoder": decoder, "typical_curvature": typical, "spectrum": spectrum}
        fits.append(pw.DeepFit(fit.fitted._replace(**parts)))
    scores = [each.evaluate(validation[:VALIDATION], **QUICK).values.mean() for each in fits]
    best, summary = fits[int(np.argmax(scores))], fit.summary()
    return {
        "seconds": seconds,
        "test": best.log_likelihood(test[:TEST]).tolist(),
        "used": best.spectrum().used,
        "epochs": summary.epochs,
        "verdict": summary.verdict,
    }


def report(results: dict[str, dict[str, Any]]) -> None:
    columns = "Test log-likelihood", "The default's lead", "Verdict"
    print(header("Fit", "Seconds", "Epochs", "Used", *columns))
    for name, found in results.items():
        lead = np.subtract(results.get("Default", found)["test"], found["test"])
        margin = f"{lead.mean():.2f} ± {sem(lead):.2f}" if lead.any() else ""
        print_row(
            name,
            f"{found['seconds']:.0f}",
            f"{found['epochs']:.0f}",
            found["used"],
            f"{np.mean(found['test']):.2f}",
            margin,
            found["verdict"],
        )


def main(parser: argparse.ArgumentParser) -> None:
    entrants = {"Default": {}} | BASELINES
    parser.add_argument("case", choices=CASES)
    parser.add_argument("folder", type=Path, nargs="?", help="the images, for a case that has any")
    parser.add_argument("--only", action="append", help="train no others, such as VAE")
    parser.add_argument("--fits", type=Path, default=Path("mnist-fits"))
    arguments, results = parser.parse_args(), {}
    arguments.fits.mkdir(exist_ok=True)
    kept = Outcomes(arguments.fits / "races.jsonl", "case", "fit")
    for name, options in entrants.items():
        case, short = key = arguments.case, name.split(",")[0]
        if key not in kept.found and short in (arguments.only or [short]):
            tuned, saved = options | TUNED.get(key, {}), arguments.fits / f"race-{case}-{short}.pw"
            found = elsewhere(contest, case, arguments.folder, tuned, time.time(), saved)
            kept.add({"case": case, "fit": short} | found)
        if key in kept.found:
            results[name] = kept.found[key]
    report(results)
