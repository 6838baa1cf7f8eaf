import subprocess
import sys

import jax
import numpy as np
import pytest
from scipy import special, stats

from platewise.mixed.build import distributions, named, priors

pytestmark = pytest.mark.usefixtures("double_precision")

CASES = {
    "Normal(0.3, 2)": stats.norm(0.3, 2),
    "StudentT(4, 0.3, 2)": stats.t(4, 0.3, 2),
    "Cauchy(0.3, 2)": stats.cauchy(0.3, 2),
    "Logistic(0.3, 2)": stats.logistic(0.3, 2),
    "HalfNormal(2)": stats.halfnorm(scale=2),
    "HalfCauchy(2)": stats.halfcauchy(scale=2),
    "Exponential(3)": stats.expon(scale=1 / 3),
    "Gamma(2.5, 3)": stats.gamma(2.5, scale=1 / 3),
    "InverseGamma(2.5, 3)": stats.invgamma(2.5, scale=3),
    "LogNormal(0.3, 2)": stats.lognorm(2, scale=np.exp(0.3)),
    "Beta(2.5, 4)": stats.beta(2.5, 4),
    "Uniform(-1, 3)": stats.uniform(-1, 4),
}
TEXTS = [next(text for text in CASES if text.startswith(f"{kind}(")) for kind in named.KINDS]


@pytest.mark.parametrize("text", TEXTS)
def test_a_truncated_prior_has_scipys_density_mass_and_draws(text):
    prior, expected = distributions.read(text, "p", "logit"), CASES[text]
    x, below = np.array([0.01, 0.4, 0.99]), expected.cdf(0)
    np.testing.assert_allclose(prior.distribution.log_density(x), expected.logpdf(x), rtol=1e-12)
    assert prior.distribution.cdf(0.4) == pytest.approx(expected.cdf(0.4), rel=1e-10)
    assert prior.distribution.support == expected.support()
    assert prior.mass == pytest.approx(expected.cdf(1) - below, rel=1e-12)
    draws = prior.distribution.draw(np.random.default_rng(0), 5000)
    assert stats.kstest(draws, expected.cdf).pvalue > 1e-4
    assert str(prior) == text + ", truncated" * (not text.startswith("Beta"))


@pytest.mark.parametrize("text", TEXTS)
def test_a_prior_on_the_logit_has_scipys_density_and_jaxs_slope(text):
    distribution, zero = distributions.read(text, "p", "logit").distribution, np.zeros(4)
    prior = priors.Prior(
        matrix=np.eye(4),
        shift=zero,
        precision=zero,
        tilt=zero,
        shape=zero,
        others=[distribution],
        constant=0.0,
        places=(((0, 1, 2, 3), "logit"),),
    )
    x = np.array([-9, -0.5, 0, 6])
    expected = CASES[text].logpdf(special.expit(x)) + stats.logistic.logpdf(x)
    value, slope = jax.jit(jax.value_and_grad(prior.log_density))(x)
    np.testing.assert_allclose([value, prior.log_density(x)], expected.sum(), rtol=1e-12)
    np.testing.assert_allclose(prior.gradient(x), slope, rtol=1e-10, atol=1e-14)
    assert np.isfinite(prior.log_density(np.array([-800, -40, 40, 800.0])))


def test_students_t_of_very_many_degrees_of_freedom_is_normal():
    prior, x = distributions.read("StudentT(1e30, 0, 1)", "p", "identity"), np.arange(3.0)
    np.testing.assert_allclose(prior.distribution.log_density(x), stats.norm.logpdf(x), rtol=1e-6)


def test_a_written_prior_of_a_scale_needs_neither_jax_nor_scipy():
    texts = [text for text in TEXTS if not text.startswith(("Beta", "Uniform", "StudentT"))]
    script = f"""
import sys, numpy as np
from platewise.mixed.build import distributions, global_part
for text in {[*texts, "HalfStudentT(3, 0, 1)"]}:
    prior = distributions.read(text, "sd", "log")
    prior.distribution.log_density(prior.draw(np.random.default_rng(0), 9))
assert not {{"jax", "numpyro", "scipy"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
