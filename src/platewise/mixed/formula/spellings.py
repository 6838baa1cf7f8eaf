"""Labels that may be one label, spelt in two ways."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from platewise.errors import DataError
from platewise.io.tables.numerals import pc
from platewise.io.tables.table import quoted

_CODE_PAGES = "utf-8", "latin-1", "cp1252", "cp1250", "cp1251", "cp850", "mac_roman"
_PART = r"(\d{1,2}|[A-Za-z]{3,9})[-/., ]{1,2}"
_DATE = rf"(\d{{4}}[-/. ]{_PART}\d{{1,2}}|{_PART}{_PART}(\d\d){{1,2}})([ T]\d.*)?|[12]\d{{7}}"
_SPREADSHEET_DAY, _SPREADSHEET_EPOCH = r"[2-6]\d{4}", "1899-12-30"


def _folded(labels: Any) -> pa.Array:
    """Set aside case, width, repeated spaces, a final full stop, and the `.0` of a whole number."""
    text = pc.utf8_lower(pc.utf8_normalize(pa.array(labels, pa.large_string()), "NFKC"))
    text = pc.replace_substring_regex(text, r"^(-?\d+)\.0+$|(.)\.$", r"\1\2")
    return pc.replace_substring_regex(text, r"\s+", " ")


def lookalikes(levels: Sequence[str]) -> list[str]:
    """Return the first set of distinct levels that fold to the same text, if there is one."""
    codes = _folded(levels).dictionary_encode().indices.to_numpy()
    repeated = np.flatnonzero(np.bincount(codes) > 1)
    return [levels[j] for j in np.flatnonzero(np.isin(codes, repeated[:1])).tolist()]


def require_distinct(name: str, levels: Sequence[str]) -> None:
    """Refuse a column whose levels would silently split what is likely to be one level."""
    if alike := lookalikes(levels):
        raise DataError(
            f"Column {name!r} has both {alike[0]!r} and {alike[1]!r}. If they are the same, spell "
            f"them one way. If they differ, write C({quoted(name)}) in the formula."
        )


def resembling(label: str, levels: Sequence[str]) -> list[str]:
    """Return the levels that fold to the same text as a label."""
    return list(itertools.compress(levels, pc.equal(_folded(levels), _folded([label])[0]).tolist()))


def respelt(new: list[str], known: list[str]) -> tuple[str, str] | None:
    """Find a new label that is a known one in another case, code page or spelling of a date."""
    for first, second in _readings(new, known):
        if (found := _among(first.dropna(), second)).any():
            at = found.idxmax()
            return new[int(at)], known[int((second == first[at]).idxmax())]
    return None


def _among(some: Any, others: Any) -> Any:
    # With Arrow's strings, pandas would convert the others one at a time.
    return some.astype(object).isin(others.astype(object))


def _readings(new: list[str], known: list[str]) -> Iterator[tuple[Any, Any]]:
    """Yield pairs of series, indexed by label, in which equal values mean the same label."""
    both: Any = pd.Series(new, dtype=str), pd.Series(known, dtype=str)
    yield _folded(new).to_pandas(), _folded(known).to_pandas()
    if any(each.str.fullmatch(_DATE).any() for each in (both[0], both[1][:100])):
        for day_first in (False, True):
            yield _dates(both[0], day_first), _dates(both[1], day_first)
    # Most garbling can be undone from the new labels, which are far fewer than the known ones.
    yield _garbled(*both), both[1]
    if both[0].str.contains("[?\ufffd]").any():
        yield both[0], _garbled(both[1], both[0])


def _garbled(labels: Any, others: Any) -> Any:
    """Return the first of the others, if any, that each label can be garbled to."""
    garbled = labels[~labels.str.isascii()].map(_garblings).explode()
    return garbled[_among(garbled, others)].groupby(level=0).first()


def _dates(labels: Any, day_first: bool) -> Any:
    written = labels[labels.str.fullmatch(_DATE)]
    days = labels[labels.str.fullmatch(_SPREADSHEET_DAY)].astype(int)
    is_iso = written.str.match(r"\d{4}")
    found: list[Any] = [
        pd.to_datetime(each, errors="coerce", format="mixed", dayfirst=flag, utc=True)
        for each, flag in ((written[is_iso], False), (written[~is_iso], day_first))
    ]
    found.append(pd.to_datetime(days, unit="D", origin=_SPREADSHEET_EPOCH, utc=True))
    return pd.concat([each.dt.as_unit("s") for each in found])


def _garblings(label: str) -> list[str]:
    """Return what a label becomes when it is written in one code page and read in another."""
    found = {label.encode("ascii", "replace").decode()}
    for written, read in itertools.permutations(_CODE_PAGES, 2):
        with contextlib.suppress(UnicodeEncodeError):
            found.add(label.encode(written).decode(read, "replace"))
    return sorted(found)
