"""Formulas as R's users write them."""

import json

import numpy as np
import pandas as pd
import pytest

import platewise as pw
from platewise.io import batches
from platewise.io.pieces import Pieces
from platewise.mixed.families import named
from platewise.mixed.formula import design, parser

TABLE = pd.DataFrame(
    {
        "y": [3.0, 1, 4, 1, 5, 9],
        "x": [-1.5, 0.25, 2, 3.5, -0.5, 7],
        "n": [1, 2, 3, 4, 5, 6],
        "f": list("abcaba"),
        "g": [1, 1, 1, 2, 2, 2],
    }
)
# The columns of R 4's model.matrix(~ terms, TABLE), less the intercept.
IN_R = {
    "sin(2*pi*x/5)": [[-0.95106, 0.30902, 0.58779, -0.95106, -0.58779, 0.58779]],
    "pmax(x, 0, n-4)": [[0, 0.25, 2, 3.5, 1, 7]],
    "pmin(x, 1)": [[-1.5, 0.25, 1, 1, -0.5, 1]],
    "ifelse(x > 0, log(x), -1)": [[-1, -1.3863, 0.69315, 1.2528, -1, 1.9459]],
    "ave(x, f)": [[3, -0.125, 2, 3, -0.125, 3]],
    "ave(x, f, g, FUN=mean)": [[-1.5, 0.25, 2, 5.25, -0.5, 5.25]],
    "ave(x)": [[1.7917, 1.7917, 1.7917, 1.7917, 1.7917, 1.7917]],
    "log(n, 2)": [[0, 1, 1.585, 2, 2.3219, 2.585]],
    "log(n, base=10)": [[0, 0.30103, 0.47712, 0.60206, 0.69897, 0.77815]],
    "scale(x, scale=FALSE)": [[-3.2917, -1.5417, 0.20833, 1.7083, -2.2917, 5.2083]],
    "scale(x, center=F)": [[-0.40731, 0.067884, 0.54308, 0.95038, -0.13577, 1.9008]],
    "scale(x, 1, 2)": [[-1.25, -0.375, 0.5, 1.25, -0.75, 3]],
    "I(x - mean(x, na.rm=TRUE))": [[-3.2917, -1.5417, 0.20833, 1.7083, -2.2917, 5.2083]],
    "I(x / sd(x) + median(n) - min(x) * max(n))": [[12.019, 12.58, 13.142, 13.623, 12.34, 14.746]],
    "I(2 * n %% 4)": [[2, 4, 6, 0, 2, 4]],
    "I((2 * n) %% 4)": [[2, 0, 2, 0, 2, 0]],
    "I(-n %/% 4)": [[-1, -1, -1, -1, -2, -2]],
    "round(x, 1)": [[-1.5, 0.2, 2, 3.5, -0.5, 7]],
    "I(ceiling(x) + floor(x) * sign(x))": [[1, 1, 4, 7, 1, 14]],
    "plogis(x)": [[0.18243, 0.56218, 0.8808, 0.97069, 0.37754, 0.99909]],
    "as.numeric(f == 'a')": [[1, 0, 0, 1, 0, 1]],
    "I(x * n %in% c(1, 3))": [[-1.5, 0, 2, 0, 0, 0]],
    "I(n %in% 2:4)": [[0, 1, 1, 1, 0, 0]],
    "I(f %in% c('a', 'c'))": [[1, 0, 1, 1, 0, 1]],
    "I(x > 0 & n < 5 | f == 'b')": [[0, 1, 1, 1, 1, 0]],
    "I(!x > 1)": [[1, 1, 0, 0, 1, 0]],
    "I((x > 0) == TRUE)": [[0, 1, 1, 1, 0, 1]],
    "poly(x, 2, raw=TRUE)": [[-1.5, 0.25, 2, 3.5, -0.5, 7], [2.25, 0.0625, 4, 12.25, 0.25, 49]],
    "relevel(f, 'b')": [[1, 0, 0, 1, 0, 1], [0, 0, 1, 0, 0, 0]],
    "relevel(factor(n %% 3), ref=2)": [[0, 0, 1, 0, 0, 1], [0, 1, 0, 0, 1, 0]],
    "as.factor(g)": [[0, 0, 0, 1, 1, 1]],
    "factor(f, levels=c('c', 'a', 'b'))": [[1, 0, 0, 1, 0, 1], [0, 1, 0, 0, 1, 0]],
    "ifelse(x > 1, 'high', 'Low')": [[1, 1, 0, 0, 1, 0]],
    "f + x %in% f": [
        [0, 1, 0, 0, 1, 0],
        [0, 0, 1, 0, 0, 0],
        [-1.5, 0, 0, 3.5, 0, 7],
        [0, 0.25, 0, 0, -0.5, 0],
        [0, 0, 2, 0, 0, 0],
    ],
}


