import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats
from unfitted import model_of

import platewise as pw

RNG = np.random.default_rng(0)
DATA = {"y": RNG.poisson(3, 60), "x": RNG.normal(5, 2, 60), "g": np.arange(60) % 6}


@pytest.mark.slow
def test_the_prior_alone_has_the_given_distributions():
    priors = {
        "Intercept": "student_t(4, 1, 2)",
        "slopes": dist.Normal(3, 0.5),
        "sd": "Normal(0.5, 1)",
        "sd(x|g)": dist.Exponential(2),
        "cor": "LKJ(3)",
        "zi": "Beta(2, 5)",
    }
    options = {"family": "zero_inflated_negative_binomial", "priors": priors, "prior_only": True}
    fit = pw.fit("y ~ x + (1 + x | g)", DATA, **options)
    expected = [stats.t(4, 1, 2), stats.norm(3, 0.5), stats.truncnorm(-0.5, np.inf, 0.5)]
    expected += [stats.expon(scale=0.5), stats.beta(3, 3, -1, 2), stats.lognorm(2, scale=np.e)]
    for (_, draws), each in zip(fit.draws().items(), [*expected, stats.beta(2, 5)], strict=True):
        assert stats.kstest(draws, each.cdf).pvalue > 1e-4
    assert fit.summary().priors["sd(Intercept|g)"] == "Normal(0.5, 1), truncated"


def test_prior_predictive_draws_have_the_variance_of_their_parts():
    priors = {"Intercept": "Normal(2, 1)", "sd": "HalfNormal(2)", "sigma": "HalfNormal(1)"}
    fit = pw.fit("y ~ 1 + (1 | g)", DATA, priors=priors, prior_only=True)
    for groups in ("known", "new"):
        y = fit.simulate(num_draws=2048, groups=groups).to_numpy() - 2
        # Rows 0 and 6 share their group, and row 1 has another.
        for row, expected in ((0, 6), (6, 5), (1, 1)):
            products = y[0] * y[row]
            assert abs(products.mean() - expected) < 5 * products.std() / np.sqrt(2048)


@pytest.mark.slow
def test_the_origin_of_a_year_does_not_decide_whether_its_slopes_vary():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(18), 10)
    x = stats.zscore(rng.normal(size=len(g)))
    y = rng.normal(size=18)[g] + 0.5 * rng.normal(size=18)[g] * x + rng.normal(size=len(g))
    near, far = (
        pw.fit("y ~ year + (year | g)", {"y": y, "year": x + origin, "g": g}).summary()
        for origin in (0, 2000)
    )
    assert (far.verdict, far.notes) == ("ok", [])
    assert far.value == pytest.approx(near.value, abs=0.1)
    for name in ("year", "sd(year|g)", "sigma"):
        expected = near.parameters[name]
        np.testing.assert_allclose(far.parameters[name], expected, atol=0.2 * expected.sd)
    slopes = far.parameters["sd(year|g)"].estimate
    assert far.parameters["sd(Intercept|g)"].estimate == pytest.approx(2000 * slopes, rel=0.01)


def test_the_default_prior_of_group_intercepts_is_at_the_mean_of_a_far_column():
    near, far = (
        pw.fit("y ~ x + (x | g)", DATA | {"x": stats.zscore(DATA["x"]) + origin}, prior_only=True)
        for origin in (0, 2000)
    )
    at_mean = np.linalg.norm([1, 2000] @ far.fitted.predictor.loadings, axis=1)
    np.testing.assert_allclose(at_mean, near.draws()["sd(Intercept|g)"], rtol=1e-6)
    assert far.summary().notes == []


def test_a_given_prior_of_group_intercepts_is_at_zero_however_far_that_is():
    table, priors = DATA | {"x": DATA["x"] + 2000}, {"sd(Intercept|g)": "Exponential(1)"}
    fit = pw.fit("y ~ x + (x | g)", table, priors=priors, prior_only=True)
    assert stats.kstest(fit.draws()["sd(Intercept|g)"], stats.expon.cdf).pvalue > 1e-4
    assert "center()" in fit.summary().notes[0]


def test_your_own_family_with_the_identity_link_has_priors_in_the_units_of_the_response():
    parts = {"log_likelihood": lambda y, eta: -abs(y - eta), "draw": lambda rng, eta: eta}
    own = pw.Family(name="laplace", support="real", link="identity", **parts)
    table = DATA | {"y": 1000.0 * DATA["y"]}
    slopes = pw.fit("y ~ x", table, family=own, prior_only=True).draws()["x"]
    expected = stats.norm(0, 2.5 * table["y"].std() / table["x"].std())
    assert stats.kstest(slopes, expected.cdf).pvalue > 1e-4


