import os

import pytest

from platewise.runtime import processes


def places(count, threads):
    # A worker cannot import this module, and a local function is sent whole.
    def where(task):
        return task, os.getpid(), os.getenv("JAX_PLATFORMS"), os.getenv("OMP_NUM_THREADS")

    return list(processes.spread(where, range(count), count, threads=threads))


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(processes, "num_cores", lambda: 2)


def test_brief_work_stays_in_this_process():
    found = places(5, False)
    assert [each[:2] for each in found] == [(task, os.getpid()) for task in range(5)]


@pytest.mark.parametrize(("threads", "here"), [(False, 1), (True, 2)])
def test_long_work_moves_to_workers_of_one_core(monkeypatch, threads, here):
    monkeypatch.setattr(processes, "_TRIAL_SECONDS", -1)
    monkeypatch.setattr(processes, "_MIN_SECONDS_LEFT", -1)
    found = places(20, threads)
    assert [each[0] for each in found] == list(range(20))
    assert [each[1] == os.getpid() for each in found] == [True] * here + [False] * (20 - here)
    assert {each[2:] for each in found[here:]} == {("cpu", "1")}
