"""How the bounds relate to each other, to minibatches and to the true posterior."""

import dataclasses

import examples
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from examples import BINARY, LINEAR, NOISE
from jax.scipy.stats import norm
from scipy import stats

import platewise as pw
from platewise.inference import driver
from platewise.inference.stochastic import bound_fit
from platewise.inference.stochastic.bounds import training
from platewise.inference.stochastic.bounds.bound import Noise
from platewise.inference.stochastic.bounds.draws import at_batch
from platewise.model.hierarchy import densities

RAGGED = examples.linear_data([1, 2, 3, 30] * 5 + [4])


def trainer_of(method, batch_size, data=RAGGED):
    return training.initial_trainer(
        np.random.default_rng(0), densities(LINEAR, ml=False), data, method, batch_size
    )


def draw(trainer, index, theta, z, weight=1):
    """Draw the bound with noise that belongs to each group, wherever it was dealt."""
    parameters, batch = at_batch(trainer.state, trainer.batches, index)
    noise = Noise(theta, z[..., batch.group])
    return jax.value_and_grad(
        lambda q: trainer.objective.draw(parameters._replace(q=q), batch, noise, weight).value
    )(parameters.q)


@pytest.mark.parametrize(
    "method",
    [pw.ELBO(), pw.LocalIW(4), pytest.param(pw.LocalAIS(3), marks=pytest.mark.slow)],
    ids=str,
)
def test_minibatch_objectives_average_to_the_full_one(method, double_precision):
    whole, batched, rng = trainer_of(method, 21), trainer_of(method, 5), np.random.default_rng(1)
    noise = rng.normal(size=(1, 2)), rng.normal(size=(2, whole.objective.num_draws[1], 21))
    count, some = (
        batched.num_batches,
        jax.jit(lambda index: draw(batched, index, *map(jnp.asarray, noise), count)),
    )
    full, epoch = (
        jax.jit(lambda: draw(whole, 0, *map(jnp.asarray, noise)))(),
        [some(index) for index in range(count)],
    )
    assert not np.all(batched.batches.filled)
    assert np.std([value for value, _ in epoch]) > 1
    for expected, *found in zip(*map(jax.tree.leaves, [full, *epoch]), strict=True):
        np.testing.assert_allclose(np.mean(found, axis=0), expected, atol=1e-8)


@pytest.mark.parametrize("method", [pw.ELBO(), pw.LocalIW(1), pw.GlobalIW(1)], ids=str)
def test_one_particle_gives_the_elbo(method, double_precision):
    rng = np.random.default_rng(1)
    standard, points = rng.normal(size=(1, 2)), rng.normal(size=(2, 1, 21))
    theta, z = 0.1 * standard[0], 0.1 * points[:, 0].T
    means = np.sum(RAGGED.rows["x"] * z[RAGGED.group], axis=1)
    expected = stats.norm.logpdf(RAGGED.rows["y"], means, NOISE).sum()
    expected += np.sum(stats.norm.logpdf(theta) - stats.norm.logpdf(theta, 0, 0.1))
    expected += np.sum(stats.norm.logpdf(z, theta) - stats.norm.logpdf(z, 0, 0.1))
    trainer = trainer_of(method, 21)
    found = jax.jit(lambda: draw(trainer, 0, jnp.asarray(standard), jnp.asarray(points))[0])()
    assert found == pytest.approx(expected, abs=1e-9)


def test_a_step_changes_only_the_groups_that_it_visits(double_precision):
    trainer, rng = trainer_of(pw.LocalIW(4), 5), np.random.default_rng(0)

    def visit(batch):
        plan = training._plan(rng, np.array([batch]), np.ones((1, 1, 2)))
        trainer.run(plan._replace(rate=np.float32([0.1]), setting=np.float32([1])))
        return jax.tree.map(np.array, trainer.state.local)

    before, after = visit(0), visit(2)
    assert jax.tree.leaves(after.parameters)
    assert jax.tree.leaves(after.optimiser)
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        assert np.flatnonzero([np.any(a != b) for a, b in zip(old, new, strict=True)]) == [2]


