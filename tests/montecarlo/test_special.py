import jax
import numpy as np
import pytest
from scipy import special as reference

from platewise.montecarlo import special

WIDE = np.exp(np.random.default_rng(0).uniform(-700, 700, 2000))
NEAR = np.random.default_rng(1).normal(0, 1, 2000) * np.geomspace(1e-20, 60, 2000)
EDGES = np.array([0, -1, np.inf, -np.inf, np.nan])


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(), np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize(
    ("function", "expected", "x"),
    [
        (special.log, np.log, np.r_[WIDE, 1 + NEAR, EDGES]),
        (special.log1p, np.log1p, np.r_[WIDE, NEAR, EDGES]),
        (special.softplus, lambda x: np.logaddexp(0, x), np.r_[NEAR, 5 * NEAR, EDGES]),
    ],
)
def test_logarithms_keep_their_digits_everywhere(function, expected, x):
    for found in (jax.jit(function)(x), function(x), [function(float(each)) for each in x]):
        np.testing.assert_allclose(found, expected(x), rtol=2e-15, atol=1e-300)


def test_the_normal_tail_and_its_slope_are_scipys():
    x = np.r_[NEAR, -1e4, -30.001, -29.999, 0]
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(special.log_normal_below)))(x)
    np.testing.assert_allclose(value, reference.log_ndtr(x), rtol=1e-12, atol=1e-300)
    expected = np.sqrt(2 / np.pi) / reference.erfcx(-x / np.sqrt(2))
    np.testing.assert_allclose(slope, expected, rtol=1e-7, atol=1e-300)
    value = special.log_normal_below(x)
    np.testing.assert_allclose(value, reference.log_ndtr(x), rtol=1e-12, atol=1e-15)
    slope = special.inverse_mills_ratio(x, value)
    np.testing.assert_allclose(slope, expected, rtol=1e-11, atol=1e-300)


@pytest.mark.parametrize("order", range(5))
def test_log_gamma_and_its_derivatives_are_scipys(order):
    function, x = (
        special.log_gamma,
        np.r_[np.geomspace(1e-30, 1e30, 500), np.linspace(0.1, 20, 200)],
    )
    for _ in range(order):
        function = jax.grad(function)
    expected = reference.polygamma(order - 1, x) if order else reference.gammaln(x)
    for found in (jax.jit(jax.vmap(function))(x), special.log_gamma(x, order)):
        np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-12 * (order < 2))


@pytest.mark.parametrize("counts", [np.arange(40.0) % 9, np.array([0, 3, 1e12]), np.empty(0)])
def test_log_factorials_are_scipys(counts):
    expected = reference.gammaln(counts + 1)
    np.testing.assert_allclose(special.log_factorial(counts), expected, rtol=1e-13, atol=1e-13)
