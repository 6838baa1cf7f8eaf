"""Small models and tables whose answers can be had independently."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.stats import norm
from scipy import special, stats

import platewise as pw
from platewise.inference.job import Job
from platewise.integrate.grouped.marginal import Marginal
from platewise.model.hierarchy import densities

NOISE = 0.7

# theta ~ N(0, I), z ~ N(theta, I), y ~ N(x . z, NOISE^2)
LINEAR = pw.Hierarchy(
    global_start=np.zeros(2),
    local_start=np.zeros(2),
    global_prior=lambda theta: norm.logpdf(theta).sum(),
    local_prior=lambda z, theta: norm.logpdf(z, theta).sum(),
    row_likelihood=lambda row, z, theta: norm.logpdf(row["y"], row["x"] @ z, NOISE),
)

# mean ~ N(0, 1), log sd ~ N(0, 1), z ~ N(mean, sd^2), y ~ Bernoulli(logistic(z))
BINARY = pw.Hierarchy(
    global_start=np.zeros(2),
    local_start=0.0,
    global_prior=lambda theta: norm.logpdf(theta).sum(),
    local_prior=lambda z, theta: norm.logpdf(z, theta[0], jnp.exp(theta[1])),
    row_likelihood=lambda y, z, theta: y * z - jax.nn.softplus(z),
)


def linear_data(sizes, seed=0):
    rng = np.random.default_rng(seed)
    group = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x, z = rng.normal(size=(len(group), 2)), rng.normal([1, -1], size=(len(sizes), 2))
    y = np.sum(x * z[group], axis=1) + NOISE * rng.normal(size=len(group))
    return pw.Groups({"x": x, "y": y}, group)


def linear_group_evidence(data, theta):
    """Return each group's log p(y | theta) and its gradient, from the dense normal."""
    values, slopes = [], []
    for index in range(len(data.sizes)):
        x, y = (data.rows[name][data.group == index] for name in "xy")
        covariance = x @ x.T + NOISE**2 * np.eye(len(y))
        values.append(stats.multivariate_normal.logpdf(y, x @ theta, covariance))
        slopes.append(x.T @ np.linalg.solve(covariance, y - x @ theta))
    return np.array(values), np.array(slopes)


def linear_posterior(data):
    """Return the log evidence, and theta's posterior mean and covariance."""
    x, y = data.rows["x"], data.rows["y"]
    within = (x @ x.T) * (data.group[:, None] == data.group) + NOISE**2 * np.eye(len(y))
    covariance = np.linalg.inv(np.eye(2) + x.T @ np.linalg.solve(within, x))
    evidence = stats.multivariate_normal.logpdf(y, cov=within + x @ x.T)
    return evidence, covariance @ x.T @ np.linalg.solve(within, y), covariance


def linear_residuals(data, theta, z):
    """Standardise draws of z by their exact posterior given each draw of theta."""
    columns = []
    for index in range(len(data.sizes)):
        x, y = (data.rows[name][data.group == index] for name in "xy")
        precision = np.eye(2) + x.T @ x / NOISE**2
        means = np.linalg.solve(precision, (theta + x.T @ y / NOISE**2).T).T
        columns.append((z[:, :, index] - means) @ np.linalg.cholesky(precision))
    return np.hstack(columns)


def assert_standard(draws, effective_draws=None):
    """Check that every column has the mean and variance of a standard normal."""
    error = stats.norm.isf(1e-4 / draws.shape[1]) / np.sqrt(effective_draws or len(draws))
    assert np.abs(draws.mean(axis=0)).max() < error
    assert np.abs(draws.var(axis=0) - 1).max() < np.sqrt(2) * error


def binary_data(sizes, sd, seed=0):
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(len(sizes)), sizes)
    chance = special.expit(rng.normal(-0.5, sd, len(sizes)))[group]
    return pw.Groups((rng.random(len(group)) < chance).astype(float), group)


def binary_log_likelihood(data, mean, sd, nodes=401):
    """Return log p(y | mean, sd) on arrays of both, by the trapezoid rule over z."""
    standard = np.linspace(-8, 8, nodes)
    weights = stats.norm.pdf(standard) * (standard[1] - standard[0])
    z = np.asarray(mean)[..., None] + np.asarray(sd)[..., None] * standard
    pairs = np.column_stack([np.bincount(data.group, data.rows), data.sizes])
    softplus = np.logaddexp(0, z)
    return sum(
        count * np.log(np.exp(successes * z - size * softplus) @ weights)
        for (successes, size), count in zip(
            *np.unique(pairs, axis=0, return_counts=True), strict=True
        )
    )


def grid_posterior(data, centre, reach):
    """Return the log evidence of BINARY, and each parameter's grid and marginal weights."""
    axes = [np.linspace(c - r, c + r, 141) for c, r in zip(centre, reach, strict=True)]
    mean, log_sd = np.meshgrid(*axes, indexing="ij")
    log_density = binary_log_likelihood(data, mean, np.exp(log_sd))
    log_density += stats.norm.logpdf(mean) + stats.norm.logpdf(log_sd)
    total = special.logsumexp(log_density)
    weights = np.exp(log_density - total)
    log_evidence = total + np.log((axes[0][1] - axes[0][0]) * (axes[1][1] - axes[1][0]))
    return log_evidence, zip(axes, [weights.sum(axis=1), weights.sum(axis=0)], strict=True)


def marginal(model, data, *, ml=True):
    return Marginal.of(densities(model, ml=ml), data)


def job(model, data, batch_size=None, *, ml=False):
    return Job(model=densities(model, ml=ml), source=data, batch_size=batch_size)


def simulate(family, sizes, seed=0, sd=1.0):
    """Return a table for y ~ x + f + (1 | g)."""
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(len(sizes)), sizes)
    x, f = rng.normal(size=len(g)).round(3), rng.choice(["a", "b", "c"], len(g))
    eta = 0.2 + 0.5 * x - 0.4 * (f == "b") + sd * rng.normal(size=len(sizes))[g]
    if family == "gaussian":
        y = (eta + rng.normal(size=len(g))).round(3)
    else:
        y = rng.poisson(np.exp(eta)) if family == "poisson" else rng.binomial(1, special.expit(eta))
    return pd.DataFrame({"y": y, "x": x, "f": f, "g": g})
