"""Fit one design to many responses."""

from typing import Any

import pandas as pd

from platewise.mixed.many import responses, results
from platewise.mixed.many.results import Outcome
from platewise.mixed.many.shared import Shared
from platewise.runtime.progress import Progress

_STAGE = "Fitting the responses"


def fit(shared: Shared, given: Any, data: Any, progress: Progress | None) -> pd.DataFrame:
    """Refuse what would spoil every fit, and then fit each response."""
    rehearsal = shared.rehearsed()
    labels, cells, _ = responses.read(given, data, shared.table)
    outcomes = []
    for index, label in enumerate(labels):
        try:
            summary = shared.fit(label, cells(index))
            outcomes.append(Outcome.of(summary.parameters, summary.problems, summary.rows))
        except Exception as error:
            outcomes.append(Outcome.failed(error))
        if progress is not None:
            progress(_STAGE, index + 1, len(labels))
    names = rehearsal.model.reported_names
    if shared.family.response_type.is_ordered:
        names = next((list(x.parameters) for x in outcomes if x.parameters), names)
    return results.frame(labels, outcomes, names)
