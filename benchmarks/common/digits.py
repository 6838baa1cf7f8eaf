"""Binarized MNIST, as the deep benchmarks use it."""

from pathlib import Path

import numpy as np

import platewise as pw

FOLDER_HELP = "a folder with binarized_mnist.npz, or for MNIST's original files"
LARGE = pw.DeepLatent(100, (800, 800), "bernoulli")


def binarized(folder: Path) -> list[np.ndarray]:
    """Return 50,000 training, 10,000 validation and 10,000 test images.

    The standard binarization (Salakhutdinov and Murray) is used if the folder has it. Otherwise
    each pixel of the original is drawn once, with its grey level as the chance of a 1.
    """
    rng, path = np.random.default_rng(0), folder / "binarized_mnist.npz"
    if path.exists():
        with np.load(path) as file:
            train, *others = (file[x].reshape(-1, 28, 28) for x in ("train", "valid", "test"))
    else:
        grey = *np.split(pw.mnist(folder), [50_000]), pw.mnist(folder, "test")
        train, *others = (rng.integers(255, size=each.shape) < each for each in grey)
    # The standard test images are sorted by digit.
    test = rng.permutation(others[1])
    return [train, rng.permutation(others[0]), test]
