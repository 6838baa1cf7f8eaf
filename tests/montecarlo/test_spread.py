import numpy as np
import pytest
from scipy import stats

from platewise.montecarlo import spread


def weighted_lognormal(rng, count):
    """Draws of a standard lognormal, from a proposal half as wide again."""
    z = 1.5 * rng.normal(size=count)
    weights = stats.norm.pdf(z) / stats.norm.pdf(z, scale=1.5)
    return np.exp(z)[:, None], weights / weights.sum()


def test_the_error_of_a_width_is_its_spread_over_repeats():
    rng, widths, errors = np.random.default_rng(0), [], []
    for _ in range(200):
        values, weights = weighted_lognormal(rng, 2000)
        limits = np.quantile(values[:, 0], [0.025, 0.975], weights=weights, method="inverted_cdf")
        widths.append(np.ptp(limits))
        errors.append(spread.errors(values, weights).width)
    # The sd of 200 repeats has a standard error of 5%.
    assert np.mean(errors) == pytest.approx(np.std(np.log(widths)), rel=0.2)


def test_dependent_draws_have_a_larger_error():
    values = np.random.default_rng(0).normal(size=(4000, 1))
    once = spread.errors(values, np.full(4000, 1 / 4000))
    repeated = spread.errors(values.repeat(5, axis=0), np.full(20_000, 1 / 20_000), batch=5)
    assert repeated == pytest.approx(once, rel=0.02)


def test_resampling_keeps_a_heavy_tails_limit():
    rng = np.random.default_rng(0)
    values, weights = weighted_lognormal(rng, 20_000)
    upper = np.quantile(values[:, 0], 0.975, weights=weights, method="inverted_cdf")
    values = np.c_[rng.normal(size=20_000), values]
    for _ in range(10):
        # Independent draws would miss by 2.5 of the 25 in the tail.
        assert abs(np.sum(values[spread.resample(rng, values, weights, 1000), 1] > upper) - 25) <= 1


def test_a_constant_that_varies_by_rounding_has_no_error():
    values = 1 + 2e-16 * (np.arange(1000)[:, None] < 10)
    assert spread.errors(values, np.full(1000, 1e-3)) == (0, 0)
