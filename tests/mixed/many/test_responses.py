"""The forms that responses take, the responses that fail, and what is refused outright."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import platewise as pw
from platewise.mixed import fitting

FORMULA = "~ x + (1 | g)"
NUMBERS = ["estimate", "sd", "lower", "upper"]
PARAMETERS = ["Intercept", "x", "sd(Intercept|g)"]

_rng = np.random.default_rng(0)
DATA = pd.DataFrame({"x": _rng.normal(size=240), "g": np.arange(240) % 24}, np.arange(240) + 500)
COUNTS = pd.DataFrame(
    {x: _rng.poisson(np.exp(0.4 * DATA.x + 0.7 * _rng.normal(size=24)[DATA.g])) for x in "zab"},
    DATA.index,
)


def fit_many(responses, data=DATA, formula=FORMULA, **options):
    options = {"family": "poisson", "ml": True} | options
    return pw.fit_many(formula, data, responses=responses, **options)


@pytest.fixture(scope="module")
def expected():
    return fit_many(COUNTS)


def test_the_frame_keeps_the_order_of_responses_and_parameters(expected):
    assert expected.index.names == ["response", "parameter"]
    assert expected.index.tolist() == [(x, name) for x in "zab" for name in PARAMETERS]
    assert expected.columns.tolist() == [*NUMBERS, "verdict", "cause", "rows"]
    assert expected.loc[("a", "x"), ["verdict", "cause", "rows"]].tolist() == ["ok", "", 240]
    assert expected.loc["b"].index.tolist() == PARAMETERS


class NeverDense(sparse.csc_array):
    def toarray(self, *_, **__):
        raise AssertionError


@pytest.mark.parametrize(
    "responses",
    [
        COUNTS.to_numpy(),
        COUNTS.to_numpy(">f4"),
        COUNTS.to_numpy(object),
        COUNTS.to_numpy().tolist(),
        NeverDense(COUNTS.to_numpy()),
        sparse.coo_matrix(COUNTS.to_numpy(float)),
        COUNTS.set_axis(range(3), axis=1),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_matrix_gives_the_same_under_the_numbers_of_its_columns(responses, expected):
    found = fit_many(responses)
    assert found.index.unique("response").tolist() == [0, 1, 2]
    np.testing.assert_allclose(found[NUMBERS], expected[NUMBERS])


@pytest.mark.parametrize(
    "responses", [["z", "a", "b"], COUNTS.columns, ("Z", "[ab]"), pl.from_pandas(COUNTS)], ids=type
)
def test_named_columns_give_the_same(responses, expected):
    pd.testing.assert_frame_equal(fit_many(responses, DATA.join(COUNTS)), expected)


def test_one_name_is_a_column_and_not_a_file(expected):
    found = fit_many("a", DATA.join(COUNTS))
    np.testing.assert_allclose(found[NUMBERS], expected.loc["a", NUMBERS], atol=1e-3)


def test_a_response_may_have_a_predictors_name(expected):
    found = fit_many(COUNTS["a"].rename("x"))
    np.testing.assert_allclose(found.loc["x", NUMBERS], expected.loc["a", NUMBERS], atol=1e-3)


def test_a_missing_cell_drops_a_row_for_its_response_alone(expected):
    holed = COUNTS.assign(a=COUNTS["a"].where(DATA.g > 3))
    found = fit_many(holed, formula="~ center(x) + (1 | g)")
    alone = pw.fit("a ~ center(x) + (1 | g)", DATA.join(holed), family="poisson", ml=True)
    assert found["rows"].tolist() == [240] * 3 + [200] * 3 + [240] * 3
    np.testing.assert_allclose(found.loc["a", NUMBERS], alone.summary().to_frame(), atol=1e-3)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (3, "same value in every row"),
        (0, "same value in every row"),
        (COUNTS["a"] - 1, "not negative, but bad is -1"),
        (COUNTS["a"] / 2, "whole number"),
        (np.nan, "'bad' is empty"),
        (np.inf, "'bad' is inf"),
        (np.where(DATA.x > 0, "high", "low"), "bad holds labels"),
        (COUNTS["a"].where(DATA.g == 0), "only one level"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_response_has_its_cause_and_stops_no_other(cells, cause, expected):
    found = fit_many(COUNTS.assign(bad=cells)[["z", "bad", "a", "b"]])
    bad = found.loc["bad"]
    assert bad.index.tolist() == PARAMETERS
    assert bad[NUMBERS].isna().all(axis=None)
    assert set(bad["verdict"]) == {"failed"}
    assert cause in bad["cause"].iloc[0]
    np.testing.assert_allclose(found.loc[list("zab"), NUMBERS], expected[NUMBERS], atol=1e-6)


def test_a_fit_that_raises_stops_no_other(monkeypatch):
    def fit(formula, *arguments, fit=fitting.fit, **options):
        if formula.response.text == "a":
            raise np.linalg.LinAlgError("Singular matrix")
        return fit(formula, *arguments, **options)

    monkeypatch.setattr(fitting, "fit", fit)
    found = fit_many(COUNTS, family="gaussian", reml=True).xs("x", level="parameter")
    assert found["verdict"].tolist() == ["ok", "failed", "ok"]
    assert found.loc["a", "cause"] == "The fit failed with LinAlgError: Singular matrix."


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formula": "y ~ x + (1 | g)"}, "given apart"),
        ({"formula": "~ x + (1 | g"}, "missing"),
        ({"formula": "~ w + (1 | g)"}, "'w', which is not in the data. Choose from 'x', 'g'.$"),
        ({"formula": 3}, "formula must be text"),
        ({"data": DATA.assign(g=1)}, "only one level"),
        ({"data": DATA.assign(w=7), "weights": "w"}, "weight_type"),
        ({"family": "poison"}, "Did you mean 'poisson'"),
        ({"reml": True}, "reml needs"),
        ({"dispersion": "~ x"}, "no dispersion"),
        ({"ml": False, "priors": {"w": "Normal(0, 1)"}}, "'w'"),
        ({"seed": -1}, "seed"),
        ({"responses": COUNTS.reset_index(drop=True)}, "different indexes"),
        ({"responses": COUNTS[::-1]}, "different indexes"),
        ({"responses": COUNTS.to_numpy().T}, "Transpose"),
        ({"responses": COUNTS[1:]}, "240 rows and the responses have 239"),
        ({"responses": COUNTS["a"].to_numpy()}, "rows and columns"),
        ({"responses": COUNTS[["a", "a"]]}, "More than one response is called 'a'"),
        ({"responses": ["y*"]}, "no column 'y"),
        ({"responses": []}, "no responses"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_would_spoil_every_fit_is_refused_before_any(options, message):
    with pytest.raises(pw.PlatewiseError, match=message):
        fit_many(**{"responses": COUNTS} | options, progress=pytest.fail)


def test_progress_counts_the_responses_and_its_error_ends_the_work():
    seen = []
    fit_many(COUNTS, progress=lambda _, *counts: seen.append(counts))
    assert seen[-1] == (3, 3)
    with pytest.raises(ZeroDivisionError):
        fit_many(COUNTS, progress=lambda *_: 1 / 0)
