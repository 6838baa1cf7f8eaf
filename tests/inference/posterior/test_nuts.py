"""The `joint` tier says `ok` only once it knows the widths of its intervals."""

import numpy as np
from scipy import signal, stats

from platewise.inference.job import Roles
from platewise.inference.posterior import nuts
from platewise.runtime.executor import Executor


def autoregression(_, seed, last, __):
    """Stand in for a segment of NUTS. The draws are standard normal, with a correlation of 0.3."""
    noise = np.random.default_rng(seed).normal(size=128)
    draws = signal.lfilter([0.91**0.5], [1, -0.3], noise, zi=[0.3 * last])[0][:, None]
    return draws[-1, 0], (draws, draws, np.zeros(128))


def runs(log_sd, count, monkeypatch):
    """Sample a scale that is lognormal, and return the runs with their widths' relative errors."""
    programs = {nuts._warm_up: lambda *_: 0.0, nuts._advance: autoregression}
    monkeypatch.setattr(nuts, "jit", programs.get)
    rng, roles = np.random.default_rng(0), Roles(reported=lambda x: np.exp(log_sd * x))
    options = {"latent_size": 1, "max_iterations": 2000, "executor": Executor(), "roles": roles}
    found = [nuts.sample(rng, None, lambda: [0] * 4, **options)[0] for _ in range(count)]
    widths = [np.ptp(np.quantile(roles.reported(x.draws), [0.025, 0.975])) for x in found]
    return found, np.array(widths) / np.ptp(stats.lognorm.interval(0.95, log_sd)) - 1


def test_chains_go_on_until_a_skewed_interval_has_its_width(monkeypatch):
    found, errors = runs(0.8, 40, monkeypatch)
    assert all(x.diagnostics["interval_error"] <= 0.04 and not x.problems for x in found)
    assert np.sqrt(np.mean(errors**2)) < 0.04 * (1 + 3 / np.sqrt(2 * len(errors)))


def test_a_tail_too_long_for_the_chains_turns_the_verdict(monkeypatch):
    [run], _ = runs(3, 1, monkeypatch)
    assert run.diagnostics["effective_draws"] > 1000
    assert "width of an interval" in run.problems[0].cause
