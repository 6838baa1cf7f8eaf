"""The parts of the training recipe, each against something independent."""

import jax
import numpy as np
import optax
import pytest

import platewise as pw
from platewise.deep import examples, model
from platewise.deep.model import DeepTheta, Marginals
from platewise.deep.networks import MLP
from platewise.deep.scaling import Scaling
from platewise.deep.train.kl_warm_up import Opening
from platewise.deep.train.recentring import recentred
from platewise.deep.train.recipe import Recipe, Task
from platewise.inference.budget import Budget
from platewise.inference.stochastic.ascent import Carried
from platewise.inference.stochastic.local_steps import ByEncoder
from platewise.inference.stochastic.moments import RunningMeans
from platewise.inference.stochastic.persistent_chains import Chains, Tuning
from platewise.runtime.placement import Placement


def recipe_for(method, hidden=(4,), regularisation=None, examples_used=32, gaps=0, trained=False):
    rng, spec = np.random.default_rng(0), pw.DeepLatent(2, hidden)
    x = rng.normal(size=(examples_used, 3))
    cells = examples.for_training(np.where(rng.random(x.shape) < gaps, np.nan, x), None, ())
    scaling = Scaling.of(spec, *cells)
    data, theta = scaling.apply(*cells), model.first_theta(rng, spec, scaling)
    joint = model.model_of(scaling, Marginals.of(scaling, data), theta)
    task = Task(spec, scaling, joint, theta, data, np.arange(examples_used), trained)
    return Recipe.of(rng, task, method, 20, Budget(epochs=20), regularisation)


def test_an_array_that_is_not_whitened_follows_adam():
    gradients = np.random.default_rng(0).normal(size=(30, 4, 3)).astype(np.float32)
    adam, ours = optax.scale_by_adam(b2=0.99), RunningMeans.first(gradients[0], whiten=False)
    state = adam.init(gradients[0])
    for gradient in gradients:
        (found, ours), (wanted, state) = ours.updated(gradient), adam.update(gradient, state)
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_a_steady_gradient_is_whitened_to_its_polar_factor(seed):
    rng = np.random.default_rng(seed)
    left, _, right = np.linalg.svd(rng.normal(size=(4, 4)))
    gradient = np.float32(left * [2, 1.5, 1, 0.7] @ right * 10.0 ** rng.integers(-3, 4))
    moments = RunningMeans.first(gradient, whiten=True)
    for _ in range(150):
        direction, moments = moments.refreshed().updated(gradient)
    # Damping shortens the weakest direction by 2%.
    np.testing.assert_allclose(direction / (0.2 * 2), left @ right, atol=0.02)


def test_a_gradient_of_zero_whitens_to_zero():
    zero = np.zeros((3, 2), np.float32)
    moments = RunningMeans.first(zero, whiten=True).updated(zero)[1].refreshed()
    assert (moments.updated(zero)[0] == 0).all()


def test_recentring_standardises_wide_chains_and_changes_no_output():
    rng = np.random.default_rng(0)
    z = np.float32([[1.5, 0.3], [0.3, 1.4]] @ rng.normal(size=(40, 2, 1000)) + [[0.5], [-1]])
    filled = np.arange(1000) < np.full((40, 1), 900)
    z[:, :, 900:] = 9
    theta = DeepTheta(MLP.first(rng, [3, 5, 4]), None)
    before = Carried(theta, None, Tuning.first(2, None, np.float32), Chains.at(z))
    after, covariate = recentred(before, filled, 1, Placement()), np.ones((1, 1000), np.float32)
    outputs = [each.theta.network(each.own.position[0], covariate) for each in (before, after)]
    np.testing.assert_allclose(*outputs, atol=1e-4)
    moved = after.own.position.transpose(0, 2, 1)[filled]
    np.testing.assert_allclose(moved.mean(axis=0), 0, atol=0.005)
    np.testing.assert_allclose(np.cov(moved.T), np.eye(2), atol=0.005)

    z[1, :, 0] = 1e20
    np.testing.assert_allclose(
        recentred(before, filled, 1, Placement()).own.position[0], after.own.position[0], atol=0.02
    )


def test_at_full_weight_the_opening_has_the_elbos_gradient():
    ascent = recipe_for(pw.ELBO(), examples_used=35).ascent
    batch, joint = jax.tree.map(lambda x: x[0], ascent.batches), ascent.rule.model
    keys = jax.random.split(jax.random.key(0), 4000)

    def gradients(rule, weight):
        found = jax.jit(jax.vmap(lambda key: rule(key, ascent.state.carried, batch, weight)[0]))
        return np.hstack([np.reshape(x, (len(keys), -1)) for x in jax.tree.leaves(found(keys))])

    def worst_score(weight):
        gaps = gradients(Opening(joint), weight) - elbo
        return np.max(np.abs(gaps.mean(axis=0)) / (gaps.std(axis=0) / np.sqrt(len(keys)) + 1e-6))

    elbo = gradients(ByEncoder(joint, pw.ELBO()), 1.0)
    assert worst_score(1.0) < 4.5 < worst_score(0.5)


def test_weights_decay_as_asked_and_never_in_the_plain_algorithm():
    usual = recipe_for(pw.MCMCEM()).ascent.decay
    assert recipe_for(pw.MCMCEM(), regularisation=3).ascent.decay == pytest.approx(3 * usual)
    whole, gappy = (recipe_for(pw.MCMCEM(), examples_used=5000, gaps=x) for x in (0, 0.5))
    assert usual > gappy.ascent.decay == pytest.approx(4 * whole.ascent.decay, rel=0.1)
    for options in {"hidden": ()}, {"trained": True}, {"method": pw.MCMCEM(step_size=0.1)}:
        plain = recipe_for(**{"method": pw.MCMCEM()} | options)
        assert (plain.ascent.decay, plain.opened, plain.recentres) == (0, 0, False)
        with pytest.raises(pw.ModelError, match="regularisation does not apply"):
            recipe_for(**{"method": pw.MCMCEM()} | options, regularisation=2)


@pytest.mark.parametrize("value", [-1, np.nan, "much", False])
def test_a_regularisation_that_is_no_strength_is_refused(value):
    with pytest.raises(pw.ModelError, match="regularisation must be a number of at least 0"):
        pw.fit(pw.DeepLatent(2), np.eye(3), regularisation=value)
