"""The executor runs any function over chunks, and keeps the journal and the progress."""

import threading
import time
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pytest

from platewise.runtime import executor
from platewise.runtime.executor import Executor
from platewise.runtime.journal import Journal


class Chunk(NamedTuple):
    number: int
    fetch: Any = None
    rows: Any = None

    def loaded(self, rows):
        return self._replace(rows=rows)


def test_each_chunk_sees_every_point_and_each_shard_is_fetched_once():
    first, second, reports = mock.Mock(return_value="a"), mock.Mock(return_value="b"), []
    chunks = [Chunk(0, first), Chunk(1, first), Chunk(2, second)]
    running = Executor(progress=lambda *report: reports.append(report)).during("Summing")

    def describe(chunk, points):
        return [(chunk.number, chunk.rows, point) for point in range(points.start, points.stop)]

    found = [sum(blocks, []) for blocks in running.over_chunks(describe, chunks, 7, 3)]  # noqa: RUF017
    assert found == [[(i, rows, point) for point in range(7)] for i, rows in enumerate("aab")]
    assert first.call_count == second.call_count == 1
    assert reports[-1] == ("Summing", len(reports), len(reports))


def test_a_small_batch_is_cut_so_that_every_core_has_work(monkeypatch):
    monkeypatch.setattr(executor, "num_cores", lambda: 2)
    [blocks] = Executor().over_chunks(lambda _, points: points, [Chunk(0)], 16, 64)
    assert blocks == (slice(0, 8), slice(8, 16))


def test_a_callback_that_raises_leaves_no_thread_at_work():
    running, before = Executor(progress=mock.Mock(side_effect=KeyError)), threading.active_count()
    with pytest.raises(KeyError) as caught:
        running.over_chunks(lambda *_: time.sleep(0.001), [Chunk(0)], 1000, 1)
    # The traceback is still held, as it would be by a notebook.
    assert caught.tb is not None
    assert threading.active_count() == before


def test_a_sum_that_the_journal_has_is_not_worked_out_again():
    entries, terms = [], mock.Mock(return_value=[np.array([1.0, 2.0]), np.array([3.0, 5.0])])
    for _ in range(2):
        running = Executor(journal=Journal(entries, lambda _: None, ValueError()))
        assert [running.reduce((question,), terms).tolist() for question in (0, 1)] == [[4, 7]] * 2
    # The first entry is always checked.
    assert terms.call_count == 3
