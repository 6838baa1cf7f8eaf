"""Match the labels of a new table to those of a fit, whatever the two tables' types."""

import contextlib
import datetime
import decimal
import re

import numpy as np

from platewise.io.table import Labels


def match(new: Labels, known: list[str], *, known_numeric: bool) -> np.ndarray:
    """Return each row's index in `known`, or -1.

    Text matches text as it is written, so "007" is not "7". But a typed number has lost its
    spelling, and matches the one label of the same value.
    """
    exact = {label: index for index, label in enumerate(known)}
    found = [exact.get(label, -1) for label in new.levels]
    if -1 in found:
        by_value = new.numeric or known_numeric
        loose: dict[object, int] = {}
        for index, label in enumerate(known):
            key = _meaning(label, by_value)
            loose[key] = -1 if key in loose else index
        found = [
            index if index >= 0 else loose.get(_meaning(label, by_value), -1)
            for index, label in zip(found, new.levels, strict=True)
        ]
    return np.array(found, np.intp)[new.codes]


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
