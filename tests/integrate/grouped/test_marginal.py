"""A batch of theta gives what its members give alone, in far fewer calls."""

import examples
import numpy as np
import pytest
from examples import BINARY, LINEAR, marginal

from platewise.integrate.grouped import latents
from platewise.integrate.grouped.traced.density import CompiledDensity

pytestmark = pytest.mark.usefixtures("double_precision")

# They fill neither their last block nor their last window.
POSITIONS = np.random.default_rng(0).normal(0, 0.5, (301, 2))


@pytest.fixture
def binary():
    target = marginal(BINARY, examples.binary_data([1, 2, 3, 5, 9, 40] * 8, 2.0))
    assert len(target.parts) > 1
    assert target.density.block > 1
    return target


def test_a_batch_has_the_closed_form_of_a_linear_model():
    data = examples.linear_data([1, 2, 3, 7, 20, 400])
    values, slopes = marginal(LINEAR, data).evaluate(POSITIONS, gradient=True)
    for index in (0, 63, 64, 255, 256, 300):
        value, slope = examples.linear_group_evidence(data, POSITIONS[index])
        np.testing.assert_allclose(values[index], value.sum(), atol=1e-8)
        np.testing.assert_allclose(slopes[index], slope.sum(axis=0), atol=1e-8)


def test_each_member_of_a_batch_has_its_own_seed(binary):
    values, slopes = binary.evaluate(POSITIONS, gradient=True, seeds=range(len(POSITIONS)))
    for seed in (0, 1, 70, 300):
        sweep = binary.with_particles(binary.num_particles, seed).sweep(POSITIONS[seed])
        np.testing.assert_allclose([values[seed], *slopes[seed]], [sweep.value, *sweep.gradient])
    assert values[1] != binary.sweep(POSITIONS[1]).value


def test_a_theta_that_overflows_spoils_only_itself(binary):
    positions = np.array([POSITIONS[0], [np.nan, 1e300], POSITIONS[0]])
    values, slopes = binary.evaluate(positions, gradient=True)
    assert values[1] == -np.inf < values[0] == values[2]
    assert not slopes[1].any()


def test_a_call_takes_many_values_of_theta(binary, monkeypatch, compilations):
    calls, call = [], CompiledDensity.__call__
    monkeypatch.setattr(CompiledDensity, "__call__", lambda *x: calls.append(len(x[2])) or call(*x))
    compilations.clear()
    binary.evaluate(POSITIONS, gradient=False)
    latents.joint_draws(0, binary, POSITIONS, 16)
    assert sum(calls) == 2 * len(POSITIONS) * len(binary.parts)
    assert len(calls) < sum(calls) / 5
    assert compilations == []
