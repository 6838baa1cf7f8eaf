import collections
import dataclasses

import examples
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from examples import BINARY
from jax.scipy import stats as densities
from numpyro.distributions import constraints
from scipy import optimize, special, stats

import platewise as pw
from platewise.interop import storage
from platewise.interop.result import few_groups
from platewise.io.archive import container

RATES = pw.Hierarchy(
    global_start={"scale": 1.0},
    global_support={"scale": constraints.positive},
    local_start={"rate": 1.0},
    local_support={"rate": constraints.positive},
    global_prior=lambda theta: -theta["scale"],
    local_prior=lambda z, theta, exposure: densities.gamma.logpdf(
        z["rate"], 3.0, scale=theta["scale"] * exposure
    ),
    row_likelihood=lambda y, z, theta: y * jnp.log(z["rate"]) - z["rate"],
)


@pytest.fixture(scope="module")
def gamma_poisson():
    """A rate for each group, whose prior depends on a covariate. All of it is conjugate."""
    rng = np.random.default_rng(0)
    exposure, group = rng.uniform(0.5, 2, 25), np.repeat(np.arange(25), 3)
    counts = rng.poisson(rng.gamma(3, exposure / 2)[group])
    scale = np.linspace(0.05, 2, 2000)[:, None]
    shape, rate = 3 + np.bincount(group, counts), 3 + 1 / (scale * exposure)
    terms = special.gammaln(shape) - shape * np.log(rate) - np.log(2 * (scale * exposure) ** 3)
    density = np.exp(terms.sum(axis=1) - scale[:, 0]) * (scale[1] - scale[0])
    return pw.fit(RATES, pw.Groups(counts, group, exposure)), scale[:, 0], density, shape, rate


def test_constrained_parameters_get_their_jacobians(gamma_poisson):
    fit, scale, density, _, _ = gamma_poisson
    summary, mean = fit.summary(), np.average(scale, weights=density)
    assert fit.verdict == "ok"
    assert abs(summary.value - np.log(density.sum())) < 4 * summary.monte_carlo_error + 0.005
    estimate, sd, _, _ = summary.parameters["scale"]
    assert abs(estimate - mean) < 4 * sd / np.sqrt(1500)


def test_local_draws_follow_the_conjugate_posterior_given_their_theta(gamma_poisson):
    fit, scale, _, shape, rate = gamma_poisson
    theta, z = fit.draws()["scale"][:500], fit.local_draws(500)["rate"]
    rates = np.column_stack([np.interp(theta, scale, column) for column in rate.T])
    assert z.shape == (500, 25)
    assert stats.kstest(stats.gamma.cdf(z * rates, shape).ravel(), "uniform").pvalue > 1e-4


def test_a_whole_group_likelihood_sees_its_rows_in_order(tmp_path):
    rng = np.random.default_rng(0)
    group = rng.permutation(np.repeat(np.arange(30), rng.integers(1, 12, 30)))
    y = rng.normal(size=30)[group] + rng.normal(size=len(group))

    def autoregression(y, mask, z, theta):
        previous = jnp.concatenate([jnp.zeros(1), y[:-1]])
        return jnp.sum(mask * densities.norm.logpdf(y, z + theta * previous))

    def exact(theta):
        series = [y[group == index] for index in range(30)]
        residuals = [each - theta * np.r_[0, each[:-1]] for each in series]
        return sum(stats.multivariate_normal.logpdf(r, cov=1 + np.eye(len(r))) for r in residuals)

    model = pw.Hierarchy(
        global_start=0.0,
        local_start=0.0,
        local_prior=lambda z, theta: densities.norm.logpdf(z),
        group_likelihood=autoregression,
    )
    fit = pw.fit(model, pw.Groups(y, group), ml=True)
    summary = fit.summary()
    best = optimize.minimize_scalar(lambda theta: -exact(theta))
    assert summary.parameters["theta"].estimate == pytest.approx(best.x, abs=1e-5)
    assert summary.value == pytest.approx(-best.fun, abs=1e-6)
    assert fit.verdict == "ok"
    assert pw.fit(model, pw.Groups(y[group < 5], group[group < 5]), ml=True).verdict == "caution"

    def unmasked(y, mask, z, theta):
        return autoregression(y, jnp.ones_like(mask), z, theta)

    fit.save(path := tmp_path / "fit.pw")
    assert pw.load(path, model=model).summary() == summary
    with pytest.raises(pw.ModelError, match="other values of 'likelihood'"):
        pw.load(path, model=dataclasses.replace(model, group_likelihood=unmasked))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"global_prior": None}, "needs a global_prior"),
        ({"local_prior": lambda z, theta: theta * z}, "local_prior must return one number"),
        ({"global_support": constraints.positive}, "inside its support"),
        ({"local_support": constraints.nonnegative_integer}, "continuous"),
        ({"global_start": {"a": 1.0}, "global_support": {"A": None}}, "Did you mean 'a'"),
        ({"local_prior": lambda z, theta, covariates: z}, r"must take \(z, theta\)"),
        ({"row_likelihood": None}, "exactly one"),
    ],
)
def test_a_faulty_model_is_refused_by_name(changes, message):
    with pytest.raises(pw.ModelError, match=message):
        pw.fit(dataclasses.replace(BINARY, **changes), examples.binary_data([2] * 5, 1.0))


