import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from reference import numpyro_models
from scipy import stats

import platewise as pw
from platewise.inference import driver
from platewise.io.archive import container, probes

CASES = numpyro_models.cases()


@pytest.fixture(scope="module")
def schools():
    case = CASES["eight schools, non-centred"]
    return pw.fit(case.model, tuple(case.data().values()))


@pytest.mark.parametrize(
    "name",
    [
        # That one shares its programs with `schools`.
        pytest.param(name, marks=[pytest.mark.slow] * (name != "eight schools, non-centred"))
        for name in CASES
        if name != "theophylline"
    ],
)
def test_usual_models_match_long_nuts(name):
    case = CASES[name]
    fit = pw.fit(case.model, case.data())
    assert fit.verdict == "ok"
    # With 1,000 effective draws, a mean's standard error is 0.03 sd and an sd's about 3%.
    for draws in (fit.draws(), fit.local_draws(2048)):
        assert max(numpyro_models.errors(draws, case.reference)) < 0.15


def test_the_evidence_keeps_every_constant(schools):
    data, tau = numpyro_models.schools_data(), np.geomspace(1e-4, 1e3, 1000)
    covariances = [25 + np.diag(data["sigma"] ** 2 + each**2) for each in tau]
    density = [stats.multivariate_normal.pdf(data["y"], cov=each) for each in covariances]
    exact = np.log(np.trapezoid(density * stats.halfcauchy.pdf(tau, scale=5), tau))
    summary = schools.summary()
    assert abs(summary.value - exact) < 4 * summary.monte_carlo_error + 0.005
    assert (list(summary.parameters), summary.groups) == (["mu", "tau"], {"J": 8})


def test_new_groups_follow_their_conjugate_posterior(schools):
    sigma, y = np.array([2.0, 5.0, 30.0]), np.array([20, -10, 0])
    new = schools.local_draws(1000, {"J": 3, "sigma": sigma, "y": y})
    mu, tau = (schools.draws()[name][:1000, None] for name in ("mu", "tau"))
    precision = 1 / tau**2 + 1 / sigma**2
    standard = (new["theta"] - (mu / tau**2 + y / sigma**2) / precision) * np.sqrt(precision)
    np.testing.assert_allclose(new["theta"], mu + tau * new["theta_decentered"])
    assert stats.kstest(standard.ravel(), "norm").pvalue > 1e-4


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"y": np.zeros((1, 2))}, "'y' has shape"), ({"y": None}, "observes nothing")],
)
def test_new_groups_of_another_structure_are_refused(schools, changes, message):
    with pytest.raises(pw.PlatewiseError, match=message):
        schools.local_draws(10, {"J": 2, "sigma": np.ones(2), "y": np.ones(2)} | changes)


def test_a_refit_on_data_of_the_same_shape_compiles_nothing(schools, compilations):
    case = CASES["eight schools, non-centred"]
    pw.fit(case.model, case.data() | {"y": case.data()["y"] + 1})
    assert not compilations


def curves(y, times):
    mu = numpyro.sample("mu", dist.Normal(0, 3))
    numpyro.deterministic("doubled", 2 * mu)
    with numpyro.plate("patients", y.shape[1], dim=-1):
        with numpyro.plate("terms", 2, dim=-2):
            z = numpyro.sample("z", dist.Normal(mu))
        numpyro.sample("y", dist.Normal(z[0] + z[1] * times[:, None], 0.01), obs=y)
    numpyro.deterministic("slope", z[1])
    numpyro.deterministic("centred", z[0] - z[0].mean())


@pytest.fixture(scope="module")
def lines():
    z, times = np.random.default_rng(0).normal(size=(2, 5)), np.linspace(-1, 1, 5)
    data = {"y": z[0] + z[1] * times[:, None], "times": times}
    return pw.fit(pw.from_numpyro(curves, "patients"), data), z, data


