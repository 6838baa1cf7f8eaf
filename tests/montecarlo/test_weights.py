import math

import jax.numpy as jnp
import numpy as np
import pytest
from blackjax.diagnostics import psis_weights
from jaxtyping import TypeCheckError
from scipy import stats

from platewise.montecarlo import weights


# BlackJAX leaves light tails unsmoothed, so these are all heavy.
@pytest.mark.parametrize("spread", [2.5, 3.0, 4.0])
def test_pareto_smoothing_agrees_with_blackjax(spread, double_precision):
    log_weights = spread * np.random.default_rng(0).normal(size=2500)
    smooth, shape = weights.pareto_smooth(log_weights)
    expected, expected_shape = psis_weights(jnp.asarray(log_weights))
    assert shape == pytest.approx(float(expected_shape), abs=0.01)
    np.testing.assert_allclose(smooth, np.exp(expected), rtol=0.02)


def test_degenerate_weights_get_a_definite_shape():
    assert weights.pareto_smooth(np.zeros(500))[1] < 0
    assert weights.pareto_smooth(np.r_[0.0, np.full(499, -np.inf)])[1] > 1


def test_resampling_gives_each_draw_its_share_to_within_one():
    rng = np.random.default_rng(0)
    shares = rng.dirichlet(np.ones(50))
    counts = np.bincount(weights.resample(rng, shares, 1000), minlength=50)
    assert np.abs(counts - 1000 * shares).max() < 1


def test_the_bridge_finds_a_normaliser_that_importance_sampling_cannot():
    rng, size, log_normaliser = np.random.default_rng(0), 4000, 3.0

    def log_ratio(x):
        return log_normaliser + stats.t.logpdf(x, 3, scale=2) - stats.norm.logpdf(x)

    draws = 2 * rng.standard_t(3, size), rng.normal(size=size)
    estimate, error = weights.bridge_log_normaliser(*map(log_ratio, draws), float(size))
    assert error < 1 / math.sqrt(size)
    assert abs(estimate - log_normaliser) < 4 * error


def test_the_tests_check_annotated_shapes():
    with pytest.raises(TypeCheckError):
        weights.effective_size(np.ones((2, 2)))
