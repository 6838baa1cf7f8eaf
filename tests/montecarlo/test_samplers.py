import numpy as np
import pytest
from scipy import special, stats

from platewise.montecarlo import chains, hamiltonian, skewed, weights

SHAPE = 1.5


def log_gamma(x):
    """The log of a gamma variable: skewed, with an exponential tail on the left."""
    return stats.loggamma.logpdf(x, SHAPE).sum(axis=1), SHAPE - np.exp(x)


def test_the_proposal_draws_from_its_own_density():
    rng = np.random.default_rng(0)
    factor = np.array([[1.0, 0], [0.4, 0.9]])
    proposal = skewed.Skewed(*np.array([[0.2, 0], [1, 1.3], [-0.5, 0.3], [0.1, 0]]), factor)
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
        return hamiltonian.State(x, *log_gamma(x))

    state = evaluate(np.log(rng.gamma(SHAPE, size=(20_000, 1))))
    for _ in range(5):
        # Steps this long would be badly biased without the accept test.
        state, info = hamiltonian.transition(rng, evaluate, state, 1.0, 3)
    assert 0.3 < info.acceptance.mean() < 0.9
    assert stats.kstest(state.position[:, 0], stats.loggamma(SHAPE).cdf).pvalue > 1e-4


def test_tuned_chains_find_the_mean_from_a_poor_start():
    rng, proposal = np.random.default_rng(0), skewed.symmetric(np.ones(3), 0.1 * np.eye(3))
    start = rng.normal(size=(16, 3))
    run = chains.sample(rng, log_gamma, proposal, start, wanted=3000, most_iterations=2000)
    error = np.sqrt(special.polygamma(1, SHAPE) / run.effective_size)
    assert run.effective_size >= 3000
    assert np.abs(run.draws.mean(axis=0) - special.digamma(SHAPE)).max() < 4 * error


def test_effective_size_matches_an_autoregression():
    rng, correlation = np.random.default_rng(0), 0.8
    draws = rng.normal(size=(4000, 16, 1))
    for t in range(1, len(draws)):
        draws[t] = correlation * draws[t - 1] + np.sqrt(1 - correlation**2) * draws[t]
    r_hat, size = hamiltonian.mixing(draws)
    assert r_hat < 1.01
    assert size == pytest.approx(draws.size * (1 - correlation) / (1 + correlation), rel=0.15)


@pytest.mark.parametrize(("shift", "stretch"), [(2, 1), (0, 5)])
def test_r_hat_sees_a_chain_that_disagrees(shift, stretch):
    draws = np.random.default_rng(0).normal(size=(500, 4, 2))
    draws[:, 0, 1] = shift + stretch * draws[:, 0, 1]
    assert hamiltonian.mixing(draws)[0] > 1.1
