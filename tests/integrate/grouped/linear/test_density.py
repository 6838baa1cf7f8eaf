"""A formula's density in NumPy, against differences, closed forms and JAX's derivatives."""

from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import platewise as pw
from platewise.inference import policy
from platewise.integrate.grouped import latents
from platewise.integrate.grouped.linear import layout
from platewise.integrate.grouped.marginal import Marginal
from platewise.mixed import fitting
from platewise.model.hierarchy import densities

SIZES = [1, 1, 2, 3, 5, 8, 9, 70]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def table():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(len(SIZES)), SIZES)
    x, w = rng.normal(size=len(g)), rng.integers(1, 4, len(g))
    eta = 0.3 + 0.5 * x + rng.normal(size=len(SIZES))[g]
    real, count = eta + rng.normal(size=len(g)), rng.poisson(np.exp(eta))
    columns = {"real": real, "count": count, "share": 1 / (1 + np.exp(-real))}
    columns |= {"level": np.digitize(real, [-1, 0, 1]), "event": real > 0}
    return pd.DataFrame({"g": g, "x": x, "w": w, **columns}).sample(frac=1, random_state=0)


def built(formula, table, **options):
    """Return the model that a fit would run."""

    class Built(BaseException):
        pass

    def stop(model, *_):
        raise Built(model)

    with mock.patch.object(fitting, "_infer", stop), pytest.raises(Built) as caught:
        pw.fit(formula, table, **options)
    return caught.value.args[0]


def in_numpy(model):
    rows, of_theta = model.latent_gaussian()
    return Marginal.of_formula(rows._replace(allows_single=False), of_theta.derive)


def near(model, count):
    return model.starts[0] + np.random.default_rng(1).normal(0, 0.2, (count, len(model.starts[0])))


def settled(density, position):
    """A search keeps the curvature from before its last step, so repeat it until that is nil."""
    for _ in range(3):
        density.warm_start(sweep := density.sweep(position))
    return sweep


MODELS = [
    ("real ~ x + (x | g)", {"dispersion": "~ x", "weights": "w", "weight_type": "frequency"}),
    ("count ~ x + offset(log(w)) + (x | g)", {"family": "negative_binomial", "ml": True}),
    ("count ~ x + (x || g)", {"family": "poisson", "zero_inflation": "~ x"}),
    ("count ~ x + (1 | g)", {"family": "hurdle_negative_binomial"}),
    ("event ~ x + (x + w | g)", {"family": "bernoulli", "link": "probit"}),
    ("level ~ x + (1 | g)", {"family": "ordinal"}),
    ("share ~ x + (1 | g)", {"family": "beta", "dispersion": "~ w"}),
    ("count ~ x", {"family": "negative_binomial"}),
]


@pytest.mark.parametrize(("formula", "options"), MODELS)
@pytest.mark.parametrize("particles", [5, 40])
def test_the_gradient_is_the_derivative_of_the_estimate(table, formula, options, particles):
    model = built(formula, table, **options)
    density, [position] = in_numpy(model).with_particles(particles, 3), near(model, 1)
    steps = 1e-4 * np.eye(len(position))
    ahead, behind = ([settled(density, position + x).value for x in y] for y in (steps, -steps))
    differences = np.subtract(ahead, behind) / 2e-4
    np.testing.assert_allclose(settled(density, position).gradient, differences, atol=1e-5)


@pytest.mark.parametrize(
    ("formula", "options"), [MODELS[1], *(pytest.param(*x, marks=slow) for x in MODELS[2:-1])]
)
def test_the_estimate_is_the_one_that_jax_differentiates(table, formula, options):
    model = built(formula, table, **options)
    with jax.enable_x64():
        compiled = densities(model.hierarchy(), ml=model.parameters.ml)
    found = []
    for density in in_numpy(model), Marginal.of(compiled, model.data(np.float64)):
        sweep = settled(density.with_particles(24, 3), near(model, 1)[0])
        found.append(np.r_[sweep.value, sweep.gradient, sweep.outer.ravel()])
    # The points are in single precision, and the two libraries round their logarithms differently.
    np.testing.assert_allclose(*found, rtol=1e-4, atol=1e-4)


