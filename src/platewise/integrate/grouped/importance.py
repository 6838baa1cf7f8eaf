"""Local importance weighting: each group's evidence, and its gradient in theta.

With standardised points e_k of density q, and z_k = m + R' e_k from the Laplace proposal,

    w_k = p(z_k, y | theta) det R / q(e_k)

and the mean of the w_k is unbiased for p(y | theta). A *calibrated* estimate divides it by
the mean of N(e_k; 0, I) / q(e_k), whose expectation is one. That cancels the Gaussian part
of the error, and all of it if the group's posterior is Gaussian.

The gradient is the exact derivative of the estimate at fixed e_k, through m and R too.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, UInt32

from platewise.integrate.grouped import laplace, matrices
from platewise.integrate.marginal_density import BLOCK
from platewise.model.hierarchy import LocalDensity
from platewise.model.layout import Chunk, copies, lane_sum, pool
from platewise.montecarlo import lattice, logistic
from platewise.runtime.pytrees import PyTree

_FAR = 200


class Estimate(NamedTuple):
    """The result for each lane's group.

    Attributes:
        log_evidence: The estimate of log p(y | theta).
        score: Its gradient in the flat theta, or zeros if that was not asked for.
        effective_size: The effective number of particles, or 0 if no mode was found.
        mode: The mode, or whatever else the next search starts from.
        root: R.
        z: If they were to be kept, one block of particles, resampled from all the blocks.
        log_weights: The log weights that those stand for.
    """

    log_evidence: Float[Array, " lanes"]
    score: Float[Array, "theta lanes"]
    effective_size: Float[Array, " lanes"]
    mode: PyTree
    root: Float[Array, "size size lanes"]
    z: Float[Array, "size block lanes"]
    log_weights: Float[Array, "block lanes"]


class Request(NamedTuple):
    """The settings of a sweep, as arrays, so that they are no part of the program.

    `step` is that of the lattice, and `width` and `tail` shape the distribution of its points.
    """

    number: Array
    calibrated: Array
    gradient: Array
    keep: Array
    first_block: Array
    end_block: Array
    step: Array
    width: Array
    tail: Array


@functools.lru_cache(maxsize=2048)
def request(
    number: int,
    size: int,
    *,
    calibrated: bool = True,
    gradient: bool = False,
    blocks: range | None = None,
    keep: bool = False,
    tail: float = 0.0,
) -> Request:
    """Ask for `number` particles of a z of some `size`, or for some `blocks` of them.

    Copying these small arrays to the device takes longer than a small sweep, so they are kept.
    """
    blocks = range(-(-number // BLOCK)) if blocks is None else blocks
    return Request(
        number=jax.device_put(np.uint32(number)),
        calibrated=jax.device_put(np.bool(calibrated)),
        gradient=jax.device_put(np.bool(gradient)),
        keep=jax.device_put(np.bool(keep)),
        first_block=jax.device_put(np.uint32(blocks.start)),
        end_block=jax.device_put(np.uint32(blocks.stop)),
        step=jax.device_put(lattice.lattice_step(number, size)),
        width=jax.device_put(np.float32(logistic.logistic_width(number, size))),
        tail=jax.device_put(np.float32(tail)),
    )


class _Sums(NamedTuple):
    """Running sums over particles of w_k / exp(shift), and of it times `_weighted_gradients`."""

    weight: Array
    gradients: tuple[PyTree, Array, Array]


class _Running(NamedTuple):
    """The state of a streaming log-sum-exp, whose `shift` is the greatest log weight so far."""

    shift: Array
    sums: _Sums
    squared_weight: Array
    normal_weight: Array
    kept: tuple[Array, Array]


def estimate(
    density: LocalDensity,
    chunk: Chunk,
    flat_theta: Float[Array, " theta"],
    seed: UInt32[Array, ""],
    guess: Float[Array, "size lanes"],
    fallback: Float[Array, " size"],
    settings: Request,
) -> Estimate:
    """Estimate the evidence of every group in a chunk, given last time's modes."""
    dtype, (size, lanes) = guess.dtype, guess.shape
    # A copy of theta in each lane makes reverse mode give each group's own score.
    theta = density.theta_packing.unravel(copies(flat_theta.astype(dtype), lanes))
    proposal = laplace.find(density, chunk, theta, guess, copies(fallback, lanes))
    log_volume = jnp.sum(jnp.log(matrices.diagonal(proposal.root)), axis=0)
    identity = chunk.group.astype(np.uint32)
    offsets = logistic.random_shifts(seed, identity, size)
    nothing = jnp.zeros(lanes, dtype)
    zeros = _Sums(nothing, jax.tree.map(jnp.zeros_like, (theta, proposal.mode, proposal.root)))

    def add_block(block: Array, old: _Running) -> _Running:
        index = block * BLOCK + np.arange(BLOCK, dtype=np.uint32)
        points, log_q = logistic.logistic_points(
            index, settings.step, offsets, settings.width, settings.tail
        )
        points = points.astype(dtype)
        log_q = jnp.where((index < settings.number)[:, None], log_q.astype(dtype), np.inf)
        z = proposal.mode[:, None] + matrices.product(matrices.transpose(proposal.root), points)
        tree = density.space.packing.unravel(z)
        # A long group's total is large beside the differences between its particles.
        log_joint = lane_sum(density, chunk, _over_particles, theta, tree).astype(np.float64)
        log_weights = pool(chunk, log_joint) + (log_volume[None] - log_q)
        # A density may overflow far out in heavy tails. Near the mode a NaN is a real fault.
        overflowed = jnp.isnan(log_weights) & (logistic.log_standard_normal(points) < -_FAR)
        log_weights = jnp.where(overflowed, -np.inf, log_weights)
        shift = jnp.maximum(old.shift, jnp.max(log_weights, axis=0))
        weights = jnp.exp((log_weights - shift[None]).astype(dtype))
        rescale = jnp.exp((old.shift - shift).astype(dtype))
        terms = lax.cond(
            settings.gradient,
            lambda: _weighted_gradients(density, chunk, theta, proposal, points, z, weights),
            lambda: zeros.gradients,
        )

        def resample() -> tuple[Array, Array]:
            old_z, old_log_weights = old.kept
            both = jnp.logaddexp(old_log_weights, log_weights)
            chance = logistic.random_shifts(~seed - block, identity, BLOCK) / 2.0**32
            return jnp.where((chance < jnp.exp(log_weights - both))[None], z, old_z), both

        new = _Sums(jnp.sum(weights, axis=0), terms)
        normal_weights = jnp.exp(logistic.log_standard_normal(points) - log_q)
        return _Running(
            shift=shift,
            sums=jax.tree.map(
                lambda x, y: x * jnp.broadcast_to(rescale, x.shape) + y, old.sums, new
            ),
            squared_weight=old.squared_weight * rescale**2 + jnp.sum(weights**2, axis=0),
            normal_weight=old.normal_weight + normal_weights.sum(axis=0),
            kept=lax.cond(settings.keep, resample, lambda: old.kept),
        )

    start = _Running(
        shift=jnp.full(lanes, np.finfo(np.float64).min),
        sums=zeros,
        squared_weight=nothing,
        normal_weight=nothing,
        kept=(jnp.zeros((size, BLOCK, lanes), dtype), jnp.full((BLOCK, lanes), -np.inf, float)),
    )
    end = lax.fori_loop(settings.first_block, settings.end_block, add_block, start)
    total = end.sums.weight
    divisor = jnp.where(settings.calibrated, end.normal_weight, settings.number.astype(dtype))
    score = lax.cond(
        settings.gradient,
        lambda: _score(density, chunk, theta, proposal, end.sums),
        lambda: jnp.zeros((len(flat_theta), lanes), dtype),
    )
    return Estimate(
        log_evidence=end.shift + jnp.log(total / divisor),
        score=score,
        effective_size=jnp.where(proposal.converged, total**2 / end.squared_weight, 0),
        mode=proposal.mode,
        root=proposal.root,
        z=end.kept[0],
        log_weights=end.kept[1],
    )


