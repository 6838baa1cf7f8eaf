"""Match the labels of a new table to those of a fit, whatever the two tables' types."""

import contextlib
import dataclasses
import datetime
import decimal
import re
from typing import Any

import numpy as np

from platewise.io.tables.table import Labels


def compact(labels: Any) -> np.ndarray:
    """Hold labels in an array, which takes a quarter of the memory of a list."""
    return np.asarray(labels, np.dtypes.StringDType)


@dataclasses.dataclass
class Known:
    """A fit's labels, which may be millions, and are indexed only once."""

    labels: list[str]
    numeric: bool
    _indexes: dict[bool | None, dict[object, int]] = dataclasses.field(default_factory=dict)

    def match(self, new: Labels) -> np.ndarray:
        """Return each row's index among the labels, or -1.

        Text matches text as it is written, so "007" is not "7". But a typed number has lost its
        spelling, and matches the one label of the same value.
        """
        exact, by_value = self._index(None), new.numeric or self.numeric
        found = [
            exact[x] if x in exact else self._index(by_value).get(_meaning(x, by_value), -1)
            for x in new.levels
        ]
        return np.array(found, np.intp)[new.codes]

    def _index(self, by_value: bool | None) -> dict[object, int]:
        """Key the labels by their meaning or, given None, as they are."""
        if by_value not in self._indexes:
            found = self._indexes[by_value] = {}
            for index, label in enumerate(self.labels):
                key = label if by_value is None else _meaning(label, by_value)
                found[key] = -1 if key in found else index
        return self._indexes[by_value]


def _meaning(label: str, by_value: bool) -> object:
    if label.lower() in ("true", "false"):
        return label.lower()
    if by_value and re.fullmatch(r"[-+]?\d+\.?\d*([eE][-+]?\d{1,3})?", label):
        return decimal.Decimal(label)
    if re.match(r"\d{4}-\d\d-\d\d", label):
        with contextlib.suppress(ValueError):
            return datetime.datetime.fromisoformat(label)
    # A column of whole numbers gains ".0" from any tool that stores it as floats.
    return label.removesuffix(".0")
