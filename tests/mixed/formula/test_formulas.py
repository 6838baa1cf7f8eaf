import examples
import formulaic
import numpy as np
import pytest
from scipy.interpolate import CubicSpline

import platewise as pw
from platewise.io.tables.table import Table
from platewise.mixed.formula import design, groupings, parser

TABLE = examples.simulate("poisson", [4] * 10).assign(
    **{"n": np.arange(40) % 4 + 1, "é b": np.arange(40.0), "a.b": np.arange(40.0) ** 2}
)


def build(text, data=TABLE):
    parsed, table = parser.parse(text), Table.read(data, text)
    return design.matrices(parsed, table, design.learn_state(parsed, table))


@pytest.mark.parametrize(
    "terms",
    [
        "x * f",
        "0 + f + x:f",
        "x + f - 1",
        "f:C(n)",
        "f / x",
        "(x + f + n) ** 2 - x:n",
        "C(n, levels=[4, 3, 2, 1]) + C(f, contr.sum)",
        "C(f, contr.treatment('b'))",
        "log(n) + np.sqrt(n) + I(x ** 2 / 3) + exp(-x)",
        "scale(x) + center(n) + poly(`é b`, 3)",
        "`é b` + a.b + log(`é b` + 1):f",
    ],
)
def test_columns_and_names_are_those_of_formulaic(terms):
    expected, found = (
        formulaic.model_matrix(terms, TABLE),
        build(f"y ~ {terms} + (1 | g)").mean,
    )
    assert found.names == list(expected.columns)
    np.testing.assert_allclose(found.values, expected.to_numpy(float), atol=1e-10)


@pytest.mark.parametrize(
    ("terms", "names"),
    [
        ("m", ["Intercept", "m"]),
        ("0 + m", ["m[False]", "m[True]"]),
        ("x:m", ["Intercept", "x:m[False]", "x:m[True]"]),
        ("x * I(n > 2)", ["Intercept", "x", "I(n > 2)", "x:I(n > 2)"]),
        ("0 + I(f == 'a')", ["I(f == 'a')[False]", "I(f == 'a')[True]"]),
    ],
)
def test_a_boolean_is_coded_like_a_factor(terms, names):
    assert build(f"y ~ {terms} + (1 | g)", TABLE.assign(m=TABLE.x > 0)).mean.names == names


def test_a_caret_is_a_power_with_the_precedence_of_one():
    values = build("y ~ 0 + I((x + n)^2 + 1) + (1 | g)").mean.values[:, 0]
    np.testing.assert_allclose(values, (TABLE.x + TABLE.n) ** 2 + 1)


def test_offsets_add_up():
    offset = build("y ~ offset(log(n)) + (1 | g) + offset(-x - 1)").mean.offset
    np.testing.assert_allclose(offset, np.log(TABLE.n) - TABLE.x - 1)


def test_double_bars_separate_the_levels_of_a_factor_too():
    [blocks] = build("y ~ (1 + f || g) + (0 + x + n | g)").blocks
    assert [block.names for block in blocks] == [["Intercept"], ["f[T.b]"], ["f[T.c]"], ["x", "n"]]


@pytest.mark.parametrize("level", ["__other__", "{x}", "[red]"])
def test_any_text_can_be_a_level(level):
    table = TABLE.assign(f=TABLE.f.replace({"a": "!", "b": "#", "c": level}))
    fixed = build("y ~ f + (1 | g)", table).mean
    assert fixed.names == ["Intercept", "f[T.#]", f"f[T.{level}]"]
    np.testing.assert_array_equal(fixed.values[:, 2], TABLE.f == "c")


def test_a_combination_of_integer_ids_is_one_group_for_each_pair():
    text, data = "y ~ (1 | a:b)", {"y": [1, 2, 3, 4], "a": [1, 11, 1, 1], "b": [11, 1, 1, 11]}
    grouping, group = groupings.groups_in(*parser.parse(text).groupings, Table.read(data, text))
    assert group.tolist() == [1, 2, 0, 1]
    assert [each.tolist() for each in grouping.labels()] == [["1", "1", "11"], ["1", "11", "1"]]


