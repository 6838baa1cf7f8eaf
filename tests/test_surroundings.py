"""The library leaves its caller's settings and inputs alone, and does not depend on the former."""

import contextlib
import io
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import surroundings
import threadpoolctl

import platewise as pw
from platewise.runtime.settings import one_blas_thread

IMPORT_EVERYTHING = """
import importlib, pkgutil, surroundings
before = surroundings.snapshot()
import platewise
for module in pkgutil.walk_packages(platewise.__path__, "platewise."):
    if module.name != "platewise.__main__":
        importlib.import_module(module.name)
platewise.fit("y ~ (1 | g)", {"y": [1, 2, 4], "g": [0, 0, 1]}, prior_only=True).simulate()
# SciPy and others add filters for their own kinds of warning, when anyone imports them.
added = [each for each in surroundings.warnings.filters if each not in before["warnings"]]
assert all(each[2].__module__ != "builtins" or each[1] or each[3] for each in added), added
assert set(changed := surroundings.changes(before)) <= {"warnings"}, changed
"""


def test_importing_and_drawing_change_nothing():
    command = [sys.executable, "-c", IMPORT_EVERYTHING]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@contextlib.contextmanager
def nothing_changes():
    before = surroundings.snapshot()
    yield
    # A call may be the first to import something, and the tests' shape checker draws numbers.
    assert set(surroundings.changes(before)) <= {"warnings", "python's generator"}
    assert surroundings.snapshot()["warnings"][-len(before["warnings"]) :] == before["warnings"]


def frozen(array):
    array = np.array(array)
    array.flags.writeable = False
    return array


def interrupt(*_):
    raise KeyboardInterrupt


def test_a_whole_analysis_changes_nothing_even_if_it_is_interrupted(sleepstudy, tmp_path):
    table = sleepstudy.assign(Reaction=sleepstudy.Reaction.where(sleepstudy.index != 3))
    columns, original = {name: frozen(table[name]) for name in table}, table.copy()

    def analysis(data, **options):
        fit = pw.fit("Reaction ~ Days + (1 + Days | Subject)", data, ml=True, **options)
        fit.save(tmp_path / "fit.pw")
        return fit, pw.load(tmp_path / "fit.pw").predict(data)

    with nothing_changes():
        fit, expected = analysis(table)
        fit.plot().savefig(io.BytesIO())
    with nothing_changes(), pytest.raises(KeyboardInterrupt):
        analysis(table, progress=interrupt)
    with np.errstate(all="raise"), jax.enable_x64(), nothing_changes():
        pd.testing.assert_frame_equal(analysis(columns)[1], expected)
    pd.testing.assert_frame_equal(table, original)


def test_a_deep_fit_leaves_its_array_alone():
    x = np.random.default_rng(0).standard_normal((8, 3), np.float32)
    x[0, 0] = np.nan
    original = x.copy()
    with nothing_changes(), pytest.raises(KeyboardInterrupt):
        pw.fit(pw.DeepLatent(1, ()), x, method="vae", progress=interrupt)
    np.testing.assert_array_equal(x, original)


def test_overlapping_fits_give_blas_its_threads_back():
    with threadpoolctl.threadpool_limits(2, "blas"):
        before, first, second = surroundings.snapshot(), one_blas_thread(), one_blas_thread()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert surroundings.changes(before)
        second.__exit__(None, None, None)
        assert surroundings.changes(before) == []
