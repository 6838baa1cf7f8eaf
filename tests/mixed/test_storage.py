import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import platewise as pw
from platewise.io.archive import container

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def saved(sleep_fit, tmp_path):
    sleep_fit.save(path := tmp_path / "fit.pw")
    return path


@pytest.mark.parametrize("name", ["sleep_fit", "sleep_ml"])
def test_a_loaded_fit_gives_the_same_answers(name, request, sleepstudy, tmp_path):
    fit, table = request.getfixturevalue(name), sleepstudy.assign(Subject=sleepstudy.Subject + 1)
    fit.save(tmp_path / "fit.pw")
    loaded = pw.load(tmp_path / "fit.pw")
    assert loaded.summary() == fit.summary()
    np.testing.assert_equal(loaded.fitted.coefficients, fit.fitted.coefficients)
    for ask in (lambda f: f.predict(table), pw.MixedFit.group_effects, pw.MixedFit.draws):
        pd.testing.assert_frame_equal(ask(loaded), ask(fit), rtol=1e-12)


@pytest.mark.parametrize("path", sorted(STORED.glob("*.pw")), ids=lambda path: path.stem)
def test_files_of_every_format_version_still_predict(path):
    rows = pd.read_csv(path.with_suffix(".csv"))
    found, expected = pw.load(path).predict(rows), rows[["mean", "lower", "upper"]]
    # Another NumPy may give other draws of the effects, so this allows Monte Carlo error.
    assert (found - expected).abs().div(rows.upper - rows.lower, axis=0).max(axis=None) < 0.06


def test_a_file_does_not_grow_with_the_rows(sleepstudy, sleep_ml, tmp_path):
    longer = pw.fit("Reaction ~ Days + (1 + Days | Subject)", pd.concat([sleepstudy] * 2), ml=True)
    shapes = []
    for fit in (sleep_ml, longer):
        fit.save(tmp_path / "fit.pw")
        shapes.append({name: x.shape for name, x in container.read(tmp_path / "fit.pw")[1].items()})
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-10], "cut short"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"),
        (lambda data: data.replace(b"Reaction ~", b"reaction ~"), "checksum"),
        (lambda data: data.replace(b'"version":"4"', b'"version":"9"'), "Upgrade"),
        (lambda data: data.replace(b'"version":"4"', b'"version":"2"'), "checksum"),
        (lambda data: b"", "not a platewise fit"),
        (lambda data: b"a,b\n1,2\n", "not a platewise fit"),
        (lambda data: safetensors.numpy.save({"a": np.zeros(1)}), "not a platewise fit"),
    ],
)
def test_a_spoilt_file_is_refused_by_name(saved, spoil, message):
    saved.write_bytes(spoil(saved.read_bytes()))
    with pytest.raises(pw.FileError, match=message) as error:
        pw.load(saved)
    assert "fit.pw" in str(error.value)


def test_a_saved_formula_is_checked_like_any_other(saved):
    document, arrays, _ = container.read(saved)
    document["summary"]["formula"] = "Reaction ~ print(Days) + (1 + Days | Subject)"
    container.write(saved, document, arrays)
    with pytest.raises(pw.FormulaError, match="not allowed"):
        pw.load(saved)


def test_a_fit_is_never_saved_over_its_own_table(sleepstudy, tmp_path):
    sleepstudy.to_csv(path := tmp_path / "sleep.csv")
    fit = pw.fit("Reaction ~ Days + (1 + Days | Subject)", path, ml=True)
    with pytest.raises(pw.FileError, match="is an input"):
        fit.save(path)


def test_a_fit_that_could_not_be_loaded_is_not_saved(saved, sleep_ml):
    before, fitted = saved.read_bytes(), sleep_ml.fitted
    with pytest.raises(pw.FileError, match=r"Cannot write .*'draws'"):
        pw.MixedFit(fitted._replace(draws=fitted.draws[:, 1:])).save(saved)
    assert saved.read_bytes() == before


def test_a_failed_save_leaves_the_old_file_and_nothing_else(saved, sleep_ml, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(pw.FileError, match="No space"):
        sleep_ml.save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]
