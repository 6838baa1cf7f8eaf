"""Dates and durations as days, whether they are typed or written. Dates count from 1970-01-01."""

import contextlib
import re

import numpy as np
import pyarrow as pa
lazy import pandas as pd

from platewise.io.tables.numerals import all_match, pc

_NAMES = "january february march april may june july august september october november december"
_MONTH = "(?:{}|sept)".format("|".join(f"{x}|{x[:3]}" for x in _NAMES.split()))
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?(?: ?(?:z|utc|[-+]\d\d(?::?\d\d)?))?"
_DATE = (
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<date>\d{{1,4}}[-/.] ?\d\d?[-/.] ?\d{{1,4}}|\d{{1,4}}(?:st|nd|rd|th)?[-/. ]*{_MONTH}"
    rf"[-/., ]*\d*|{_MONTH}[-/. ]+(?:{_DAY}[-/., ]+)?\d+)(?:(?:T|,? )(?P<clock>{_CLOCK}))?$"
)
_DURATION = r"^(-?\d+ days?(,? \+?\d+:\d\d:\d\d(\.\d+)?)?|-?\d+:\d\d:\d\d(\.\d+)?)$"
WRITTEN = f"{_DATE}|{_DURATION}"
_ORDERS = [
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d"),
    *("%Y %b %d", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y", "%b %Y", "%Y %b"),
]
_PER_DAY = {"s": 86_400.0, "ms": 8.64e7, "us": 8.64e10, "ns": 8.64e13}
# Two digits are read as 1969 to 2068, but a year past this is as likely to be a year of birth.
_LAST_SHORT_YEAR = 2039


def kind(column: pa.Array) -> str:
    """Tell from its type or its first text whether a column is dates, durations or numbers."""
    if pa.types.is_temporal(column.type):
        is_date = pa.types.is_date(column.type) or pa.types.is_timestamp(column.type)
        return "dates" if is_date else "durations"
    first = "".join(map(str, column.drop_null()[:1]))
    if re.match(_DATE, first):
        return "dates"
    return "durations" if re.match(_DURATION, first) else "numbers"


def typed(column: pa.Array) -> np.ndarray:
    """Return dates, instants, durations or times of day in days."""
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("s"))
    ticks = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())
    return ticks.to_numpy(zero_copy_only=False) / _PER_DAY[column.type.unit]


def written(text: pa.Array) -> np.ndarray | None:
    """Return text in days, if it can be read in one way and in no other."""
    encoded = text.dictionary_encode()
    with contextlib.suppress(ValueError, OverflowError):
        return pa.array(_days(encoded.dictionary)).take(encoded.indices).to_numpy(False)


def _days(text: pa.Array) -> np.ndarray:
    if all_match(text, _DURATION):
        return typed(pa.array(pd.to_timedelta(text.to_pandas())))
    parts = pc.extract_regex(text, _DATE)
    dates = pc.replace_substring_regex(parts.field("date"), r"(?i)(\d)(st|nd|rd|th)\b", r"\1")
    dates = pc.replace_substring_regex(dates, r"([A-Za-z]{3})[A-Za-z]*", r" \1 ")
    dates = pc.utf8_trim(pc.replace_substring_regex(dates, "[-/., ]+", " "), " ").to_pandas()
    readings = {}
    for order in _ORDERS:
        with contextlib.suppress(ValueError):
            found = pd.to_datetime(dates, format=order)
            readings[found.to_numpy().tobytes()] = order, found
    [(order, found)] = readings.values()
    if parts.null_count or ("%y" in order and found.dt.year.max() > _LAST_SHORT_YEAR):
        raise ValueError("a cell has no date, or no century")
    clocks = "1970-01-01 " + parts.field("clock").to_pandas()
    times = pd.to_datetime(clocks, format="mixed", utc=True)
    return typed(pa.array(found)) + typed(pa.array(times))
