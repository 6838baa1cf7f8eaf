"""Every tier of the sampler of theta, on densities whose spreads are known exactly."""

import numpy as np
import pytest
from reference import hard_gaussian, hard_scores
from scipy import stats

import platewise as pw
from platewise.inference.job import Roles
from platewise.inference.optimise.hessian import Curvature
from platewise.inference.optimise.mode_search import Mode
from platewise.inference.policy import Effort
from platewise.inference.posterior import tiers
from platewise.inference.verdict import verdict
from platewise.integrate.marginal_density import DeterministicDensity, Status, Sweep

SIZE, FOLLOWING, SCALE = 14, 3, 0.5
MODE = np.r_[np.zeros(SIZE - 1), -FOLLOWING * SCALE**2]
SD = np.r_[np.full(FOLLOWING, np.exp(MODE[-1])), np.ones(SIZE - FOLLOWING - 1), SCALE]


class Exact(DeterministicDensity):
    """A closed form, in the place of a sum over groups."""

    cost = num_rows = 1

    def __init__(self, log_density):
        self.log_density = log_density

    def sweep(self, position, *, gradient=True):
        [value], [slope] = self.evaluate(position[None], gradient=gradient)
        return Sweep.checked(position, value, slope)

    def evaluate(self, points, *, gradient, seeds=None):
        with np.errstate(all="ignore"):
            steps = 1e-20j * np.eye(points.shape[1]) if gradient else []
            slopes = [1e20 * self.log_density(points + step).imag for step in steps]
            values = np.nan_to_num(self.log_density(points), nan=-np.inf, neginf=-np.inf)
        return values, np.nan_to_num(np.transpose(slopes)) if gradient else 0 * points

    def posterior(self, mode, sd, roles, effort):
        found = Mode.at(self, self.sweep(mode), Curvature(np.diag(sd)))
        assert found.problems == []
        return tiers.sample(np.random.default_rng(0), found, effort, roles)


def funnel(x):
    """Neal's funnel, in which a few coefficients have the exponential of the last for their sd."""
    log_sd = x[:, -1:] * (np.arange(SIZE) < FOLLOWING) + np.log(SCALE) * (
        np.arange(SIZE) == SIZE - 1
    )
    return np.sum(-((x * np.exp(-log_sd)) ** 2) / 2 - log_sd - np.log(2 * np.pi) / 2, axis=1)


@pytest.mark.parametrize("tier", ["importance", "surrogate", "mcmc"])
def test_a_funnel_has_its_exact_spreads_and_evidence(tier, monkeypatch):
    monkeypatch.setattr(tiers, "_suits", lambda *_: tier != "surrogate")
    effort = Effort(importance_draws=1) if tier == "mcmc" else Effort()
    found = Exact(funnel).posterior(MODE, SD, Roles(SIZE - 1), effort)
    assert (found.tier, found.problems) == (tier, [])
    assert abs(found.value) < 4 * found.error + 0.005
    scales = np.exp(SCALE * stats.norm.ppf((np.arange(2000) + 0.5) / 2000))
    widths = np.ptp(np.quantile(found.draws, [0.025, 0.975], axis=0), axis=0)
    covered = 2 * stats.norm.cdf(np.outer(widths[:FOLLOWING] / 2, 1 / scales)).mean(axis=1) - 1
    # Widths are known to 3%, which here is 0.004 of the mass.
    np.testing.assert_allclose(covered, 0.95, atol=0.012)
    expected = np.r_[np.full(FOLLOWING, np.exp(SCALE**2)), SD[FOLLOWING:]]
    np.testing.assert_allclose(found.draws.std(axis=0), expected, rtol=0.1)


def test_scales_are_found_where_no_front_end_names_them():
    found = Exact(funnel).posterior(MODE, SD, Roles(), Effort())
    assert found.problems == []
    np.testing.assert_allclose(found.draws.std(axis=0)[:FOLLOWING], np.exp(SCALE**2), rtol=0.1)


def test_a_gaussian_core_with_heavy_tails_is_not_taken_for_a_gaussian():
    def huber(x):
        size = x[:, 0] * np.sign(x[:, 0].real)
        return np.where(size.real < 2, -(size**2) / 2, -2 - (size - 2) / 2)

    found = Exact(huber).posterior(np.zeros(1), np.ones(1), Roles(), Effort())
    grid = np.linspace(-60, 60, 12_001)
    assert (found.tier != "gaussian", found.problems) == (True, [])
    variance = np.average(grid**2, weights=np.exp(huber(grid[:, None])))
    assert found.draws.std() == pytest.approx(np.sqrt(variance), rel=0.1)


@pytest.mark.parametrize("tier", ["surrogate", pytest.param("mcmc", marks=pytest.mark.slow)])
def test_a_density_that_stops_converging_ends_the_samplers_with_a_problem(tier, monkeypatch):
    class Failing(Exact):
        status, stage, calls = Status.OK, "", 0

        def during(self, stage):
            self.stage = stage
            return self

        def evaluate(self, points, **options):
            self.calls += self.stage in ("Fitting a surrogate", "Running chains")
            if self.calls < 3:
                return super().evaluate(points, **options)
            self.status = Status.NOT_CONVERGED
            return np.full(len(points), -np.inf), 0 * points

    monkeypatch.setattr(tiers, "_suits", lambda *_: tier != "surrogate")
    effort = Effort(importance_draws=1, chain_iterations=8)
    found = Failing(funnel).posterior(MODE, SD, Roles(SIZE - 1), effort)
    assert verdict(found.problems) == "unreliable"


@pytest.mark.slow
def test_a_fixed_factor_of_260_levels_has_the_exact_spreads():
    rng, level = np.random.default_rng(0), np.arange(1560) % 260
    group = np.arange(1560) // 260
    y = rng.normal(size=260)[level] + rng.normal(size=6)[group] + rng.normal(size=1560)
    summary = pw.fit("y ~ C(f) + (1 | g)", {"y": y, "f": level, "g": group}).summary()
    # The design is balanced, so a level's contrast is a difference of two means of six rows.
    sd = np.array([each.sd for each in summary.parameters.values()])[1:260]
    assert summary.verdict == "ok"
    np.testing.assert_allclose(sd, summary.parameters["sigma"].estimate / np.sqrt(3), rtol=0.1)


@pytest.mark.slow
def test_three_correlated_effects_of_five_groups_have_the_exact_widths():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(5), 40)
    x = np.c_[np.ones(200), rng.normal(size=(200, 2))]
    y = np.sum(x * rng.normal(size=(5, 3))[group], axis=1) + rng.normal(size=200)
    table = {"y": y, "a": x[:, 1], "b": x[:, 2], "g": group}
    summary = pw.fit("y ~ a + b + (a + b | g)", table).summary()
    exact = hard_gaussian.posterior(y, x, group, effects=3)
    assert summary.verdict == "ok"
    assert hard_scores.compare(summary.parameters, exact).are_exact
