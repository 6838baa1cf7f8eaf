"""Expectation propagation can stop converging at any point of a fit."""

import numpy as np
import pytest

import platewise as pw
from platewise.inference.engines import crossed, joint_crossed
from platewise.integrate.ep.propagation import Propagation


@pytest.mark.parametrize("has_chains", [True, False])
@pytest.mark.parametrize("successes", [0, 5, 25, 45, 70, 200, 600])
def test_a_fit_then_turns_to_chains_or_is_refused(successes, has_chains, monkeypatch):
    approximate, counts = Propagation.approximate, []

    def failing(propagation, theta, *arguments):
        counts.append(len(np.atleast_2d(theta.fixed)))
        return approximate(propagation, theta, *arguments) if sum(counts) <= successes else None

    def chains(*_):
        raise pw.ModelError("The chains were reached.")

    monkeypatch.setattr(Propagation, "approximate", failing)
    monkeypatch.setattr(joint_crossed, "fit", chains)
    monkeypatch.setattr(crossed, "MAX_CHAINED_ROWS", 120 * has_chains)
    rng, a, b = np.random.default_rng(0), np.arange(120) // 4, np.arange(120) % 6
    y = rng.poisson(np.exp(0.8 * rng.normal(size=30)[a] + 0.4 * rng.normal(size=6)[b]))
    with pytest.raises(pw.ModelError, match="were reached" if has_chains else "far from Gaussian"):
        pw.fit("y ~ 1 + (1 | a) + (1 | b)", {"y": y, "a": a, "b": b}, family="poisson")
