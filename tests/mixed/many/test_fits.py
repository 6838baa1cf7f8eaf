"""Each response gets what `fit` gives it, in a batch, alone or in another process."""

import numpy as np
import pandas as pd
import pytest
from reference import quadrature
from scipy import special, stats

import platewise as pw
from platewise.inference import lockstep
from platewise.mixed.many import fitting
from platewise.mixed.many.shared import Shared
from platewise.montecarlo import quantiles
from platewise.runtime import processes

NUMBERS = ["estimate", "sd", "lower", "upper"]
INTERCEPTS = "~ x + (1 | g)"

_rng = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "x": _rng.normal(size=400),
        # A few groups are so long that they take several segments.
        "g": np.r_[np.arange(300) % 30, _rng.integers(3, size=100)],
        "h": _rng.integers(10, size=400),
        "w": _rng.integers(2, 6, size=400),
    }
)


def simulate(family, count=3, *, sd=0.8, slopes=0.0, level=0.5):
    rng = np.random.default_rng(1)
    intercept, slope = rng.normal(size=(2, 30, count))[:, DATA.g]
    eta = level + sd * intercept + (0.4 + slopes * slope) * DATA[["x"]].to_numpy()
    trials = DATA[["w"]].to_numpy()
    return {
        "gaussian": rng.normal(eta) * 10.0 ** np.arange(count),
        "poisson": rng.poisson(np.exp(eta)),
        "negative_binomial": rng.poisson(rng.gamma(2, np.exp(eta) / 2)),
        "bernoulli": rng.logistic(eta) > 0,
        "binomial": rng.binomial(trials, special.expit(eta)) / trials,
        "gamma": rng.gamma(3, np.exp(eta) / 3),
        "ordinal": np.digitize(rng.logistic(eta), [-1, 0.5, 2]),
    }[family]


@pytest.fixture
def alone(monkeypatch):
    """The responses that this process gives the ordinary fit."""
    seen, fit = [], Shared.fit
    monkeypatch.setattr(Shared, "fit", lambda self, x: seen.append(x.number) or fit(self, x))
    monkeypatch.setattr(processes, "_TRIAL_SECONDS", np.inf)
    return seen


def assert_as_fit(formula, responses, data=DATA, **options):
    """Return the verdicts. Two fits' particles may move an estimate by a tenth of an sd."""
    found = pw.fit_many(formula, data, responses=responses, **options)
    for number, y in enumerate(responses.T):
        summary, ours = (
            pw.fit("y" + formula, data.assign(y=y), **options).summary(),
            found.loc[number],
        )
        expected = summary.to_frame()
        assert ours.index.tolist() == expected.index.tolist()
        assert (ours[NUMBERS] - expected).abs().le(0.1 * expected["sd"], axis=0).all(axis=None)
        np.testing.assert_allclose(ours["sd"], expected["sd"], rtol=0.03)
        cause = " ".join(f"{x.cause} {x.next_step}" for x in summary.problems)
        assert set(ours[["verdict", "cause", "rows"]].itertuples(False)) == {
            (summary.verdict, cause, summary.rows)
        }
    return found["verdict"].groupby("response").first().tolist()


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("~ x + offset(log(w)) + (1 | g)", "poisson", {}),
        (INTERCEPTS, "poisson", {"weights": "w", "weight_type": "frequency"}),
        ("~ x + (1 + x | g)", "poisson", {}),
        ("~ x + C(h)", "poisson", {}),
        (INTERCEPTS, "gaussian", {}),
        (INTERCEPTS, "negative_binomial", {}),
        (INTERCEPTS, "bernoulli", {"link": "probit"}),
        (INTERCEPTS, "binomial", {"weights": "w"}),
        (INTERCEPTS, "gamma", {"dispersion": "~ x"}),
    ],
)
def test_a_batch_gives_the_maxima_of_fit(formula, family, options, alone):
    responses = simulate(family, slopes=0.5 * ("x |" in formula))
    assert assert_as_fit(formula, responses, family=family, ml=True, **options) == ["ok"] * 3
    assert not alone


def test_a_batch_leaves_out_the_rows_that_the_design_lacks(alone):
    responses, lacking = simulate("poisson").astype(float), DATA.g == 7
    responses[lacking, 0] = np.nan
    data = DATA.assign(x=DATA.x.mask(lacking))
    assert_as_fit(INTERCEPTS, responses, data, family="poisson", ml=True)
    assert not alone


