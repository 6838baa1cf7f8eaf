"""The gradient transformations, each against something independent."""

import jax
import numpy as np
import optax
import pytest

from platewise.inference.stochastic.point_estimate import PointOptimiser, PointParameters
from platewise.inference.stochastic.trainer import Plan
from platewise.inference.stochastic.transformations import (
    clip_by_running_norm,
    refresh_roots,
    scale_by_whitening,
)

WHITENING = scale_by_whitening()
whiten = jax.jit(WHITENING.update)


def test_an_array_that_is_not_whitened_follows_adam():
    gradients = np.random.default_rng(0).normal(size=(30, 4, 3)).astype(np.float32)
    theta = PointParameters(gradients[0])

    @jax.jit
    def updates(gradients):
        def of(chain):
            def step(state, gradient):
                return chain.update(PointParameters(gradient), state, theta)[::-1]

            return jax.lax.scan(step, chain.init(theta), gradients)[1].theta

        return of(PointOptimiser()(Plan(rate=1.0))), of(optax.scale_by_adam(b2=0.99))

    np.testing.assert_allclose(*updates(gradients), rtol=1e-4, atol=1e-6)


def test_an_outlier_is_clipped_and_a_gradient_that_is_not_finite_is_left_out():
    clip = clip_by_running_norm(5)
    update = jax.jit(clip.update)
    state = update(np.float32([3, 4]), clip.init(None))[1]
    found, state = update(np.float32([np.nan, 1]), state)
    assert (found.tolist(), state.skipped) == ([0, 0], True)
    found, state = update(np.float32([0, 1000]), state)
    assert (found.tolist(), state.skipped) == (pytest.approx([0, 25]), False)


@pytest.mark.parametrize("seed", range(3))
def test_a_steady_gradient_is_whitened_to_its_polar_factor(seed):
    rng = np.random.default_rng(seed)
    left, _, right = np.linalg.svd(rng.normal(size=(4, 4)))
    gradient = np.float32(left * [2, 1.5, 1, 0.7] @ right * 10.0 ** rng.integers(-3, 4))
    state = WHITENING.init(gradient)
    for _ in range(150):
        direction, state = whiten(gradient, refresh_roots(state))
    # Damping shortens the weakest direction by 2%.
    np.testing.assert_allclose(direction / (0.2 * 2), left @ right, atol=0.02)


def test_a_gradient_of_zero_whitens_to_zero():
    zero = np.zeros((4, 4), np.float32)
    state = whiten(zero, refresh_roots(WHITENING.init(zero)))[1]
    assert (whiten(zero, refresh_roots(state))[0] == 0).all()