def _over_particles(f: Callable[..., Array], theta: PyTree, z: PyTree) -> Array:
    return jax.vmap(f, in_axes=(None, -2))(theta, z)


def _weighted_gradients(
    density: LocalDensity,
    chunk: Chunk,
    theta: PyTree,
    proposal: laplace.Laplace,
    points: Array,
    z: Array,
    weights: Array,
) -> tuple[PyTree, Array, Array]:
    """Sum w_k times the derivatives of log p(z_k, y | theta) in theta, m and R."""
    packing = density.space.packing
    # A particle of no weight may have overflowed, and zero times infinity is NaN.
    alive: Bool[Array, "1 block lanes"] = (weights > 0)[None]
    safe = packing.unravel(jnp.where(alive, z, proposal.mode[:, None]))

    def backward(f: Callable[..., Array]) -> PyTree:
        return jax.vjp(functools.partial(_over_particles, f), theta, safe)[1](weights)

    by_theta, by_z = lane_sum(density, chunk, backward)
    by_z = packing.ravel(by_z)
    return by_theta, jnp.sum(by_z, axis=1), jnp.sum(points[:, None] * by_z[None], axis=2)


def _score(
    density: LocalDensity, chunk: Chunk, theta: PyTree, proposal: laplace.Laplace, sums: _Sums
) -> Array:
    size, lanes = proposal.mode.shape
    by_theta, by_mode, by_root = sums.gradients
    flat = jnp.concatenate([by_mode, by_root.reshape(-1, lanes)]) / sums.weight[None]
    flat = pool(chunk, flat)
    by_mode, by_root = flat[:size], flat[size:].reshape(size, size, lanes)
    by_root += matrices.identity(by_root) / matrices.diagonal(proposal.root)[None]
    indirect = laplace.pull_back(density, chunk, theta, proposal, by_mode, by_root)
    ravel = density.theta_packing.ravel
    return pool(chunk, ravel(by_theta) / sums.weight[None] + ravel(indirect))
