"""The parts of the training recipe, each against something independent."""

import jax
import numpy as np
import pytest

import platewise as pw
from platewise.deep import examples, model
from platewise.deep.model import DeepTheta, Marginals
from platewise.deep.networks import MLP
from platewise.deep.scaling import Scaling
from platewise.deep.train.amortised_bound import AmortisedBound
from platewise.deep.train.kl_warm_up import KLWarmUp
from platewise.deep.train.recentring import recentred
from platewise.deep.train.recipe import DeepTraining, Task
from platewise.inference.budget import Budget
from platewise.inference.stochastic.persistent_chains import CompleteDataObjective
from platewise.inference.stochastic.trainer import Plan
from platewise.runtime import compilation
from platewise.runtime.placement import Placement


def recipe_for(method, hidden=(4,), regularisation=None, examples_used=32, gaps=0, trained=False):
    rng, spec = np.random.default_rng(0), pw.DeepLatent(2, hidden)
    x = rng.normal(size=(examples_used, 3))
    cells = examples.for_training(np.where(rng.random(x.shape) < gaps, np.nan, x), None, ())
    scaling = Scaling.of(spec, *cells)
    data, theta = scaling.apply(*cells), model.first_theta(rng, spec, scaling)
    joint = model.model_of(scaling, Marginals.of(scaling, data), theta)
    task = Task(
        spec=spec,
        scaling=scaling,
        joint=joint,
        theta=theta,
        data=data,
        rows=np.arange(examples_used),
        is_trained=trained,
    )
    return DeepTraining.of(rng, task, method, 20, Budget(epochs=20), regularisation)


def test_recentring_standardises_wide_chains_and_changes_no_output():
    rng = np.random.default_rng(0)
    z = np.float32([[1.5, 0.3], [0.3, 1.4]] @ rng.normal(size=(40, 2, 1000)) + [[0.5], [-1]])
    filled = np.arange(1000) < np.full((40, 1), 900)
    z[:, :, 900:] = 9
    theta = DeepTheta(MLP.first(rng, [3, 5, 4]), None)
    before = CompleteDataObjective(None, pw.MCMCEM()).initial_state(theta, z)
    after, covariate = recentred(before, filled, 1, Placement()), np.ones((1, 1000), np.float32)
    outputs = [
        each.parameters.theta.network(each.local.chains.position[0], covariate)
        for each in (before, after)
    ]
    np.testing.assert_allclose(*outputs, atol=1e-4)
    moved = after.local.chains.position.transpose(0, 2, 1)[filled]
    np.testing.assert_allclose(moved.mean(axis=0), 0, atol=0.005)
    np.testing.assert_allclose(np.cov(moved.T), np.eye(2), atol=0.005)

    z[1, :, 0] = 1e20
    np.testing.assert_allclose(
        recentred(before, filled, 1, Placement()).local.chains.position[0],
        after.local.chains.position[0],
        atol=0.02,
    )


def test_at_full_weight_the_warm_up_has_the_elbos_gradient():
    trainer = recipe_for(pw.ELBO(), examples_used=35).estimator.trainer
    batch, joint = jax.tree.map(lambda x: x[0], trainer.batches), trainer.objective.model
    keys = jax.random.split(jax.random.key(0), 4000)

    def value(parameters, objective, key, weight):
        state = trainer.state._replace(parameters=parameters)
        return objective(key, state, batch, Plan(setting=weight))[0]

    program = compilation.jit(jax.vmap(jax.grad(value), (None, None, 0, None)), optimise=False)

    def gradients(objective, weight):
        found = program(trainer.state.parameters, objective, keys, weight)
        return np.hstack([np.reshape(x, (len(keys), -1)) for x in jax.tree.leaves(found)])

    def worst_score(weight):
        gaps = gradients(KLWarmUp(joint), weight) - elbo
        return np.max(np.abs(gaps.mean(axis=0)) / (gaps.std(axis=0) / np.sqrt(len(keys)) + 1e-6))

    elbo = gradients(AmortisedBound(joint, pw.ELBO()), 1.0)
    assert worst_score(1.0) < 4.5 < worst_score(0.5)


def test_weights_decay_as_asked_and_never_in_the_plain_algorithm():
    def decay(training):
        return training.estimator.trainer.optimiser.weight_decay

    usual = decay(recipe_for(pw.MCMCEM()))
    assert decay(recipe_for(pw.MCMCEM(), regularisation=3)) == pytest.approx(3 * usual)
    whole, gappy = (recipe_for(pw.MCMCEM(), examples_used=5000, gaps=x) for x in (0, 0.5))
    assert usual > decay(gappy) == pytest.approx(4 * decay(whole), rel=0.1)
    for options in {"hidden": ()}, {"trained": True}, {"method": pw.MCMCEM(step_size=0.1)}:
        plain = recipe_for(**{"method": pw.MCMCEM()} | options)
        assert (decay(plain), plain.warm_up_end, plain.recentres) == (0, 0, False)
        with pytest.raises(pw.ModelError, match="regularisation does not apply"):
            recipe_for(**{"method": pw.MCMCEM()} | options, regularisation=2)


@pytest.mark.parametrize("value", [-1, np.nan, "much", False])
def test_a_regularisation_that_is_no_strength_is_refused(value):
    with pytest.raises(pw.ModelError, match="regularisation must be a number of at least 0"):
        pw.fit(pw.DeepLatent(2), np.eye(3), regularisation=value)
