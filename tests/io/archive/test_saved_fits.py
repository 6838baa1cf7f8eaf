"""Every kind of saved fit: its answers, the check of the user's code, and the loader's limits."""

import dataclasses
import json
import subprocess
import sys

import file_fuzzing
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import saved_fits
from file_fuzzing import FILES, contents, sealed
from jax.scipy.stats import norm
from saved_fits import HIERARCHY, LOGISTIC, STORED, decoder, numpyro_model

import platewise as pw
from platewise.cli import main
from platewise.io.archive import container, probes


def test_a_fresh_process_gives_the_answers_that_each_kind_gave_before_it_was_saved():
    found = json.loads(subprocess.check_output([sys.executable, saved_fits.__file__, "answer"]))
    expected = json.loads(saved_fits.ANSWERS.read_text())
    assert found.keys() == expected.keys()
    assert {f"v{container.VERSION}-{x}" for x in ("mixed", "deep", "hierarchy", "numpyro")} < set(
        found
    )
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_the_summary_command_needs_no_code(path, capsys):
    main.summary(path, as_json=True)
    assert json.loads(capsys.readouterr().out).items() >= contents(path).document["summary"].items()


def family(**changes):
    return {"family": dataclasses.replace(LOGISTIC, **changes)}


def hierarchy(**changes):
    return {"model": dataclasses.replace(HIERARCHY, **changes)}


@pytest.mark.parametrize(
    ("kind", "code", "message"),
    [
        ("family", {}, "family="),
        (
            "family",
            family(log_likelihood=lambda y, eta, _: norm.logpdf(y, eta)),
            "'log_likelihood'",
        ),
        ("family", family(mean=lambda eta, _: eta + 0.01), "'mean'"),
        ("family", family(draw=lambda rng, eta, x: rng.normal(eta, np.exp(x))), "'draw'"),
        ("module", {"decoder": decoder(jax.nn.gelu)}, "The decoder is not the one"),
        ("module", {"decoder": decoder(width=5)}, "layers do not match"),
        ("deep", {"model": HIERARCHY}, "takes no model="),
        ("hierarchy", {"model": numpyro_model()}, "pass the Hierarchy"),
        ("hierarchy", hierarchy(global_prior=lambda x: -1.01 * x["spread"]), "'global_prior'"),
        ("hierarchy", hierarchy(local_prior=lambda z, _: norm.logpdf(z, 1)), "'local_prior'"),
        ("hierarchy", hierarchy(row_likelihood=lambda x, z, _: norm.logpdf(x["y"], z)), "'likelih"),
        ("hierarchy", hierarchy(row_likelihood=lambda x, z, _: x["w"]), "fails with KeyError"),
        ("hierarchy", hierarchy(global_support=None), "'global_support'"),
        ("hierarchy", hierarchy(local_start=np.zeros(2)), r"z is \{'z': \(2,\)\}"),
        ("numpyro", {}, r"from_numpyro\(function, 'groups', index='group'"),
        ("numpyro", {"model": numpyro_model(spread=1.01)}, "values of 'z'"),
        ("numpyro", {"model": numpyro_model(noise=dist.Laplace)}, "values of 'y'"),
    ],
)
def test_other_code_than_was_fitted_is_refused(kind, code, message):
    with pytest.raises(pw.ModelError, match=f"v3-{kind}.pw.*{message}"):
        pw.load(STORED / f"v3-{kind}.pw", **code)


def test_the_same_model_written_another_way_is_accepted():
    def by_inversion(rng, eta, log_scale):
        uniform = rng.random((2, *eta.shape))[1]
        return eta + np.exp(log_scale) * np.log(uniform / (1 - uniform))

    def in_single_precision(row, z, _):
        return -0.5 * (row["y"] - row["x"] - z).astype(np.float32) ** 2 - 0.9189385

    pw.load(STORED / "v3-family.pw", **family(draw=by_inversion))
    pw.load(
        STORED / "v3-hierarchy.pw", **hierarchy(row_likelihood=in_single_precision, local_start=3)
    )


def test_an_old_file_gains_the_check_when_it_is_saved_again(tmp_path):
    saved_fits.opened(STORED / "v1-module.pw").save(tmp_path / "fit.pw")
    with pytest.raises(pw.ModelError, match="not the one"):
        pw.load(tmp_path / "fit.pw", decoder=decoder(jax.nn.tanh))


def test_made_up_rows_keep_to_their_support_and_copy_none():
    rng = np.random.default_rng(0)
    shares, rare = rng.dirichlet([0.2] * 3, 50), np.arange(50) == 0
    made = probes.synthetic_rows(shares, 0)
    assert made[0].sum() == pytest.approx(1)
    assert made.min() > 0
    assert not np.isin(made, shares).any()
    assert probes.synthetic_rows(rare, 0)[:2].tolist() == [False, True]
    assert np.isfinite(probes.synthetic_rows(np.where(rare, np.nan, shares[:, 0]), 0)).all()


