"""Whole fits against long NUTS, published values, quadrature and closed forms."""

import dataclasses

import examples
import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from reference import quadrature, real_data
from reference.panels import PANELS, PREDICTORS
from scipy import optimize, special, stats

import platewise as pw
from platewise.io.pieces import Pieces
from platewise.mixed import families
from platewise.mixed.build import assembly
from platewise.mixed.build.pieces import Piece
from platewise.mixed.build.standard import Standard
from platewise.mixed.formula.design import Matrices, Matrix

IN_GATE = "cbpp", "sleepstudy"


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x not in IN_GATE)) for x in real_data.REFERENCES],
)
def test_the_default_posterior_matches_long_nuts(name):
    summary, (mean, sd, limit) = real_data.errors(name, seed=0)
    assert summary.parameters.keys() == real_data.REFERENCES[name]["posterior"].keys()
    assert summary.verdict == "ok"
    assert mean < 0.1
    assert sd < 0.1
    assert limit < 0.3


def test_sleepstudy_has_its_published_deviance(sleep_ml):
    assert -2 * sleep_ml.summary().value == pytest.approx(1751.939, abs=5e-4)
    assert sleep_ml.verdict == "ok"


@pytest.mark.parametrize(
    ("name", "groups", "nodes"),
    [
        ("binary-10k", 2000, 13),
        pytest.param("counts-1", 31_000, 15, marks=pytest.mark.slow),
        pytest.param("counts-3-skewed", 300, 7, marks=pytest.mark.slow),
        pytest.param("binary-4", 600, 7, marks=pytest.mark.slow),
    ],
)
def test_maximum_likelihood_matches_quadrature(name, groups, nodes):
    panel = dataclasses.replace(PANELS[name], groups=groups)
    table = panel.simulate()
    summary = pw.fit(panel.formula, table, family=panel.family, ml=True).summary()
    found, x = summary.to_frame(), np.column_stack([np.ones(len(table)), table[list(PREDICTORS)]])
    problem = quadrature.Problem(
        table.y.to_numpy(), x, x[:, : len(panel.sd)], pd.factorize(table.g)[0]
    )
    truth = quadrature.maximise(problem, panel.family, found.estimate.to_numpy(), nodes)
    assert summary.verdict == "ok"
    assert np.abs((found.estimate - truth.estimates) / truth.standard_errors).max() < 0.1
    np.testing.assert_allclose(found.sd, truth.standard_errors, rtol=0.03)
    assert abs(summary.value - truth.log_likelihood) < 4 * summary.monte_carlo_error + 0.1


@pytest.mark.slow
def test_the_evidence_of_a_gaussian_mixed_model_matches_quadrature():
    table = examples.simulate("gaussian", [2, 3, 4] * 4).assign(y=lambda t: 50 + 20 * t.y)
    summary, (y, x) = pw.fit("y ~ x + (1 | g)", table).summary(), table[["y", "x"]].to_numpy().T
    width = 2.5 * y.std(ddof=1)
    # With the coefficients integrated out, y is normal given the two scales.
    fixed = width**2 * (1 + np.outer(x - x.mean(), x - x.mean()) / x.var(ddof=1))
    same, step = table.g.to_numpy()[:, None] == table.g.to_numpy(), 1.5
    scales = np.arange(step / 2, 90, step)
    log_prior = np.log(2 * step) + stats.t.logpdf(scales, 3, scale=width)
    log_likelihood = [
        [
            stats.multivariate_normal.logpdf(
                y - y.mean(), cov=fixed + sd**2 * same + sigma**2 * np.eye(len(y))
            )
            for sigma in scales
        ]
        for sd in scales
    ]
    expected = special.logsumexp(log_likelihood + log_prior + log_prior[:, None])
    assert abs(summary.value - expected) < 4 * summary.monte_carlo_error + 0.005


