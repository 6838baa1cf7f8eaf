"""The Laplace proposal: each group's mode m and curvature H at the current theta.

A standardised point e becomes z = m + R' e, where R H R' = I.
"""

from typing import NamedTuple

import numpy as np

from platewise.integrate.grouped import matrices
from platewise.integrate.grouped.contract import Laplace, LocalModel
from platewise.integrate.grouped.matrices import Matrices, Vectors
from platewise.runtime import backend
from platewise.runtime.backend import Array
from platewise.runtime.pytrees import PyTree

_MAX_STEPS = 120
# The squared length of the last Newton step, in standard deviations.
_TOLERANCE = 1e-4


class _Iterate(NamedTuple):
    point: Array
    step: Array
    log_density: Array
    root: Array
    decrement: Array


def _newton(model: LocalModel, point: Vectors) -> _Iterate:
    value, gradient, hessian = model.expand(point)
    root = matrices.inverse_cholesky(-hessian)
    scaled = matrices.times(root, gradient)
    step, decrement = matrices.transpose_times(root, scaled), (scaled * scaled).sum(axis=0)
    return _Iterate(point=point, step=step, log_density=value, root=root, decrement=decrement)


def find(model: LocalModel, guess: Vectors, fallback: Vectors) -> Laplace:
    """Search from `guess` by damped Newton steps, backing off to `fallback` if it overflows."""
    ops, dtype, (size, lanes) = backend.of(guess), guess.dtype, guess.shape
    xp, slack = ops.xp, 100 * float(np.finfo(dtype).eps)
    if model.is_quadratic:
        end = _newton(model, guess)
        return Laplace(mode=guess + end.step, root=end.root, converged=xp.isfinite(end.decrement))

    def advance(state: tuple[Array, _Iterate]) -> tuple[Array, _Iterate]:
        count, best = state
        new = _newton(model, best.point + best.step)
        # Near the mode a real gain is smaller than the rounding error of the value.
        better = new.log_density + slack * (1 + xp.abs(new.log_density)) >= best.log_density
        accept = better & xp.isfinite(new.decrement)
        return count + 1, ops.selected(accept, new, best._replace(step=best.step / 4))

    def unfinished(state: tuple[Array, _Iterate]) -> Array:
        count, best = state
        return (count < _MAX_STEPS) & (model.leads & (best.decrement > _TOLERANCE)).any()

    start = _Iterate(
        point=fallback,
        step=guess - fallback,
        log_density=xp.full(lanes, -np.inf, np.float64),
        root=xp.zeros((size, size, lanes), dtype),
        decrement=xp.full(lanes, np.inf, dtype),
    )
    _, end = ops.while_loop(unfinished, advance, (np.int32(0), start))
    return Laplace(mode=end.point + end.step, root=end.root, converged=end.decrement <= _TOLERANCE)


def pull_back(model: LocalModel, proposal: Laplace, by_mode: Vectors, by_root: Matrices) -> PyTree:
    """Carry whole groups' derivatives with respect to m and R back to theta.

    With Phi taking the lower triangle and half the diagonal, dR = -Phi(R dH R') R. The mode
    moves by the implicit function theorem: H dm = d(gradient of the log density in z).
    """
    root, size = proposal.root, len(proposal.root)
    phi = (np.tri(size) - np.eye(size) / 2).astype(root.dtype)[:, :, None]
    inner = matrices.product(by_root, matrices.transpose(root))
    by_hessian = matrices.product(matrices.transpose(root), matrices.product(inner * phi, root))
    direct, moved = model.through_hessian(proposal, by_hessian)
    direction = matrices.transpose_times(root, matrices.times(root, by_mode + model.pooled(moved)))
    implicit = model.through_gradient(proposal, direction)
    return backend.of(root).tree_map(lambda x, y: x + y, direct, implicit)
