"""Randomly shifted rank-one lattices: the quasi-Monte Carlo points of every estimate.

Point k of n is frac(k g / n + shift) for an integer vector g. A uniform shift makes each
point uniform, so averages are unbiased. On a smooth function that vanishes at the faces
of the cube, their error falls much faster than that of independent draws.

Fractions are held as 32-bit integers, whose overflow takes the fractional part.
"""

import functools

import numpy as np
lazy from jaxtyping import Float, UInt32

from platewise.montecarlo.quantiles import ndtri

_CANDIDATES = 64
_INTERACTION_WEIGHT = 0.3


@functools.cache
def lattice_step(num_points: int, dimension: int) -> UInt32[np.ndarray, " dimension"]:
    """Return g / n, choosing g one component at a time to minimise the worst-case error.

    The error is that of periodic functions with one square-integrable mixed derivative,
    whose kernel is the second Bernoulli polynomial.
    """
    index = np.arange(num_points)
    fraction = index / num_points
    weight = min(_INTERACTION_WEIGHT, 2 / dimension)
    kernel = 1 + weight * 2 * np.pi**2 * (fraction**2 - fraction + 1 / 6)
    half = np.arange(1, num_points // 2 + 2)
    coprime = half[np.gcd(half, num_points) == 1]
    rng = np.random.default_rng(0)
    generator, product = [1], kernel
    for _ in range(dimension - 1):
        candidates = rng.permutation(coprime)[:_CANDIDATES]
        factors = kernel[np.outer(candidates, index) % num_points]
        best = np.argmin(factors @ product)
        generator.append(int(candidates[best]))
        product = product * factors[best]
    return np.array([(g << 32) // num_points % 2**32 for g in generator], np.uint32)


def uniform_points(
    rng: np.random.Generator, num_points: int, dimension: int
) -> Float[np.ndarray, "points dimension"]:
    """Draw one shifted lattice in the open unit cube, in random order."""
    shift = rng.integers(2**32, size=dimension, dtype=np.uint32)
    index = rng.permutation(num_points).astype(np.uint32)[:, None]
    return (index * lattice_step(num_points, dimension) + shift + 0.5) / 2**32


def normal_points(
    rng: np.random.Generator, num_points: int, dimension: int
) -> Float[np.ndarray, "points dimension"]:
    """Draw standard normal points in mirrored pairs, with exactly unit covariance.

    Any even number of leading points has a mean of exactly zero.
    """
    half = ndtri(uniform_points(rng, num_points // 2, dimension))
    if len(half) >= 4 * dimension:
        half = np.linalg.solve(np.linalg.cholesky(half.T @ half / len(half)), half.T).T
    return np.stack([half, -half], axis=1).reshape(-1, dimension)
