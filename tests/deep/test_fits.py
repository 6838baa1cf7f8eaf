"""Nonlinear decoders: against quadrature, on awkward data, and stopped and started again."""

import dataclasses
import functools
import itertools
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import platewise as pw
from platewise.deep import networks
from platewise.inference.budget import Budget
from platewise.io.archive import checkpoints

DIGITS = pw.demo_digits()[:400]
MODEL = pw.DeepLatent(2, (32,), "bernoulli", binarise=True)
STORED = Path(__file__).with_name("stored")


@pytest.fixture(scope="module")
def fit():
    return pw.fit(MODEL, DIGITS, epochs=60)


def weights(fit):
    return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(fit.fitted.decoder.theta)])


def by_quadrature(fit, x):
    """Return each log p(x), and each cell's posterior mean, by the trapezoid rule on a grid."""
    decoder, line = fit.fitted.decoder, np.linspace(-6, 6, 401)
    z = np.stack(np.meshgrid(line, line)).reshape(2, -1)
    (first, first_bias), (last, last_bias) = decoder.theta.network.layers
    inner = first @ z + first_bias[:, None]
    logits = (
        last @ (inner * special.expit(inner)) + (last_bias + decoder.model.marginals.eta)[:, None]
    )
    x = x.reshape(len(x), -1)
    joint = np.nan_to_num(x) @ logits - ~np.isnan(x) @ np.logaddexp(0, logits)
    joint += stats.norm.logpdf(z).sum(axis=0) + 2 * np.log(line[1] - line[0])
    highest = joint.max(axis=1)
    shares = np.exp(joint - highest[:, None])
    totals = shares.sum(axis=1)
    return highest + np.log(totals), shares @ special.expit(logits).T / totals[:, None]


@pytest.mark.parametrize("force", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_annealing_matches_quadrature_whatever_the_forces_precision(fit, force):
    decoder, x = fit.fitted.decoder, (pw.demo_digits()[1000:1128] > 8).astype(float)
    changed = dataclasses.replace(
        decoder, model=dataclasses.replace(decoder.model, force_type=force)
    )
    errors = type(fit)(fit.fitted._replace(decoder=changed)).log_likelihood(x)
    errors -= by_quadrature(fit, x)[0]
    assert abs(errors.mean()) < 4 * errors.std() / np.sqrt(len(x))
    assert errors.std() < 0.1


def test_half_hidden_images_get_the_means_of_quadrature(fit):
    x = (pw.demo_digits()[1000:1064] > 8).astype(float)
    x[:, 4:] = np.nan
    errors = (fit.impute(x) - by_quadrature(fit, x)[1].reshape(x.shape))[:, 4:]
    # A probability's sd is at most a half, and there are at least 128 effective draws.
    assert np.sqrt(np.mean(errors**2)) < 0.5 / np.sqrt(128)


def test_images_keep_their_shape_and_grey_ones_are_cut_as_in_training(fit):
    assert fit.verdict == "ok"
    assert fit.sample(70).shape == (70, 8, 8)
    assert fit.reconstruct(DIGITS[:20], 1).shape == (20, 8, 8)
    same = [DIGITS[:20] > 8, DIGITS[:20].reshape(20, 64), DIGITS[:20, :, :, None]]
    for x in same:
        assert (fit.embed(x) == fit.embed(DIGITS[:20])).all()
    with pytest.raises(pw.DataError, match="ran from 0 to 16, but these run from 0 to 1"):
        fit.embed(DIGITS / 16)
    with pytest.raises(pw.DataError, match=r"shape \(4, 16\)"):
        fit.embed(DIGITS.reshape(-1, 4, 16))


# These show so few images that their batch is narrower, and compiled anew.
_NARROW = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("reconstruct", "impute")]


@pytest.mark.parametrize("kind", ["spectrum", "training", "sample", "embed", *_NARROW])
def test_every_plot_draws_something(fit, kind):
    x = np.where(np.arange(8) < 4, DIGITS[:20], np.nan)
    axes = fit.plot(kind, x).axes[0]
    assert axes.lines or axes.images or axes.collections


@pytest.mark.parametrize(("count", "slots"), [(2, [16]), (16, [16]), (17, [64]), (65, [64, 64])])
def test_few_examples_get_a_narrower_batch(fit, count, slots):
    data = fit.fitted.prepared(DIGITS[:count], None)[1]
    filled = [batch.filled for _, batch in fit.fitted.decoder.blocks(data)]
    assert list(map(len, filled)) == slots
    assert np.sum(filled) == count


def test_an_answers_progress_can_be_switched_on_or_off(fit, capsys, monkeypatch):
    monkeypatch.setattr("platewise.report.progress._QUIET_SECONDS", -1)
    for progress in False, True:
        fit.embed(DIGITS[:20], progress=progress)
        assert ("Annealing" in capsys.readouterr().err) == progress


def test_a_saved_fit_gives_the_same_answers(fit, tmp_path):
    fit.save(tmp_path / "fit.pw")
    again = pw.load(tmp_path / "fit.pw")
    assert repr(again) == repr(fit)
    assert (again.log_likelihood(DIGITS[:20]) == fit.log_likelihood(DIGITS[:20])).all()


