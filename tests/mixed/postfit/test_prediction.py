"""Group effects, predictions and summaries."""

import examples
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import platewise as pw
from platewise.mixed.effects import NUM_DRAWS

# The error of a 2.5% quantile of that many independent draws, in sd.
QUANTILE_ERROR = 2.7 / np.sqrt(NUM_DRAWS)


@pytest.fixture(scope="module")
def counts():
    table = examples.simulate("poisson", [6] * 30).assign(t=np.tile([1.0, 2.0], 90))
    return table, pw.fit("y ~ scale(x) + f + offset(log(t)) + (1 | g)", table, family="poisson")


def conditional_effects(parameters, rows):
    """Return the mean and covariance of one subject's effects, given sleepstudy's parameters."""
    *beta, first, second, correlation, sigma = parameters
    prior = np.outer([first, second], [first, second]) * np.where(np.eye(2), 1, correlation)
    z = np.column_stack([np.ones(len(rows)), rows.Days])
    covariance = np.linalg.inv(np.linalg.inv(prior) + z.T @ z / sigma**2)
    return covariance @ z.T @ (rows.Reaction.to_numpy() - z @ beta) / sigma**2, covariance


def test_with_ml_the_effects_are_the_best_linear_predictors(sleepstudy, sleep_ml):
    estimates = sleep_ml.summary().to_frame().estimate
    expected = [
        conditional_effects(estimates, rows)[0] for _, rows in sleepstudy.groupby("Subject")
    ]
    effects = sleep_ml.group_effects()
    assert effects.iloc[1, :2].tolist() == ["308", "Days"]
    np.testing.assert_allclose(effects.estimate, np.ravel(expected), atol=0.01)


def test_a_known_groups_interval_carries_theta_and_its_effects_together(sleepstudy, sleep_fit):
    rows, z = sleepstudy[sleepstudy.Subject == 309], np.array([1, 4])
    draws = sleep_fit.draws().to_numpy()
    given = [conditional_effects(each, rows) for each in draws]
    means = (draws[:, :2] + [mean for mean, _ in given]) @ z
    sds = np.sqrt([z @ covariance @ z for _, covariance in given])
    mean, lower, upper = sleep_fit.predict({"Days": [4], "Subject": [309]}).iloc[0]
    assert abs(mean - means.mean()) < 4 * sds.mean() / np.sqrt(NUM_DRAWS)
    for limit, level in ((lower, 0.025), (upper, 0.975)):
        assert abs(stats.norm.cdf(limit, means, sds).mean() - level) < 4 * np.sqrt(
            0.025 / NUM_DRAWS
        )


def test_the_compact_form_keeps_the_skew_and_the_tie_to_theta():
    # The first group is all failures, and the second is so long that it fixes intercept + effect.
    table = examples.simulate("bernoulli", [6, 20_000] + [4] * 3000, sd=2.0)
    table.loc[table.g == 0, "y"] = 0
    fit = pw.fit("y ~ 1 + (1 | g)", table, family="bernoulli")
    intercept, sd = fit.summary().to_frame().estimate
    b = np.linspace(-15, 5, 4001)
    weights = special.softmax(stats.norm.logpdf(b, 0, sd) - 6 * np.logaddexp(0, intercept + b))
    effect = fit.group_effects().iloc[0]
    limits = np.interp([0.025, 0.975], np.cumsum(weights), b)
    assert abs(effect.estimate - weights @ b) < 0.02 * effect.sd
    assert np.abs([effect.lower, effect.upper] - limits).max() < 0.1 * effect.sd
    share, found = table.y[table.g == 1].mean(), fit.predict({"g": [1]}).iloc[0]
    width = 2 * 1.96 * np.sqrt(share * (1 - share) / 20_000)
    assert found.upper - found.lower == pytest.approx(width, rel=4 * QUANTILE_ERROR / 2.8)


@pytest.mark.slow
def test_many_groups_with_an_uncertain_scale_get_the_exact_mixture():
    table = examples.simulate("gaussian", [3] * 2100, sd=0.0).assign(y=lambda t: t.y - t.x / 2)
    fit = pw.fit("y ~ 1 + (1 | g)", table)
    intercept, sd, sigma = fit.draws().to_numpy()[:NUM_DRAWS].T
    shrink = sd**2 / (sd**2 + sigma**2 / 3)
    means = shrink * (table.groupby("g").y.mean().to_numpy()[:, None] - intercept)
    spread = np.sqrt(means.var(axis=1) + np.mean(shrink * sigma**2 / 3))
    found = fit.group_effects()
    assert fit.summary().inference == "importance"
    # The draws' kurtosis is about 9, which sets the error of their sd.
    np.testing.assert_allclose(found.sd, spread, rtol=4 * np.sqrt(2 / NUM_DRAWS))
    assert np.abs((found.estimate - means.mean(axis=1)) / spread).max() < 4 / np.sqrt(NUM_DRAWS)


