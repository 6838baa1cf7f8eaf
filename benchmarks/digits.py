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
    rng, path = np.random.default_rng(0), folder / "binarized_mnist.npz"
    if path.exists():
        with np.load(path) as file:
            train, test = (file[split].reshape(-1, 28, 28) for split in ("train", "test"))
    else:
        grey = pw.mnist(folder)[:50_000], pw.mnist(folder, "test")
        train, test = (rng.integers(255, size=each.shape) < each for each in grey)
    # The standard test images are sorted by digit.
    return train, rng.permutation(test)