def test_a_gaussian_response_has_its_closed_form(table):
    model = built("real ~ x + (x | g)", table, ml=True)
    positions = near(model, 3)
    values = in_numpy(model).evaluate(positions, gradient=False)[0] + model.constant
    x, same = np.column_stack([np.ones(len(table)), table.x]), np.equal.outer(*[table.g.values] * 2)
    for value, beta, root, [log_sigma] in zip(
        values, *model.parameters.natural(positions), strict=True
    ):
        covariance = same * (x @ root @ root.T @ x.T) + np.exp(2 * log_sigma) * np.eye(len(x))
        assert value == pytest.approx(
            stats.multivariate_normal(x @ beta, covariance).logpdf(table.real)
        )


@pytest.mark.parametrize("rows_in_a_call", [20, 10_000])
def test_neither_chunks_nor_other_values_of_theta_change_a_result(
    table, rows_in_a_call, monkeypatch
):
    model = built(MODELS[1][0], table, **MODELS[1][1])
    positions, seeds, whole = near(model, 5), [1, 1, 2, 3, 3], in_numpy(model)
    alone = [whole.with_particles(32, s).sweep(x) for s, x in zip(seeds, positions, strict=True)]
    monkeypatch.setattr(layout, "ROWS_IN_A_CALL", rows_in_a_call)
    density = in_numpy(model).with_particles(32)
    assert (len(density.parts) > 1) == (rows_in_a_call < len(table))
    values, slopes = density.evaluate(positions, gradient=True, seeds=seeds)
    # A search stops within 0.01 sd of its mode, and sooner or later with the lanes beside it.
    np.testing.assert_allclose(values, [each.value for each in alone], atol=1e-3)
    np.testing.assert_allclose(slopes, [each.gradient for each in alone], atol=0.01)


def test_a_theta_that_overflows_spoils_only_itself(table):
    model = built("count ~ x + (1 | g)", table, family="poisson")
    positions = near(model, 3)
    positions[1], positions[2] = 1e200, positions[0]
    values, slopes = in_numpy(model).evaluate(positions, gradient=True)
    assert values[1] == -np.inf < values[0] == values[2]
    assert np.isfinite(slopes).all()


def test_a_gaussian_groups_draws_have_their_exact_moments(table):
    model = built("real ~ 1 + (1 | g)", table, ml=True)
    position, count = model.starts[0], 4000
    [[mean]], [[[sd]]], [[log_sigma]] = model.parameters.natural(position[None])
    z = latents.joint_draws(0, in_numpy(model), np.tile(position, (count, 1)), 64)[:, 0]
    groups, ratio = (table.real - mean).groupby(table.g), sd * np.exp(-2 * log_sigma)
    variance = 1 / (1 + groups.size() * sd * ratio)
    standard = (z - (variance * ratio * groups.sum()).values) / np.sqrt(variance.values)
    assert np.abs(standard.mean(axis=0)).max() < 4.5 / np.sqrt(count)
    assert np.abs(standard.var(axis=0) - 1).max() < 4.5 * np.sqrt(2 / count)


def test_a_large_table_is_compiled_to_the_same_answer(table, monkeypatch, compilations):
    def frame():
        return pw.fit("count ~ x + (1 | g)", table, family="poisson", ml=True).summary().to_frame()

    in_numpy = frame()
    assert compilations == []
    monkeypatch.setattr(policy, "_MAX_UNCOMPILED_WORK", 0)
    monkeypatch.setattr(Marginal, "of_formula", None)
    np.testing.assert_allclose(frame(), in_numpy, atol=0.01 * in_numpy["sd"].min())


def test_a_posterior_that_is_compiled_for_sampling_keeps_its_answer(table, monkeypatch):
    def frames():
        fit = pw.fit("count ~ x + (1 | g)", table, family="poisson")
        assert (fit.verdict, fit.summary().inference) == ("ok", "importance")
        return pd.concat([fit.summary().to_frame(), fit.group_effects()])

    in_numpy, switches, in_jax = frames(), [], Marginal.in_jax
    monkeypatch.setattr(policy, "_SAMPLING_SWEEPS", 1e9)
    monkeypatch.setattr(Marginal, "in_jax", lambda self: switches.append(1) or in_jax(self))
    # Each has 2,000 effective draws or more.
    errors = (frames()["estimate"] - in_numpy["estimate"]) / in_numpy["sd"]
    assert switches == [1]
    assert errors.abs().max() < 4.5 * np.sqrt(2 / 2000)