def test_draws_have_the_models_shapes_and_its_deterministic_sites(lines):
    fit, z, _ = lines
    theta, local = fit.draws(), fit.local_draws(50)
    np.testing.assert_allclose(theta["doubled"], 2 * theta["mu"])
    assert list(local) == ["z", "slope", "centred"]
    assert np.abs(local["z"] - z).max() < 5 * 0.01
    assert np.abs(local["centred"] - (z[0] - z[0].mean())).max() < 5 * 0.01


def test_new_groups_cannot_change_what_all_groups_share(lines):
    fit, _, data = lines
    with pytest.raises(pw.DataError, match="must keep their values"):
        fit.local_draws(10, data | {"times": 2 * data["times"]})


def test_a_loaded_fit_gives_the_same_answers_and_holds_no_argument(lines, tmp_path):
    fit, _, data = lines
    fit.save(path := tmp_path / "fit.pw")
    loaded = pw.load(path, model=pw.from_numpyro(curves, "patients"))
    assert loaded.summary() == fit.summary()
    assert loaded.to_arviz().identical(fit.to_arviz().drop_nodes("log_likelihood"))
    assert list(loaded.local_draws(2)) == ["z", "slope", "centred"]
    np.testing.assert_equal(loaded.local_draws(50, data, seed=1), fit.local_draws(50, data, seed=1))
    with pytest.raises(pw.ModelError, match=r"all groups share.* other values of 'y'"):
        loaded.local_draws(10, data | {"times": 2 * data["times"]})
    secrets = np.r_[data["y"].ravel(), data["times"][[1, 3]]]
    assert not any(np.isin(secrets, each).any() for each in container.read(path).arrays.values())


def test_the_arviz_tree_names_its_dimensions_after_the_plates(lines):
    fit = lines[0]
    posterior = fit.to_arviz(50, coords={"terms": ["level", "trend"]})["posterior"]
    assert posterior["z"].dims == ("chain", "draw", "terms", "patients")
    assert posterior["slope"].dims == ("chain", "draw", "patients")
    np.testing.assert_array_equal(posterior["z"].sel(terms="trend"), posterior["slope"])
    np.testing.assert_array_equal(posterior["mu"], fit.draws()["mu"][None, :50])


def test_a_coupling_that_shows_only_near_the_posterior_is_refused():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 100))
        with numpyro.plate("groups", len(y)):
            z = numpyro.sample("z", dist.Normal(mu))
            numpyro.sample("y", dist.Normal(jnp.where(z > 20, z.mean(), z)), obs=y)

    with pytest.raises(pw.ModelError, match="'y' couples"):
        pw.fit(pw.from_numpyro(model, "groups"), {"y": np.arange(48.0, 53)})


@pytest.mark.slow
def test_many_binary_rows_give_the_same_answer_in_single_precision(monkeypatch):
    table, run, dtypes = numpyro_models.simulate("bernoulli 1"), driver._default_fit, []
    table = table[table["g"] < 2100]
    expected = pw.fit("y ~ x1 + x2 + x3 + x4 + (1 | g)", table, family="bernoulli").summary()

    def recorded(rng, engine, *rest, **options):
        dtypes.append(engine.job().data.dtype)
        return run(rng, engine, *rest, **options)

    monkeypatch.setattr(driver, "_default_fit", recorded)
    found = numpyro_models.fit_once("numpyro", "bernoulli 1", table).summary()
    assert dtypes == [np.float32]
    for ours, theirs in zip(found.parameters.values(), expected.parameters.values(), strict=True):
        assert abs(ours.estimate - theirs.estimate) < 0.15 * theirs.sd


def test_a_made_up_covariance_is_one_and_hides_the_real_one():
    covariance = np.array([[2.0, 0.9], [0.9, 1.0]])
    np.testing.assert_array_equal(probes.synthetic_array(covariance, 0), 1.5 * np.eye(2))


def test_arviz_gets_the_log_likelihood_of_each_observation_at_its_own_draws(schools):
    tree, data = schools.to_arviz(50), CASES["eight schools, non-centred"].data()
    [found] = tree["log_likelihood"].data_vars.values()
    expected = stats.norm.logpdf(data["y"], tree["posterior"]["theta"], data["sigma"])
    np.testing.assert_allclose(found, expected)
