"""Numbers as people write them: decimal commas, grouped thousands and typographic signs."""

import itertools
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute

pc: Any = pyarrow.compute  # Its functions are made at import, so they have no types.

NUMBER = r"^[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$"
# Spreadsheets translate their booleans, and write them in capitals.
TRUE = "(?i:true)|WAHR|VRAI|VERDADERO|VERDADEIRO|VERO|WAAR|SANT|SAND|SANN|TOSI|PRAWDA|ИСТИНА"
_FALSE = "(?i:false)|FALSCH|FAUX|FALSO|ONWAAR|FALSKT|FALSK|USANN|EPÄTOSI|FAŁSZ|ЛОЖЬ"
BOOLEAN = f"^({TRUE}|{_FALSE})$"
MISSING = [
    *("", "NA", "."),
    *(
        "".join(letters)
        for word in ("null", "n/a", "nan")
        for letters in sorted(set(itertools.product(*zip(word, word.upper(), strict=True))))
    ),
]
"""What a file writes for a gap. In quotes, all but the first are labels."""

_MINUS = "^[\u2212\u2013]"
_SPACES = " \u00a0\u2009\u202f'\u2019"
_ANY_STYLE = re.compile(rf"[-+\u2212\u2013]?(\d[\d.,{_SPACES}]*|[.,]\d+)([eE][-+]?\d+)?|#N/A")


def is_number(cell: str) -> bool:
    """Tell whether a cell could stand in a column of numbers, in some country's style."""
    return _ANY_STYLE.fullmatch(cell) is not None or cell in MISSING[1:]


def is_value(cell: str) -> bool:
    return is_number(cell) or re.match(BOOLEAN, cell) is not None


def is_word(cell: str) -> bool:
    # No column is named by a mark alone, such as the ? that some use for a gap.
    return any(map(str.isalnum, cell)) and not is_value(cell)


def has_decimal_comma(cell: str) -> bool:
    """Tell whether a cell is a number whose comma cannot separate thousands."""
    return re.fullmatch(r"-?[\d.]+,(\d\d?|\d{4,})|-?0,\d+", cell) is not None


def all_match(text: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(text, pattern)).as_py())


def any_match(text: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())


def plain(column: pa.Array) -> np.ndarray | None:
    """Return a column as numbers, if every cell is written as a program writes them."""
    try:
        # Arrow only reports a failure after trying every cell, which is slow for text.
        column[:64].cast(pa.float64(), safe=False)
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return None


def ungrouped(text: pa.Array, *, continental: bool) -> pa.Array:
    """Give text plain minus signs, and remove the marks that can only separate thousands."""
    text = pc.replace_substring_regex(text, _MINUS, "-")
    text = _without(text, _SPACES, ".,")
    # Elsewhere, 1.250 beside 2.500,5 may be a decimal that a spreadsheet stored as a number.
    for mark, decimal in [(",", "."), (".", ",")][: 1 + continental]:
        if any_match(text, rf"\d[{mark}]\d{{3}}[.,]\d"):
            bare = _without(text, mark, decimal)
            if not pc.any(pc.match_substring(bare, mark)).as_py():
                return bare
    return text


def _without(text: pa.Array, marks: str, decimals: str) -> pa.Array:
    grouped = rf"^[-+]?[1-9]\d{{0,2}}([{marks}]\d{{3}})+([{decimals}]\d+)?$"
    found = pc.match_substring_regex(text, grouped)
    if not pc.any(found).as_py():
        return text
    return pc.if_else(found, pc.replace_substring_regex(text, f"[{marks}]", ""), text)
