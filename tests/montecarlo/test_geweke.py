"""Every kernel that claims to be exact, with its adaptation frozen.

The steps are long, so that each kernel would be far off without its accept test. JAX checks
meanwhile that no key is used twice.
"""

import functools

import geweke
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from threadpoolctl import threadpool_limits

from platewise.inference.posterior import chains, nuts
from platewise.inference.posterior.proposal import skewed
from platewise.inference.stochastic import persistent_chains
from platewise.inference.stochastic.batch_density import BatchDensity
from platewise.integrate.ep import effects
from platewise.integrate.ep.propagation import Propagation, Tolerance
from platewise.model.latent_gaussian import Expansion, Factor, LatentGaussian, Observed, Theta
from platewise.montecarlo import ais, hmc
from platewise.montecarlo.adaptation import run_chains


@pytest.fixture(autouse=True)
def one_thread():
    with threadpool_limits(1):
        yield


def compiled(move):
    """Make a kernel of `move(key, y, z)`, whose z has its coordinates first."""
    program = jax.jit(move, compiler_options={"xla_backend_optimization_level": 0})

    def kernel(rng, y, z):
        key = jax.random.key(rng.integers(2**31))
        with jax.debug_key_reuse(True):
            try:
                return program(key, y.astype(np.float32), z.T.astype(np.float32)).T
            except jax.errors.KeyReuseError as error:
                raise AssertionError("A key is used twice.") from error

    return kernel


def test_hamiltonian_on_the_host():
    def kernel(rng, y, z):
        def log_density(z):
            return geweke.log_joint(y, z), geweke.gradient(y, z)

        return run_chains(rng, log_density, z, 0.9, [0.0]).positions[-1]

    geweke.assert_exact(kernel)


def test_chains_in_a_skewed_proposals_coordinates():
    proposal = skewed.symmetric(np.array([0.2, 0]), np.array([[1, 0.3], [0.3, 1]]))
    proposal = proposal._replace(skew=np.array([-0.5, 0.3]), funnel=np.array([[0, 0.4], [0, 0]]))

    def kernel(rng, y, z):
        def target(z):
            return geweke.log_joint(y, z), geweke.gradient(y, z)

        last = chains.Segment(z[None], 0.7, 0)
        return chains._advance(rng, target, proposal, last, np.zeros(1)).positions[-1]

    geweke.assert_exact(kernel)


def test_metropolis_with_a_wrong_force():
    def move(key, y, z):
        def exact(z):
            return geweke.log_joint(y, z.T)

        density = hmc.differentiated(exact, lambda z: 0.7 * exact(z - 0.2))
        noise = hmc.noise_from_key(key, z)._replace(jitter=1.0)
        return hmc.transition(noise, density, density.at(z), jnp.float32(0.7), 3)[0].position

    geweke.assert_exact(compiled(move))


def test_tempering_at_the_target():
    def move(key, y, z):
        def log_ratio(z):
            return geweke.log_likelihood(y, z[:, 0].T)[None]

        density, path = hmc.differentiated(log_ratio), ais.AnnealingPath(1, 1, 4)
        log_step, curvature = jnp.zeros((1, len(y))), jnp.full(z.shape, 2.0)
        return ais.ais(key, density, z[:, None], log_step, curvature, path).end[:, 0]

    geweke.assert_exact(compiled(move))


def test_persistent_chains_with_a_dense_mass():
    def move(key, y, z):
        def log_joint(scale, z):
            return scale * geweke.log_joint(y, z[:, 0].T)[None]

        target = BatchDensity(log_joint, 1.0, jnp.ones(len(y), bool), 0.8)
        start = persistent_chains.PersistentChains(z, jnp.linspace(-0.3, 0.3, len(y)))
        tuning = persistent_chains.ChainTuning(jnp.log(0.8), jnp.array([[0.8, 0.2], [-0.3, 1.0]]))
        return persistent_chains.persistent_chain_update(
            key, target, start, tuning, 3, jnp.float32(0)
        )[0].position

    geweke.assert_exact(compiled(move))


def test_nuts_with_thinning(monkeypatch):
    import blackjax

    monkeypatch.setattr(nuts, "_SEGMENT", 1)
    tuned = {"step_size": 0.9, "inverse_mass_matrix": jnp.ones(2), "max_num_doublings": 3}

    def one_chain(seed, y, z):
        target = Partial(lambda y, z: (geweke.log_joint(y, z), (z, z)), y)
        state = blackjax.nuts.init(z, functools.partial(nuts.log_density, target))
        return nuts._advance(target, seed, (state, tuned), 4)[1][0][0]

    program = jax.jit(jax.vmap(one_chain), compiler_options={"xla_backend_optimization_level": 0})
    geweke.assert_exact(
        lambda rng, y, z: program(rng.integers(2**31, size=len(y)), y, z), replicates=10_000
    )


def bernoulli(y, eta):
    chance = 1 / (1 + np.exp(-eta))
    value = y * eta - np.logaddexp(0, eta)
    return Expansion(value, lambda: y - chance, lambda: chance * (chance - 1))


def test_the_metropolis_refinement_of_several_factors_effects():
    """Each coordinate of z is a factor, and each replicate is a level of both."""

    def kernel(rng, y, z):
        level = np.repeat(np.arange(len(y)), len(geweke.X))
        factors = [Factor(level, np.tile(column, len(y))[None]) for column in geweke.X.T]
        rows = Observed(y.ravel(), None, ())
        model = LatentGaussian(
            np.empty((y.size, 0)), np.zeros(1), factors, rows, bernoulli, None, False
        )
        propagation, theta = Propagation(model), Theta(np.empty(0), np.eye(2), np.empty(0))
        at, u = propagation.approximate(theta, None, Tolerance(move=np.inf)), np.empty(z.size)
        for place, column in zip(propagation.pattern.places, z.T, strict=True):
            u[place] = column
        u = at.u + effects.metropolis_refined(rng, propagation, at, (u - at.u)[None])[0]
        return np.column_stack([u[place] for place in propagation.pattern.places])

    geweke.assert_exact(kernel, replicates=10_000, rounds=3)
