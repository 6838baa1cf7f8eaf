"""The z of new groups follow their exact posterior at each draw of theta, or are refused."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import stats

import platewise as pw
from platewise.inference import local_chains, new_groups
from platewise.model.hierarchy import densities

pytestmark = pytest.mark.usefixtures("double_precision")


def drawn(local_prior, row_likelihood, y, theta, num_particles=None):
    """Draw z, as (draw, group, coordinate), for groups of one row each."""
    model = pw.Hierarchy(
        global_start=0.0,
        local_start=np.full(y.shape[1], 0.1),
        global_prior=norm.logpdf,
        local_prior=lambda *x: local_prior(*x).sum(),
        row_likelihood=lambda y, z, _: row_likelihood(y, z).sum(),
    )
    new, model = pw.Groups(y, np.arange(len(y))), densities(model, ml=False)
    return new_groups.draw(model, theta[:, None], num_particles, 0, len(theta), new).swapaxes(1, 2)


def assert_standard_normal(scores):
    """Check the mean and the variance of each group's scores to four standard errors."""
    count = scores[:, 0].size
    assert np.abs(scores.mean(axis=(0, 2))).max() < 4 / np.sqrt(count)
    assert np.abs(scores.var(axis=(0, 2)) - 1).max() < 4 * np.sqrt(2 / count)


def test_a_group_with_little_data_gets_more_particles_than_the_fitted_ones_needed():
    y, theta = np.zeros((16, 4)), np.random.default_rng(0).normal(0, 0.5, 250)
    z = drawn(lambda z, t: z + t - jnp.exp(z + t), lambda y, z: y * z - jnp.exp(z), y, theta, 16)
    levels = stats.expon.cdf(np.exp(z) * (1 + np.exp(theta[:, None, None])))
    assert_standard_normal(stats.norm.ppf(levels).reshape(len(theta), 1, -1))


@pytest.mark.slow
def test_chains_follow_a_z_whose_scale_changes_with_theta():
    rng = np.random.default_rng(0)
    y, log_sd = rng.normal(size=(3, 40)) * [[1], [5], [2]], rng.normal(-1, 1, 300)
    z = drawn(lambda z, log_sd: norm.logpdf(z, 0, jnp.exp(log_sd)), norm.logpdf, y, log_sd)
    variance = 1 / (1 + np.exp(-2 * log_sd[:, None, None]))
    assert_standard_normal((z - variance * y) / np.sqrt(variance))


@pytest.mark.slow
def test_a_group_whose_chains_keep_to_separate_modes_is_refused(monkeypatch):
    monkeypatch.setattr(local_chains, "_LENGTHS", local_chains._LENGTHS[:2])
    y, theta = np.array([[-1.0], [9.0], [-1.0]]), np.random.default_rng(0).normal(0, 0.1, 64)
    with pytest.raises(pw.ModelError, match="new group 1 do not agree"):
        drawn(lambda z, t: norm.logpdf(z, t, 3), lambda y, z: norm.logpdf(y, z**2, 0.3), y, theta)