def test_code_that_cannot_be_probed_is_saved_with_a_warning(tmp_path):
    fit = pw.load(STORED / "v2-family.pw", **family(draw=None))
    with pytest.warns(RuntimeWarning, match="cannot be checked"):
        fit.save(tmp_path / "fit.pw")
    assert pw.load(tmp_path / "fit.pw", family=LOGISTIC).summary() == fit.summary()


def test_an_old_files_version_cannot_be_changed_to_another_old_one(tmp_path):
    for name, old, new in ("v2-family", "2", "1"), ("v1-module", "1", "2"):
        data = (STORED / f"{name}.pw").read_bytes()
        marks = (f'"version":"{each}"'.encode() for each in (old, new))
        (path := tmp_path / f"{name}.pw").write_bytes(data.replace(*marks))
        with pytest.raises(pw.FileError, match=name):
            saved_fits.opened(path)


def changed(kind, arrays=None, **parts):
    """Return a stored file's document and arrays, with some entries of its parts replaced."""
    document, stored, _ = contents(STORED / f"v3-{kind}.pw")
    parts = {x: document[x] | new if isinstance(new, dict) else new for x, new in parts.items()}
    return document | parts, stored | (arrays or {})


def test_files_past_a_limit_are_refused_quickly_in_little_memory(tmp_path):
    estimate = dict.fromkeys(["estimate", "sd", "lower", "upper"], 1.0)
    names = dict.fromkeys([*map(str, range(10**4)), "x" * 10**6], estimate)
    cases = {
        "its header of": changed("mixed", summary={"notes": ["x" * 10**6] * 17}),
        "a text in it": changed("mixed", summary={"notes": ["x" * 2**21]}),
        "nested past": (b"[" * 10**6, {}),
        "not a whole fit": (b'"' + b'\\"' * 10**5, {}),
        "names fill": changed("mixed", summary={"parameters": names}),
        "number of draws": changed("mixed", num_draws=10**12),
        "an axis over": changed("mixed", {"linear.0.aliases": np.empty((10**12, 0))}),
        "real numbers": changed("mixed", {"draws": np.ones(1, np.complex64)}),
        "'theta.0'": changed("deep", model={"hidden": [65536] * 100}),
        "'units'": changed("deep", forms=[{"shape": [10**9] * 2, "names": None}] * 2),
        "particles": changed("hierarchy", particles=10**12),
    }
    for number, case in enumerate(cases.values()):
        (tmp_path / f"{number}.pw").write_bytes(sealed(*case))
    script = f"""
import re, resource, time, platewise as pw
import platewise.deep.result, platewise.mixed.result, platewise.interop.hierarchy
model = pw.Hierarchy(global_start=0, local_start=0, local_prior=max, row_likelihood=max)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
for number in range({len(cases)}):
    started = time.process_time()
    try:
        pw.load(f"{{number}}.pw", model=model if number == {len(cases) - 1} else None)
    except pw.FileError as error:
        print(time.process_time() - started, error)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    for message, line in zip(cases, printed.splitlines(), strict=True):
        assert message in line
        assert float(line.split()[0]) < 1


@pytest.mark.parametrize(
    "value",
    [["x" * 10**6] * 17, "x" * 2**21, json.loads("[" * 101 + "]" * 101), np.nan, {1, 2}],
    ids=["header", "text", "nesting", "nan", "set"],
)
def test_a_file_past_a_limit_is_not_written(value, tmp_path):
    with pytest.raises(pw.FileError, match="Cannot write"):
        container.write(tmp_path / "fit.pw", {"kind": "mixed", "value": value}, {})
    assert not list(tmp_path.iterdir())


def test_a_deep_summary_with_numbers_that_json_lacks_still_prints(tmp_path):
    held_out = contents(STORED / "v3-deep.pw").document["summary"]["held_out"]
    container.write(
        tmp_path / "fit.pw",
        *changed("deep", summary={"held_out": held_out | {"log_likelihood": None}}),
    )
    assert "log-likelihood nan" in repr(pw.load(tmp_path / "fit.pw"))


@pytest.mark.parametrize("spoil", [file_fuzzing.by_bytes, file_fuzzing.by_structure])
def test_nothing_but_the_librarys_errors_come_out_of_a_spoilt_file(spoil, tmp_path):
    for outcomes, faults, _ in file_fuzzing.run(spoil, 120, tmp_path):
        assert not faults
        assert outcomes["FileError"] > 20
