"""What stands in a batch's empty slots, or after a group's last row, changes nothing."""

import functools

import examples
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import platewise as pw
from platewise.deep import model
from platewise.deep.examples import for_training
from platewise.deep.scaling import Data, Scaling
from platewise.deep.train.amortised_bound import AmortisedBound
from platewise.deep.train.kl_warm_up import KLWarmUp
from platewise.inference.stochastic.persistent_chains import CompleteDataObjective
from platewise.inference.stochastic.proposals import amortised
from platewise.inference.stochastic.proposals.gaussian import Context
from platewise.inference.stochastic.trainer import Plan
from platewise.model import batches
from platewise.model.hierarchy import densities
from platewise.runtime.placement import Placement

quickly_compiled = functools.partial(
    jax.jit, compiler_options={"xla_backend_optimization_level": 0}
)


@pytest.mark.parametrize("name", ["chains", "warm-up", "iwae", "ais"])
def test_a_deep_step_ignores_the_empty_slots(name):
    rng, spec = np.random.default_rng(0), pw.DeepLatent(2, ())
    cells = for_training(rng.normal(size=(5, 3)), None, ())
    scaling = Scaling.of(spec, *cells)
    data, theta = scaling.apply(*cells), model.first_theta(rng, spec, scaling)
    joint = model.model_of(scaling, model.Marginals.of(scaling, data), theta)
    encoder = model.first_encoder(rng, spec, scaling, data)
    if name == "chains":
        objective = CompleteDataObjective(joint, pw.MCMCEM(1))
        state = objective.initial_state(theta, rng.standard_normal((1, 2, 8), np.float32))
        state = state._replace(local=jax.tree.map(lambda leaf: leaf[0], state.local))
    else:
        bound = AmortisedBound(joint, pw.LocalAIS(2) if name == "ais" else pw.LocalIW(2))
        objective = KLWarmUp(joint) if name == "warm-up" else bound
        state = bound.initial_state(theta, encoder, 2)

    @quickly_compiled
    def step(batch):
        def value(parameters):
            at = jax.device_put(state)._replace(parameters=parameters)
            return objective(jax.random.key(0), at, batch, Plan(setting=jnp.float32(1)))

        gradient, found = jax.grad(value, has_aux=True)(state.parameters)
        return gradient, found.tuning, found.info

    batch = model.DeepBatch.of(data, np.arange(5), 8)
    altered = (batch._replace(x=batch.x + np.float32(np.arange(8) == slot)) for slot in (4, 5))
    plain, real, padding = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(step(each))])
        for each in (batch, *altered)
    )
    assert not np.array_equal(plain, real)
    np.testing.assert_array_equal(plain, padding)


def test_each_example_fills_one_slot_of_the_deep_batches():
    data = Data(np.arange(7, dtype=np.float32)[:, None], np.empty((7, 0), np.float32))
    dealt = model.deal(data, np.arange(7), 4, Placement())
    assert sorted(dealt.x[:, 0][dealt.filled]) == list(range(7))


def test_an_encoder_ignores_the_rows_that_pad_a_short_group():
    rng, data = np.random.default_rng(0), examples.binary_data([3, 4, 4], 1.0)
    local = densities(examples.BINARY, ml=True).local_density
    encoder = amortised.initial(rng, data, np.zeros(1), 2)
    encoder = jax.device_put(jax.tree.map(lambda x: np.float32(x + 0.1), encoder))
    batch = jax.tree.map(lambda leaf: np.asarray(leaf)[0], batches.deal(rng, data, 3, local))
    present = np.asarray(batch.present)

    @quickly_compiled
    def means(rows):
        return encoder.given(Context(local, None, batch._replace(rows=rows), None, None)).mean

    assert not np.array_equal(means(batch.rows), means(batch.rows + present))
    np.testing.assert_array_equal(means(batch.rows), means(batch.rows + ~present))
