"""The density of several factors: its closed form, its batches, and how it reports failure."""

from unittest import mock

import numpy as np
import pytest

from platewise.integrate.ep.density import EPDensity
from platewise.integrate.marginal_density import Status
from platewise.model.derived import Derived
from platewise.model.latent_gaussian import Expansion, Factor, LatentGaussian, Observed
from platewise.runtime.executor import Executor

ROWS = 48
LEVELS = np.arange(ROWS) % 4, np.arange(ROWS) % 3
Y, SLOPE, SIDE, OFFSET = np.random.default_rng(0).normal(size=(4, ROWS))
X = np.column_stack([np.ones(ROWS), SLOPE])
WEIGHT = 1.0 + np.arange(ROWS) % 2
REPEATED = np.repeat(np.arange(ROWS), WEIGHT.astype(int))
# Theta is two coefficients, a diagonal L, and the coefficient of log sigma.
JACOBIAN = np.eye(7)[:, [0, 1, 2, 5, 6]]
POSITIONS = np.array([[0.1, 0.2, 0.5, 0.8, 0.1], [-0.3, 0.0, 1.2, 0.2, -0.2]])
SIDES = {"one sigma": None, "a formula": (SIDE[:, None], OFFSET / 4)}


def derive(positions):
    return Derived(
        positions=positions,
        log_prior=np.zeros(len(positions)),
        theta=positions @ JACOBIAN.T,
        prior_gradient=lambda: 0 * positions,
        pull_back=lambda score: score @ JACOBIAN,
    )


def normal(y, eta, log_sigma):
    precision = np.exp(-2 * log_sigma)
    squares = precision * (y - eta) ** 2
    slope = precision * (y - eta)
    return Expansion(
        -squares / 2 - log_sigma, lambda: slope, lambda: -precision, lambda: [squares - 1]
    )


def density_of(side, *, is_gaussian, restricted=False):
    model = LatentGaussian(
        fixed=X,
        offset=OFFSET,
        factors=[Factor(level, np.ones((1, ROWS))) for level in LEVELS],
        rows=Observed(Y, WEIGHT, (side,)),
        expansion=normal,
        row_likelihood=None,
        is_gaussian=is_gaussian,
    )
    return EPDensity.of(model, derive, np.ones(5) / 4, restricted=restricted, executor=Executor())


def covariance_at(position, side):
    """A row of weight two is there twice."""
    log_sigma = np.full(ROWS, position[4]) if side is None else SIDE * position[4] + side[1]
    shared = (sd**2 * np.equal.outer(x, x) for sd, x in zip(position[2:4], LEVELS, strict=True))
    return np.diag(np.exp(2 * log_sigma[REPEATED])) + sum(shared)[REPEATED][:, REPEATED]


def exact(position, side, restricted):
    covariance, x = covariance_at(position, side), X[REPEATED, : 2 * restricted]
    residual = (Y - OFFSET - X @ position[:2])[REPEATED]
    deviance = np.linalg.slogdet(covariance)[1] + residual @ np.linalg.solve(covariance, residual)
    return -(deviance + np.linalg.slogdet(x.T @ np.linalg.solve(covariance, x) / 2 / np.pi)[1]) / 2


@pytest.mark.parametrize("side", SIDES.values(), ids=SIDES)
@pytest.mark.parametrize("how", ["closed form", "restricted", "iterated"])
def test_a_gaussian_response_is_exact_alone_and_in_a_batch(how, side):
    restricted = how == "restricted"
    density = density_of(side, is_gaussian=how != "iterated", restricted=restricted).to_within(1e-9)
    density.warm_start(first := density.sweep(POSITIONS[0]))
    # Only beta has moved, so this sweep reuses the first one's factorisation.
    moved = density.sweep(POSITIONS[0] + np.eye(5)[0])
    values, slopes = density.evaluate(POSITIONS, gradient=True)
    for position, value, slope in (first[:3], moved[:3], *zip(POSITIONS, values, slopes)):  # noqa: B905
        steps = 1e-5 * np.array([np.eye(5), -np.eye(5)])
        ahead, back = np.apply_along_axis(exact, -1, position + steps, side, restricted)
        assert value == pytest.approx(exact(position, side, restricted), abs=1e-8)
        np.testing.assert_allclose(slope, (ahead - back) / 2e-5, atol=1e-6)
    assert density.with_particles(64, 1).num_particles == 0


@pytest.mark.parametrize("side", SIDES.values(), ids=SIDES)
def test_the_average_information_is_that_of_the_dense_covariance(side):
    density, position = density_of(side, is_gaussian=True), POSITIONS[0]
    inverse, x = np.linalg.inv(covariance_at(position, side)), X[REPEATED]
    weighted = inverse @ (Y - OFFSET - X @ position[:2])[REPEATED]
    steps = 1e-5 * np.eye(5)
    slopes = [covariance_at(position + h, side) - covariance_at(position - h, side) for h in steps]
    moved = np.array(slopes) / 2e-5 @ weighted
    expected = moved @ inverse @ moved.T / 2
    expected[:2, :2] = x.T @ inverse @ x
    np.testing.assert_allclose(density.information(density.sweep(position)), expected, atol=1e-5)


@pytest.mark.parametrize("is_gaussian", [True, False])
def test_a_position_that_overflows_spoils_no_other_of_its_batch(is_gaussian):
    density = density_of(None, is_gaussian=is_gaussian).to_within(1e-9)
    density.warm_start(density.sweep(POSITIONS[0]))
    positions = np.insert(POSITIONS, 1, [0, 0, 1, 1, -1000], axis=0)
    first, last = (exact(each, None, False) for each in POSITIONS)
    values = density.evaluate(positions, gradient=False)[0]
    np.testing.assert_allclose(values, [first, -np.inf, last], atol=1e-8)


def test_many_failures_end_the_work_in_every_view():
    density = density_of(None, is_gaussian=False)
    with mock.patch.object(density.propagation, "approximate", return_value=None) as approximate:
        assert density.sweep(np.ones(5)).value == -np.inf
        assert density.status is Status.OK
        values = density.during("A view").evaluate(np.ones((100, 5)), gradient=True)[0]
    assert density.status is Status.NOT_CONVERGED
    assert approximate.call_count < 10
    assert np.all(values == -np.inf)
