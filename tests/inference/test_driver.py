import dataclasses
import types

import examples
import jax.numpy as jnp
import numpy as np
import pytest
from examples import BINARY, LINEAR
from scipy import optimize, special

import platewise as pw
from platewise.inference import driver, policy
from platewise.inference.engines.grouped import GroupedEngine
from platewise.inference.optimise import mode_search
from platewise.inference.policy import Effort
from platewise.inference.result import FitStatus, Result
from platewise.inference.verdict import Problem, verdict

SHORT_GROUPS = examples.binary_data([1, 2, 3, 4] * 8, 1.5)
HARD_GROUPS = examples.binary_data([20] * 20_000, 30.0)


def assert_posterior(result, data, reach, effective_draws):
    log_evidence, marginals = examples.grid_posterior(data, result.centre, reach)
    assert abs(result.value - log_evidence) < 4 * result.error + 0.01
    for draws, (axis, weights) in zip(result.draws.T, marginals, strict=True):
        mean = weights @ axis
        variance, fourth = (weights @ (axis - mean) ** power for power in (2, 4))
        assert abs(draws.mean() - mean) < 4 * np.sqrt(variance / effective_draws)
        assert abs(draws.var() - variance) < 4 * np.sqrt((fourth - variance**2) / effective_draws)
        for level in (0.025, 0.975):
            found = np.interp(np.quantile(draws, level), axis, np.cumsum(weights) - weights / 2)
            assert abs(found - level) < 4 * np.sqrt(0.025 * 0.975 / effective_draws)


def test_the_evidence_and_posterior_of_a_linear_gaussian_model_are_exact():
    data = examples.linear_data([1, 2, 3, 7, 20, 400])
    result = driver.run(LINEAR, data)
    log_evidence, mean, covariance = examples.linear_posterior(data)
    assert (result.tier, result.problems) == ("gaussian", [])
    assert result.value == pytest.approx(log_evidence, abs=1e-6)
    np.testing.assert_allclose(result.draws.mean(axis=0), mean, atol=1e-6)
    np.testing.assert_allclose(np.cov(result.draws.T, ddof=0), covariance, atol=1e-6)


@pytest.mark.parametrize(
    ("tier", "effort"),
    [
        ("importance", None),
        pytest.param("mcmc", Effort(importance_draws=1), marks=pytest.mark.slow),
    ],
)
def test_a_skewed_posterior_matches_quadrature(tier, effort):
    result = driver.run(BINARY, SHORT_GROUPS, effort=effort)
    assert (result.tier, result.problems) == (tier, [])
    assert_posterior(result, SHORT_GROUPS, [3, 5], result.diagnostics["effective_draws"])


def test_with_many_groups_probes_confirm_a_gaussian_that_matches_quadrature():
    data = examples.binary_data([1, 3, 5, 7] * 8000, 1.5)
    result = driver.run(BINARY, data)
    assert (result.tier, result.problems) == ("gaussian", [])
    assert_posterior(result, data, [0.1, 0.1], effective_draws=10_000)


