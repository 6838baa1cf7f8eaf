"""Local importance weighting: each group's evidence, and its gradient in theta.

With standardised points e_k of density q, and z_k = m + R' e_k from the Laplace proposal,

    w_k = p(z_k, y | theta) det R / q(e_k)

and the mean of the w_k is unbiased for p(y | theta). A *calibrated* estimate divides it by
the mean of N(e_k; 0, I) / q(e_k), whose expectation is one. That cancels the Gaussian part
of the error, and all of it if the group's posterior is Gaussian.

The gradient is the exact derivative of the estimate at fixed e_k, through m and R too.
"""

import math
from typing import NamedTuple

import numpy as np

from platewise.integrate.grouped import laplace, matrices
from platewise.integrate.grouped.contract import (
    Estimate,
    Gradients,
    Laplace,
    LocalModel,
    Request,
    StandardPoints,
)
from platewise.integrate.grouped.matrices import Vectors
from platewise.integrate.marginal_density import BLOCK
from platewise.montecarlo import logistic
from platewise.runtime import backend
from platewise.runtime.backend import Array

_SHARP = 1e-4


class _Running(NamedTuple):
    """The state of a streaming log-sum-exp, whose `shift` is the greatest log weight so far.

    It has sums over particles of w_k / exp(shift): alone, squared, and times their gradients.
    """

    shift: Array
    weight: Array
    squared_weight: Array
    gradients: Gradients
    normal_weight: Array
    kept: tuple[Array, Array]


def estimate(
    model: LocalModel, num_globals: int, guess: Vectors, fallback: Vectors, settings: Request
) -> Estimate:
    """Estimate the evidence in every lane, given last time's modes."""
    ops, dtype, (size, lanes) = backend.of(guess), guess.dtype, guess.shape
    xp, proposal = ops.xp, laplace.find(model, guess, fallback)
    log_volume = xp.log(matrices.diagonal(proposal.root)).sum(axis=0)
    # Equal weights and quadratic scores need few points, unless particles are to be kept.
    is_exact = model.is_quadratic and bool(settings.calibrated and not settings.keep)

    def add_block(block: Array, old: _Running) -> _Running:
        if is_exact:
            points, log_q, normal = _exact_points(guess, gradient=bool(settings.gradient))
        else:
            points, log_q, normal = model.standard_points(settings, block)
        log_joint, weighted_gradients = model.log_joint(proposal, points)
        log_weights = log_joint + (log_volume[None] - log_q)
        shift = xp.maximum(old.shift, log_weights.max(axis=0))
        weights = xp.exp((log_weights - shift[None]).astype(dtype))
        rescale = xp.exp((old.shift - shift).astype(dtype))

        def gradients() -> Gradients:
            by_theta, by_mode, by_root = old.gradients
            by_mode, by_root = by_mode * rescale[None], by_root * rescale[None, None]
            before = Gradients(model.scaled(by_theta, rescale), by_mode, by_root)
            return ops.tree_map(lambda x, y: x + y, before, weighted_gradients(weights))

        def resample() -> tuple[Array, Array]:
            old_z, old_log_weights = old.kept
            z = proposal.mode[:, None] + matrices.product(matrices.transpose(proposal.root), points)
            both = xp.logaddexp(old_log_weights, log_weights)
            is_taken = model.uniforms(block) < xp.exp(log_weights - both)
            return xp.where(is_taken[None], z, old_z), both

        return _Running(
            shift=shift,
            weight=old.weight * rescale + weights.sum(axis=0),
            squared_weight=old.squared_weight * rescale**2 + (weights * weights).sum(axis=0),
            gradients=ops.cond(settings.gradient, gradients, lambda: old.gradients),
            normal_weight=old.normal_weight + normal,
            kept=ops.cond(settings.keep, resample, lambda: old.kept),
        )

    def filled(value: float, shape: tuple[int, ...], dtype: np.dtype | type = dtype) -> Array:
        return xp.broadcast_to(xp.asarray(value, dtype), (*shape, lanes))

    start = _Running(
        shift=filled(np.finfo(np.float64).min, (), np.float64),
        weight=(nothing := xp.zeros(lanes, dtype)),
        squared_weight=nothing,
        gradients=Gradients(model.zero_by_theta(), *map(xp.zeros_like, proposal[:2])),
        normal_weight=nothing,
        kept=(filled(0.0, (size, BLOCK)), filled(-np.inf, (BLOCK,), np.float64)),
    )
    last = min(settings.end_block, settings.first_block + 1) if is_exact else settings.end_block
    end = ops.fori_loop(settings.first_block, last, add_block, start)
    divisor = xp.where(settings.calibrated, end.normal_weight, settings.number.astype(dtype))
    effective_size = end.weight**2 * (settings.number.astype(dtype) if is_exact else 1)
    return Estimate(
        log_evidence=end.shift + xp.log(end.weight / divisor),
        score=ops.cond(
            settings.gradient,
            lambda: _score(model, proposal, end, is_exact=is_exact),
            lambda: filled(0.0, (num_globals,)),
        ),
        effective_size=xp.where(proposal.converged, effective_size / end.squared_weight, 0),
        mode=proposal.mode,
        root=proposal.root,
        z=end.kept[0],
        log_weights=end.kept[1],
    )


def _exact_points(like: Vectors, *, gradient: bool) -> StandardPoints:
    """Return the origin or, for a gradient, the corners of a simplex with a normal's moments."""
    (size, lanes), corners = like.shape, len(like) + 1 if gradient else 1
    rank, corner = np.arange(1, size + 1)[:, None], np.arange(corners)
    helmert = ((corner < rank) - rank * (corner == rank)) / np.sqrt(rank * (rank + 1))
    points = (gradient * math.sqrt(corners) * helmert).astype(like.dtype)[:, :, None]
    return StandardPoints(
        points=points.repeat(lanes, axis=2),
        log_density=logistic.log_standard_normal(points),
        normal_weight=np.full(lanes, corners, like.dtype),
    )


def _score(model: LocalModel, proposal: Laplace, sums: _Running, *, is_exact: bool) -> Array:
    direct = model.scaled(sums.gradients.by_theta, 1 / sums.weight)
    # Moving the proposal then changes nothing, but for the rounding of a very sharp mode.
    if is_exact and matrices.diagonal(proposal.root).min() > _SHARP:
        return model.score(direct)
    ops, (size, lanes) = backend.of(proposal.mode), proposal.mode.shape
    _, by_mode, by_root = sums.gradients
    flat = ops.xp.concatenate([by_mode, by_root.reshape(-1, lanes)]) / sums.weight[None]
    flat = model.pooled(flat)
    by_mode, by_root = flat[:size], flat[size:].reshape(size, size, lanes)
    by_root += matrices.identity(by_root) / matrices.diagonal(proposal.root)[None]
    indirect = laplace.pull_back(model, proposal, by_mode, by_root)
    return model.score(ops.tree_map(lambda x, y: x + y, direct, indirect))
