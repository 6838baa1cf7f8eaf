"""Geweke's joint-distribution test ("Getting It Right", 2004), over independent replicates.

    z ~ N(0, I) in two dimensions, and y_r ~ Bernoulli(logistic(x_r . z)) for three rows

Moving z by a kernel that keeps p(z | y), and then drawing y afresh, keeps the joint distribution.
Under that, five transforms of z and y are independent and uniform. Their cosines are bounded and
have a known variance, so a kernel that explodes cannot hide behind a large standard error.
"""

import itertools

import numpy as np
from scipy import special, stats

X = np.array([[2.5, 0.5], [1.5, -2.0], [1.0, 1.0]])
_FALSE_ALARMS = 1e-4


def log_likelihood(y, z):
    """Take NumPy or JAX arrays with the replicates first."""
    xp = z.__array_namespace__()
    eta = z @ X.T.astype(z.dtype)
    return xp.sum(y * eta - xp.logaddexp(0, eta), axis=-1)


def log_joint(y, z):
    return log_likelihood(y, z) - 0.5 * (z**2).sum(axis=-1)


def gradient(y, z):
    return (y - special.expit(z @ X.T)) @ X - z


def assert_exact(kernel, *, replicates=20_000, rounds=5):
    """Test `kernel(rng, y, z)`, which returns each replicate's new z."""
    rng = np.random.default_rng(0)
    start = z = rng.standard_normal((replicates, 2))
    for _ in range(rounds):
        y = 1.0 * (rng.random((replicates, len(X))) < special.expit(z @ X.T))
        z = np.asarray(kernel(rng, y, z), float)
    assert np.mean((z - start) ** 2) > 1, "A kernel that never moves keeps any distribution."

    failure, jitter = special.expit(-z @ X.T), rng.random(y.shape)
    uniform = np.hstack([special.ndtr(z), y * failure + jitter * np.abs(y - failure)])
    waves = [[np.sqrt(2) * np.cos(k * np.pi * column) for k in (1, 2, 3)] for column in uniform.T]
    features = [wave for own in waves for wave in own]
    for first, second in itertools.combinations(waves, 2):
        features += [a * b for a in first[:2] for b in second[:2]]
    errors = np.abs(np.mean(features, axis=1)) * np.sqrt(replicates)
    assert errors.max() < stats.norm.isf(_FALSE_ALARMS / 2 / len(errors))
