"""Hoffman's experiment: how many of 100 latent directions MCMC uses, and how many a VAE keeps.

The fits are kept in a folder with their checkpoints, so a run that was stopped carries on.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import sem

import platewise as pw
from benchmarks import ROOT
from benchmarks.common import digits
from benchmarks.harness import header, print_row
from platewise.deep.postfit import plots

EPOCHS, TEST_IMAGES, SIMULATED = 30, 256, 128
PLAIN = {"method": pw.MCMCEM(10, step_size=0.1), "learning_rate": 1e-3, "batch_size": 250}


def trained(path: Path, x: np.ndarray, **options: Any) -> pw.DeepFit:
    if not path.exists():
        checkpoint = path.with_suffix(".checkpoint")
        pw.fit(digits.LARGE, x, epochs=EPOCHS, checkpoint=checkpoint, **options).save(path)
        checkpoint.unlink(missing_ok=True)
    return pw.load(path)


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help=digits.FOLDER_HELP)
    parser.add_argument("--fits", type=Path, default=Path("mnist-fits"))
    parser.add_argument("--figures", type=Path, default=ROOT / "docs")
    arguments = parser.parse_args()
    (train, _, test), kept = digits.binarized(arguments.folder), arguments.fits
    kept.mkdir(exist_ok=True)
    plain = trained(kept / "plain.pw", train, **PLAIN)
    # With no examples held out, the VAE cannot end on an early decoder that is still the start.
    vae = trained(kept / "vae.pw", train, method="vae", start=plain, held_out=0, batch_size=250)
    fits = {"Plain MCMC": plain, "VAE from that decoder": vae}
    spectra = plots.spectra({name: fit.spectrum() for name, fit in fits.items()})
    spectra.savefig(arguments.figures / "mnist-spectra.png", dpi=90)
    progressive = plain.plot("reconstruct", test[:5], components=[1, 2, 5, 10, 20, 30, 50, 100])
    progressive.savefig(arguments.figures / "mnist-reconstructions.png", dpi=70)

    columns = "Test log-likelihood", "Against plain", "Reverse gap", "CPU ms"
    print(header("Fit", "Seconds", "Used", *columns))
    scores = []
    for name, fit in fits.items():
        bracket, start = fit.bracket(SIMULATED), time.process_time()
        scores.append(fit.log_likelihood(test[:TEST_IMAGES]))
        cost, gain = (time.process_time() - start) / TEST_IMAGES, scores[-1] - scores[0]
        print_row(
            name,
            f"{fit.summary().seconds:.0f}",
            fit.spectrum().used,
            f"{scores[-1].mean():.1f}",
            f"{gain.mean():+.1f} ± {sem(gain):.1f}",
            f"{bracket.gap:.2f} ± {bracket.error:.2f}",
            f"{1000 * cost:.0f}",
        )
