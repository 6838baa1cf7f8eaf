"""Expectation propagation reports its failure as a status, and then spends nothing more."""

from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from platewise.integrate.ep.density import EPDensity
from platewise.integrate.marginal_density import Status
from platewise.integrate.programs import compile_global
from platewise.model.hierarchy import GlobalDensity
from platewise.model.latent_gaussian import Factor, LatentGaussian, Theta
from platewise.model.space import unconstrain
from platewise.runtime.executor import Executor

pytestmark = pytest.mark.usefixtures("double_precision")

LEVELS = np.arange(24) % 4, np.arange(24) % 3
Y = np.random.default_rng(0).normal(size=24)


def derive(position):
    return Theta(fixed=position[:1], loadings=jnp.diag(position[1:]), extras=position[:0])


def unit_normal(y, eta, extras):
    return -((y - eta) ** 2 + np.log(2 * np.pi)) / 2


@pytest.fixture
def density():
    model = LatentGaussian(
        fixed=np.ones((24, 1)),
        offset=np.zeros(24),
        factors=[Factor(level, np.ones((1, 24))) for level in LEVELS],
        rows=Y,
        expansion=None,
        row_likelihood=unit_normal,
        is_gaussian=True,
    )
    space, start = unconstrain(np.ones(3), None, "global")
    prior = GlobalDensity(space=space, prior=None, derive=Partial(derive))
    return EPDensity.of(model, compile_global(prior), start, restricted=False, executor=Executor())


def exact(position):
    shared = (sd**2 * np.equal.outer(x, x) for sd, x in zip(position[1:], LEVELS, strict=True))
    covariance, residual = np.eye(24) + sum(shared), Y - position[0]
    log_determinant = np.linalg.slogdet(2 * np.pi * covariance)[1]
    return -(log_determinant + residual @ np.linalg.solve(covariance, residual)) / 2


def test_a_gaussian_response_is_exact_and_needs_no_particles(density):
    positions = np.array([[0.1, 0.5, 0.8], [-0.3, 1.2, 0.2]])
    values, slopes = density.evaluate(positions, gradient=True)
    np.testing.assert_allclose(values, list(map(exact, positions)), atol=1e-8)
    steps = 1e-5 * np.eye(3)
    differences = [(exact(positions[0] + h) - exact(positions[0] - h)) / 2e-5 for h in steps]
    np.testing.assert_allclose(slopes[0], differences, atol=1e-6)
    assert density.with_particles(64, 1).num_particles == 0


def test_many_failures_end_the_work_in_every_view(density):
    with mock.patch.object(density.propagation, "approximate", return_value=None) as approximate:
        assert density.sweep(np.ones(3)).value == -np.inf
        assert density.status is Status.OK
        values = density.during("A view").evaluate(np.ones((100, 3)), gradient=True)[0]
    assert density.status is Status.NOT_CONVERGED
    assert approximate.call_count < 10
    assert np.all(values == -np.inf)
