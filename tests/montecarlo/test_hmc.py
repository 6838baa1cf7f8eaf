import subprocess
import sys

import numpy as np
from scipy import special, stats

from platewise.inference.posterior import chains
from platewise.inference.posterior.proposal import skewed
from platewise.montecarlo import hmc

SHAPE = 1.5


def log_gamma(x):
    """The log of a gamma variable: skewed, with an exponential tail on the left."""
    return (SHAPE * x - np.exp(x) - special.gammaln(SHAPE)).sum(axis=1), SHAPE - np.exp(x)


def test_chains_that_start_at_the_target_stay_there():
    rng = np.random.default_rng(0)

    def evaluate(x):
        values, gradients = log_gamma(x.T)
        return hmc.HMCState(x, values, gradients.T)

    target = hmc.HMCTarget(evaluate, lambda x: evaluate(x).gradient)
    state = evaluate(np.log(rng.gamma(SHAPE, size=(1, 20_000))))
    for _ in range(5):
        # Steps this long would be badly biased without the accept test.
        noise = hmc.noise_from_generator(rng, state.position)
        state, info = hmc.transition(noise, target, state, 1.0, 3)
    assert 0.3 < info.acceptance.mean() < 0.9
    assert stats.kstest(state.position[0], stats.loggamma(SHAPE).cdf).pvalue > 1e-4


def test_tuned_chains_find_the_mean_from_a_poor_start():
    rng, proposal = np.random.default_rng(0), skewed.symmetric(np.ones(3), 0.1 * np.eye(3))
    start = rng.normal(size=(16, 3))
    run, _ = chains.sample(
        rng,
        log_gamma,
        proposal,
        start,
        is_enough=lambda run: run.effective_size >= 3000,
        max_iterations=2000,
    )
    error = np.sqrt(special.polygamma(1, SHAPE) / run.effective_size)
    assert run.effective_size >= 3000
    assert np.abs(run.draws.mean(axis=0) - special.digamma(SHAPE)).max() < 4 * error


def test_chains_on_the_host_import_no_jax():
    program = """
import sys
import numpy as np
from platewise.montecarlo.adaptation import run_chains
run_chains(np.random.default_rng(0), lambda x: (-(x**2).sum(1), -2 * x), np.eye(3), 0.5, [1, 0])
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