def test_a_fit_of_format_version_1_opens():
    stored = pw.load(STORED / "v1-deep.pw")
    x = (DIGITS[:20] > 8).astype(float)
    np.testing.assert_allclose(stored.log_likelihood(x), by_quadrature(stored, x)[0], atol=0.3)
    assert stored.log_likelihood(DIGITS[:64]).mean() > stored.summary().held_out["independent"] + 2


@pytest.mark.parametrize("share", [0.1, 0.5], ids=["in the KL warm-up", "after it"])
def test_a_killed_run_carries_on_to_the_very_same_fit(share, fit, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_MIN_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "_SHARE_OF_TIME", 1e9)
    options, seen = {"epochs": 60, "checkpoint": tmp_path / "run"}, []

    def kill(_, done, total):
        if done > share * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pw.fit(MODEL, DIGITS, progress=kill, **options)
    with pytest.raises(pw.FileError, match="not a checkpoint of a run with these data"):
        pw.fit(MODEL, DIGITS[::-1], **options)
    with pytest.raises(pw.FileError, match="is a checkpoint"):
        pw.load(tmp_path / "run")
    resumed = pw.fit(
        MODEL, DIGITS, progress=lambda _, done, total: seen.append(done / total), **options
    )
    assert min(seen) > share
    assert (weights(resumed) == weights(fit)).all()
    assert resumed.summary().held_out == fit.summary().held_out


