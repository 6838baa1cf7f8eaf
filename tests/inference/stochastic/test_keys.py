"""Steps, batches and draws each get random numbers of their own."""

import dataclasses

import examples
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import platewise as pw
from platewise.deep.model import DeepBatch
from platewise.inference.stochastic.bounds import training
from platewise.inference.stochastic.bounds.draws import resampled
from platewise.inference.stochastic.point_estimate import (
    PointEstimator,
    PointOptimiser,
    PointParameters,
)
from platewise.inference.stochastic.trainer import (
    Auxiliary,
    Objective,
    StepInfo,
    Trainer,
    TrainingState,
)
from platewise.model.hierarchy import densities
from platewise.runtime.executor import Executor


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Recorder(Objective):
    def __call__(self, key, state, batch, plan):
        drawn = jnp.roll(state.tuning, 1).at[0].set(jax.random.uniform(key))
        return state.parameters.theta.sum(), Auxiliary(StepInfo(), tuning=drawn)


def test_each_step_of_a_point_estimate_has_a_key_of_its_own():
    trainer = Trainer(
        objective=Recorder(),
        optimiser=PointOptimiser(),
        batches=DeepBatch(None, None, np.ones((3, 1), bool)),
        state=TrainingState(PointParameters(np.zeros(1, "f4")), tuning=np.zeros(12, "f4")),
    )
    estimator = PointEstimator(trainer=trainer, seed=0, learning_rate=0.1, steps=12)
    while estimator.done < 1:
        estimator.advance(5)
    assert len(np.unique(trainer.state.tuning)) == 12


@pytest.fixture
def twins(double_precision):
    """A bound of two equal groups, each a batch, whose theta is a point."""
    model, data = densities(examples.BINARY, ml=True), pw.Groups(np.zeros(2), np.arange(2))
    return training.initial_trainer(np.random.default_rng(0), model, data, pw.ELBO(), 1)


def test_each_draw_of_a_bound_has_fresh_particles(twins):
    assert len(set(training._draws_of_bound(np.random.default_rng(0), twins, 4, Executor()))) == 4


def test_each_batch_and_draw_of_z_has_fresh_particles(twins):
    with jax.debug_key_reuse(True):
        try:
            z = resampled(twins, np.zeros((4, 1, 2)), np.arange(4), with_z=True)[1]
        except jax.errors.KeyReuseError as error:
            raise AssertionError("A key is used twice.") from error
    assert len(np.unique(z)) == 8
