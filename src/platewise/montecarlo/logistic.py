"""Lattice points in NumPy or JAX, a lattice for each group, with logistic tails.

Exponential tails bound the importance weights of a log-concave likelihood under a normal prior.
"""

import math

import numpy as np
lazy from jaxtyping import Float, UInt32

from platewise.runtime.backend import Array


def random_shifts(
    seed: UInt32[Array, "..."], identity: UInt32[Array, " lattices"], dimension: int
) -> UInt32[Array, "dimension lattices"]:
    """Hash a seed and each identity into a shift, wherever that identity stands.

    Three rounds of an integer mixer compile to one small kernel, where `jax.random`
    compiles to a loop.
    """
    axis = np.arange(1, dimension + 1, dtype=np.uint32)[:, None]
    return _mix(_mix(_mix(identity) + seed)[None] + axis * np.uint32(0x9E3779B9))


def _mix(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def logistic_width(num_points: int, dimension: int) -> float:
    """Return the scale of logistic points that integrates a near-standard normal best.

    A scale of 0.6 matches the normal most closely, which suits sparse points. Dense points
    can afford a wider one, under which the weights vanish smoothly at the cube's faces.
    """
    return min(max(0.05 + 0.3 * num_points ** (1 / dimension), 0.6), 1.5)


def logistic_points(
    index: UInt32[Array, " points"],
    step: UInt32[Array, " dimension"],
    shifts: UInt32[Array, "dimension lattices"],
    width: Float[Array, ""],
    tail: Float[Array, ""],
) -> tuple[Float[Array, "dimension points lattices"], Float[Array, "points lattices"]]:
    """Map lattice points to independent coordinates, with their log density.

    Each is `width` times a logistic quantile, plus `tail` times one of Student's t with two
    degrees of freedom, for targets whose tails are not exponential.
    """
    bits = (step[:, None] * index[None])[:, :, None] + shifts[:, None]
    uniform = ((bits >> 9).astype(np.float32) + 0.5) * 2.0**-23
    product = uniform * (1 - uniform)
    xp = product.__array_namespace__()
    heavy = tail / xp.sqrt(product)
    log_density = xp.log(product / (width + heavy / 2)).sum(axis=0)
    return width * xp.log(uniform / (1 - uniform)) + heavy * (2 * uniform - 1), log_density


def log_standard_normal(points: Float[Array, "dimension *rest"]) -> Float[Array, "*rest"]:
    """Return the standard normal log density of points whose coordinates come first."""
    return -0.5 * (points * points).sum(axis=0) - 0.5 * len(points) * math.log(2 * math.pi)
