"""The default fit, where a Laplace proposal or a Gaussian theta is not enough."""

import dataclasses

import examples
import jax.numpy as jnp
import numpy as np
import pytest
from examples import BINARY
from jax.scipy import stats as jax_stats
from jax.scipy.stats import norm
from scipy import special, stats

import platewise as pw
from platewise.inference import driver
from platewise.inference.policy import Effort
from platewise.inference.posterior import tiers
from platewise.inference.verdict import verdict

Z = np.sinh(np.linspace(-5, 5, 4001)) * 3
MEANS = np.linspace(-2.5, 2.5, 501)


def one_mean(local_prior, row_likelihood):
    return pw.Hierarchy(
        global_start=0.1,
        local_start=0.1,
        global_prior=norm.logpdf,
        local_prior=local_prior,
        row_likelihood=row_likelihood,
    )


def assert_matches_quadrature(model, data):
    """Check the evidence, theta and every z of a model with a scalar theta and a scalar z."""
    result = driver.run(model, data)
    rows = np.asarray(model.row_likelihood(data.rows[:, None], Z[None], 0), float)
    log_likelihood = np.eye(len(data.sizes))[data.group].T @ rows
    largest = log_likelihood.max(axis=1, keepdims=True)
    likelihood = np.exp(log_likelihood - largest) * np.gradient(Z)
    prior = np.exp(np.asarray(model.local_prior(Z[None], MEANS[:, None]), float))
    by_group = prior @ likelihood.T
    log_density = stats.norm.logpdf(MEANS) + np.log(by_group).sum(axis=1) + largest.sum()
    weights = special.softmax(log_density)
    mean, sd = weights @ MEANS, np.sqrt(np.cov(MEANS, aweights=weights, ddof=0))
    assert result.problems == []
    assert abs(result.value - special.logsumexp(log_density, b=0.01)) < 4 * result.error + 0.01
    assert abs(result.draws.mean() - mean) < 0.1 * sd
    assert abs(result.draws.std() / sd - 1) < 0.07

    masses = (weights[:, None] / by_group).T @ prior * likelihood
    draws = result.local_draws(0, 2048)[:, 0]
    for z, mass in zip(draws.T, masses, strict=True):
        levels = np.interp(z, Z, np.cumsum(mass) - mass / 2)
        assert stats.kstest(levels, "uniform").pvalue > 1e-4 / len(masses)


def test_groups_with_two_modes():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(30), 3)
    y = rng.normal(0.5, 1.5, 30)[group] ** 2 + 0.3 * rng.normal(size=90)
    # The data hardly tell z from -z, and the prior of theta must break the tie.
    model = one_mean(
        lambda z, theta: norm.logpdf(z, 0.7 + 0.2 * theta, 1.5),
        lambda y, z, theta: norm.logpdf(y, z**2, 0.3),
    )
    assert_matches_quadrature(model, pw.Groups(y, group))


@pytest.mark.slow
def test_groups_with_heavy_tails_and_outliers():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(40), [1, 2] * 20)
    y = rng.standard_t(2, 40)[group] + 0.5 * rng.standard_cauchy(60)
    model = one_mean(
        lambda z, theta: jax_stats.t.logpdf(z, 2, theta),
        lambda y, z, theta: jax_stats.cauchy.logpdf(y, z, 0.5),
    )
    assert_matches_quadrature(model, pw.Groups(y, group))


@pytest.mark.slow
def test_a_large_skewed_theta_goes_through_a_surrogate_and_matches_quadrature(monkeypatch):
    monkeypatch.setattr(tiers, "_suits", lambda *_: False)
    # Seven unrelated copies of BINARY, so that each pair of theta has a grid of its own.
    parts = [examples.binary_data([2, 3, 4, 6] * 8, 1.5, seed) for seed in range(7)]
    model = dataclasses.replace(
        BINARY,
        global_start=np.zeros((7, 2)),
        local_prior=lambda z, theta, which: BINARY.local_prior(z, which @ theta),
    )
    group = np.concatenate([part.group + 32 * at for at, part in enumerate(parts)])
    data = pw.Groups(np.concatenate([part.rows for part in parts]), group, np.eye(7).repeat(32, 0))
    result, log_evidence = driver.run(model, data), 0
    assert (result.tier, result.problems) == ("surrogate", [])
    for part, draws in zip(parts, result.draws.T.reshape(7, 2, -1), strict=True):
        value, marginals = examples.grid_posterior(part, draws.mean(axis=1), [3, 5])
        log_evidence += value
        for found, (axis, weights) in zip(draws, marginals, strict=True):
            sd = np.sqrt(np.cov(axis, aweights=weights, ddof=0))
            # There are 2,000 effective draws, and each sd is known to 3%.
            assert abs(found.mean() - weights @ axis) < 0.09 * sd
            assert abs(found.std() / sd - 1) < 0.12
    assert abs(result.value - log_evidence) < 4 * result.error + 0.05


def test_a_large_z_goes_to_joint_chains_and_matches_the_exact_posterior():
    rng, size = np.random.default_rng(0), 40
    y = rng.normal(0.5, 1, (6, size)) + rng.normal(size=(6, size))
    model = pw.Hierarchy(
        global_start=np.zeros(1),
        local_start=np.zeros(size),
        global_prior=lambda theta: norm.logpdf(theta).sum(),
        local_prior=lambda z, theta: norm.logpdf(z, theta).sum(),
        row_likelihood=lambda y, z, theta: jnp.sum(norm.logpdf(y, z)),
    )
    result, variance = driver.run(model, pw.Groups(y, np.arange(6))), 1 / (1 + y.size / 2)
    assert (result.tier, result.problems) == ("joint", [])
    standard = (result.draws - variance * y.sum() / 2) / np.sqrt(variance)
    examples.assert_standard(standard, result.diagnostics["effective_draws"])
    log_evidence = stats.multivariate_normal.logpdf(y.ravel(), cov=1 + 2 * np.eye(y.size))
    assert -0.02 * y.size < result.value - log_evidence < 4 * result.error
    centred = result.local_draws(0, 1000) - (y.T + result.draws[:1000, :, None]) / 2
    examples.assert_standard(np.sqrt(2) * centred.reshape(1000, -1), 500)


@pytest.mark.slow
def test_joint_chains_do_not_say_ok_of_one_mode_out_of_two():
    y = np.random.default_rng(0).normal(4, 0.3, (3, 33))
    model = pw.Hierarchy(
        global_start=0.0,
        local_start=np.full(33, 0.5),
        global_prior=norm.logpdf,
        local_prior=lambda z, theta: norm.logpdf(z, 0, 3 * jnp.exp(theta)).sum(),
        row_likelihood=lambda y, z, theta: norm.logpdf(y, z.at[0].set(z[0] ** 2), 0.3).sum(),
    )
    result = driver.run(model, pw.Groups(y, np.arange(3)), effort=Effort(chain_iterations=256))
    assert (result.tier, verdict(result.problems)) == ("joint", "unreliable")
    assert np.ptp(np.sign(result.local_draws(0, 1000)[:, 0]), axis=0).all()
