"""What a default fit needs of its process: few imports, and no core or lock of its own."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np

from platewise.runtime import threads


def run(*arguments):
    command = [sys.executable, Path(__file__).with_name("default_fits.py"), *arguments]
    environment = {name: os.environ[name] for name in os.environ.keys() - {"OMP_NUM_THREADS"}}
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_fit_and_its_questions_import_no_jax_and_a_small_fit_nothing_else_that_is_slow(tmp_path):
    first_needed = run("imports", tmp_path)
    assert first_needed["safetensors"]
    assert "jax" not in first_needed, first_needed["jax"]
    for name in "scipy", "jaxtyping", "matplotlib", "xarray", "rich":
        assert not first_needed.get(name, "").startswith("fit"), (name, first_needed[name])


def test_fits_in_threads_and_in_workers_finish_and_agree_and_a_worker_takes_one_core():
    found = run("workers")
    assert set(found["cores"]) == {1}
    for place, estimates in found["estimates"].items():
        for ours, alone in zip(estimates, found["estimates"]["alone"], strict=True):
            np.testing.assert_allclose(ours, alone, atol=1e-6, err_msg=place)


def test_maps_that_overlap_share_the_cores(monkeypatch):
    def threads_used():
        return set(threads.in_parallel(lambda _: threading.get_ident(), range(3)))

    monkeypatch.setattr(threads, "num_cores", lambda: 3)
    unfinished = threads.in_parallel(abs, range(3))
    next(unfinished)
    assert threads_used() == {threading.get_ident()}
    unfinished.close()
    assert threading.get_ident() not in threads_used()
