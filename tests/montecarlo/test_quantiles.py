import numpy as np
import pytest
from scipy import special

from platewise.montecarlo import quantiles

CHANCES = np.r_[0, np.geomspace(1e-20, 0.5, 300), 1 - np.geomspace(1e-15, 0.49, 300), 1]
DEGREES = [0.3, 1, 2.5, 7, 40, 3e3, 1e5]


def test_the_normal_is_exact_to_rounding():
    x, p = np.linspace(-30, 9, 1000).reshape(10, -1), np.r_[1e-300, 1e-100, CHANCES, np.nan, 2]
    np.testing.assert_allclose(quantiles.ndtr(x), special.ndtr(x), rtol=1e-12)
    np.testing.assert_allclose(quantiles.ndtri(p), special.ndtri(p), rtol=1e-14)
    assert isinstance(quantiles.ndtri(0.3), float)


@pytest.mark.parametrize("df", DEGREES)
def test_gamma_and_chi_square_quantiles_have_seven_digits(df):
    for name in ("gammaincinv", "chdtri"):
        found, wanted = (getattr(module, name)(df, CHANCES) for module in (quantiles, special))
        np.testing.assert_allclose(found, wanted, rtol=1e-7)


@pytest.mark.parametrize("df", [*DEGREES, np.inf])
def test_probabilities_of_t_have_seven_digits(df):
    t = np.linspace(-8, 8, 101)
    np.testing.assert_allclose(quantiles.stdtr(df, t), special.stdtr(df, t), rtol=1e-7)


@pytest.mark.parametrize("size", [4, 400])
@pytest.mark.parametrize("p", [0.01, 0.975])
def test_quantiles_of_t_have_seven_digits_for_few_or_many_degrees_of_freedom(size, p):
    df = np.r_[np.geomspace(0.3, 1e9, size), np.inf, np.nan].reshape(2, -1)
    np.testing.assert_allclose(quantiles.stdtrit(df, p), special.stdtrit(df, p), rtol=1e-7)