def test_the_posterior_and_evidence_under_given_priors_match_a_grid():
    y, priors = DATA["y"][:12], {"Intercept": "Cauchy(0, 0.3)", "shape": dist.Normal(1.0, 3.0)}
    summary = pw.fit("y ~ 1", {"y": y}, family="negative_binomial", priors=priors).summary()
    eta, shape = np.arange(-2, 4, 0.01)[:, None], np.arange(0.01, 20, 0.02)
    log_joint = sum(stats.nbinom.logpmf(each, shape, shape / (shape + np.exp(eta))) for each in y)
    log_joint += stats.cauchy.logpdf(eta, 0, 0.3) + stats.truncnorm.logpdf(
        shape, -1 / 3, np.inf, 1, 3
    )
    expected = special.logsumexp(log_joint, b=0.01 * 0.02)
    assert abs(summary.value - expected) < 4 * summary.monte_carlo_error + 0.005
    for found, grid in zip(summary.parameters.values(), (eta, shape), strict=True):
        assert abs(found.estimate - np.sum(special.softmax(log_joint) * grid)) < 0.1 * found.sd


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"X": "Normal(0, 1)"}, "Did you mean 'x'"),
        ({"x": "Nromal(0, 1)"}, "Did you mean 'Normal'"),
        ({"x": "Normal(0)"}, r"Normal\(loc, scale\)"),
        ({"x": "Normal(0, print(1))"}, "Cannot read"),
        ({"x": "Normal(0, -1)"}, "not valid"),
        ({"x": "HalfNormal(1)"}, "must allow every value"),
        ({"x": dist.Normal(np.zeros(2))}, "one continuous number"),
        ({"x": 3}, "must be text"),
        ({"sd": "Normal(-9, 1)"}, "almost wholly"),
        ({"cor": "Normal(0, 1)"}, "LKJ"),
        (["x"], "dictionary"),
    ],
)
def test_a_bad_prior_is_refused(priors, message):
    with pytest.raises(pw.ModelError, match=message):
        pw.fit("y ~ x + (1 + x | g)", DATA, priors=priors)


@pytest.mark.parametrize(
    ("priors", "name", "centre"),
    [
        ({"x": "StudentT(7, 0.3, 0.001)"}, "x", 0.3),
        ({"x": dist.Cauchy(0.3, 0.001)}, "x", 0.3),
        ({"sd": "HalfCauchy(0.001)"}, "sd(Intercept|g)", 0.001),
        ({"sd": dist.FoldedDistribution(dist.StudentT(3, 0, 0.001))}, "sd(Intercept|g)", 0.001),
        ({"x": "Cauchy(0, 2.5)", "sd": "HalfCauchy(1)"}, None, None),
        ({}, None, None),
    ],
)
def test_a_search_also_starts_at_a_heavy_tailed_prior_that_is_far_off(priors, name, centre):
    model = model_of("y ~ x + (1 | g)", DATA, family="poisson", priors=priors)
    values = model.reported(np.array(model.starts))
    found = [dict(zip(model.names, row, strict=True))[name] for row in values[1:]]
    assert found == pytest.approx([centre] if name else [])


@pytest.mark.slow
def test_a_second_mode_at_a_tight_prior_is_not_passed_over():
    rng, n = np.random.default_rng(0), 5000
    x, noise = np.linalg.qr(np.c_[np.ones(n), rng.normal(size=(n, 2))]).Q.T[1:] * n**0.5
    error = n**-0.5
    # By quadrature, the mode at the prior has 27% of the mass, 8 errors from the other.
    priors = {"x": f"StudentT(7, 0, {0.04 * error})"}
    summary = pw.fit("y ~ x", {"x": x, "y": 8 * error * x + noise}, priors=priors).summary()
    assert any("two separate peaks" in problem.cause for problem in summary.problems)


@pytest.mark.parametrize(
    ("text", "prior"),
    [("Normal(0, 8.5)", stats.norm(0, 8.5)), ("Logistic(0, 0.5)", stats.logistic(0, 0.5))],
)
def test_a_mode_where_the_noise_takes_up_a_priors_misfit_is_found(text, prior):
    y = np.random.default_rng(0).normal(200, 3, 60)
    mean, sigma = np.linspace(-100, 210, 1000)[:, None], np.geomspace(1, 1000, 300)
    squares = len(y) * (y.var() + (y.mean() - mean) ** 2)
    log_density = prior.logpdf(mean) + stats.t.logpdf(sigma / (2.5 * y.std(ddof=1)), 3)
    shares = special.softmax(log_density - (len(y) - 1) * np.log(sigma) - squares / sigma**2 / 2)
    found = pw.fit("y ~ 1", {"y": y}, priors={"Intercept": text}).summary().parameters["Intercept"]
    assert found.estimate == pytest.approx(np.sum(shares * mean), abs=0.1 * found.sd)