@pytest.mark.slow
def test_the_gap_tends_to_the_divergence_of_q_and_the_correction_removes_it():
    # Nearly collinear predictors correlate theta's posterior, which a diagonal q cannot follow.
    data = examples.linear_data([1, 2, 3] * 4)
    data = pw.Groups(data.rows | {"x": data.rows["x"] @ [[1, 1], [0.15, -0.15]]}, data.group)
    log_evidence, mean, covariance = examples.linear_posterior(data)
    excess, precision = [], np.linalg.inv(covariance)
    for count in (1, 8, 256):
        result = driver.run(LINEAR, data, method=pw.LocalIW(count, covariance="diagonal"))
        ratio, shift = precision @ result.curvature.covariance, result.centre - mean
        divergence = (
            np.trace(ratio) - 2 - np.linalg.slogdet(ratio)[1] + shift @ precision @ shift
        ) / 2
        excess.append(log_evidence - result.value - divergence)
    assert excess[0] > 2 * excess[1] > 0.4
    assert abs(excess[2]) < 4 * result.error + excess[0] / 64
    assert divergence > 0.2
    assert driver.run(LINEAR, data).value == pytest.approx(log_evidence, abs=1e-6)


def test_minibatch_training_finds_a_gaussian_posterior_and_its_evidence():
    data = examples.linear_data([2, 3, 5, 8] * 40)
    result = driver.run(LINEAR, data, method=pw.LocalIW(4, proposal="laplace"), batch_size=32)
    log_evidence, mean, covariance = examples.linear_posterior(data)
    sd = np.sqrt(np.diag(covariance))
    assert (result.measure, result.problems) == ("bound", [])
    assert np.abs((result.centre - mean) / sd).max() < 0.1
    np.testing.assert_allclose(result.curvature.sd, sd, rtol=0.05)
    assert abs(result.value - log_evidence) < 4 * result.error + 0.02


@pytest.mark.parametrize("method", [None, pw.LocalIW(64)], ids=str)
def test_both_drivers_reach_the_same_maximum(method):
    data = examples.binary_data([3, 5] * 200, 1.5)
    by_sweeps = driver.run(BINARY, data, ml=True)
    by_batches = driver.run(BINARY, data, ml=True, method=method, batch_size=50)
    assert by_batches.problems == []
    assert np.abs((by_batches.centre - by_sweeps.centre) / by_sweeps.curvature.sd).max() < 0.15
    np.testing.assert_allclose(by_batches.curvature.sd, by_sweeps.curvature.sd, rtol=0.03)


@pytest.mark.parametrize(
    "method",
    [
        pw.LocalIW(256),
        pw.LocalIW(128, proposal="amortised", steps=1000),
        pw.LocalAIS(8, steps=1000),
        pw.GlobalIW(32, proposal="affine", steps=1000),
        pw.GlobalAIS(8, proposal="affine", steps=1000),
    ],
    ids=lambda each: f"{each.name}-{each.proposal}",
)
@pytest.mark.slow
def test_a_bounds_own_draws_of_z_follow_their_posterior(method, monkeypatch):
    monkeypatch.setattr("platewise.inference.job._MAX_LAPLACE_SIZE", 0)
    data = examples.linear_data([1, 2, 3] * 2)
    result = driver.run(LINEAR, data, method=method)
    assert "too large to check" in result.problems[-1].cause
    z = result.local_draws(0, 2000)
    # Nothing corrects the end of a global annealing run, so it gets twice the tolerance.
    trusted = 500 if isinstance(method, pw.GlobalAIS) else 2000
    examples.assert_standard(examples.linear_residuals(data, result.draws[:2000], z), trusted)


@pytest.mark.slow
def test_the_elbo_draws_a_correlated_z_from_its_true_posterior():
    data = examples.linear_data([8] * 5)
    data = pw.Groups(data.rows | {"x": data.rows["x"] @ [[1, 1], [0.1, -0.1]]}, data.group)
    result = driver.run(LINEAR, data, method=pw.ELBO(steps=400))
    z = result.local_draws(0, 2000)
    examples.assert_standard(examples.linear_residuals(data, result.draws[:2000], z))


