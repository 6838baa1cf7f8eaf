import numpy as np
import pytest
from scipy import special, stats

from platewise.inference.posterior import chains
from platewise.inference.posterior.proposal import skewed
from platewise.montecarlo import hmc, weights
from platewise.montecarlo.diagnostics import r_hat_and_ess

SHAPE = 1.5


def log_gamma(x):
    """The log of a gamma variable: skewed, with an exponential tail on the left."""
    return stats.loggamma.logpdf(x, SHAPE).sum(axis=1), SHAPE - np.exp(x)


BENT = skewed.Skewed(
    *np.array([[0.2, 0], [1, 1.3], [-0.5, 0.3], [0.1, 0]]),
    factor=np.array([[1.0, 0], [0.4, 0.9]]),
    level=np.array([0.1, 0]),
    funnel=np.array([[0, 0.4], [0, 0]]),
)


def test_gradients_pass_through_the_proposals_map():
    def pulled(standard):
        points, log_volume = skewed.forward(BENT, standard)
        return log_gamma(points)[0] + log_volume

    standard = np.random.default_rng(0).normal(size=(50, 2))
    found = skewed.pull_back(BENT, standard, log_gamma(skewed.forward(BENT, standard)[0])[1])
    expected = [(pulled(standard + h) - pulled(standard - h)) / 2e-6 for h in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(found.T, expected, rtol=1e-5, atol=1e-6)


def test_refitting_learns_a_funnel():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(20_000, 3))
    points[:, 0] *= np.exp(0.3 * points[:, 2])
    fitted = skewed.refit(skewed.symmetric(np.zeros(3), np.eye(3)), points, np.full(20_000, 5e-5))
    np.testing.assert_allclose(fitted.funnel, [[0, 0, 0.3], [0, 0, 0], [0, 0, 0]], atol=0.03)


@pytest.mark.parametrize("num_standard", [0, 2])
def test_the_proposal_draws_from_its_own_density(num_standard):
    rng, proposal = np.random.default_rng(0), skewed.after_standard(num_standard, BENT)
    points = skewed.sample(rng, proposal, 8192)
    ratios = np.exp(log_gamma(points)[0] - skewed.log_density(proposal, points))
    assert abs(ratios.mean() - 1) < 5 * ratios.std() / np.sqrt(len(ratios))


def test_refitting_learns_the_skew_and_improves_the_weights():
    rng, proposal, sizes = np.random.default_rng(0), skewed.symmetric(np.ones(4), np.eye(4)), []
    for _ in range(3):
        points = skewed.sample(rng, proposal, 4096)
        shares = weights.normalise(log_gamma(points)[0] - skewed.log_density(proposal, points))
        sizes.append(weights.effective_size(shares))
        proposal = skewed.refit(proposal, points, shares)
    assert np.all(proposal.skew < 0)
    assert sizes[-1] > 0.7 * 4096 > 3 * sizes[0]


def test_chains_that_start_at_the_target_stay_there():
    rng = np.random.default_rng(0)

    def evaluate(x):
        values, gradients = log_gamma(x.T)
        return hmc.HMCState(x, values, gradients.T)

    target = hmc.HMCTarget(evaluate, lambda x: evaluate(x).gradient)
    state = evaluate(np.log(rng.gamma(SHAPE, size=(1, 20_000))))
    for _ in range(5):
        # Steps this long would be badly biased without the accept test.
        noise = hmc.noise_from_generator(rng, state.position)
        state, info = hmc.transition(noise, target, state, 1.0, 3)
    assert 0.3 < info.acceptance.mean() < 0.9
    assert stats.kstest(state.position[0], stats.loggamma(SHAPE).cdf).pvalue > 1e-4


def test_tuned_chains_find_the_mean_from_a_poor_start():
    rng, proposal = np.random.default_rng(0), skewed.symmetric(np.ones(3), 0.1 * np.eye(3))
    start = rng.normal(size=(16, 3))
    run = chains.sample(
        rng,
        log_gamma,
        proposal,
        start,
        is_enough=lambda run: run.effective_size >= 3000,
        max_iterations=2000,
    )
    error = np.sqrt(special.polygamma(1, SHAPE) / run.effective_size)
    assert run.effective_size >= 3000
    assert np.abs(run.draws.mean(axis=0) - special.digamma(SHAPE)).max() < 4 * error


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
