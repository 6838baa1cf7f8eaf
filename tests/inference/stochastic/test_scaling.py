"""A minibatch counts for all the data by a factor that stands outside every logarithm."""

import examples
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import platewise as pw
from platewise.inference.stochastic.bounds.bound import Noise
from platewise.inference.stochastic.bounds.draws import at_batch
from platewise.inference.stochastic.bounds.training import initial_trainer
from platewise.model.hierarchy import densities


def test_the_bound_and_its_trained_gradient_are_linear_in_the_batchs_weight(double_precision):
    rng, model = np.random.default_rng(0), densities(examples.BINARY, ml=False)
    trainer = initial_trainer(rng, model, examples.binary_data([2] * 3, 1.0), pw.LocalIW(4), 3)
    parameters, batch = at_batch(trainer.state, trainer.batches, 0)
    noise = Noise(*map(jnp.asarray, (rng.normal(size=(1, 2)), rng.normal(size=(1, 4, 3)))))

    def draw(q, weight):
        outcome = trainer.objective.draw(parameters._replace(q=q), batch, noise, weight)
        return outcome.surrogate, outcome.value

    options = {"xla_backend_optimization_level": 0}
    program = jax.jit(jax.grad(draw, has_aux=True), compiler_options=options)
    none, one, five = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(program(parameters.q, weight))])
        for weight in (0.0, 1.0, 5.0)
    )
    assert one[-1] != pytest.approx(none[-1])
    np.testing.assert_allclose(five - none, 5 * (one - none), atol=1e-9)
