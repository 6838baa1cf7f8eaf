"""Random numbers for one purpose."""

import numpy as np


def stream(seed: int, purpose: str) -> np.random.Generator:
    """Return a generator that is independent of those that the same seed gives other purposes.

    A fit and a simulation from it both have the seed 0 by default.
    """
    return np.random.default_rng([seed, *purpose.encode()])