def learned(text, data=TABLE, **options):
    """Return the formula, its state as a saved fit holds it, and the training design."""
    parsed = parser.parse(text, **options).for_columns(list(data))
    table = design.training_rows(parsed, Pieces.of(parsed.read(data))).batches.first
    state = design.learn_state(parsed, table)
    return parsed, json.loads(json.dumps(state)), design.matrices(parsed, table, state).mean


def applied(text, state, data):
    parsed = parser.parse(text).for_state(state)
    return design.matrices(parsed, parsed.read(data), state).mean.values


@pytest.mark.parametrize("terms", IN_R)
def test_columns_are_those_of_r_in_training_and_for_one_new_row(terms):
    _, state, columns = learned(f"y ~ {terms}")
    expected = np.transpose(IN_R[terms])
    np.testing.assert_allclose(columns.values[:, 1:], expected, rtol=1e-4)
    new = applied(f"y ~ {terms}", state, TABLE[3:4])
    np.testing.assert_allclose(new[:, 1:], expected[3:4], rtol=1e-4)


@pytest.mark.parametrize("name", ["yield", "class", "None", "time.in", "cm.", ".w", "\u00b5g"])
def test_any_name_of_r_is_a_column(name):
    table = TABLE.rename(columns={"n": name})
    _, _, columns = learned(f"y ~ {name} + log({name}) + (1 | g)", table)
    assert columns.names == ["Intercept", name, f"log({name})"]
    np.testing.assert_allclose(columns.values[:, 2], np.log(TABLE.n))
    assert parser.parse(f"{name} ~ x").response.columns == (name,)


def test_pi_keeps_the_meaning_that_it_had_in_training():
    text, with_column = "y ~ 0 + I(pi * x)", TABLE.assign(pi=2.0)
    constant, column = learned(text)[1], learned(text, with_column)[1]
    np.testing.assert_allclose(applied(text, constant, with_column)[:, 0], np.pi * TABLE.x)
    np.testing.assert_allclose(applied(text, column, with_column)[:, 0], 2 * TABLE.x)
    with pytest.raises(pw.DataError, match="'pi', which is not in the data"):
        applied(text, column, TABLE)


def test_a_column_in_another_case_is_not_pi():
    assert "pi" not in parser.parse("y ~ sin(pi * x)").read(TABLE.assign(PI=2.0)).source.names


def test_a_new_group_has_the_mean_of_its_own_rows_and_a_known_one_keeps_its_own():
    state = learned(text := "y ~ 0 + ave(x, f)")[1]
    new = {"x": [100.0, 10, 20], "f": ["a", "z", "z"]}
    np.testing.assert_allclose(applied(text, state, new)[:, 0], [3, 15, 15])


def test_means_are_taken_before_rows_are_dropped_as_in_r():
    table = TABLE.assign(y=[np.nan, 1, 4, 1, 5, 9])
    values = learned("y ~ 0 + ave(x, f) + mean(n)", table)[2].values
    np.testing.assert_allclose(values.T, [[-0.125, 2, 3, -0.125, 3], [3.5] * 5])


def test_means_are_of_the_whole_table_when_it_comes_in_batches(tmp_path, monkeypatch):
    TABLE.to_parquet(path := tmp_path / "table.parquet")
    monkeypatch.setattr(batches, "MAX_WHOLE_ROWS", 1)
    monkeypatch.setattr(batches, "ROWS", 2)
    parsed = parser.parse(text := "y ~ 0 + ave(x, f) + median(n) + ifelse(x > 3, 'hi', 'lo')")
    pieces = design.training_rows(parsed, batches.read(path, text)).batches
    state = design.learn_state(parsed, batches.sample_of(pieces))
    found = pieces.over(lambda batch: design.matrices(parsed, batch, state).mean.values)
    assert len(found) == 3
    np.testing.assert_allclose(np.vstack(found), learned(text)[2].values)
    TABLE.assign(f="z").to_parquet(path)
    with pytest.raises(pw.DataError, match="all the rows of the new group"):
        design.matrices(parsed, batches.read(path, text).first, state)


