import numpy as np
import pytest

from platewise.inference.posterior.proposal import conditional, smoothing


def random_map(rng, dense):
    size, scales = 4, rng.normal(size=(30, 2))
    outputs = 2 * size + dense**2 - dense
    moments = smoothing.fit(2 * scales, np.sin(scales @ rng.normal(size=(2, outputs))))
    rotation = np.linalg.qr(rng.normal(size=(size, size)))[0]
    axes = np.eye(size) + 0.2 * rng.normal(size=(size, size))
    return conditional.Conditional(
        rng.permutation(size + 2), rng.normal(size=size), axes, rotation, dense, moments
    )


@pytest.mark.parametrize("dense", [0, 3, 4])
def test_the_map_has_its_inverse_its_determinant_and_its_gradient(dense):
    rng = np.random.default_rng(dense)
    found, points, steps = random_map(rng, dense), rng.normal(size=(20, 6)), 1e-6 * np.eye(6)
    theta, log_volume = found.forward(points)
    np.testing.assert_allclose(found.inverse(theta), points, atol=1e-9)
    columns = [found.forward(points + h)[0] - found.forward(points - h)[0] for h in steps]
    jacobians = np.stack(columns, axis=2) / 2e-6
    np.testing.assert_allclose(np.linalg.slogdet(jacobians)[1], log_volume, atol=1e-6)

    def log_density(points):
        theta, log_volume = found.forward(points)
        return np.sin(theta).sum(axis=1) + log_volume

    expected = [(log_density(points + h) - log_density(points - h)) / 2e-6 for h in steps]
    np.testing.assert_allclose(found.pull_back(points, np.cos(theta)).T, expected, atol=1e-5)


def test_smoothing_follows_a_curve_and_not_noise():
    rng = np.random.default_rng(0)
    x, new = rng.uniform(-3, 3, (100, 2)), rng.uniform(-2.5, 2.5, (200, 2))
    fitted = smoothing.fit(x, np.c_[np.logaddexp(*x.T), rng.normal(size=100)])(new)
    assert np.abs(fitted[:, 0] - np.logaddexp(*new.T)).max() < 0.02
    # An interpolant of the noise would have an sd near 1.
    assert fitted[:, 1].std() < 0.4
