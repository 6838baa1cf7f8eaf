"""Whether a column of text is a factor, or numbers and dates that may be dressed or spoilt."""

import re
from collections import Counter
from collections.abc import Iterable

from platewise.io.tables import dates
from platewise.io.tables.numerals import NUMBER

# Currency, percentages, thousands, times, and dates in any language.
_DRESSED = re.compile(
    r"[-+−–(]?\s?[$€£¥]?\s?[-+−–]?\d[\d\s.,'’/:T-]*([%$€£¥)Z]|:\d\d ?[AP]M)?"  # noqa: RUF001
    r"|\d\d?[-/. ]+[^\W\d]{3,9}[-/. ]+\d{2,4}"
)
_BAND = re.compile(r"[<>≤≥]=?\s*\d+|\d+\s*\+|\d+\s*(-|to)\s*\d+|\d+ or (more|less|fewer)")
# A period such as 1981 Q1 is no measurement, nor is a rank such as 4th.
_WITH_UNIT = re.compile(
    r"(?!(?:19|20)\d\d [A-Z]|\d+(?:st|nd|rd|th)\b)[-+]?(\d[\d.,]* ?)([^\d\s.,_-].{0,15})"
    r"|[A-Z]{3} ?-?\d[\d.,]*[.,]\d\d"
)
_GAP = re.compile(r"\W+|n\W?[ad]\W?|nan|null|missing", re.IGNORECASE)
_FEW_NUMBERS, _FEW_LEVELS, _RARE = 12, 15, 0.03


def is_factor(counts: Counter[str], *, is_written: bool) -> bool:
    """Decide from each text's count. Text that `is_written` in a file has no type of its own."""

    def share(texts: Iterable[str]) -> float:
        return sum(counts[text] for text in texts) / counts.total()

    words = [text for text in counts if not re.match(NUMBER, text)]
    is_whole = not any(mark in text for text in counts for mark in ".,")
    if not words:
        return not is_written and is_whole and len(counts) <= _FEW_NUMBERS
    unbanded = {x for x in words if not _BAND.fullmatch(x)}
    dressed = {x for x in unbanded if _DRESSED.fullmatch(x) or re.match(dates.WRITTEN, x)}
    # Grades K, 1, 2 and 3 are few labels that recur. A stray word is rare, or marks a gap.
    recurring = [x for x in words if x not in dressed and counts[x] > 1 and not _GAP.fullmatch(x)]
    recurs = share(recurring) >= _RARE and len(counts) <= counts.total() / 2
    if len(counts) <= _FEW_LEVELS and (recurs or (is_whole and not unbanded)):
        return True
    measures = list(filter(None, map(_WITH_UNIT.fullmatch, words))) if len(counts) > 3 else []
    # Labels such as 1a and 2b have no space or decimals, and numbered names have many endings.
    if (num_units := len({found[2] for found in measures})) > 1:
        measures = [x for x in measures if num_units <= 3 and not (x[1] or "").isdigit()]
    numbers = counts.keys() - words | dressed | {found[0] for found in measures}
    return share(numbers) < 0.5 and len(numbers) <= max(len(counts) - len(numbers), 2)