def test_the_fit_raises_the_particle_count_until_it_matches_quadrature():
    result = driver.run(BINARY, HARD_GROUPS, ml=True, log_concave=True)
    best = optimize.minimize(
        lambda theta: (
            -examples.binary_log_likelihood(HARD_GROUPS, theta[0], np.exp(theta[1]), 4001)
        ),
        result.centre,
        method="Nelder-Mead",
    )
    assert result.diagnostics["particles"] > 16
    assert result.problems == []
    assert np.abs((result.centre - best.x) / result.curvature.sd).max() < 0.1
    assert abs(result.value + best.fun) < 4 * result.error + 0.01


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (HARD_GROUPS, {"ml": True, "effort": Effort(steps=1, particles=16)}, "did not converge"),
        (SHORT_GROUPS, {"effort": Effort(importance_draws=1, chain_iterations=0)}, "Pareto k"),
        pytest.param(
            SHORT_GROUPS,
            {"effort": Effort(importance_draws=1, chain_iterations=8)},
            "mixed poorly",
            marks=pytest.mark.slow,
        ),
        (SHORT_GROUPS, {"method": pw.LocalIW(16)}, "not the Gaussian"),
        pytest.param(
            examples.binary_data([3] * 300, 4.0),
            {"ml": True, "method": pw.LocalIW(1)},
            "optimum",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_verdict_turns_on_a_fit_made_bad_on_purpose(data, options, cause):
    problems = driver.run(BINARY, data, log_concave=True, **options).problems
    assert verdict(problems) != "ok"
    assert any(cause in problem.cause for problem in problems)


@pytest.mark.slow
def test_the_verdict_turns_when_more_particles_would_move_the_estimate(monkeypatch):
    monkeypatch.setattr(mode_search, "first_count", lambda target: 4)
    monkeypatch.setattr(policy, "BLOCK", 4)
    effort = Effort(particles=4)
    problems = driver.run(BINARY, HARD_GROUPS, ml=True, effort=effort, log_concave=True).problems
    assert any("still moves" in problem.cause for problem in problems)


def test_a_parameter_that_nothing_identifies_is_unreliable():
    model = dataclasses.replace(BINARY, global_start=np.zeros(3))
    assert verdict(driver.run(model, SHORT_GROUPS, ml=True).problems) == "unreliable"


@pytest.mark.slow
def test_a_proposal_that_misses_its_target_is_adapted_or_else_reported():
    model = dataclasses.replace(
        BINARY,
        # A narrow spike at the mode hides a far wider posterior.
        local_prior=lambda z, theta: jnp.logaddexp(
            -0.5 * (z / 1e-3) ** 2, -0.5 * (z - theta[0]) ** 2
        ),
    )
    unadapted = driver.run(model, SHORT_GROUPS, effort=Effort(particles=256), log_concave=True)
    assert verdict(unadapted.problems) != "ok"

    means, result = np.linspace(-3, 3, 301), driver.run(model, SHORT_GROUPS)
    log_density = examples.binary_log_likelihood(SHORT_GROUPS, means, 1.0) - means**2 / 2
    # The spike holds a thousandth of the mass, so the truth is all but that of the wide part.
    assert result.problems == []
    assert (
        abs(result.centre[0] - special.softmax(log_density) @ means) < 0.1 * result.curvature.sd[0]
    )


def test_a_seed_repeats_a_fit():
    first, again, other = (driver.run(BINARY, SHORT_GROUPS, seed=seed).draws for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("log_odds", "other_starts", "expected"),
    [(1.0, [49.0], "unreliable"), (20.0, [49.0], "ok"), (20.0, [], "ok")],
)
def test_a_second_mode_is_reported_unless_it_is_negligible(log_odds, other_starts, expected):
    def two_modes(theta):
        modes = jnp.array([0, log_odds]) - 0.5 * (theta[2] - jnp.array([-50, 50])) ** 2
        return BINARY.global_prior(theta[:2]) + jnp.logaddexp(*modes)

    model = dataclasses.replace(
        BINARY, global_start=np.array([0, 0, -49.0]), global_prior=two_modes
    )
    result = driver.run(
        model, SHORT_GROUPS, other_starts=[np.array([0, 0, x]) for x in other_starts]
    )
    assert result.centre[2] == pytest.approx(50, abs=0.1)
    assert verdict(result.problems) == expected


def test_a_density_that_often_cannot_be_computed_is_reported():
    def broken(theta):
        return jnp.where(theta[0] < -0.9, np.nan, BINARY.global_prior(theta))

    model = dataclasses.replace(BINARY, global_prior=broken)
    problems = driver.run(model, SHORT_GROUPS, effort=Effort(chain_iterations=0)).problems
    assert any("could not be computed" in problem.cause for problem in problems)


@pytest.mark.parametrize(
    ("status", "problems", "after_any_problem", "is_refitted"),
    [
        (FitStatus.NOT_CONVERGED, [], False, True),
        (FitStatus.SUCCESSFUL, [Problem("caution", "", "")], False, False),
        (FitStatus.SUCCESSFUL, [Problem("caution", "", "")], True, True),
        (FitStatus.SUCCESSFUL, [], True, False),
    ],
)
def test_a_fit_that_single_precision_may_have_spoiled_is_done_again(
    status, problems, after_any_problem, is_refitted, monkeypatch
):
    def fit(rng, engine, *_, **__):
        found = types.SimpleNamespace(status=status, problems=problems, data=engine.job().data)
        found._replace = lambda **_: found
        return found

    monkeypatch.setattr(driver, "_default_fit", fit)
    single = pw.Groups(SHORT_GROUPS.rows.astype(np.float32), SHORT_GROUPS.group)
    in_double = driver.InDouble(lambda: (BINARY, SHORT_GROUPS), after_any_problem)
    found = driver.run(BINARY, single, in_double=in_double)
    assert found.data is (SHORT_GROUPS if is_refitted else single)


@pytest.mark.parametrize("stage", ["find_modes", "refine", "judge"])
def test_a_stage_that_gives_up_leads_to_joint_chains(stage, monkeypatch):
    joint = Result(np.zeros((1, 2)), 0.0, 0.0, tier="joint", diagnostics={}, problems=[])
    monkeypatch.setattr(GroupedEngine, stage, lambda *_: FitStatus.NOT_INTEGRABLE)
    monkeypatch.setattr(GroupedEngine, "sample_jointly", lambda *_: joint)
    assert driver.run(BINARY, SHORT_GROUPS, ml=True, log_concave=True).tier == "joint"
