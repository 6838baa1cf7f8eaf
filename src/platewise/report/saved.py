"""A summary as it comes out of a file."""

import json
from typing import Any

from platewise.io.archive.schema import conformed, require
from platewise.report.summary import MEASURES, Summary

# Every row of the printed table is padded to the longest name.
MAX_TABLE_CHARACTERS = 2**24
_MODEL_KEYS = "formula", "family", "link", "dispersion", "zero_inflation", "weights", "weight_type"


def summary_of(document: dict[str, Any]) -> Summary:
    """Read the summary of a mixed model, a `Hierarchy` or a NumPyro model."""
    content = document["summary"]
    [measure] = content.keys() & MEASURES
    model = {key: content[key] for key in _MODEL_KEYS if key in content}
    fields = {"intervals": "", **content, "model": model, "measure": measure}
    summary = conformed(fields | {"value": content[measure]}, Summary, "the summary")
    size = len(summary.parameters) * max(map(len, summary.parameters), default=0)
    complaint = f"its parameters' names fill more than {MAX_TABLE_CHARACTERS:,} characters"
    require(size <= MAX_TABLE_CHARACTERS, complaint)
    return tried(summary)


def tried[Printable](summary: Printable) -> Printable:
    """Print a summary to nowhere, so that one that cannot be printed is refused with its file."""
    json.dumps([repr(summary), summary.to_dict()])  # type: ignore[attr-defined]
    return summary