def test_a_budget_in_minutes_ends_the_run_by_the_clock(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr("time.monotonic", lambda: next(ticks) / 10)
    monkeypatch.setattr(pw.api, "Budget", functools.partial(Budget, started=0))
    summary = pw.fit(MODEL, DIGITS, minutes=0.25).summary()
    assert summary.seconds == pytest.approx(15, rel=0.1)
    assert summary.verdict == "ok"


def test_a_decoder_that_memorises_noise_gives_way_to_an_earlier_one():
    noise = np.random.default_rng(0).random(DIGITS.shape) < 0.5
    summary = pw.fit(MODEL, noise, epochs=300, regularisation=0).summary()
    epochs, values = np.transpose(summary.held_out["history"])
    assert summary.held_out["epoch"] == epochs[values.argmax()] < summary.epochs
    assert "overfitted" in repr(summary)


@pytest.mark.slow
def test_overfitting_is_caught_and_the_earlier_decoder_kept():
    model = pw.DeepLatent(8, (64, 64), "bernoulli", binarise=True)
    fit = pw.fit(model, DIGITS[:80], held_out=0.25, regularisation=0)
    summary = fit.summary()
    epochs, values = np.transpose(summary.held_out["history"])
    assert summary.held_out["epoch"] == epochs[values.argmax()] < summary.epochs
    assert "overfitted" in repr(summary)
    assert fit.log_likelihood(DIGITS[100:228]).mean() > values[-1] + 2


def test_a_model_that_has_learned_nothing_is_not_ok():
    noise = np.random.default_rng(0).random(DIGITS.shape) < 0.5
    assert "no better than independent" in repr(pw.fit(MODEL, noise, epochs=60))


def test_a_start_cannot_pass_off_its_training_examples_as_held_out(fit):
    again = pw.fit(MODEL, DIGITS, start=fit, epochs=20, seed=1)
    assert (again.verdict, again.fitted.split) == ("ok", fit.fitted.split)
    assert "may have seen the held-out" in repr(pw.fit(MODEL, DIGITS[::-1], start=fit, epochs=20))


@pytest.mark.slow
def test_a_poisson_model_gets_no_credit_for_overdispersion():
    x = np.random.default_rng(0).negative_binomial(0.5, 0.02, (400, 6))
    assert pw.fit(pw.DeepLatent(2, (8,), "poisson"), x, epochs=30).verdict == "unreliable"


def test_steps_that_diverge_are_rejected_and_counted():
    fit = pw.fit(MODEL, DIGITS, method=pw.MCMCEM(step_size=1e4), epochs=3)
    assert fit.summary().diagnostics["divergent"] == 3 * 360
    assert fit.verdict == "unreliable"
    assert np.isfinite(weights(fit)).all()


@pytest.mark.slow
def test_a_gradient_that_overflows_never_reaches_the_weights(tmp_path):
    fit = pw.fit(
        pw.DeepLatent(2, (8,), "poisson"), DIGITS, method="vae", epochs=9, learning_rate=50
    )
    assert fit.summary().diagnostics["skipped"] > 0
    assert fit.verdict == "unreliable"
    assert np.isfinite(weights(fit)).all()
    fit.save(tmp_path / "fit.pw")
    assert repr(pw.load(tmp_path / "fit.pw")).endswith(repr(fit)[-200:])


@pytest.mark.parametrize("hidden", [(), pytest.param((16,), marks=pytest.mark.slow)], ids=str)
def test_a_mixed_table_with_gaps_and_a_covariate_is_fitted_in_its_own_units(hidden):
    rng = np.random.default_rng(0)
    z, dose, noise = rng.normal(size=800), rng.normal(size=800), rng.normal(0, 0.3, (3, 800))
    a, b, c = z + noise[0], z + noise[1], 2 * dose + noise[2]
    table = pd.DataFrame({"id": "x", "a": 1e9 + a, "b": 1e-6 * b, "c": c, "k": 7.0, "dose": dose})
    table.loc[:99, "b"] = np.nan
    fit = pw.fit(pw.DeepLatent(2, hidden), table, covariates=["dose"], drop=["id"], epochs=100)
    assert (fit.verdict, fit.columns) == ("ok", ["a", "b", "c", "k"])

    pair = stats.multivariate_normal.logpdf(np.c_[a, b], cov=1 + 0.09 * np.eye(2))
    exact = pair + np.log(1e6) + stats.norm.logpdf(noise[2], 0, 0.3) + stats.norm.logpdf(0, 0, 0.07)
    reordered = table[table.columns[::-1]]
    assert np.mean(fit.log_likelihood(reordered[100:356]) - exact[100:356]) == pytest.approx(
        0, abs=0.1
    )
    filled = fit.impute(table[:100])
    assert (filled[:, 0] == table["a"][:100]).all()
    assert np.sqrt(np.mean((1e6 * filled[:, 1] - a[:100] / 1.09) ** 2)) < 0.15
    drawn = fit.sample(100, covariates=np.full(100, 1.0))
    assert drawn[:, 2].mean() == pytest.approx(2, abs=0.15)
    assert (drawn[:, 3] == 7).all()
    assert fit.plot("impute", table).axes[0].images
    assert fit.plot("reconstruct", table).axes[0].images
    with pytest.raises(pw.DataError, match="as constant, but column 'k' is 8"):
        pw.fit(pw.DeepLatent(2, hidden), table.assign(k=8), start=fit)
    with pytest.raises(pw.DataError, match="needs each example's 1 covariates"):
        fit.sample(3)


@pytest.mark.slow
def test_sparse_and_huge_counts_fit_together():
    rng = np.random.default_rng(0)
    rates = np.exp(rng.normal(size=(600, 1)) + np.r_[np.full(8, -3), 1, 1, 10, 10])
    x = rng.poisson(rng.gamma(5, rates / 5))
    x[:20] = 0
    fit = pw.fit(pw.DeepLatent(2, (16,), "negative_binomial"), x, epochs=100)
    assert fit.verdict == "ok"
    assert np.isfinite(fit.log_likelihood(x[:64])).all()
    assert np.corrcoef(np.log1p(fit.sample(500)[:, -2:].T))[0, 1] > 0.7


class Decoder(eqx.Module):
    spread: eqx.nn.Linear
    finish: eqx.nn.ConvTranspose2d

    def __call__(self, z):
        return self.finish(jax.nn.silu(self.spread(z)).reshape(4, 4, 4)).transpose(1, 2, 0)


class Encoder(eqx.Module):
    gather: eqx.nn.Conv2d
    finish: eqx.nn.Linear

    def __call__(self, x):
        mean, log_sd = self.finish(jax.nn.silu(self.gather(x.transpose(2, 0, 1))).ravel()).reshape(
            2, -1
        )
        return mean, log_sd


@pytest.mark.slow
def test_a_convolutional_pair_trains_saves_and_opens(tmp_path):
    keys = jax.random.split(jax.random.key(0), 4)
    decoder = Decoder(
        eqx.nn.Linear(2, 64, key=keys[0]), eqx.nn.ConvTranspose2d(4, 2, 2, 2, key=keys[1])
    )
    encoder = Encoder(eqx.nn.Conv2d(2, 4, 2, 2, key=keys[2]), eqx.nn.Linear(64, 4, key=keys[3]))
    x = np.stack([DIGITS > 4, DIGITS > 12], axis=-1)
    model = pw.DeepLatent(2, likelihood="bernoulli", decoder=decoder, encoder=encoder)
    fit = pw.fit(model, x, method="vae", epochs=30, learning_rate=0.02)
    assert fit.verdict == "ok"
    fit.save(tmp_path / "fit.pw")
    assert (pw.load(tmp_path / "fit.pw", decoder=decoder).sample(3) == fit.sample(3)).all()
    assert fit.sample(3).shape == (3, 8, 8, 2)
    with pytest.raises(pw.ModelError, match="code is not in the file"):
        pw.load(tmp_path / "fit.pw")
    with pytest.raises(pw.ModelError, match=r"must return shape \(2, 8, 8\)"):
        pw.fit(model, x.transpose(0, 3, 1, 2))


@pytest.mark.parametrize(("speed", "chosen"), [(2.0, "bfloat16"), (0.6, "float32")])
def test_bfloat16_is_used_only_where_it_is_faster(speed, chosen, monkeypatch):
    assert networks.bfloat16_speed() > 0
    monkeypatch.setattr(networks, "bfloat16_speed", lambda: speed)
    assert networks.force_type(networks.MLP.first(np.random.default_rng(0), [500, 500])) == chosen
