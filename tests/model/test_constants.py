"""Jacobians and counts that cancel from a posterior's shape, or that few fits reach."""

import numpy as np
import pytest
from scipy import special, stats

from platewise.inference.posterior.proposal import surrogate
from platewise.mixed.build import distributions, priors
from platewise.mixed.build.parameters import Parameterisation

pytestmark = pytest.mark.usefixtures("double_precision")


@pytest.mark.parametrize(
    ("text", "link", "inverse", "expected"),
    [
        ("HalfCauchy(2)", "log", np.exp, stats.halfcauchy(scale=2)),
        ("Uniform(0, 1)", "logit", special.expit, stats.uniform()),
    ],
    ids=["log", "logit"],
)
def test_a_given_prior_has_its_links_jacobian(text, link, inverse, expected):
    none, empty = np.empty(0), np.empty((0, 0))
    parameters = Parameterisation(
        origin=none,
        to_coefficients=empty,
        extra_origin=np.zeros(1),
        to_extras=np.eye(1),
        group_triangle=empty,
        unit=1.0,
        blocks=(),
        ml=False,
    )
    term = priors.Term("p", {0: 1}, distributions.read(text, "p", link), link=link)
    found = priors.Prior.of([term], parameters).log_density(np.array([0.7]))
    slope = (expected.cdf(inverse(0.7001)) - expected.cdf(inverse(0.6999))) / 0.0002
    assert float(found) == pytest.approx(np.log(slope), abs=1e-6)


def test_a_surrogates_normaliser_is_that_of_a_normal_density():
    rng, root = np.random.default_rng(0), np.array([[3.0, 0], [1, 2]])
    normal = stats.multivariate_normal(cov=root @ root.T)
    slopes = np.tile(-surrogate._KNOTS, (2, 1))
    model = surrogate.Surrogate(np.zeros(2), root, slopes, np.zeros((6, 6)))
    draws = normal.rvs(2400, rng)
    value, error = surrogate.log_normaliser(rng, model, draws)
    assert abs(value - np.mean(model.log_density(draws) - normal.logpdf(draws))) < 4 * error < 0.2