def test_the_groups_of_a_mean_have_no_effect_and_a_rounded_number_no_slope():
    parsed = parser.parse("y ~ ave(x, g) + floor(n)")
    assert parsed.covariates == ["x", "n"]
    assert [parsed.has_steps(name) for name in "xn"] == [False, True]


@pytest.mark.parametrize(
    ("left", "success"),
    [("r", "r = 'Yes'"), ("relevel(r, 'Yes')", "'no'"), ("ifelse(x > 1, 'Yes', 'no')", "'Yes'")],
)
def test_the_success_is_the_last_label_without_regard_to_case(left, success):
    parsed = parser.parse(f"{left} ~ n")
    table = parsed.read(TABLE.assign(r=["Yes", "no"] * 3))
    assert named("bernoulli").read(parsed, table, {})[1][0].endswith(f"{success}.")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("y ~ x", {"dispersion": "~ 0"}, "has no terms. For one dispersion"),
        ("y ~ x", {"dispersion": "~ -1"}, "has no terms"),
        ("y ~ x", {"zero_inflation": "~ 0"}, "For no extra zeros"),
        ("y ~ x + y", {}, "also on the right"),
        ("log(y) ~ x:y", {}, "also on the right"),
        ("y ~ x + ave(y, g)", {}, "also on the right"),
        ("y ~ x + (y | g)", {}, "also on the right"),
        ("y ~ x + (1 | y)", {}, "also on the right"),
        ("y ~ x", {"dispersion": "~ log(y)"}, "also on the right"),
        ("cbind(y, n) ~ y", {}, "also on the right"),
        ("y ~ x * (n - 1)", {}, "outside the brackets"),
        ("y ~ x + (0 + f)", {}, "outside the brackets"),
        ("y ~ (x:(n + 0) | g)", {}, "outside the brackets"),
        ("y ~ x + n + 0 * x", {}, "cannot be part of a term"),
        ("y ~ x:f + f:C(g)", {}, "without the lower term 'f'"),
        ("y ~ x:n + x:f", {}, "without the lower term 'x'"),
        ("y ~ log(n, x)", {}, "constants for its options"),
        ("y ~ ave(x, f, FUN=max)", {}, "FUN=mean"),
        ("y ~ relevel(factor(n), ref=7)", {}, "level number 7 of 6"),
        ("y ~ I(f %in% c('a', 'z'))", {}, "never is 'z'"),
        ("y ~ I(f %in% n)", {}, "needs constants"),
        ("y ~ I(n % 2)", {}, "Cannot read"),
        ("y ~ I(2 * ifelse(x > 0, 'a', 'b'))", {}, "cannot stand inside"),
        ("y ~ ifelse(log(x) > 0, 1, 2)", {}, "is nan in row 1"),
        ("y ~ ifelse(g == 1, dose, 0)", {}, "a branch of ifelse.*row 4"),
        ("y ~ as.numeric(grade)", {}, "place of a factor's level"),
    ],
)
def test_a_formula_that_would_mislead_is_refused(text, options, message):
    table = TABLE.assign(dose=[1, 2, 3, None, None, None], grade=pd.Categorical(10 * TABLE.g))
    with pytest.raises(pw.PlatewiseError, match=message):
        learned(text, table, **options)


@pytest.mark.parametrize(
    "text",
    [
        "I(y - n) ~ n",
        "cbind(y, n) ~ log(y + n)",
        "y ~ (1 + x) + f",
        "y ~ f / x - 1",
        "y ~ x:f + x:C(g)",
        "y ~ f:C(g) + x",
        "y ~ splines::ns(x, 2) + (I(x > 0 | n > 4) || factor(g))",
    ],
)
def test_their_sound_neighbours_are_not(text):
    assert learned(text)[2].names
