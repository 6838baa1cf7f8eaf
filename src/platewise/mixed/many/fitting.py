"""Fit one design to many responses: in batches where that is safe, and otherwise one by one."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import pandas as pd

from platewise.mixed.many import responses, results
from platewise.mixed.many.batches import Batcher
from platewise.mixed.many.responses import Column, Responses
from platewise.mixed.many.results import Outcome
from platewise.mixed.many.shared import Shared
from platewise.runtime.processes import spread
from platewise.runtime.progress import Progress
from platewise.runtime.settings import one_blas_thread, usual_arithmetic

_STAGE = "Fitting the responses"
_BATCH = 100
# The sweeps of a larger table use every core already.
_MAX_ROWS_FOR_PROCESSES = 100_000


@one_blas_thread()
def fit(shared: Shared, given: Any, data: Any, progress: Progress | None) -> pd.DataFrame:
    """Refuse what would spoil every fit, and then fit each response."""
    rehearsal, training = shared.rehearsed()
    every, found = responses.read(given, data, shared.table), {}
    for index, outcome in _outcomes(shared, every, Batcher.of(shared, rehearsal, training)):
        found[index] = outcome
        if progress is not None:
            progress(_STAGE, len(found), len(every.labels))
    outcomes, names = [found[index] for index in sorted(found)], rehearsal.model.reported_names
    if shared.family.response_type.is_ordered:
        names = next((list(x.parameters) for x in outcomes if x.parameters), names)
    return results.frame(every.labels, outcomes, names)


def _outcomes(
    shared: Shared, every: Responses, batcher: Batcher | None
) -> Iterator[tuple[int, Outcome]]:
    left = set(range(len(every.labels)))
    if batcher is not None:
        batches = itertools.batched(map(every.column, sorted(left)), _BATCH, strict=False)
        for found in spread(batcher.outcomes, batches, -(-len(left) // _BATCH), threads=True):
            left -= found.keys()
            yield from found.items()
    columns, fitted = map(every.column, sorted(left)), functools.partial(_alone, shared)
    if shared.has_built_in_family and len(shared.table) <= _MAX_ROWS_FOR_PROCESSES:
        yield from spread(fitted, columns, len(left), threads=False)
    else:
        yield from map(fitted, columns)


@usual_arithmetic()
def _alone(shared: Shared, column: Column) -> tuple[int, Outcome]:
    try:
        summary = shared.fit(column)
    except Exception as error:
        return column.number, Outcome.failed(error)
    return column.number, Outcome.of(summary.parameters, summary.problems, summary.rows)