def test_data_that_make_the_density_nan_are_traced_to_their_group():
    with pytest.raises(pw.ModelError, match="group 2"):
        pw.fit(BINARY, pw.Groups(np.array([0, 1, np.nan, 1]), np.arange(4)))


@pytest.mark.parametrize(("groups", "size"), [(5, 2), (20, 2), (20, 8), (60, 8)])
def test_a_maximum_is_doubted_where_a_regression_of_groups_would_not_cover(groups, size):
    rng = np.random.default_rng(0)
    basis, y = np.linalg.qr(rng.normal(size=(groups, size)))[0], rng.normal(size=(groups, 4000))
    sd = np.sqrt(np.mean((y - basis @ basis.T @ y) ** 2, axis=0))
    coverage = np.mean(np.abs(basis[:, 0] @ y) < 1.96 * sd)
    assert bool(few_groups(groups, size)) == (coverage < 0.9)


def test_a_fit_leaves_jax_in_single_precision(gamma_poisson):
    assert not jax.config.jax_enable_x64
    assert gamma_poisson[0].draws()["scale"].dtype == np.float64


def test_new_groups_follow_the_conjugate_posterior_given_their_theta(gamma_poisson):
    fit, exposure = gamma_poisson[0], np.array([0.5, 4.0])
    z = fit.local_draws(500, pw.Groups(np.array([9, 0, 1]), np.array([0, 1, 1]), exposure))["rate"]
    rates = np.array([1, 2]) + 1 / (fit.draws()["scale"][:500, None] * exposure)
    assert stats.kstest(stats.gamma.cdf(z * rates, [12, 4]).ravel(), "uniform").pvalue > 1e-4


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pw.Groups(np.ones(2), np.arange(2)), "no covariates"),
        (pw.Groups(np.ones((2, 3)), np.arange(2), np.ones(2)), r"shape \(3,\)"),
        (np.ones(2), "platewise.Groups"),
    ],
)
def test_new_groups_of_another_structure_are_refused(gamma_poisson, data, message):
    with pytest.raises(pw.DataError, match=message):
        gamma_poisson[0].local_draws(10, data)


def test_the_arviz_tree_holds_theta_and_every_z(gamma_poisson):
    posterior = gamma_poisson[0].to_arviz(20, dims={"rate": ["ward"]})["posterior"]
    assert posterior["scale"].dims == ("chain", "draw")
    assert dict(posterior["rate"].sizes) == {"chain": 1, "draw": 20, "ward": 25}


def test_a_loaded_fit_gives_the_same_answers(gamma_poisson, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_MAX_NUMBERS", 25 * 200)
    fit, new = gamma_poisson[0], pw.Groups(np.array([9, 0, 1]), np.array([0, 1, 1]), np.ones(2))
    fit.save(path := tmp_path / "fit.pw")
    pw.load(path, model=RATES).save(path)
    loaded = pw.load(path, model=dataclasses.replace(RATES, local_start={"rate": 2.0}))
    assert loaded.summary() == fit.summary()
    assert loaded.to_arviz().identical(fit.to_arviz(200))
    for ask in (pw.HierarchyFit.draws, lambda each: each.local_draws(300, new, seed=3)):
        np.testing.assert_equal(ask(loaded), ask(fit))
    with pytest.raises(pw.DataError, match="only 200 draws"):
        loaded.local_draws(201)


@pytest.mark.slow
def test_rows_of_the_users_own_class_are_checked_when_they_come(tmp_path):
    row = collections.namedtuple("Row", "y")
    model = dataclasses.replace(BINARY, row_likelihood=lambda x, *z: BINARY.row_likelihood(x.y, *z))
    data = examples.binary_data([4] * 10, 1.0)
    data = pw.Groups(row(data.rows.astype(np.float32)), data.group)
    (fit := pw.fit(model, data)).save(path := tmp_path / "fit.pw")
    assert (pw.load(path, model=model).local_draws(9, data) == fit.local_draws(9, data)).all()
    other = pw.load(path, model=dataclasses.replace(model, local_prior=lambda z, _: -(z**2)))
    with pytest.raises(pw.ModelError, match="other values of 'local_prior'"):
        other.local_draws(9, data)


@pytest.mark.slow
def test_a_loaded_fit_runs_chains_for_the_new_groups_that_weighting_could_not_reach(tmp_path):
    fit = pw.fit(examples.LINEAR, examples.linear_data([3] * 6))
    fit.save(path := tmp_path / "fit.pw")
    document, arrays, _ = container.read(path)
    container.write(path, document | {"particles": None}, arrays)
    new = examples.linear_data([1, 4, 20], seed=1)
    z = pw.load(path, model=examples.LINEAR).local_draws(1000, new).transpose(0, 2, 1)
    examples.assert_standard(examples.linear_residuals(new, fit.draws()[:1000], z))
