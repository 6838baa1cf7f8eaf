"""With a linear decoder and Gaussian cells, every answer has a closed form."""

import numpy as np
import pytest
from scipy import stats

import platewise as pw
from platewise.deep.likelihoods import NOISE_FLOOR

CELLS, LATENT = 12, 3
MODEL = pw.DeepLatent(LATENT, (), "gaussian", noise="shared")


@pytest.fixture(scope="module")
def x():
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(LATENT, CELLS)) * [[3], [2], [1]]
    return 50 + 10 * (rng.normal(size=(1000, LATENT)) @ loadings + rng.normal(size=(1000, CELLS)))


@pytest.fixture(scope="module")
def fit(x):
    return pw.fit(MODEL, x, held_out=0, epochs=150)


def parameters(fit):
    """Return the mean, the loadings and the noise, in the data's units."""
    decoder, (centre, unit) = fit.fitted.decoder, fit.fitted.scaling.units
    [(weights, bias)] = decoder.theta.network.layers
    noise = NOISE_FLOOR + np.exp(np.asarray(decoder.model.log_dispersion(decoder.theta)))
    mean = centre + unit * (bias + decoder.model.marginals.eta)
    return mean, unit[:, None] * weights, unit * noise


def exact_log_likelihood(fit, x, cells=slice(None)):
    mean, loadings, noise = parameters(fit)
    covariance = loadings @ loadings.T + np.diag(noise**2)
    return stats.multivariate_normal.logpdf(x[:, cells], mean[cells], covariance[cells, cells])


def exact_posterior(fit, x, cells=slice(None)):
    mean, loadings, noise = (each[cells] for each in parameters(fit))
    scaled = loadings / noise[:, None] ** 2
    covariance = np.linalg.inv(np.eye(LATENT) + loadings.T @ scaled)
    return (x[:, cells] - mean) @ scaled @ covariance, covariance


def greatest_log_likelihood(x):
    """Tipping and Bishop's maximum for probabilistic PCA."""
    variances = np.linalg.eigvalsh(np.cov(x.T, bias=True))[::-1]
    variances[LATENT:] = variances[LATENT:].mean()
    return -0.5 * np.sum(np.log(2 * np.pi * variances) + 1)


# The fit is within the 95% confidence region of the maximum if it loses less than this.
TOLERANCE = stats.chi2.ppf(0.95, CELLS * (LATENT + 1) - 2) / 2 / 1000


def test_mcmc_em_reaches_the_maximum_of_probabilistic_pca(fit, x):
    loss = greatest_log_likelihood(x) - exact_log_likelihood(fit, x).mean()
    assert 0 < loss < TOLERANCE / 3
    assert 0.65 < fit.summary().diagnostics["acceptance"] < 0.85


_SLOW = pw.LocalIW(4), pw.LocalAIS(2), pw.MCMCEM(6, step_size=0.04)


@pytest.mark.parametrize(
    "method", ["vae", *(pytest.param(each, marks=pytest.mark.slow) for each in _SLOW)], ids=str
)
def test_every_other_method_reaches_it_too(method, x):
    fit = pw.fit(MODEL, x, method=method, held_out=0, epochs=150)
    assert 0 < greatest_log_likelihood(x) - exact_log_likelihood(fit, x).mean() < TOLERANCE


@pytest.mark.parametrize("method", ["mcmc-em", "vae"])
def test_a_short_run_from_another_fit_stays_near_its_maximum(method, fit, x):
    def loss(**options):
        short = pw.fit(MODEL, x, method=method, held_out=0, epochs=6, **options)
        return greatest_log_likelihood(x) - exact_log_likelihood(short, x).mean()

    assert loss(start=fit) < loss() / 5


def test_annealing_matches_the_closed_form_within_its_own_error(fit, x):
    gappy = x[:200].copy()
    gappy[100:, 5:], gappy[0] = np.nan, np.nan
    exact = np.r_[
        exact_log_likelihood(fit, x[:100]), exact_log_likelihood(fit, x[100:200], slice(5))
    ]
    found = fit.evaluate(gappy)
    assert found.values[0] == 0
    assert found.to_dict()["examples"] == 199
    scores = (found.values - exact)[1:] / found.errors[1:]
    assert found.errors.max() < 0.05
    assert abs(scores.mean()) < 4 / np.sqrt(199)
    assert 0.7 < scores.std() < 1.4


def test_an_anomaly_has_its_exact_and_far_lower_value(fit, x):
    odd = x[:20] + 300 * np.eye(20, CELLS)
    np.testing.assert_allclose(fit.log_likelihood(odd), exact_log_likelihood(fit, odd), atol=0.1)


def test_forward_and_reverse_annealing_meet(fit):
    found = fit.bracket()
    assert abs(found.gap) < 4 * found.error < 0.02


def test_the_spectrum_is_that_of_the_loadings(fit):
    values = np.linalg.svd(parameters(fit)[1], compute_uv=False)
    np.testing.assert_allclose(fit.spectrum(), values, rtol=1e-4)
    assert fit.spectrum().used == LATENT


def test_an_embedding_is_the_posterior_mean_along_the_spectrum(fit, x):
    means, covariance = exact_posterior(fit, x[:100])
    axes = fit.spectrum().axes
    errors = (fit.embed(x[:100]) - means @ axes.T) / np.sqrt(np.diag(axes @ covariance @ axes.T))
    # There are 512 draws, of which at least a quarter are effective.
    assert np.sqrt(np.mean(errors**2)) < 1 / np.sqrt(128)


def test_a_reconstruction_keeps_only_the_first_components(fit, x):
    (mean, loadings, noise), axes = parameters(fit), fit.spectrum().axes
    means = exact_posterior(fit, x[:100])[0]
    for count, found in enumerate(fit.reconstruct(x[:100], [0, 1, 2, 3])):
        exact = mean + means @ axes[:count].T @ axes[:count] @ loadings.T
        assert np.sqrt(np.mean((found - exact) ** 2)) < noise[0] / np.sqrt(128)


def test_imputations_follow_the_conditional_gaussian(fit, x):
    gappy = x[:40].copy()
    gappy[:, 2:] = np.nan
    (mean, loadings, noise), (z, covariance) = (
        parameters(fit),
        exact_posterior(fit, gappy, slice(2)),
    )
    exact = (mean + z @ loadings.T)[:, 2:]
    sd = np.sqrt(np.diag(loadings @ covariance @ loadings.T) + noise**2)[2:]
    means, draws = fit.impute(gappy), fit.impute(gappy, 100)
    assert (draws[:, :, :2] == gappy[:, :2]).all()
    assert (means[:, :2] == gappy[:, :2]).all()
    assert np.sqrt(np.mean(((means[:, 2:] - exact) / sd) ** 2)) < 1 / np.sqrt(128)
    assert np.abs(((draws[:, :, 2:] - exact) / sd).var(axis=(0, 1)) - 1).max() < 5 / np.sqrt(1000)


def test_a_row_with_nothing_observed_gets_the_prior(fit):
    assert np.abs(fit.embed(np.full((20, CELLS), np.nan))).max() < 4 / np.sqrt(128)


def test_samples_have_the_models_density(fit):
    mean, loadings, noise = parameters(fit)
    root = np.linalg.cholesky(loadings @ loadings.T + np.diag(noise**2))
    standard = np.linalg.solve(root, (fit.sample(4000) - mean).T)
    assert np.abs(np.cov(standard) - np.eye(CELLS)).max() < 5 * np.sqrt(2 / 4000)
    assert np.abs(standard.mean(axis=1)).max() < 5 / np.sqrt(4000)
