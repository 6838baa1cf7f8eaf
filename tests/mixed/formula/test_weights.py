import numpy as np
import pytest
from scipy import stats

import platewise as pw

FORMULA = "Reaction ~ Days + (1 | Subject)"
PRECISION = {"weights": "w", "weight_type": "precision"}


@pytest.fixture(scope="module")
def table(sleepstudy):
    return sleepstudy.assign(w=100 * (1 + np.arange(1, 181) % 5) ** 2, late=sleepstudy.Days > 4)


@pytest.fixture(scope="module")
def weighted(table):
    return pw.fit(FORMULA, table, reml=True, **PRECISION)


def test_precisions_are_the_weights_of_lmer(weighted):
    # lme4's lmer(Reaction ~ Days + (1 | Subject), weights = w).
    found = weighted.summary().to_frame()
    assert list(found.index) == ["Intercept", "Days", "sd(Intercept|Subject)", "sigma"]
    np.testing.assert_allclose(found.estimate, [250.2219, 10.48966, 37.22783, 971.3999], rtol=1e-3)
    np.testing.assert_allclose(found.sd[:2], [9.811829, 0.813648], rtol=0.01)
    assert weighted.summary().value == pytest.approx(-927.51435, abs=1e-3)


def test_a_saved_fit_draws_each_row_with_its_own_precision(weighted, table, tmp_path):
    weighted.save(tmp_path / "fit.pw")
    fit, new = pw.load(tmp_path / "fit.pw"), table.iloc[[0, 0, 0]].assign(w=[1, 4, 0])
    assert fit.summary().model["weight_type"] == "precision"
    limits = fit.predict(new, observation=True)
    widths = (limits.upper - limits.lower).to_numpy()
    np.testing.assert_allclose(widths, 2 * 1.96 * 971.4 / np.array([1, 2, np.nan]), rtol=0.08)
    assert fit.simulate(new).isna().all(axis=1).tolist() == [False, False, True]
    assert fit.residuals(new)["quantile"].isna().tolist() == [False, False, True]
    without = new.drop(columns="w")
    np.testing.assert_allclose(fit.predict(without)["mean"], fit.predict(new)["mean"])
    with pytest.raises(pw.DataError, match="the column 'w'"):
        fit.simulate(without)


def test_the_priors_of_sigma_are_for_a_typical_weight_or_as_given(table):
    def sigma(**options):
        fit = pw.fit(FORMULA, table, prior_only=True, **PRECISION, **options)
        return fit.draws()["sigma"].median()

    default = 2.5 * table.Reaction.std() * stats.t(3).ppf(0.75) * np.sqrt(stats.gmean(table.w))
    assert sigma() == pytest.approx(default, rel=0.08)
    assert sigma(priors={"sigma": "LogNormal(7, 0.1)"}) == pytest.approx(np.exp(7), rel=0.01)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        (FORMULA, {"weights": "w"}, "mean of 1,100, .*'frequency'.*'precision'"),
        (FORMULA, {"weights": "small"}, "mean of 0.1, "),
        ("late ~ (1 | Subject)", {"weights": "w", "family": "binomial"}, "Set weight_type"),
        ("cbind(Days, 9) ~ 1", {"weights": "w", "family": "binomial"}, "Set weight_type"),
        (FORMULA, {"weights": "w", "weight_type": "sampling"}, "design-based"),
        (FORMULA, {"weights": "w", "weight_type": "precise"}, "Did you mean 'precision'"),
        (FORMULA, {"weight_type": "frequency"}, "needs weights"),
        ("Days ~ (1 | Subject)", PRECISION | {"family": "poisson"}, "not poisson"),
        (FORMULA, PRECISION | {"family": "gamma"}, r"dispersion='~ offset\(log\(w\)\)'"),
    ],
)
def test_weights_of_unclear_meaning_are_refused(formula, options, message, table, compilations):
    with pytest.raises(pw.PlatewiseError, match=message):
        pw.fit(formula, table.assign(small=0.1), **options)
    assert compilations == []


@pytest.mark.parametrize("how", [{}, {"ml": True}, {"family": "student_t"}])
def test_a_response_that_only_repeats_within_its_groups_is_refused(how, table):
    studies = table[table.Days == table.Subject % 5]
    with pytest.raises(pw.DataError, match=r"never varies within .* 'precision'"):
        pw.fit(FORMULA, studies, weights="w", weight_type="frequency", **how)
    with pytest.raises(pw.DataError, match="Keep one row for each group"):
        pw.fit(FORMULA, studies.loc[studies.index.repeat(2)], **how)
