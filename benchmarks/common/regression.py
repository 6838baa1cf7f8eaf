"""Hierarchical linear regression with unknown means and scales, and its evidence.

mu, psi ~ N(0, I);   tau ~ N(0, 1)
z_i ~ N(mu, diag(exp(psi))^2);   y_ij ~ N(x_ij . z_i, exp(tau)^2)
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy import optimize, special, stats

import platewise as pw

BALANCED = (10,)
UNBALANCED = (2, 2, 2, 2, 2, 5, 5, 5, 30, 30)
ROUNDS, DRAWS, DEGREES = 3, 500, 10


class Table(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    group: np.ndarray


def simulate(size: int, num_groups: int, pattern: tuple[int, ...]) -> Table:
    """Draw a table whose groups' lengths repeat `pattern`."""
    rng = np.random.default_rng([size, num_groups, len(pattern)])
    group = np.repeat(np.arange(num_groups), np.resize(pattern, num_groups))
    mu, scale = rng.normal(size=size), np.exp(0.5 * rng.normal(size=size))
    x, z = rng.normal(size=(len(group), size)), rng.normal(mu, scale, (num_groups, size))
    y = np.sum(x * z[group], axis=1) + rng.normal(size=len(group))
    return Table(x.astype(np.float32), y.astype(np.float32), group)


def hierarchy(table: Table) -> tuple[pw.Hierarchy, pw.Groups]:
    """Return the model and the data for `platewise.fit`."""
    zeros = np.zeros(table.x.shape[1])
    model = pw.Hierarchy(
        global_start={"mu": zeros, "psi": zeros, "tau": 0.0},
        local_start=zeros,
        global_prior=lambda theta: sum(norm.logpdf(each).sum() for each in theta.values()),
        local_prior=lambda z, theta: norm.logpdf(z, theta["mu"], jnp.exp(theta["psi"])).sum(),
        row_likelihood=lambda row, z, theta: norm.logpdf(
            row["y"], row["x"] @ z, jnp.exp(theta["tau"])
        ),
    )
    return model, pw.Groups({"x": table.x, "y": table.y}, table.group)


def log_evidence(table: Table) -> tuple[float, float]:
    """Return the log evidence and its error, without platewise.

    Every z and mu are integrated out exactly, and the scales by importance sampling from a
    Student t, which starts at their mode and is then matched to the weighted draws.
    """
    x, y, size = table.x.astype(float), table.y.astype(float), table.x.shape[1]
    starts = np.flatnonzero(np.diff(table.group, prepend=-1))
    xx, xy = (np.add.reduceat(a, starts) for a in (x[:, :, None] * x[:, None], x * y[:, None]))

    def log_density(scales: np.ndarray) -> float:
        prior, noise = np.exp(-2 * scales[:-1]), np.exp(-2 * scales[-1])
        precision = noise * xx + np.diag(prior)
        covariance = np.linalg.inv(precision)
        means = np.einsum("gab,gb->ga", covariance, noise * xy)
        at_zero = stats.norm.logpdf(y, 0, noise**-0.5).sum() - len(xx) * scales[:-1].sum()
        at_zero += (np.sum(means * noise * xy) - np.linalg.slogdet(precision)[1].sum()) / 2
        of_mu = np.diag(1 + len(xx) * prior) - np.outer(prior, prior) * covariance.sum(axis=0)
        slope = prior * means.sum(axis=0)
        over_mu = (slope @ np.linalg.solve(of_mu, slope) - np.linalg.slogdet(of_mu)[1]) / 2
        return at_zero + over_mu + stats.norm.logpdf(scales).sum()

    found = optimize.minimize(lambda at: -log_density(at) / len(y), np.zeros(size + 1))
    mean, rng = found.x, np.random.default_rng(0)
    slope = functools.partial(optimize.approx_fprime, f=log_density, epsilon=1e-4)
    hessian = optimize.approx_fprime(mean, slope, 1e-4)
    shape = np.linalg.inv(-(hessian + hessian.T) / 2)
    for _ in range(ROUNDS):
        proposal = stats.multivariate_t(mean, shape, df=DEGREES, seed=rng)
        # Few groups give a skewed posterior, but also cheap draws.
        draws = proposal.rvs(max(DRAWS, 200_000 // len(xx)))
        log_weights = np.array([log_density(each) for each in draws]) - proposal.logpdf(draws)
        weights = special.softmax(log_weights)
        mean, shape = weights @ draws, (shape + np.cov(draws.T, aweights=weights)) / 2
    error = np.sqrt(weights @ weights - 1 / len(draws))
    return float(special.logsumexp(log_weights, b=1 / len(draws))), float(error)
