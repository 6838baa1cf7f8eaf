"""Binarized MNIST, as the deep benchmarks use it."""

from pathlib import Path

import numpy as np

import platewise as pw

FOLDER_HELP = "a folder with binarized_mnist.npz, or for MNIST's original files"
LARGE = pw.DeepLatent(100, (800, 800), "bernoulli")


def binarized(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return 50,000 training and 10,000 test images.

    The standard binarization (Salakhutdinov and Murray) is used if the folder has it. Otherwise
    each pixel of the original is drawn once, with its grey level as the chance of a 1.
    """
    if (path := folder / "binarized_mnist.npz").exists():
        with np.load(path) as file:
            return file["train"].reshape(-1, 28, 28), file["test"].reshape(-1, 28, 28)
    rng, train, test = np.random.default_rng(0), pw.mnist(folder)[:50_000], pw.mnist(folder, "test")
    return rng.integers(255, size=train.shape) < train, rng.integers(255, size=test.shape) < test
