import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from platewise.deep.likelihoods import LIKELIHOODS, NOISE_FLOOR
from platewise.deep.networks import MLP


def compiled(function):
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def reference(name, eta, dispersion):
    scale = np.exp(dispersion)
    return {
        "bernoulli": lambda: stats.bernoulli(special.expit(eta)),
        "gaussian": lambda: stats.norm(eta, NOISE_FLOOR + scale),
        "poisson": lambda: stats.poisson(np.exp(eta)),
        "negative_binomial": lambda: stats.nbinom(scale, scale / (scale + np.exp(eta))),
    }[name]()


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_single_precision_densities_match_scipy_even_for_large_counts(name):
    rng, likelihood = np.random.default_rng(0), LIKELIHOODS[name]
    eta, dispersion = rng.uniform([[-6], [-2]], [[12], [5]], (2, 4000)).astype(np.float32)
    exact = reference(name, eta.astype(float), dispersion.astype(float))
    x = exact.rvs(random_state=rng).astype(np.float32)
    total = compiled(jax.vmap(jax.value_and_grad(likelihood.log_density, (1, 2))))
    values, gradients = total(x, eta, dispersion)
    wanted = exact.logpdf(x) if name == "gaussian" else exact.logpmf(x)
    np.testing.assert_allclose(values, wanted, atol=3e-3)
    np.testing.assert_allclose(likelihood.mean(eta), exact.mean(), rtol=1e-5)
    assert all(np.isfinite(each).all() for each in gradients)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_draws_have_scores_of_mean_zero_whose_variance_is_the_information(name):
    likelihood, count = LIKELIHOODS[name], 100_000
    eta, dispersion = np.full(count, 1.2, np.float32), np.full(count, 0.4, np.float32)
    x = likelihood.draw(np.random.default_rng(0), np.asarray(likelihood.mean(eta)), dispersion)
    score = compiled(jax.vmap(jax.grad(likelihood.log_density, (1, 2))))
    of_eta, of_dispersion = map(np.asarray, score(x.astype(np.float32), eta, dispersion))
    excess = of_eta**2 - np.asarray(likelihood.information(eta, dispersion))
    for each in (of_eta, of_dispersion, excess):
        assert abs(each.mean()) <= 4 * each.std() / np.sqrt(count)


@pytest.mark.parametrize(("dtype", "precision"), [("float32", 1e-5), ("bfloat16", 0.02)])
def test_a_two_way_network_has_the_same_gradient_in_its_inputs(dtype, precision):
    rng = np.random.default_rng(0)
    network, z = MLP.first(rng, [5, 30, 20]), rng.standard_normal((5, 7), np.float32)

    def slope(network):
        return jax.jit(jax.grad(lambda z: jnp.sum(network(z, z[:0]) ** 2)))(z)

    exact = slope(network)
    assert np.linalg.norm(slope(network.two_way(dtype)) - exact) < precision * np.linalg.norm(exact)
