"""Answers by row: their index, their scale, and the distribution of their residuals."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import platewise as pw
from platewise.mixed.postfit import residuals
from platewise.mixed.postfit.leave_out import LeaveOut

INDEXES = {
    "sorted": pd.Index([5, 3, 0, 7, 1, 2, 6, 4]),
    "repeated": pd.Index(list("aabbccdd"), name="pair"),
    "two levels": pd.MultiIndex.from_product([["q", "p"], [3, 1, 2, 0]]),
}


@pytest.mark.parametrize("name", INDEXES)
def test_results_by_row_have_the_tables_index(name):
    x = [0, 1, np.nan, 3, 4, 5, 6, 7]
    table = pd.DataFrame({"y": np.arange(8) % 3, "x": x, "g": [0, 1] * 4}, INDEXES[name])
    fit = pw.fit("y ~ x + (1 | g)", table, prior_only=True)
    for each in (fit, pickle.loads(pickle.dumps(fit))):
        for data in (None, table, dict(table.items())):
            for found in (each.predict(data), each.simulate(data, 2), each.residuals(data)):
                pd.testing.assert_index_equal(found.index, table.index)
                assert table.assign(new=found.iloc[:, 0]).new.isna().equals(table.x.isna())


@pytest.fixture(scope="module")
def triples():
    """Three rows of each of 500 groups are fitted, in a shuffled frame, and one is held out."""
    rng, g = np.random.default_rng(0), np.repeat(np.arange(500), 4)
    table = pd.DataFrame({"y": rng.normal(size=500)[g] + rng.normal(size=len(g)), "g": g})
    training = table[table.index % 4 > 0].sample(frac=1, random_state=0)
    return pw.fit("y ~ 1 + (1 | g)", training), training, table[::4]


def assert_uniform(quantiles):
    scores = special.ndtri(np.asarray(quantiles))
    assert abs(scores.std() - 1) < 4 / np.sqrt(2 * len(scores))
    assert stats.kstest(scores, "norm").pvalue > 1e-3


def test_quantile_residuals_of_short_groups_are_uniform(triples, tmp_path):
    fit, training, held_out = triples
    fit.save(tmp_path / "fit.pw")
    loaded = pw.load(tmp_path / "fit.pw")
    for each, data in [
        (fit, None),
        (fit, training[:700]),
        (fit, pd.concat([training, held_out])),
        (fit, held_out),
        (loaded, training.sort_index()),
        (loaded, held_out),
    ]:
        assert_uniform(each.residuals(data)["quantile"])


def test_the_residual_plot_of_a_true_model_has_no_trend(triples):
    found = residuals.of(triples[0].fitted, triples[0].fitted.read(None), "known", 0)
    assert abs(stats.pearsonr(found.simulated_mean, found.quantile).statistic) < 4 / np.sqrt(1500)


def test_leaving_out_and_arviz_label_rows_by_the_index(triples):
    fit, training, _ = triples
    pd.testing.assert_index_equal(fit.loo().to_frame().index, training.index)
    np.testing.assert_array_equal(fit.to_arviz(8).observed_data.row, training.index)


@pytest.mark.parametrize(("draws", "threshold"), [(128, 0.5254), (500, 0.6295), (4096, 0.7)])
def test_fewer_draws_doubt_a_smaller_pareto_k(draws, threshold):
    found = LeaveOut.of("rows", pd.RangeIndex(2), draws, [np.zeros((2, draws))])
    assert found._replace(pareto_k=threshold + np.array([-0.001, 0.001])).doubtful == 1


@pytest.mark.parametrize("values", [[1, 2, 4, 5], [-1, 0, 0.5, 10]])
def test_an_ordinal_response_of_numbers_keeps_its_values(values):
    table = pd.DataFrame({"y": values * 5, "x": np.arange(20.0)})
    fit = pw.fit("y ~ x", table, family="ordinal", prior_only=True)
    found = fit.predict(observation=True)
    np.testing.assert_allclose(found["mean"], found.iloc[:, 3:] @ np.array(values))
    assert {*found.lower, *found.upper} <= {*fit.simulate().to_numpy().flat} == {*values}
    np.testing.assert_allclose(fit.residuals().residual, table.y - found["mean"])
    assert fit.contrast({"x": 0}).estimate["second"] == pytest.approx(found["mean"].mean())
    bars = fit.plot("check").axes[0].patches
    assert [each.get_height() for each in bars] == [5] * 4


@pytest.mark.parametrize("ml", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("family", ["lognormal", pytest.param("poisson", marks=pytest.mark.slow)])
def test_a_new_one_of_few_groups_has_a_mean_on_the_scale_of_the_data(family, ml):
    rng, g = np.random.default_rng(1), np.repeat(np.arange(5), 20)
    eta = 2 + 1.5 * rng.normal(size=5)[g]
    y = rng.lognormal(eta, 0.5) if family == "lognormal" else rng.poisson(np.exp(eta))
    fit = pw.fit("y ~ x + (1 | g)", {"y": y, "x": [0, 1] * 50, "g": g}, family=family, ml=ml)
    mean, lower, upper = fit.predict({"x": [1], "g": ["new"]}).iloc[0]
    assert lower < np.median(y) < mean < y.max() < upper
    found = fit.contrast({"x": 1}, {"x": 0})
    assert found.estimate["first"] == pytest.approx(mean)
    assert (found.lower < found.estimate).all()
    assert (found.estimate < found.upper).all()
    assert (found.sd < found.upper - found.lower).all()
