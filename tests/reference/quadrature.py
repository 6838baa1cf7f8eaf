"""Maximum likelihood by adaptive Gauss-Hermite quadrature, sharing no code with platewise.

Parameters are the coefficients, then the standard deviations, then the correlations column
by column. The effects are centred, and everything is in double precision.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit, gammaln


class Problem(NamedTuple):
    """A model with fixed columns x and group columns z. Groups are numbered from 0."""

    y: np.ndarray
    x: np.ndarray
    z: np.ndarray
    group: np.ndarray


class Maximum(NamedTuple):
    estimates: np.ndarray
    standard_errors: np.ndarray
    log_likelihood: float


def maximise(
    problem: Problem, family: str, start: np.ndarray, nodes: int, hessian_nodes: int | None = None
) -> Maximum:
    """Take Newton steps from a nearby start. The Hessian may make do with fewer nodes an axis."""
    theta, size = np.asarray(start, float), problem.z.shape[1]
    fine, coarse, moved = _rule(nodes, size), _rule(hessian_nodes or nodes, size), np.inf
    with jax.enable_x64():
        for _ in range(10):
            placement = _place(problem, family, theta)
            value, gradient = _integrate(theta, problem, placement, fine, family)
            if moved > 0.25:
                nearby = theta + np.vstack([0 * theta, 1e-6 * np.eye(len(theta))])
                slopes = np.array(
                    [_integrate(t, problem, placement, coarse, family)[1] for t in nearby]
                )
                hessian = (slopes[1:] - slopes[0]) / 1e-6
                covariance = np.linalg.inv(-(hessian + hessian.T) / 2)
            step, errors = covariance @ np.asarray(gradient), np.sqrt(np.diag(covariance))
            theta, moved = theta + step, np.abs(step / errors).max()
            if moved < 0.05:
                constant = -gammaln(problem.y + 1).sum()
                return Maximum(theta, errors, float(value + gradient @ step / 2 + constant))
    raise RuntimeError("Quadrature did not converge from this start.")


def _covariance(theta: jax.Array | np.ndarray, size: int) -> jax.Array:
    upper = np.triu_indices(size, 1)
    tail = theta[len(theta) - size - len(upper[0]) :]
    half = jnp.zeros((size, size)).at[upper].set(tail[size:])
    return (half + half.T + jnp.eye(size)) * jnp.outer(tail[:size], tail[:size])


def _rule(nodes: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the product rule for integrating over all space, with log weights."""
    points, weights = np.polynomial.hermite_e.hermegauss(nodes)
    index = np.array(list(itertools.product(range(nodes), repeat=size)))
    return points[index], (np.log(weights) + points**2 / 2)[index].sum(axis=1)


def _place(problem: Problem, family: str, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's mode, and the Cholesky factor of its inverse curvature."""
    y, x, z, group = problem
    precision = np.linalg.inv(_covariance(theta, z.shape[1]))
    mode = np.zeros((group.max() + 1, z.shape[1]))
    for _ in range(200):
        eta = x @ theta[: x.shape[1]] + np.sum(z * mode[group], axis=1)
        mean = np.exp(eta) if family == "poisson" else expit(eta)
        variance = mean if family == "poisson" else mean * (1 - mean)
        gradient = np.stack([np.bincount(group, (y - mean) * a) for a in z.T], axis=1)
        curvature = np.array([[np.bincount(group, variance * a * b) for a in z.T] for b in z.T]).T
        inverse = np.linalg.inv(curvature + precision)
        step = np.einsum("gab,gb->ga", inverse, gradient - mode @ precision)
        mode += step / np.maximum(1, 2 * np.abs(step).max(axis=1, keepdims=True))
        if np.abs(step).max() < 1e-8:
            return mode, np.linalg.cholesky(inverse)
    raise RuntimeError("The groups' modes were not found.")


@functools.partial(jax.jit, static_argnames="family")
def _integrate(
    theta: jax.Array, problem: Problem, placement: tuple, rule: tuple, family: str
) -> tuple[jax.Array, jax.Array]:
    """Return the log-likelihood, less its constant, and its gradient with the nodes held."""
    (y, x, z, group), (mode, factor) = problem, placement
    log_volume = jnp.log(jnp.diagonal(factor, axis1=1, axis2=2)).sum(axis=1)

    def log_terms(theta: jax.Array, point: jax.Array, log_weight: jax.Array) -> jax.Array:
        effects = mode + factor @ point
        eta = x @ theta[: x.shape[1]] + jnp.sum(z * effects[group], axis=1)
        rows = y * eta - (jnp.exp(eta) if family == "poisson" else jnp.logaddexp(0, eta))
        covariance = _covariance(theta, len(point))
        prior = -0.5 * jnp.sum(effects @ jnp.linalg.inv(covariance) * effects, axis=1)
        prior -= 0.5 * jnp.linalg.slogdet(2 * np.pi * covariance)[1]
        return jax.ops.segment_sum(rows, group, len(mode)) + prior + log_weight + log_volume

    def add_value(total: jax.Array, node: tuple) -> tuple[jax.Array, None]:
        return jnp.logaddexp(total, log_terms(theta, *node)), None

    def add_gradient(total: jax.Array, node: tuple) -> tuple[jax.Array, None]:
        return total + jax.grad(lambda t: jnp.exp(log_terms(t, *node) - values).sum())(theta), None

    values, _ = jax.lax.scan(add_value, jnp.full(len(mode), -jnp.inf), rule)
    return values.sum(), jax.lax.scan(add_gradient, jnp.zeros_like(theta), rule)[0]
