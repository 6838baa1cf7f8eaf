import json
import random
import subprocess
import sys
from pathlib import Path

import formulaic
import fuzzing
import numpy as np
import pytest

import platewise as pw
from platewise.mixed.build import distributions
from platewise.mixed.formula import limits, parser


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems count memory differently.")
def test_what_is_too_large_is_refused_quickly_under_a_cap_on_memory():
    program = Path(__file__).with_name("oversized.py")
    done = subprocess.run([sys.executable, program], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    for name, found in json.loads(done.stdout).items():
        assert found["wanted"] in found["refusal"], name
        assert len(found["refusal"]) < 400, name
        assert found["seconds"] < 5, name
        assert found["bytes"] < 2e8, name


def test_formulas_up_to_the_limits_are_read():
    def count(text):
        return len(parser.parse(f"y ~ {text}").mean.fixed)

    names = [f"column_{j}" for j in range(limits.MAX_TERMS - 1)]
    assert count(" + ".join(names)) == limits.MAX_TERMS
    assert count(f"({' + '.join(names[:99])}) ** 2") == 1 + 99 * 100 // 2
    assert count(f"({' + '.join(names[:8])}) ** 1000000000") == 2**8
    assert count("(" * limits.MAX_BRACKETS + "x" + ")" * limits.MAX_BRACKETS) == 2
    total = f"y ~ 0 + scale({' + '.join('n' * limits.MAX_OPERATIONS)})"
    n, [found] = fuzzing.TABLE["n"], fuzzing.build({"formula": total})[0].mean.values.T
    np.testing.assert_allclose(found, (n - n.mean()) / n.std(ddof=1))


def test_terms_are_those_of_formulaic_in_its_order():
    rng, compared = random.Random(0), 0
    for _ in range(400):
        text = fuzzing.terms(rng, 3, lambda rng: rng.choice("abcde"))
        try:
            found = parser.parse(f"y ~ {text}").mean.fixed
        except pw.FormulaError:
            continue
        expected = [[each.expr for each in term.factors] for term in formulaic.Formula(text)]
        assert [[each.text for each in term] or ["1"] for term in found] == expected
        compared += 1
    assert compared > 300


@pytest.mark.parametrize(
    ("make", "attempt", "count"),
    [(fuzzing.random_formula, fuzzing.build, 300), (fuzzing.random_prior, fuzzing.read_prior, 80)],
)
def test_random_text_is_accepted_or_gets_one_of_our_errors(make, attempt, count):
    outcomes, faults, _ = fuzzing.run(make, attempt, count)
    assert faults == []
    assert count / 8 < outcomes["accepted"] < count / 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(x + n) ** (-1)", "whole number above 0"),
        ("I(1if x else 2)", "Cannot read"),
        ("I(x + 1\0)", "Cannot read"),
        (r"I(f == '\d')", r"never is '\\\\d'"),
        ("huge", r"Beyond 1e\+150"),
        ("I(x * 1e99):I(n * 1e99)", r"Beyond 1e\+150"),
    ],
)
def test_odd_text_and_extreme_values_are_refused_with_the_cause(text, message):
    with pytest.raises(pw.PlatewiseError, match=message):
        fuzzing.build({"formula": f"y ~ {text}"})


def test_a_quoted_name_is_its_column_whatever_it_looks_like():
    text, table = "y ~ `1` + exp(`x`) + I(`é b` * `é b`)", fuzzing.TABLE
    before = np.random.get_state()[1:3]  # noqa: NPY002
    names, values = fuzzing.build({"formula": text})[0].mean[:2]
    assert names == ["Intercept", "1", "exp(`x`)", "I(`é b` * `é b`)"]
    expected = np.ones(48), table["1"], np.exp(table["x"]), table["é b"] ** 2
    np.testing.assert_allclose(values.T, expected)
    np.testing.assert_equal(np.random.get_state()[1:3], before)  # noqa: NPY002


@pytest.mark.slow
@pytest.mark.parametrize("text", ["Gamma(0.001, 0.001)", "InverseGamma(0.001, 0.001)"])
def test_a_vague_priors_draws_stay_inside_its_range(text):
    draws = distributions.read(text, "sd", "log").draw(np.random.default_rng(0), 500)
    assert np.isfinite(np.log(draws)).sum() == 500
