"""Files whose columns have types: Arrow's own, and those of Stata, SAS and SPSS."""

import io
from typing import Any

import pyarrow as pa
lazy import pandas as pd
lazy import pyreadstat
lazy from pyarrow import feather, parquet

from platewise.errors import FileError
from platewise.io.parquet import ENDINGS
from platewise.io.table_file import TableFile

_READSTAT = {".dta": "dta", ".sav": "sav", ".zsav": "sav", ".sas7bdat": "sas7bdat", ".xpt": "xport"}
FORMATS = *ENDINGS, ".feather", ".arrow", *_READSTAT


def read(content: bytes, file: TableFile, ending: str) -> pa.Table | pd.DataFrame:
    """Read the format that an ending names."""
    try:
        if ending not in _READSTAT:
            return (parquet if ending in ENDINGS else feather).read_table(pa.BufferReader(content))
        reader = getattr(pyreadstat, f"read_{_READSTAT[ending]}")
        frame, described = reader(io.BytesIO(content), encoding=file.encoding)
    # On a damaged file these readers raise all kinds of error.
    except Exception as error:
        raise FileError(f"Cannot read {str(file)!r} as a {ending} file: {error}") from error
    for name, labels in described.variable_value_labels.items():
        frame[name] = _labelled(frame[name], labels)
    return frame


def _labelled(column: Any, labels: dict[Any, str]) -> Any:
    """Codes that all have labels are a factor. A scale that labels only its ends is a number."""
    codes = sorted(column.dropna().unique())
    if not labels.keys() >= set(codes):
        return column
    return pd.Categorical(column.map(labels), list(dict.fromkeys(labels[x] for x in codes)))
