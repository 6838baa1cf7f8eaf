import dataclasses

import examples
import jax.numpy as jnp
import numpy as np
import pytest
from examples import BINARY, LINEAR, marginal
from scipy import integrate, optimize, special, stats

import platewise as pw
from platewise.integrate.grouped import matrices
from platewise.integrate.marginal_density import Particles
from platewise.model import layout
from platewise.montecarlo.logistic import logistic_width

pytestmark = pytest.mark.usefixtures("double_precision")

THETA = np.array([-0.5, 0.9])
COPIES = 20_000


@pytest.fixture
def copies():
    """Many copies of one group of three failures. Each copy gets its own particles."""
    return marginal(BINARY, pw.Groups(np.zeros(3 * COPIES), np.repeat(np.arange(COPIES), 3)))


def using(target, particles):
    return dataclasses.replace(target, particles=particles)


def group_values(target, position, particles):
    return using(target, particles).by_group(position)[0, np.argsort(target.groups)]


def log_joint(z):
    return stats.norm.logpdf(z, THETA[0], np.exp(THETA[1])) - 3 * np.logaddexp(0, z)


def assert_mean(draws, expected):
    assert abs(draws.mean() - expected) < 4.5 * draws.std() / np.sqrt(len(draws))


@pytest.mark.parametrize("size", [1, 2, 5])
def test_inverse_cholesky_agrees_with_lapack(size):
    factors = np.random.default_rng(size).normal(size=(7, size, size + 2))
    stack = factors @ factors.transpose(0, 2, 1)
    found = matrices.inverse_cholesky(jnp.asarray(np.moveaxis(stack, 0, -1)))
    expected = np.linalg.inv(np.linalg.cholesky(stack))
    np.testing.assert_allclose(np.moveaxis(found, -1, 0), expected, atol=1e-10)


@pytest.mark.parametrize("count", [1, 16, 40])
def test_a_linear_gaussian_model_is_exact_with_any_number_of_particles(count):
    data = examples.linear_data([1, 2, 3, 7, 20, 400])
    target = marginal(LINEAR, data)
    sweep = target.with_particles(count, 0).sweep(THETA)
    values, slopes = examples.linear_group_evidence(data, THETA)
    assert target.parts[0].chunk.leader is not None
    np.testing.assert_allclose(group_values(target, THETA, Particles(count, 0)), values, atol=1e-9)
    np.testing.assert_allclose(sweep.gradient, slopes.sum(axis=0), atol=1e-9)
    np.testing.assert_allclose(sweep.outer, slopes.T @ slopes, atol=1e-9)


@pytest.mark.parametrize("count", [1, 5, 20])
def test_the_mean_weight_is_unbiased_for_the_evidence(copies, count):
    evidence = integrate.quad(lambda z: np.exp(log_joint(z)), -40, 20, epsabs=1e-13)[0]
    assert_mean(
        np.exp(group_values(copies, THETA, Particles(count, 0, calibrated=False))), evidence
    )


def test_one_particle_is_the_elbo_and_more_are_tighter(copies):
    mode = optimize.minimize_scalar(lambda z: -log_joint(z)).x
    curvature = np.exp(-2 * THETA[1]) + 3 * special.expit(mode) * special.expit(-mode)
    q = stats.logistic(mode, logistic_width(1, 1) / np.sqrt(curvature))
    elbo = integrate.quad(lambda z: q.pdf(z) * (log_joint(z) - q.logpdf(z)), -60, 60)[0]
    one, four = (
        group_values(copies, THETA, Particles(count, 1, calibrated=False)) for count in (1, 4)
    )
    assert_mean(one, elbo)
    assert four.mean() > elbo + 10 * four.std() / np.sqrt(COPIES)


def logistic_row(row, z, theta):
    eta = row["x"] @ z + theta[0] * row["x"][0] ** 2
    return (row["y"] > 0) * eta - jnp.logaddexp(0, eta)


def cosh_prior(z, theta):
    return -jnp.sum(jnp.cosh(z * jnp.exp(-theta[1])))


@pytest.mark.parametrize("particles", [Particles(1, 0, calibrated=False), Particles(32, 0)])
def test_the_gradient_is_that_of_the_value_at_fixed_particles(particles):
    model = pw.Hierarchy(
        global_start=np.zeros(2),
        local_start=np.zeros(2),
        local_prior=cosh_prior,
        row_likelihood=logistic_row,
    )
    target = marginal(model, examples.linear_data([1, 2, 3, 7, 20, 400]))

    def converged(theta):
        for _ in range(3):
            target.warm_start(sweep := using(target, particles).sweep(theta))
        return sweep

    steps = 1e-5 * np.eye(2)
    slopes = [(converged(THETA + h).value - converged(THETA - h).value) / 2e-5 for h in steps]
    np.testing.assert_allclose(converged(THETA).gradient, slopes, atol=1e-6)


@pytest.mark.slow
def test_padding_and_spreading_change_neither_value_nor_gradient(monkeypatch):
    data, sweeps, shapes = examples.binary_data([1, 2, 3, 5, 9, 40] * 8, 2.0), [], set()
    for lanes, spare_steps in [(32, 96), (128, 96), (128, -1000)]:
        monkeypatch.setattr(layout, "_num_lanes", lambda *_, lanes=lanes: lanes)
        monkeypatch.setattr(layout, "_SPARE_STEPS", spare_steps)
        target = marginal(BINARY, data)
        for _ in range(3):
            target.warm_start(sweep := target.with_particles(16, 0).sweep(THETA))
        sweeps.append(np.r_[group_values(target, THETA, Particles(16, 0)), sweep.gradient])
        shapes.add((len(target.parts), target.parts[0].chunk.leader is None))
    assert len(shapes) == 3
    np.testing.assert_allclose(sweeps[1:], [sweeps[0]] * 2, atol=1e-9)


def test_particles_that_overflow_do_not_spoil_the_gradient():
    model = pw.Hierarchy(
        global_start=np.zeros(1),
        local_start=0.0,
        local_prior=lambda z, theta: -0.5 * z**2,
        row_likelihood=lambda y, z, theta: y * z - jnp.exp(60 * (z - 2) + theta[0]),
    )
    target = marginal(model, pw.Groups(np.zeros(50, np.float32), np.arange(50)))
    sweep = target.with_particles(256, 0).sweep(np.zeros(1))
    # The likelihood is nearly a wall at z = 2, which theta moves by 1 / 60.
    assert sweep.gradient[0] / 50 == pytest.approx(-stats.norm.pdf(2) / 60, rel=0.2)
