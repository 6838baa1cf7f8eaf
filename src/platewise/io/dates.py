"""Dates and durations as days, whether they are typed or written. Dates count from 1970-01-01."""

import numpy as np
import pyarrow as pa
lazy import pandas as pd

from platewise.io.numerals import pc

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


def typed(column: pa.Array) -> np.ndarray:
    """Return dates, instants, durations or times of day in days."""
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("s"))
    ticks = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())
    return ticks.to_numpy(zero_copy_only=False) / _PER_DAY[column.type.unit]


def written(text: pa.Array) -> np.ndarray | None:
    """Return cells that match `WRITTEN` in days, if all can be read in one way and in no other."""
    encoded = text.dictionary_encode()
    try:
        days = _days(encoded.dictionary)
    except ValueError, OverflowError:
        return None
    return None if days is None else pa.array(days).take(encoded.indices).to_numpy(False)


def _days(text: pa.Array) -> np.ndarray | None:
    if pc.all(pc.match_substring_regex(text, _DURATION)).as_py():
        return typed(pa.array(pd.to_timedelta(text.to_pandas())))
    parts = pc.extract_regex(text, _DATE)
    if parts.null_count:
        return None
    dates = pc.replace_substring_regex(parts.field("date"), r"(?i)(\d)(st|nd|rd|th)\b", r"\1")
    dates = pc.replace_substring_regex(dates, r"([A-Za-z]{3})[A-Za-z]*", r" \1 ")
    dates = pc.utf8_trim(pc.replace_substring_regex(dates, "[-/., ]+", " "), " ").to_pandas()
    readings = {}
    for order in _ORDERS:
        # Only the right order is worth trying on every cell.
        if pd.to_datetime(dates[:64], format=order, errors="coerce").notna().all():
            readings[order] = pd.to_datetime(dates, format=order, errors="coerce")
    whole = [(order, found) for order, found in readings.items() if found.notna().all()]
    if not whole or not all(found.equals(whole[0][1]) for _, found in whole):
        return None
    order, found = whole[0]
    if "%y" in order and found.dt.year.max() > _LAST_SHORT_YEAR:
        return None
    clocks = "1970-01-01 " + parts.field("clock").to_pandas()
    times = pd.to_datetime(clocks, format="mixed", utc=True)
    return typed(pa.array(found)) + typed(pa.array(times))
