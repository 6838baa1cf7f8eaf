"""A run that is stopped and carried on, and the checkpoints that it must not carry on from."""

import dataclasses
import os
import shutil

import equinox as eqx
import jax
import numpy as np
import pytest
from saved_fits import CELLS, decoder

import platewise as pw
from platewise.deep import networks
from platewise.deep.train import held_out
from platewise.io.archive import checkpoints, container

ENCODER = eqx.nn.MLP(3, 4, 4, 1, jax.nn.silu, key=jax.random.key(0))
MODULES = pw.DeepLatent(2, decoder=decoder(), encoder=ENCODER)
OPTIONS = {"method": "vae", "epochs": 20, "held_out": 0, "learning_rate": lambda step: 0.01}


@pytest.fixture(scope="module", autouse=True)
def _keep_every_segment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "_MIN_SECONDS", 0)
        patch.setattr(checkpoints, "_SHARE_OF_TIME", 1e9)
        yield


def stop(share, model, **options):
    def progress(_, done, total):
        if done > share * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pw.fit(model, CELLS, progress=progress, **options)


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    stop(0, MODULES, checkpoint=(path := tmp_path_factory.mktemp("run") / "run"), **OPTIONS)
    return path


def with_activation(module):
    return eqx.tree_at(lambda each: each.activation, module, jax.nn.tanh)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": CELLS + np.eye(200, 3) / 1000}, "Repeat"),
        ({"data": 2 * CELLS}, "Repeat"),
        ({"seed": 1}, "Repeat"),
        ({"epochs": 21}, "Repeat"),
        ({"batch_size": 50}, "Repeat"),
        ({"method": "iwae"}, "Repeat"),
        ({"held_out": 0.1}, "Repeat"),
        ({"learning_rate": lambda step: 0.02 if 30 < step < 60 else 0.01}, "The schedule"),
        ({"model": dataclasses.replace(MODULES, noise="shared")}, "Repeat"),
        ({"model": dataclasses.replace(MODULES, decoder=decoder(seed=1))}, "Repeat"),
        (
            {"model": dataclasses.replace(MODULES, decoder=with_activation(decoder()))},
            "The decoder",
        ),
        ({"model": dataclasses.replace(MODULES, encoder=with_activation(ENCODER))}, "The encoder"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused_and_left_alone(begun, changes, message):
    before = begun.read_bytes()
    with pytest.raises(pw.FileError, match=rf"with these data and options\. {message}"):
        pw.fit(**{"model": MODULES, "data": CELLS, "checkpoint": begun} | OPTIONS | changes)
    assert begun.read_bytes() == before


def test_a_checkpoint_with_an_earlier_layout_is_refused(begun, tmp_path):
    contents = container.read(begun)
    container.write(tmp_path / "run", contents.document | {"tallies": []}, contents.arrays)
    with pytest.raises(pw.FileError, match="earlier version of platewise"):
        pw.fit(MODULES, CELLS, checkpoint=tmp_path / "run", **OPTIONS)


@pytest.mark.slow
def test_a_run_whose_checkpoint_cannot_be_written_still_finishes(begun, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = shutil.copy(begun, tmp_path / "run")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.warns(RuntimeWarning, match="No space left") as caught:
        fit = pw.fit(MODULES, CELLS, checkpoint=path, **OPTIONS)
    assert (len(caught), fit.summary().epochs) == (1, 20)
    assert path.read_bytes() == begun.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mcmc-em", "vae", "iwae", "ais", pw.MCMCEM(step_size=0.1)])
@pytest.mark.parametrize("model", [pw.DeepLatent(2, (8,)), MODULES], ids=["mlp", "modules"])
def test_a_run_stopped_three_times_ends_in_the_very_same_fit(method, model, tmp_path):
    options = {"method": method, "epochs": 400}
    whole = pw.fit(model, CELLS, **options)
    for share in (0.05, 0.45, 0.8):
        stop(share, model, checkpoint=tmp_path / "run", **options)
        assert share < container.read(tmp_path / "run").document["place"][1] < 1
    resumed = pw.fit(model, CELLS, checkpoint=tmp_path / "run", **options)
    np.testing.assert_equal(*(jax.tree.leaves(x.fitted.decoder.theta) for x in (resumed, whole)))
    assert resumed.summary().held_out == whole.summary().held_out
    assert resumed.summary().diagnostics == pytest.approx(whole.summary().diagnostics, rel=1e-5)


@pytest.mark.slow
def test_a_run_keeps_the_precision_that_it_began_with(tmp_path, monkeypatch):
    model, options = pw.DeepLatent(2, (8,)), {"epochs": 30, "checkpoint": tmp_path / "run"}
    stop(0, model, **options)
    monkeypatch.setattr(networks, "force_type", lambda _: "bfloat16")
    assert pw.fit(model, CELLS, **options).fitted.decoder.model.force_type == "float32"


@pytest.mark.slow
def test_a_run_whose_checks_are_not_finite_is_still_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(held_out, "_winsorised", lambda values: values * np.nan)
    model, options = pw.DeepLatent(2, (8,)), {"epochs": 30, "checkpoint": tmp_path / "run"}
    for _ in ("written", "read"):
        assert np.isnan(pw.fit(model, CELLS, **options).summary().held_out["history"][-1][1])
