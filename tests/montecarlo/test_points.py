import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from platewise.montecarlo import lattice, logistic


def points(count, dimension, identities, seed=0, tail=0.0):
    shifts = logistic.random_shifts(jnp.uint32(seed), jnp.asarray(identities, "uint32"), dimension)
    step, width = lattice.lattice_step(count, dimension), logistic.logistic_width(count, dimension)
    index = jnp.arange(count, dtype="uint32")
    found = logistic.logistic_points(index, jnp.asarray(step), shifts, *jnp.float32([width, tail]))
    return *map(np.asarray, found), width


@pytest.mark.parametrize(("count", "dimension"), [(1, 1), (5, 2), (16, 2), (64, 4)])
def test_each_point_has_the_density_that_is_reported(count, dimension):
    values, log_density, width = points(count, dimension, np.arange(5000))
    expected = stats.logistic.logpdf(values, scale=width).sum(axis=0)
    np.testing.assert_allclose(log_density, expected, atol=1e-4)
    for coordinate in values[:, -1]:
        assert stats.kstest(coordinate / width, "logistic").pvalue > 1e-4


def test_heavy_tailed_points_integrate_a_student_t():
    values, log_density, _ = points(4, 2, np.arange(20_000), tail=0.3)
    weights = np.exp(stats.t.logpdf(values, 3).sum(axis=0) - log_density).mean(axis=0)
    assert abs(weights.mean() - 1) < 4 * stats.sem(weights) < 0.02


def test_points_follow_the_identity_and_not_the_position():
    forward, backward = points(16, 2, [3, 9, 27])[0], points(16, 2, [27, 9, 3])[0]
    np.testing.assert_array_equal(forward, backward[:, :, ::-1])


def test_shifts_are_uncorrelated_across_groups_axes_and_seeds():
    size = 20_000
    first, second = (points(1, 2, np.arange(size + 1), seed)[0][:, 0] for seed in (0, 1))
    series = [first[0, 1:], first[0, :-1], first[1, 1:], second[0, 1:], second[0, :-1]]
    assert np.abs(np.triu(np.corrcoef(series), 1)).max() < 5 / np.sqrt(size)


def test_a_lattice_integrates_a_normal_far_better_than_independent_points():
    values, log_density, _ = points(16, 2, np.arange(2000))
    weights = np.exp(stats.norm.logpdf(values).sum(axis=0) - log_density)
    assert weights.mean(axis=0).var() < weights.var() / 16 / 100


def test_normal_points_have_exact_moments():
    values = lattice.normal_points(np.random.default_rng(0), 512, 5)
    np.testing.assert_allclose(values[:100].mean(axis=0), 0, atol=1e-12)
    np.testing.assert_allclose(values.T @ values / 512, np.eye(5), atol=1e-12)
    assert stats.kstest(values[::2, 3], "norm").pvalue > 1e-4
