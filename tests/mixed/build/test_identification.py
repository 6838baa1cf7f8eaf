"""Designs are judged without a fit."""

import numpy as np
import pandas as pd
import pytest
from unfitted import model_of

import platewise as pw
from platewise.mixed.build import identification

RNG, ROW = np.random.default_rng(0), np.arange(96)
TABLE = pd.DataFrame(
    {
        "y": RNG.normal(size=96),
        "x": RNG.normal(size=96),
        "success": RNG.integers(2, size=96),
        "count": RNG.poisson(3, size=96),
        "w": RNG.uniform(0.5, 1.5, size=96),
        "row": ROW,
        "pair": ROW // 2,
        "visit": ROW % 2,
        "g": ROW // 8,
        "twin": 100 - ROW // 8,
        "site": ROW // 24,
        "item": ROW % 8,
        "arm": np.array(["a", "b"])[ROW // 8 % 2],
        "dose": ROW // 8 % 3,
        "year": 2000 + ROW % 8,
    }
)


def judged(formula, table=TABLE, **options):
    return identification.problems(model_of(formula, table, **options))


BERNOULLI = {"family": "bernoulli"}
ONE_ROW = "no more rows than effects"


@pytest.mark.parametrize(
    ("formula", "options", "names", "why"),
    [
        ("y ~ arm + (arm | g)", {}, "'sd(arm[T.b]|g)', 'cor(Intercept,arm[T.b]|g)':", "constant"),
        ("y ~ arm + (0 + arm | g)", {}, "'cor(arm[a],arm[b]|g)':", "never meet"),
        ("count ~ (arm | g)", {"family": "poisson"}, "'sd(arm[T.b]|g)'", "constant"),
        ("y ~ (1 | g) + (1 | twin)", {}, "'sd(Intercept|g)', 'sd(Intercept|twin)':", "same way"),
        ("y ~ (1 | item) + (1 | g / arm)", {}, "'sd(Intercept|g)', 'sd(Intercept|g:", "same way"),
        ("y ~ x + (1 | row)", {}, "'sd(Intercept|row)', 'sigma':", ONE_ROW),
        ("y ~ x + (1 | g:item)", {"family": "student_t"}, "'sd(Intercept|g:item)'", ONE_ROW),
        ("y ~ x + (1 | row)", {"dispersion": "~ arm"}, "'sd(Intercept|row)'", ONE_ROW),
        ("success ~ x + (1 | row)", BERNOULLI, "'sd(Intercept|row)':", ONE_ROW),
        ("cbind(success, 1 - success) ~ (1 | row)", {"family": "binomial"}, "'sd(", ONE_ROW),
        ("y ~ visit + (visit | pair)", {}, "'sd(Intercept|pair)', 'sd(visit|pair)'", ONE_ROW),
        ("y ~ C(item) + (C(item) | g)", {}, "'sd(Intercept|g)'", ONE_ROW),
        ("y ~ C(site) + (1 | site) + (1 | g)", {}, "'sd(Intercept|site)':", "fixed effects"),
        ("y ~ arm + (1 | arm)", {}, "'sd(Intercept|arm)':", "fixed effects"),
        ("y ~ x:C(site) + (x || site)", {}, "'sd(x|site)':", "fixed effects"),
    ],
)
def test_what_a_design_cannot_identify_is_named(formula, options, names, why):
    [problem] = judged(formula, **options)
    assert f"cannot identify {names}" in problem.cause
    assert why in problem.cause


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ arm + (0 + arm || g)", {}),
        ("y ~ arm + (arm || g)", {}),
        ("y ~ dose + (dose | g)", {}),
        ("y ~ year + (year | g)", {}),
        ("y ~ year + (year || g)", {}),
        ("y ~ x + (x | pair)", {}),
        ("y ~ visit + (visit || pair)", {}),
        ("y ~ 0 + (1 | g)", {}),
        ("y ~ arm + (1 | site / g) + (1 | item)", {}),
        ("y ~ C(site) + (1 | g)", {}),
        ("y ~ x + (0 + x | row)", {}),
        ("y ~ x + (1 | row)", {"dispersion": "~ 0 + offset(log(w))"}),
        ("y ~ x + (1 | row)", {"weights": "w", "weight_type": "precision"}),
        ("count ~ x + (1 | row)", {"family": "poisson"}),
        ("cbind(count, 2 + visit) ~ x + (1 | row)", {"family": "binomial"}),
        ("success ~ x + (1 | pair)", BERNOULLI),
    ],
)
def test_an_identified_design_passes(formula, options):
    assert judged(formula, **options) == []


@pytest.mark.parametrize("memory", [None, 0.001])
def test_rows_beyond_the_sample_count(memory):
    rows = np.arange(6000)
    table = pd.DataFrame({"y": np.sin(rows), "g": rows})
    assert judged("y ~ (1 | g)", table, memory=memory)
    assert not judged("y ~ (1 | g)", table.assign(g=np.minimum(rows, 5998)), memory=memory)


@pytest.mark.parametrize("ml", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_fit_that_is_not_identified_is_never_ok(sleepstudy, ml):
    table = sleepstudy.assign(arm=sleepstudy.Subject % 2)
    summary = pw.fit("Reaction ~ Days + (1 + arm | Subject)", table, ml=ml).summary()
    assert summary.verdict != "ok"
    assert "cannot identify 'sd(arm|Subject)'" in summary.problems[0].cause