@pytest.mark.parametrize(
    ("text", "family", "message"),
    [
        ("y ~ x * (1 | g)", "poisson", r"group term in 'x \* \(1 \| g\)'"),
        ("y ~ x + 1 | g", "poisson", "its own brackets"),
        ("y ~ x + (1 | 1)", "poisson", "must name a column"),
        ("y ~ x + (1 | g", "poisson", r"closing \) is missing"),
        ("y ~ x + (1 | g) +", "poisson", "term is missing"),
        ("y ~ x n + (1 | g)", "poisson", "Missing operator"),
        ("y ~ x + (0 | g)", "poisson", "no effects"),
        ("x + (1 | g)", "poisson", "not of the form"),
        ("y ~ (1 | g/)", "poisson", "must name a column"),
        ("y ~ (1 | g/f) + (1 | f:g)", "poisson", "appears twice"),
        ("y ~ bs(x, 2)", "poisson", "df from 3"),
        ("y ~ ns(n, 5)", "poisson", "too few different values"),
        ("y ~ (1 | g) + (1 + x | g)", "poisson", "'Intercept' appears twice"),
        ("y ~ xx + (1 | g)", "poisson", "Did you mean 'x'"),
        ("y ~ lg(n) + (1 | g)", "poisson", "Did you mean 'log'"),
        ("y ~ poly(x, n) + (1 | g)", "poisson", "needs a degree"),
        ("y ~ log(n - 1) + (1 | g)", "poisson", r"log\(n - 1\) is -inf in row 1"),
        ("y ~ I(f == 'z') + (1 | g)", "poisson", "never is 'z'"),
        ("y ~ x + (1 + I(0 * x) | g)", "poisson", "constant"),
        ("y ~ x + (1 | g)", "poison", "Did you mean 'poisson'"),
        ("x ~ 1 + (1 | g)", "poisson", "whole number .* in row 1"),
        ("-n ~ 1 + (1 | g)", "poisson", "is -1 in row 1"),
        ("n ~ 1 + (1 | g)", "bernoulli", "0 or 1, but n is 2 in row 2"),
        ("f ~ 1 + (1 | g)", "bernoulli", "two values"),
        ("f ~ 1 + (1 | g)", "gaussian", "use the family 'bernoulli'"),
        ("y ~ x - offset(n) + (1 | g)", "poisson", "cannot be subtracted"),
        ("y ~ offset(log(n - 1)) + (1 | g)", "poisson", r"offset\(log\(n - 1\)\) is -inf"),
        ("y ~ x %in% (f + n) + (1 | g)", "poisson", "one term after %in%"),
        ("y ~ . + (1 | g)", "poisson", "'.' is not supported"),
        ("cbind(n, 3 - n) ~ 1 + (1 | g)", "binomial", "row 4. Are there more successes"),
        ("cbind(n / 2, n) ~ 1 + (1 | g)", "binomial", "is 0.5 in row 1"),
        ("cbind(n, n) ~ 1 + (1 | g)", "poisson", "needs the family 'binomial'"),
        ("n > 9 ~ 1 + (1 | g)", "bernoulli", "same value in every row"),
        ("`a.b` ~ I(`é b` ** 2) + (1 | g)", "gaussian", "exactly"),
    ],
)
def test_bad_input_is_refused_before_anything_compiles(text, family, message, compilations):
    with pytest.raises(pw.PlatewiseError, match=message):
        pw.fit(text, TABLE, family=family)
    assert compilations == []


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE[:0], "no rows"),
        (TABLE.assign(x=np.nan), "Column 'x' is empty"),
        (TABLE.assign(g=7), "only one level"),
        (TABLE.assign(x=np.inf), "'x' is inf in row 1"),
        ("no-such-file.csv", "Cannot read 'no-such-file.csv'"),
        ([1, 2], "not list"),
    ],
)
def test_bad_tables_are_refused_before_anything_compiles(table, message, compilations):
    with pytest.raises(pw.PlatewiseError, match=message):
        pw.fit("y ~ x + (1 | g)", table)
    assert compilations == []


@pytest.mark.parametrize(
    "place",
    [
        "{} ~ (1 | g)",
        "y ~ {} + (1 | g)",
        "y ~ ({} | g)",
        "y ~ offset({}) + (1 | g)",
        "y ~ {{{}}} + (1 | g)",
        "y ~ C(f, {}) + (1 | g)",
    ],
)
@pytest.mark.parametrize("code", ["open('made', 'w')", "I(x.to_csv('made'))", "np.save('made', x)"])
def test_a_formula_never_runs_code(place, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pw.FormulaError):
        pw.fit(place.format(code), TABLE)
    assert list(tmp_path.iterdir()) == []


def test_a_b_spline_is_formulaics():
    expected = formulaic.model_matrix("bs(x, df=6, degree=2)", TABLE)
    np.testing.assert_allclose(build("y ~ bs(x, df=6, degree=2)").mean.values, expected, atol=1e-12)


def test_a_natural_spline_spans_the_interpolants_of_its_knots_and_is_straight_beyond():
    parsed, state = parser.parse("y ~ ns(x, 4)"), {}
    x = design.matrices(parsed, parsed.read(TABLE), state).mean.values
    knots = np.quantile(TABLE.x, np.linspace(0, 1, 5))
    curve = CubicSpline(knots, [0, 3, -1, 2, 5], bc_type="natural")
    grid = np.linspace(knots[0] - 3, knots[-1] + 3, 50)
    new = design.matrices(parsed, parsed.read({"x": grid}), state).mean.values
    inside = np.clip(grid, knots[0], knots[-1])
    expected = curve(inside) + (grid - inside) * curve(inside, 1)
    np.testing.assert_allclose(new @ np.linalg.lstsq(x, curve(TABLE.x))[0], expected, atol=1e-9)