def test_a_batch_may_mix_small_counts_with_ones_that_need_double_precision(alone):
    responses = np.hstack([simulate("poisson", 1, level=level) for level in (0, 9, 1)])
    assert assert_as_fit(INTERCEPTS, responses, family="poisson", ml=True) == ["ok"] * 3
    assert not alone


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        (INTERCEPTS, "poisson", {"priors": {"x": "Normal(0, 0.05)"}, "seed": 3}),
        (INTERCEPTS, "gaussian", {"reml": True}),
        (INTERCEPTS, "gaussian", {"ml": True, "dispersion": "~ x"}),
        (INTERCEPTS, "ordinal", {"ml": True}),
        ("~ x + (1 | g) + (1 | h)", "poisson", {"ml": True}),
    ],
)
def test_any_other_model_is_fitted_as_by_fit(formula, family, options, alone):
    assert_as_fit(formula, simulate(family, 2), family=family, **options)
    assert alone == [0, 1]


def test_a_doubtful_response_has_the_verdict_of_fit(alone):
    regular, no_groups = simulate("bernoulli", 1)[:, 0], np.arange(400) // 30 % 2
    separated, by_group = DATA.x > 0, DATA.g % 2
    responses = np.column_stack([regular, no_groups, separated, by_group]).astype(int)
    found = pw.fit_many(INTERCEPTS, DATA, responses=responses, family="bernoulli", ml=True)
    verdicts = found["verdict"].groupby("response").first().tolist()
    fits = (
        pw.fit("y" + INTERCEPTS, DATA.assign(y=y), family="bernoulli", ml=True) for y in responses.T
    )
    assert verdicts == [fit.verdict for fit in fits]
    assert verdicts[:3] == ["ok", "caution", "unreliable"]
    assert "boundary" in found.loc[(1, "x"), "cause"]
    assert alone == [2, 3]


def test_a_batch_that_raises_is_fitted_one_by_one(monkeypatch, alone):
    monkeypatch.setattr(lockstep, "maxima", lambda *_: np.linalg.inv(np.zeros((1, 1))))
    assert_as_fit(INTERCEPTS, simulate("poisson", 2), family="poisson", ml=True)
    assert alone == [0, 1]


@pytest.mark.parametrize(("family", "slopes"), [("poisson", 0.5), ("bernoulli", 0.0)])
def test_the_maxima_are_those_of_quadrature(family, slopes):
    responses = simulate(family, sd=1.2, slopes=slopes)
    formula = "~ x + (1 + x | g)" if slopes else INTERCEPTS
    found = pw.fit_many(formula, DATA, responses=responses, family=family, ml=True)
    x = np.column_stack([np.ones(400), DATA.x])
    for number, y in enumerate(responses.T):
        ours = found.loc[number]
        problem = quadrature.Problem(1.0 * y, x, x[:, : 2 if slopes else 1], DATA.g.to_numpy())
        exact = quadrature.maximise(problem, family, ours["estimate"].to_numpy(), 15)
        assert np.abs((ours["estimate"] - exact.estimates) / exact.standard_errors).max() < 0.05
        np.testing.assert_allclose(ours["sd"], exact.standard_errors, rtol=0.03)


def test_other_processes_give_the_same_frame(monkeypatch, alone):
    responses = simulate("poisson", 19).astype(float)
    responses[0, [2, 5, 18]], responses[:, 17] = np.nan, -1
    monkeypatch.setattr(fitting, "_BATCH", 1)
    here = pw.fit_many(INTERCEPTS, DATA, responses=responses, family="poisson", ml=True)
    alone.clear()
    for name, value in ("_TRIAL_SECONDS", 0), ("_MIN_SECONDS_LEFT", 0), ("num_cores", lambda: 2):
        monkeypatch.setattr(processes, name, value)
    there = pw.fit_many(INTERCEPTS, DATA, responses=responses, family="poisson", ml=True)
    assert alone == [2]
    pd.testing.assert_frame_equal(there, here)


def test_scipys_quantiles_are_used_only_where_they_are_asked_for():
    exact = stats.chi2.isf(0.3, 4.5)
    with quantiles.from_scipy():
        assert quantiles.chdtri(4.5, 0.3) == exact
    assert 0 < abs(quantiles.chdtri(4.5, 0.3) - exact) < 1e-6
