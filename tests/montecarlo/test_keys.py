"""Steps, batches, chains and purposes each get random numbers of their own."""

import examples
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import platewise as pw
from platewise.deep.model import DeepBatch
from platewise.inference.job import Roles
from platewise.inference.posterior import nuts
from platewise.inference.stochastic import minibatch
from platewise.inference.stochastic.ascent import Ascent, Carried, State, Step, Tally
from platewise.inference.stochastic.learner import Learner
from platewise.model.hierarchy import densities
from platewise.montecarlo.streams import stream
from platewise.runtime.executor import Executor


def test_each_purpose_has_a_stream_of_its_own():
    firsts = [stream(0, purpose).random() for purpose in ("a", "b", "a")]
    assert firsts[0] == firsts[2] != firsts[1] != np.random.default_rng(0).random()


def test_each_step_of_an_ascent_has_a_key_of_its_own():
    def record(key, carried, batch, setting):
        drawn = jnp.roll(carried.shared, 1).at[0].set(jax.random.uniform(key))
        return Step((carried.theta, None), drawn, None, Tally())

    state = State.first(Carried(np.zeros(1, "f4"), shared=np.zeros(12, "f4")), np.float32)
    ascent = Ascent(
        Partial(record), DeepBatch(None, None, np.ones((3, 1), bool)), state, 0, 0.1, 12
    )
    while ascent.done < 1:
        ascent.advance(5)
    assert len(np.unique(ascent.state.carried.shared)) == 12


@pytest.fixture
def twins(double_precision):
    """A bound of two equal groups, each a batch, whose theta is a point."""
    model, data = densities(examples.BINARY, ml=True), pw.Groups(np.zeros(2), np.arange(2))
    return Learner.of(np.random.default_rng(0), model, data, pw.ELBO(), 1)


def test_each_draw_of_a_bound_has_fresh_particles(twins):
    assert len(set(minibatch._draws_of_bound(np.random.default_rng(0), twins, 4, None))) == 4


def test_each_batch_and_draw_of_z_has_fresh_particles(twins):
    with jax.debug_key_reuse(True):
        try:
            z = twins.draw(np.zeros((4, 1, 2)), np.arange(4), with_z=True)[1]
        except jax.errors.KeyReuseError as error:
            raise AssertionError("A key is used twice.") from error
    assert len(np.unique(z)) == 8


def test_each_chain_and_segment_of_nuts_has_a_seed_of_its_own(monkeypatch):
    seeds = []

    def program(_, seed, state, option):
        seeds.append(seed)
        draws = np.random.default_rng(seed).normal(size=(64, 1))
        return state, (draws, draws, np.zeros(64))

    monkeypatch.setattr(nuts, "jit", lambda _: program)
    options = {"latent_size": 1, "max_iterations": 128, "executor": Executor(), "roles": Roles()}
    nuts.sample(np.random.default_rng(0), None, lambda: [None] * nuts.CHAINS, **options)
    assert len(set(seeds)) == len(seeds) == 3 * nuts.CHAINS
