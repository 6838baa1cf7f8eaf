import functools
import gzip
import hashlib
import http.server
import importlib
import struct
import threading

import numpy as np
import pandas as pd
import polars as pl
import pytest

import platewise as pw
from platewise.deep import examples, model
from platewise.deep.model import Marginals
from platewise.deep.scaling import Scaling
from platewise.deep.train.recipe import DeepTraining, Task
from platewise.inference.budget import Budget
from platewise.io import arrays

X = np.array([[3, 1, 4], [1, 5, 9], [2, 6, 5], [3, 5, 8]], float)
BERNOULLI, POISSON = (pw.DeepLatent(2, likelihood=name) for name in ("bernoulli", "poisson"))
GAUSSIAN = pw.DeepLatent(2)


def read(data):
    return examples.for_training(data, None, ())[0].values


def idx(x):
    return struct.pack(f">HBB{x.ndim}I", 0, 8, x.ndim, *x.shape) + x.astype("u1").tobytes()


def test_every_format_gives_the_same_numbers(tmp_path):
    frame = pd.DataFrame(X, columns=list("abc"))
    np.save(tmp_path / "x.npy", X)
    np.savez(tmp_path / "x.npz", X)
    (tmp_path / "x-idx2-ubyte").write_bytes(idx(X))
    (tmp_path / "x.idx.gz").write_bytes(gzip.compress(idx(X)))
    frame.set_axis([9, 7, 5, 6]).to_parquet(tmp_path / "indexed.parquet")
    frame.to_csv(tmp_path / "indexed.csv")
    frame.to_csv(tmp_path / "continental.csv", index=False, sep=";", decimal=",")
    pd.DataFrame(X).to_csv(tmp_path / "numbered.csv")
    np.savetxt(tmp_path / "no-header.csv", X, delimiter=",")
    (tmp_path / "title.csv").write_text("Results,,\n" + frame.to_csv(index=False))
    for data in [*tmp_path.iterdir(), frame, pl.from_pandas(frame), X.tolist()]:
        np.testing.assert_array_equal(read(data), X, str(data))


def test_blank_and_masked_cells_are_unobserved(tmp_path):
    (tmp_path / "x.csv").write_text("a,b\n1,\nNA,2\n,\n")
    wanted = np.array([[1, np.nan], [np.nan, 2], [np.nan, np.nan]])
    np.testing.assert_array_equal(read(tmp_path / "x.csv"), wanted)
    np.testing.assert_array_equal(
        read(np.ma.array([[1, 0], [0, 2], [0, 0]], mask=np.isnan(wanted))), wanted
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.csv", b"400,410,420\n1,2,3\n", "could be a header or data"),
        ("x.csv", b"a,b\n1,2\n3,four\n", "'b' has 'four' in row 2.*--drop"),
        ("x.csv", b"a,b\n", "no rows"),
        ("x.csv", b"a,b,c\n1,2,3\n7\n4,5,6\n", "Row #3"),
        ("x.csv", b"1,?,3\n4,5,6\n", "has '.' in row 1"),
        ("x.csv", b"a,,b\n1,2,3\n", "Column 2 of the data has no name"),
        ("x.npy", b"not an array", "not a whole array"),
        ("x.npz", b"PK\x03\x04 cut short", "not a whole array"),
        ("x.idx", idx(X)[:-1], "not a whole array"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(pw.PlatewiseError, match=message):
        read(tmp_path / name)


def test_pickles_are_refused_and_several_arrays_need_a_key(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    np.savez(tmp_path / "two.npz", train=X, test=X[:1])
    with pytest.raises(pw.FileError, match="not a whole array of numbers"):
        read(tmp_path / "objects.npy")
    with pytest.raises(pw.FileError, match=r"'train', 'test'\. Choose one with --key"):
        read(tmp_path / "two.npz")
    assert arrays.read(tmp_path / "two.npz", "test").shape == (1, 3)


@pytest.mark.parametrize(
    ("spec", "x", "options", "message"),
    [
        (BERNOULLI, np.array([[0, 255], [7, 0]], "u1"), {}, "from 0 to 255.*binarise=True"),
        (BERNOULLI, X / 10, {}, r"from 0.1 to 0.9.*--binarise"),
        (POISSON, X / 2, {}, r"needs counts, but cell \[0\] is 1.5 in example 0"),
        (POISSON, pd.DataFrame({"a": [1, -1]}), {}, "column 'a' is -1 in row 2"),
        (GAUSSIAN, X * [1, np.inf, 1], {}, r"cell \[1\] is inf"),
        (GAUSSIAN, X * [1, np.nan, 1], {}, r"cell \[1\], which is missing in every"),
        (GAUSSIAN, X[0], {}, "first axis must count the examples"),
        (GAUSSIAN, X[:0], {}, "empty"),
        (GAUSSIAN, X, {"covariates": X[:2]}, "4 examples, but covariates for 2"),
        (GAUSSIAN, X, {"covariates": X * np.nan}, "Covariates cannot be missing"),
        (GAUSSIAN, {"age": X[0]}, {"drop": ["agee"]}, "Did you mean 'age'"),
        (GAUSSIAN, X, {"method": "iwea"}, "Did you mean 'iwae'"),
        (GAUSSIAN, X, {"method": pw.GlobalIW()}, "has no method"),
        (GAUSSIAN, X, {"epochs": 1, "minutes": 1}, "not both"),
        (GAUSSIAN, X, {"learning_rate": -1}, "above 0"),
        (GAUSSIAN, X, {"held_out": 0.9}, "from 0 to 0.5"),
        (GAUSSIAN, X, {"start": "fit.pw"}, "another fit"),
        ("y ~ (1 | g)", X, {"held_out": 0.1}, "Only a DeepLatent"),
    ],
)
def test_bad_input_is_refused_before_anything_compiles(spec, x, options, message, compilations):
    with pytest.raises(pw.PlatewiseError, match=message):
        pw.fit(spec, x, **options)
    assert not compilations


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x, None),
        (np.exp, None),
        (lambda x: np.where(np.arange(600) == 6, 999, x), "cell [1] is 999 in example 6"),
        (np.sign, "only two values in cell [1]"),
    ],
)
def test_a_column_that_no_gaussian_describes_is_named(change, cause):
    x = np.random.default_rng(0).normal(size=(600, 3))
    x[:, 1] = change(x[:, 1])
    cells = examples.for_training(x, None, ())
    scaling = Scaling.of(GAUSSIAN, *cells)
    found = scaling.problems(cells[0], scaling.apply(*cells))
    assert [cause in problem.cause for problem in found] == [True] * bool(cause)


