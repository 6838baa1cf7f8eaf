"""The Laplace proposal: each group's mode m and curvature H at the current theta.

A standardised point e becomes z = m + R' e, where R H R' = I.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from platewise.integrate.grouped import matrices
from platewise.integrate.grouped.matrices import Matrices, Vectors
from platewise.model.hierarchy import LocalDensity
from platewise.model.layout import Chunk, lane_sum, pool
from platewise.model.space import Packing
from platewise.runtime import backend
from platewise.runtime.pytrees import PyTree

_MAX_STEPS = 120
# The squared length of the last Newton step, in standard deviations.
_TOLERANCE = 1e-4


class Laplace(NamedTuple):
    """The proposal of every lane. `root` is R."""

    mode: Vectors
    root: Matrices
    converged: Bool[Array, " lanes"]


class _Iterate(NamedTuple):
    point: Array
    step: Array
    log_density: Array
    root: Array
    decrement: Array


def find(
    density: LocalDensity, chunk: Chunk, theta: PyTree, guess: Vectors, fallback: Vectors
) -> Laplace:
    """Search from `guess` by damped Newton steps, backing off to `fallback` if it overflows."""
    packing, dtype = density.space.packing, guess.dtype
    size, lanes = guess.shape
    slack = 100 * float(np.finfo(dtype).eps)

    def advance(state: tuple[Array, _Iterate]) -> tuple[Array, _Iterate]:
        count, best = state
        point = best.point + best.step
        value, gradient, hessian = lane_sum(
            density, chunk, functools.partial(_expand, packing), theta, packing.unravel(point)
        )
        terms = [value[None], packing.ravel(gradient), packing.ravel(hessian).reshape(-1, lanes)]
        totals = pool(chunk, jnp.concatenate(terms).astype(np.float64))
        value, rest = totals[0], totals[1:].astype(dtype)
        root = matrices.inverse_cholesky(-rest[size:].reshape(size, size, lanes))
        scaled = matrices.times(root, rest[:size])
        decrement = jnp.sum(scaled * scaled, axis=0)
        step = matrices.transpose_times(root, scaled)
        new = _Iterate(point=point, step=step, log_density=value, root=root, decrement=decrement)
        # Near the mode a real gain is smaller than the rounding error of the value.
        better = value + slack * (1 + jnp.abs(value)) >= best.log_density
        accept = better & jnp.isfinite(decrement)
        damped = best._replace(step=best.step / 4)
        return count + 1, backend.traced().selected(accept, new, damped)

    def unfinished(state: tuple[Array, _Iterate]) -> Array:
        count, best = state
        return (count < _MAX_STEPS) & jnp.any(chunk.leads & (best.decrement > _TOLERANCE))

    start = _Iterate(
        point=fallback,
        step=guess - fallback,
        log_density=jnp.full(lanes, -np.inf, np.float64),
        root=jnp.zeros((size, size, lanes), dtype),
        decrement=jnp.full(lanes, np.inf, dtype),
    )
    _, end = lax.while_loop(unfinished, advance, (jnp.int32(0), start))
    return Laplace(mode=end.point + end.step, root=end.root, converged=end.decrement <= _TOLERANCE)


def pull_back(
    density: LocalDensity,
    chunk: Chunk,
    theta: PyTree,
    proposal: Laplace,
    by_mode: Vectors,
    by_root: Matrices,
) -> PyTree:
    """Carry derivatives with respect to m and R back to theta.

    With Phi taking the lower triangle and half the diagonal, dR = -Phi(R dH R') R. The mode
    moves by the implicit function theorem: H dm = d(gradient of the log density in z).

    Returns:
        Each lane's share of its group's derivative.
    """
    packing, root = density.space.packing, proposal.root
    mode = packing.unravel(proposal.mode)
    size = len(root)
    phi = jnp.asarray((np.tri(size) - np.eye(size) / 2)[:, :, None], root.dtype)
    inner = matrices.product(by_root, matrices.transpose(root))
    by_hessian = matrices.product(matrices.transpose(root), matrices.product(phi * inner, root))

    def through_hessian(f: Callable[..., Array], weights: PyTree) -> PyTree:
        return jax.vjp(functools.partial(_hessian, packing, f), theta, mode)[1](weights)

    direct, moved = lane_sum(density, chunk, through_hessian, packing.unravel(by_hessian))
    by_mode = by_mode + pool(chunk, packing.ravel(moved))
    direction = matrices.transpose_times(root, matrices.times(root, by_mode))

    def through_gradient(f: Callable[..., Array], weights: PyTree) -> PyTree:
        return jax.vjp(lambda theta: _gradient(f, theta, mode), theta)[1](weights)[0]

    implicit = lane_sum(density, chunk, through_gradient, packing.unravel(direction))
    return jax.tree.map(lax.add, direct, implicit)


@jax.custom_vjp
def differentiable(
    density: LocalDensity, chunk: Chunk, theta: PyTree, start: Vectors
) -> tuple[Vectors, Matrices]:
    """Return m and R as functions of theta that reverse mode can differentiate."""
    return find(density, chunk, theta, start, start)[:2]


def _forward(*inputs: PyTree) -> tuple[PyTree, PyTree]:
    found = differentiable(*inputs)
    return found, (inputs[:3], found)


def _backward(saved: PyTree, derivatives: PyTree) -> tuple[None, None, PyTree, None]:
    (density, chunk, theta), (mode, root) = saved
    by_mode, by_root = derivatives
    by_root = pool(chunk, by_root.reshape(-1, len(chunk.group))).reshape(root.shape)
    proposal = Laplace(mode=mode, root=root, converged=chunk.leads)
    by_theta = pull_back(density, chunk, theta, proposal, pool(chunk, by_mode), by_root)
    return None, None, by_theta, None


differentiable.defvjp(_forward, _backward)


def _gradient(f: Callable[..., Array], theta: PyTree, z: PyTree) -> PyTree:
    return jax.grad(lambda z: jnp.sum(f(theta, z)))(z)


def _hessian(packing: Packing, f: Callable[..., Array], theta: PyTree, z: PyTree) -> PyTree:
    def column(tangent: PyTree) -> PyTree:
        return jax.jvp(functools.partial(_gradient, f, theta), (z,), (tangent,))[1]

    leaf = jax.tree.leaves(z)[0]
    basis = packing.unravel(np.eye(packing.size, dtype=leaf.dtype)[:, :, None])
    basis = jax.tree.map(lambda x: jnp.broadcast_to(x, (*x.shape[:-1], leaf.shape[-1])), basis)
    return jax.vmap(column, in_axes=-2, out_axes=-2)(basis)


def _expand(packing: Packing, f: Callable[..., Array], theta: PyTree, z: PyTree) -> PyTree:
    return f(theta, z), _gradient(f, theta, z), _hessian(packing, f, theta, z)