def test_a_new_group_is_averaged_on_the_response_scale(counts):
    table, fit = counts
    row = {"x": [table.x.mean()] * 2, "f": ["a"] * 2, "t": [1] * 2, "g": ["new", "3"]}
    draws, (new, known) = fit.draws(), fit.predict(row).itertuples()
    intercept, sd = draws["Intercept"], draws["sd(Intercept|g)"]
    means = np.exp(intercept + np.minimum(sd, sd.quantile(0.975)) ** 2 / 2)
    assert abs(new.mean - means.mean()) < 4 * means.std() / np.sqrt(NUM_DRAWS)
    assert fit.predict(row, seed=5)["mean"][0] == new.mean
    assert fit.predict(row).attrs["rows_in_unseen_groups"] == 1
    assert stats.norm.cdf(np.log(new.upper), intercept, sd).mean() == pytest.approx(
        0.975, abs=0.014
    )
    assert new.upper / new.lower > known.upper / known.lower
    assert fit.predict(row, groups="new")["mean"][1] == pytest.approx(new.mean)
    assert fit.predict(row, groups="zero")["mean"][0] == pytest.approx(
        np.exp(intercept).mean(), rel=0.02
    )


def test_one_row_alone_equals_that_row_of_the_whole(counts):
    table, fit = counts
    table = table.assign(g=table.g + 15)
    whole = fit.predict(table)
    for index in (7, 170):
        pd.testing.assert_frame_equal(fit.predict(table.loc[[index]]), whole.loc[[index]])
    assert not fit.predict(table, seed=1).equals(whole)


def test_twice_the_exposure_gives_twice_the_mean(counts):
    table, fit = counts
    np.testing.assert_allclose(fit.predict(table.assign(t=2 * table.t)), 2 * fit.predict(table))


def test_a_row_with_a_missing_value_stays_as_missing(counts):
    table, fit = counts
    gappy = fit.predict(table.assign(x=table.x.mask(table.index == 2)))
    assert gappy.loc[2].isna().all()
    pd.testing.assert_frame_equal(gappy.drop(2), fit.predict(table).drop(2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.assign(f="z"), "f is 'z' in row 1"),
        (lambda t: t.drop(columns="t"), "uses 't'"),
        (lambda t: t.drop(columns="g"), "no column 'g'"),
    ],
)
def test_rows_that_cannot_be_predicted_are_refused(counts, change, message):
    with pytest.raises(pw.DataError, match=message):
        counts[1].predict(change(counts[0]))


def test_a_collinear_column_is_named_and_limits_what_can_be_predicted(sleepstudy, sleep_ml):
    table = sleepstudy.assign(Hours=24 * sleepstudy.Days + 7, One=0.1)
    fit = pw.fit("Reaction ~ Days + Hours + One + (1 + Days | Subject)", table, ml=True)
    assert "'Hours', 'One'" in fit.summary().notes[0]
    np.testing.assert_allclose(fit.predict(table), sleep_ml.predict(table), atol=1e-3)
    with pytest.raises(pw.DataError, match="effect of 'Hours'"):
        fit.predict(table.assign(Hours=1))


def test_missing_values_are_dropped_once_and_counted(sleepstudy):
    gappy = sleepstudy.assign(
        Days=sleepstudy.Days.mask(sleepstudy.index < 2),
        Subject=sleepstudy.Subject.mask(sleepstudy.index.isin([1, 2, 3])),
    )
    formula = "Reaction ~ scale(Days) + (1 + Days | Subject)"
    found, expected = (pw.fit(formula, each, ml=True).summary() for each in (gappy, sleepstudy[4:]))
    assert (found.rows, found.dropped) == (176, {"Days": 2, "Subject": 3})
    assert found.parameters == expected.parameters


def test_every_coding_of_a_binary_response_gives_the_same_fit():
    table = examples.simulate("bernoulli", [12] * 30)
    declared = pd.Categorical.from_codes(table.y, ["well", "ill"])
    codings = {
        "1": table.y,
        "true": table.y == 1,
        "'yes'": np.where(table.y, "yes", "no"),
        "'ill'": declared,
    }
    found = {
        success: pw.fit("y ~ f + (1 | g)", table.assign(y=y), family="bernoulli", ml=True).summary()
        for success, y in codings.items()
    }
    for success, summary in found.items():
        assert success in summary.notes[0]
        assert summary.parameters == found["1"].parameters


def test_a_summary_shows_users_text_as_text(sleepstudy):
    name = "<b>\x1b[31m&"
    table = sleepstudy.rename(columns={"Days": name})
    summary = pw.fit(f"Reaction ~ `{name}` + (`{name}` | Subject)", table, ml=True).summary()
    assert "\x1b" not in str(summary)
    assert "<b>" not in summary._repr_html_()
    assert "&lt;b&gt;" in summary._repr_html_()