def test_an_error_that_is_spread_over_many_parameters_turns_the_verdict():
    rng, size, groups = np.random.default_rng(0), 60, 20
    level, group = np.tile(np.arange(size), groups), np.repeat(np.arange(groups), size)
    y = 2 * rng.normal(size=groups)[group] + rng.normal(size=len(group))
    model = pw.Hierarchy(
        global_start=np.zeros(size),
        local_start=0.0,
        global_prior=lambda theta: norm.logpdf(theta, 0, 10).sum(),
        local_prior=lambda z, theta: norm.logpdf(z, 0, 2),
        row_likelihood=lambda row, z, theta: norm.logpdf(row["y"], theta[row["level"]] + z),
    )
    data = pw.Groups({"y": y, "level": level}, group)
    result = driver.run(model, data, method=pw.ELBO(steps=1000))
    # The mean of the levels has a true sd of about 2 / sqrt(groups).
    assert result.draws.mean(axis=1).std() < 0.2 * 2 / np.sqrt(groups)
    assert [each.severity for each in result.problems if "fitted sd" in each.cause] == [
        "unreliable"
    ]


@pytest.mark.parametrize("kind", [pw.LocalAIS, pytest.param(pw.GlobalAIS, marks=pytest.mark.slow)])
def test_annealing_in_single_precision_recovers_from_steps_that_diverge(kind, monkeypatch):
    monkeypatch.setattr("platewise.inference.stochastic.bounds.training._INITIAL_STEP_SIZE", 6.0)
    data, rng = examples.linear_data([2, 3, 5] * 2), np.random.default_rng(0)
    single = pw.Groups({name: x.astype(np.float32) for name, x in data.rows.items()}, data.group)
    method, job = kind(8, proposal="affine", steps=1500), examples.job(LINEAR, single)
    with jax.enable_x64():
        bound, error = bound_fit.measure(rng, job, bound_fit.trained(rng, job, method)[0])
    assert -0.5 < bound - examples.linear_posterior(data)[0] < 4 * error


@pytest.mark.slow
def test_an_encoder_reads_whole_groups_and_their_covariates():
    rng = np.random.default_rng(0)
    level, group = rng.normal(size=30), np.repeat(np.arange(30), [2, 3, 6] * 10)
    y = (3 * level + rng.normal(size=30))[group] + rng.normal(size=len(group))
    model = dataclasses.replace(
        BINARY,
        local_prior=lambda z, theta, level: norm.logpdf(z, theta[0] + theta[1] * level),
        row_likelihood=None,
        group_likelihood=lambda y, mask, z, theta: jnp.sum(norm.logpdf(y, z) * mask),
    )
    covariance = (
        1 + np.outer(level[group], level[group]) + (group[:, None] == group) + np.eye(len(y))
    )
    method, job = (
        pw.LocalIW(16, proposal="amortised", steps=1500),
        examples.job(model, pw.Groups(y, group, level), 10),
    )
    with jax.enable_x64():
        bound, error = bound_fit.measure(rng, job, bound_fit.trained(rng, job, method)[0])
    assert -1 < bound - stats.multivariate_normal.logpdf(y, cov=covariance) < 4 * error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": pw.GlobalIW(4), "batch_size": 5}, "cannot take minibatches.*products over all"),
        ({"method": "global-ais", "batch_size": 5}, "use local-ais"),
        ({"method": pw.GlobalIW(4), "ml": True}, "needs priors"),
        ({"method": "local-iv"}, "local-iw"),
        ({"method": pw.LocalIW}, "such as LocalIW"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_options_that_cannot_work_are_refused_before_compiling(options, message, compilations):
    with pytest.raises(pw.PlatewiseError, match=message):
        pw.fit(LINEAR, RAGGED, **options)
    assert not compilations


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (pw.ELBO, {"particles": 2}, "one particle"),
        (pw.LocalIW, {"particles": 0}, "particles"),
        (pw.LocalAIS, {"proposal": "amortized"}, "amortised"),
        (pw.GlobalIW, {"covariance": "dense"}, "no covariance called"),
    ],
)
def test_a_method_checks_its_own_options(kind, options, message):
    with pytest.raises(pw.PlatewiseError, match=message):
        kind(**options)
