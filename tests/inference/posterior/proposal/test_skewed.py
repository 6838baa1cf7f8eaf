import numpy as np
import pytest
from scipy import special

from platewise.inference.posterior.proposal import skewed
from platewise.montecarlo import weights

SHAPE = 1.5


def log_gamma(x):
    """The log of a gamma variable: skewed, with an exponential tail on the left."""
    return (SHAPE * x - np.exp(x) - special.gammaln(SHAPE)).sum(axis=1), SHAPE - np.exp(x)


SKEWED = skewed.Skewed(
    *np.array([[0.2, 0], [1, 1.3], [-0.5, 0.3], [0.1, 0]]),
    factor=np.array([[1.0, 0], [0.4, 0.9]]),
    level=np.array([0.1, 0]),
    funnel=np.array([[0, 0.4], [0, 0]]),
)


def test_gradients_pass_through_the_proposals_map():
    def pulled(standard):
        points, log_volume = skewed.forward(SKEWED, standard)
        return log_gamma(points)[0] + log_volume

    standard = np.random.default_rng(0).normal(size=(50, 2))
    found = skewed.pull_back(SKEWED, standard, log_gamma(skewed.forward(SKEWED, standard)[0])[1])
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
    rng, proposal = np.random.default_rng(0), skewed.after_standard(num_standard, SKEWED)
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