@pytest.mark.parametrize("size", [1, 2, 4])
def test_the_prior_is_numpyros_with_its_jacobian(size, double_precision):
    rng = np.random.default_rng(size)
    x, y = np.column_stack([np.ones(50), rng.normal(3, 2, (50, 3))]), rng.normal(9, 4, 50)
    fixed, group = Matrix(list("1abc"), x), Matrix(list("1abc")[:size], x[:, :size])
    design = Matrices(fixed, [[group]], {})
    piece = Piece(design, families.Response(y), [np.arange(50) // 5], np.arange(50))
    mixed = assembly.build(Standard.of(Pieces.of(piece)), families.named("gaussian"), {"g": 10}, {})
    vector = rng.normal(size=len(mixed.starts[0])) / 2
    steps = vector + 1e-20j * np.eye(len(vector))
    reported = mixed.reported(steps)
    beta, sd, correlations, sigma = mixed.parameters.split(reported[0].real)

    scales = 2.5 * y.std(ddof=1) / np.r_[1, x[:, 1:].std(axis=0, ddof=1)]
    centred = np.r_[x.mean(axis=0) @ beta - y.mean(), beta[1:]]
    half_t = dist.StudentT(3, 0, np.r_[scales[:size], scales[0]])
    expected = dist.Normal(0, scales).log_prob(centred).sum()
    expected += (half_t.log_prob(np.r_[sd, sigma]) + np.log(2)).sum()
    if size > 1:
        upper = np.zeros((size, size))
        upper[np.triu_indices(size, 1)] = correlations
        factor = np.linalg.cholesky(upper + upper.T + np.eye(size))
        # From the density of the Cholesky factor to that of the correlations.
        with jax.numpy_rank_promotion("allow"):
            expected += dist.LKJCholesky(size, 2.0).log_prob(factor)
        expected -= np.arange(size)[::-1] @ np.log(np.diag(factor))
    expected += np.linalg.slogdet(reported.imag * 1e20)[1]
    assert mixed.log_prior()(jax.numpy.asarray(vector)) == pytest.approx(float(expected), abs=1e-8)


@pytest.mark.slow
def test_binomial_counts_are_their_bernoulli_rows_and_a_constant():
    rows = examples.simulate("bernoulli", [12] * 30)
    cells = rows.groupby(["g", "f"]).y.agg(s="sum", n="size", p="mean").reset_index()
    single = pw.fit("y ~ f + (1 | g)", rows, family="bernoulli", ml=True).summary()
    constant = np.log(special.comb(cells.n, cells.s)).sum()
    for response in ("cbind(s, n - s)", "cbind(p * n, (1 - p) * n)"):
        counted = pw.fit(f"{response} ~ f + (1 | g)", cells, family="binomial", ml=True).summary()
        assert counted.value == pytest.approx(single.value + constant, abs=0.005)
        np.testing.assert_allclose(counted.to_frame(), single.to_frame(), atol=0.002)


@pytest.mark.parametrize("change", [lambda x: 1e6 * x, lambda x: x + 1e6, lambda x: x / 1e8])
def test_a_predictors_units_and_origin_do_not_matter(change, sleepstudy, sleep_ml):
    moved = sleepstudy.assign(Days=change(sleepstudy.Days))
    fit = pw.fit("Reaction ~ Days + (1 + Days | Subject)", moved, ml=True)
    assert fit.verdict == "ok"
    assert fit.summary().value == pytest.approx(sleep_ml.summary().value, abs=1e-5)
    np.testing.assert_allclose(fit.predict(moved), sleep_ml.predict(sleepstudy), atol=0.05)


@pytest.mark.slow
def test_cell_means_agree_with_an_intercept_far_from_zero():
    table = examples.simulate("gaussian", [6] * 12).assign(y=lambda t: 1000 + t.y / t.y.std())
    usual, cells = (pw.fit(f"y ~ {terms} + (1 | g)", table) for terms in ("f", "0 + f"))
    first, second = usual.summary(), cells.summary()
    assert abs(first.value - second.value) < 4 * np.hypot(
        first.monte_carlo_error, second.monte_carlo_error
    )
    intercept, cell = first.parameters["Intercept"], second.parameters["f[a]"]
    assert abs(intercept.estimate - cell.estimate) < 4 * cell.sd * np.sqrt(2 / 1500)


@pytest.mark.slow
def test_double_bars_are_separate_terms_with_the_published_deviance(sleepstudy):
    for terms in ("(1 + Days || Subject)", "(1 | Subject) + (0 + Days | Subject)"):
        summary = pw.fit(f"Reaction ~ Days + {terms}", sleepstudy, ml=True).summary()
        assert -2 * summary.value == pytest.approx(1752.003, abs=5e-4)
        assert not any(name.startswith("cor") for name in summary.parameters)


def test_the_order_of_the_rows_does_not_matter():
    table = examples.simulate("poisson", [1, 3, 9] * 15)
    fits = (
        pw.fit("y ~ x + (1 | g)", rows, family="poisson", ml=True) for rows in (table, table[::-1])
    )
    np.testing.assert_allclose(*(fit.summary().to_frame() for fit in fits), atol=1e-3)


@pytest.mark.slow
def test_counts_in_the_millions_lose_no_accuracy():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(20), 4)
    y = rng.poisson(np.exp(17 + rng.normal(size=20))[g])
    summary = pw.fit("y ~ 1 + (1 | g)", {"y": y, "g": g}, family="poisson", ml=True).summary()
    log_means = np.log(np.bincount(g, y) / 4)
    assert summary.verdict == "ok"
    np.testing.assert_allclose(
        summary.to_frame().estimate, [log_means.mean(), log_means.std()], atol=1e-4
    )


def test_a_maximum_on_the_boundary_is_reported_as_such():
    table = examples.simulate("gaussian", [5] * 10)
    table["y"] -= table.groupby("g").y.transform("mean")
    summary = pw.fit("y ~ 1 + (1 | g)", table, ml=True).summary()
    assert summary.verdict == "caution"
    assert "boundary" in summary.problems[0].cause
    assert summary.value == pytest.approx(stats.norm.logpdf(table.y, 0, table.y.std(ddof=0)).sum())
    assert np.isfinite(summary.to_frame()).all(axis=None)


def test_variances_that_cannot_be_told_apart_are_not_ok():
    for seed in range(4):
        assert (
            pw.fit(
                "y ~ 1 + (1 | g)", examples.simulate("gaussian", [1] * 50, seed), ml=True
            ).verdict
            != "ok"
        )


def test_a_level_of_all_zeros_is_named_and_is_finite_only_under_the_prior():
    table = examples.simulate("bernoulli", [12] * 30).assign(y=lambda t: t.y * (t.f != "c"))
    posterior, maximum = (
        pw.fit("y ~ f + (1 | g)", table, family="bernoulli", ml=ml).summary()
        for ml in (False, True)
    )
    assert posterior.verdict == "ok"
    assert -20 < posterior.parameters["f[T.c]"].lower < posterior.parameters["f[T.c]"].upper < 0
    assert "Every outcome is zero where f is 'c'." in posterior.notes
    assert maximum.verdict == "unreliable"
    assert "'f[T.c]'" in maximum.problems[0].cause


def test_a_fit_compiles_at_most_twice_and_a_refit_on_similar_data_never(compilations):
    formula = "y ~ x * f + (1 | g)"
    pw.fit(formula, examples.simulate("poisson", [5] * 40, seed=1), family="poisson")
    # A process's first fit also compiles an empty program, to try the compiler's options.
    # An earlier test may have compiled either of the two.
    assert len(compilations) <= 3
    compilations.clear()
    table = examples.simulate("poisson", [3, 8] * 21, seed=2)
    pw.fit(formula, table, family="poisson").predict(table)
    assert compilations == []
    jax.jit(lambda x: x + 1)(np.ones(1))
    assert len(compilations) == 1


def test_an_uncorrelated_slope_far_from_zero_gets_the_greater_maximum():
    rng, g = np.random.default_rng(2), np.repeat(np.arange(20), 14)
    x = 20 + rng.normal(size=len(g))
    y = rng.normal(size=20)[g] + 1.5 * rng.normal(size=20)[g] * (x - 20) + rng.normal(size=len(g))

    def deviance(p):
        covariance = (g[:, None] == g) * (p[2] ** 2 + p[3] ** 2 * np.outer(x, x))
        residual, covariance = y - p[0] - p[1] * x, covariance + p[4] ** 2 * np.eye(len(g))
        quadratic = residual @ np.linalg.solve(covariance, residual)
        return quadratic + np.linalg.slogdet(2 * np.pi * covariance)[1]

    best = optimize.minimize(deviance, [0, 0, 30, 1.5, 1])
    maximum, posterior = (
        pw.fit("y ~ x + (1 + x || g)", {"y": y, "x": x, "g": g}, ml=ml).summary()
        for ml in (True, False)
    )
    assert -2 * maximum.value == pytest.approx(best.fun, abs=1e-3)
    assert (
        posterior.parameters["sd(x|g)"].lower
        < abs(best.x[3])
        < posterior.parameters["sd(x|g)"].upper
    )


@pytest.mark.slow
def test_a_rare_predictor_gets_its_standard_error_from_all_groups():
    rng, g = np.random.default_rng(5), np.repeat(np.arange(30_000), 2)
    rare = np.isin(np.arange(len(g)), rng.choice(len(g), 24, replace=False)) * 1.0
    y = rng.poisson(np.exp(1 + 0.3 * rng.normal(size=30_000)[g]))
    data, x = {"y": y, "rare": rare, "g": g}, np.column_stack([np.ones(len(g)), rare])
    found = [
        pw.fit("y ~ rare + (1 | g)", data, family="poisson", ml=True, seed=seed)
        .summary()
        .to_frame()
        for seed in range(6)
    ]
    truth = quadrature.maximise(
        quadrature.Problem(y, x, x[:, :1], g), "poisson", found[0].estimate, 11
    )
    for each in found:
        np.testing.assert_allclose(each.sd, truth.standard_errors, rtol=0.03)


@pytest.mark.parametrize("row", [0, 1])
def test_one_outlying_predictor_in_a_large_table_does_not_overflow(row):
    table = examples.simulate("poisson", [2] * 30_000, sd=0.3)
    table.loc[row, "x"] = 9999
    summary = pw.fit("y ~ x + (1 | g)", table, family="poisson", ml=True, seed=row).summary()
    assert summary.verdict == "ok"
    assert 0 < summary.parameters["x"].estimate < 0.001


@pytest.mark.slow
def test_a_few_long_groups_of_counts_get_their_exact_standard_errors():
    rng, g = np.random.default_rng(3), np.repeat(np.arange(10), 20_000)
    y = rng.poisson(np.exp(3.6 + rng.normal(size=10))[g])
    found = pw.fit("y ~ 1 + (1 | g)", {"y": y, "g": g}, family="poisson", ml=True).summary()
    sd = np.log(np.bincount(g, y)).std()
    np.testing.assert_allclose(found.to_frame().sd, sd / np.sqrt([10, 20]), rtol=0.03)
