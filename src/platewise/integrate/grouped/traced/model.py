"""A `LocalModel` of any `Hierarchy`, by automatic differentiation."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from platewise.integrate.grouped import importance, laplace, matrices
from platewise.integrate.grouped.contract import (
    Estimate,
    Gradients,
    Laplace,
    Request,
    StandardPoints,
)
from platewise.integrate.grouped.matrices import Matrices, Vectors
from platewise.integrate.marginal_density import BLOCK
from platewise.model.hierarchy import LocalDensity
from platewise.model.layout import Chunk, copies, lane_sum, pool
from platewise.model.space import Packing
from platewise.montecarlo import logistic
from platewise.runtime.pytrees import PyTree

_FAR = 200


@dataclasses.dataclass(frozen=True)
class TracedModel:
    """A chunk at one theta. A copy of theta in each lane gives each group its own score."""

    density: LocalDensity
    chunk: Chunk
    theta: PyTree
    seed: Array | np.uint32 = np.uint32(0)  # noqa: RUF009
    is_quadratic = False

    @property
    def leads(self) -> Array:
        return self.chunk.leads

    @property
    def _packing(self) -> Packing:
        return self.density.space.packing

    @property
    def _dtype(self) -> np.dtype:
        return jax.tree.leaves(self.theta)[0].dtype

    def _sum(self, operator: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        return lane_sum(self.density, self.chunk, operator, *arguments)

    def pooled(self, shares: Array) -> Array:
        return pool(self.chunk, shares)

    def expand(self, z: Vectors) -> tuple[Array, Vectors, Matrices]:
        packing, (size, lanes) = self._packing, z.shape

        def expansion(f: Callable[..., Array], theta: PyTree, z: PyTree) -> PyTree:
            return f(theta, z), _gradient(f, theta, z), _hessian(packing, f, theta, z)

        value, gradient, hessian = self._sum(expansion, self.theta, packing.unravel(z))
        terms = [value[None], packing.ravel(gradient), packing.ravel(hessian).reshape(-1, lanes)]
        totals = self.pooled(jnp.concatenate(terms).astype(np.float64))
        rest = totals[1:].astype(z.dtype)
        return totals[0], rest[:size], rest[size:].reshape(size, size, lanes)

    def _shifts(self, seed: Array, count: int) -> Array:
        return logistic.random_shifts(seed, self.chunk.group.astype(np.uint32), count)

    def standard_points(self, settings: Request, block: Array) -> StandardPoints:
        shifts = self._shifts(jnp.asarray(self.seed), self._packing.size)
        return StandardPoints.of(settings, block, shifts, self._dtype)

    def uniforms(self, block: Array) -> Array:
        return self._shifts(~self.seed - block, BLOCK) / 2.0**32

    def log_joint(
        self, proposal: Laplace, points: Array
    ) -> tuple[Array, Callable[[Array], Gradients]]:
        packing, mode = self._packing, proposal.mode[:, None]
        z = mode + matrices.product(matrices.transpose(proposal.root), points)
        # A long group's total is large beside the differences between its particles.
        values = self._sum(_over_particles, self.theta, packing.unravel(z)).astype(np.float64)
        values = self.pooled(values)
        # A density may overflow far out in heavy tails. Near the mode a NaN is a real fault.
        overflowed = jnp.isnan(values) & (logistic.log_standard_normal(points) < -_FAR)

        def gradients(weights: Array) -> Gradients:
            # A particle of no weight may have overflowed, and zero times infinity is NaN.
            safe = packing.unravel(jnp.where((weights > 0)[None], z, mode))

            def backward(f: Callable[..., Array]) -> PyTree:
                return jax.vjp(functools.partial(_over_particles, f), self.theta, safe)[1](weights)

            by_theta, by_z = self._sum(backward)
            by_z = packing.ravel(by_z)
            return Gradients(by_theta, by_z.sum(axis=1), (points[:, None] * by_z[None]).sum(axis=2))

        return jnp.where(overflowed, -np.inf, values), gradients

    def zero_by_theta(self) -> PyTree:
        return jax.tree.map(jnp.zeros_like, self.theta)

    def scaled(self, by_theta: PyTree, factor: Array) -> PyTree:
        return jax.tree.map(lambda x: x * jnp.broadcast_to(factor, x.shape), by_theta)

    def through_hessian(self, proposal: Laplace, weights: Matrices) -> tuple[PyTree, Vectors]:
        packing, mode = self._packing, self._packing.unravel(proposal.mode)

        def backward(f: Callable[..., Array], weights: PyTree) -> PyTree:
            return jax.vjp(functools.partial(_hessian, packing, f), self.theta, mode)[1](weights)

        direct, moved = self._sum(backward, packing.unravel(weights))
        return direct, packing.ravel(moved)

    def through_gradient(self, proposal: Laplace, weights: Vectors) -> PyTree:
        mode = self._packing.unravel(proposal.mode)

        def backward(f: Callable[..., Array], weights: PyTree) -> PyTree:
            return jax.vjp(lambda theta: _gradient(f, theta, mode), self.theta)[1](weights)[0]

        return self._sum(backward, self._packing.unravel(weights))

    def score(self, by_theta: PyTree) -> Array:
        return self.pooled(self.density.theta_packing.ravel(by_theta))


def estimate(
    density: LocalDensity,
    chunk: Chunk,
    flat_theta: Float[Array, " theta"],
    seed: UInt32[Array, ""],
    guess: Float[Array, "size lanes"],
    fallback: Float[Array, " size"],
    settings: Request,
) -> Estimate:
    """Run the importance estimator on a chunk at one theta."""
    lanes = guess.shape[1]
    theta = density.theta_packing.unravel(copies(flat_theta.astype(guess.dtype), lanes))
    model = TracedModel(density=density, chunk=chunk, theta=theta, seed=seed)
    return importance.estimate(model, len(flat_theta), guess, copies(fallback, lanes), settings)


@jax.custom_vjp
def differentiable_laplace(
    density: LocalDensity, chunk: Chunk, theta: PyTree, start: Vectors
) -> tuple[Vectors, Matrices]:
    """Return m and R as functions of theta that reverse mode can differentiate."""
    return laplace.find(TracedModel(density, chunk, theta), start, start)[:2]


def _forward(*inputs: PyTree) -> tuple[PyTree, PyTree]:
    found = differentiable_laplace(*inputs)
    return found, (inputs[:3], found)


def _backward(saved: PyTree, derivatives: PyTree) -> tuple[None, None, PyTree, None]:
    model, (mode, root), (by_mode, by_root) = TracedModel(*saved[0]), saved[1], derivatives
    by_root = model.pooled(by_root.reshape(-1, mode.shape[1])).reshape(root.shape)
    proposal = Laplace(mode=mode, root=root, converged=model.leads)
    return None, None, laplace.pull_back(model, proposal, model.pooled(by_mode), by_root), None


differentiable_laplace.defvjp(_forward, _backward)


def _over_particles(f: Callable[..., Array], theta: PyTree, z: PyTree) -> Array:
    return jax.vmap(f, in_axes=(None, -2))(theta, z)


def _gradient(f: Callable[..., Array], theta: PyTree, z: PyTree) -> PyTree:
    return jax.grad(lambda z: jnp.sum(f(theta, z)))(z)


def _hessian(packing: Packing, f: Callable[..., Array], theta: PyTree, z: PyTree) -> PyTree:
    def column(tangent: PyTree) -> PyTree:
        return jax.jvp(functools.partial(_gradient, f, theta), (z,), (tangent,))[1]

    leaf = jax.tree.leaves(z)[0]
    basis = packing.unravel(np.eye(packing.size, dtype=leaf.dtype)[:, :, None])
    basis = jax.tree.map(lambda x: jnp.broadcast_to(x, (*x.shape[:-1], leaf.shape[-1])), basis)
    return jax.vmap(column, in_axes=-2, out_axes=-2)(basis)