def test_a_row_is_binarised_alike_alone_and_among_others():
    cells = examples.for_training(np.array([[1, 1], [2, 2]]), None, ())
    scaling = Scaling.of(pw.DeepLatent(1, (), "bernoulli", binarise=True), *cells)
    assert (scaling.apply(*examples.for_training(np.ones((1, 2)), None, ())).x == 0).all()


def test_numbered_columns_are_matched_by_number_after_a_drop():
    cells, none = examples.for_training(pd.DataFrame(X), None, [0])
    forms = (examples.Form(each.shape, each.names) for each in (cells, none))
    assert (examples.matched(pd.DataFrame(X), None, *forms)[0].values == X[:, 1:]).all()


def one_epoch(count, batch_size, padding=None):
    """Return the chains before and after an epoch, the batches, and theta."""
    rng, spec = np.random.default_rng(0), pw.DeepLatent(2, (), "bernoulli")
    cells = examples.for_training(rng.random((count, 5)) < 0.5, None, ())
    scaling = Scaling.of(spec, *cells)
    data, theta = scaling.apply(*cells), model.first_theta(rng, spec, scaling)
    joint = model.model_of(scaling, Marginals.of(scaling, data), theta)
    options = pw.MCMCEM(step_size=0.01), batch_size, Budget(epochs=1)
    task = Task(
        spec=spec, scaling=scaling, joint=joint, theta=theta, data=data, rows=np.arange(count)
    )
    estimator = DeepTraining.of(rng, task, *options).estimator
    trainer = estimator.trainer
    before, filled = trainer.state.local.chains.position.copy(), np.asarray(trainer.batches.filled)
    if padding is not None:
        x = np.where(filled[:, None], trainer.batches.x, np.float32(padding))
        trainer.batches = trainer.batches._replace(x=x)
    while estimator.done < 1:
        estimator.advance()
    moved = (np.asarray(trainer.state.local.chains.position) != before).all(axis=1)
    return moved, filled, estimator.theta.network.layers[0].weights


@pytest.mark.parametrize("count", [1, 39, 40, 41])
def test_every_chain_moves_and_padding_counts_for_nothing(count):
    moved, filled, weights = one_epoch(count, 40)
    assert filled.sum() == count
    assert filled.sum(axis=1).max() <= 40
    assert (moved == filled).all()
    assert (one_epoch(count, 40, padding=1)[2] == weights).all()


@pytest.mark.slow
def test_one_example_fits_but_is_not_ok():
    fit = pw.fit(pw.DeepLatent(2, (4,)), X[:1], epochs=2)
    assert fit.verdict == "caution"
    assert (fit.sample(2) == X[0]).all()


def test_mnist_is_downloaded_once_and_only_kept_if_its_checksum_is_right(tmp_path, monkeypatch):
    module, content = importlib.import_module("platewise.io.datasets.mnist"), gzip.compress(idx(X))
    name = module.FILES["train"][0]
    (tmp_path / name).write_bytes(content)
    monkeypatch.setenv("no_proxy", "*")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        fetch = functools.partial(
            pw.mnist, tmp_path / "kept", mirror=f"http://127.0.0.1:{server.server_port}"
        )
        with pytest.raises(pw.FileError, match="checksum does not match"):
            fetch()
        assert not (tmp_path / "kept").exists()
        monkeypatch.setitem(module.FILES, "train", (name, hashlib.sha256(content).hexdigest()))
        assert (fetch() == X).all()
        (tmp_path / name).unlink()
        assert (fetch() == X).all()
        server.shutdown()


def test_a_column_of_ids_is_named():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), columns=["a", "b"])
    cells, covariates = examples.for_training(table.assign(id=7 + 3 * table.index), None, [])
    scaling = Scaling.of(pw.DeepLatent(1), cells, covariates)
    [problem] = scaling.problems(cells, scaling.apply(cells, covariates))
    assert "'id' only rise" in problem.cause


def test_options_that_a_deep_model_would_ignore_are_refused():
    for options in ({"ml": True}, {"method": pw.LocalIW(4, covariance="diagonal")}):
        with pytest.raises(pw.ModelError, match=r"takes no ml|covariance"):
            pw.fit(pw.DeepLatent(1), np.eye(3), **options)
