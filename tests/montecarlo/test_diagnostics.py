import numpy as np
import pytest

from platewise.montecarlo.diagnostics import r_hat_and_ess


def test_effective_size_matches_an_autoregression():
    rng, correlation = np.random.default_rng(0), 0.8
    draws = rng.normal(size=(4000, 16, 1))
    for t in range(1, len(draws)):
        draws[t] = correlation * draws[t - 1] + np.sqrt(1 - correlation**2) * draws[t]
    r_hat, size = r_hat_and_ess(draws)
    assert r_hat < 1.01
    assert size == pytest.approx(draws.size * (1 - correlation) / (1 + correlation), rel=0.15)


@pytest.mark.parametrize(("shift", "stretch"), [(2, 1), (0, 5)])
def test_r_hat_sees_a_chain_that_disagrees(shift, stretch):
    draws = np.random.default_rng(0).normal(size=(500, 4, 2))
    draws[:, 0, 1] = shift + stretch * draws[:, 0, 1]
    assert r_hat_and_ess(draws)[0] > 1.1
