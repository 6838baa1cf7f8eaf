"""What a column of weights means.

A frequency multiplies its row's log-likelihood. A precision divides its row's variance, which is
an offset of the log of sigma. A binomial share's weights are its trials.
"""

import numpy as np

from platewise.errors import DataError, ModelError, require_choice
from platewise.io.tables.table import Table, quoted

# Survey weights and inverse variances have means in this range only once they are scaled to 1.
_NEAR_ONE = 0.5, 2
_INSTEAD_OF_SAMPLING = (
    "Sampling weights need design-based standard errors, which are not supported. Leave the "
    "weights out, and put the variables that the sample was drawn by among the predictors."
)
AS_FREQUENCIES = (
    "The weights are read as frequencies. Standard errors do not allow for sampling weights."
)


def require_type(weight_type: str, column: str | None) -> None:
    require_choice("weight_type", weight_type, ("frequency", "precision", "sampling"))
    if column is None:
        raise ModelError("weight_type needs weights, the name of their column.")
    if weight_type == "sampling":
        raise ModelError(_INSTEAD_OF_SAMPLING)


def require_near_one(column: str, mean: float, *, may_be_precisions: bool) -> None:
    """Refuse weights of no stated type, if their type decides the standard errors."""
    if not _NEAR_ONE[0] <= mean <= _NEAR_ONE[1]:
        other = ", or 'precision' if they divide its variance, as lmer's do" * may_be_precisions
        raise DataError(
            f"The weights in {column!r} have a mean of {mean:,.4g}, so the standard errors depend "
            "on what they are. Set weight_type (--weight-type) to 'frequency' if they say how "
            f"many times a row was observed{other}. {_INSTEAD_OF_SAMPLING}"
        )


def no_precision(column: str, family: str) -> ModelError:
    offsets = {"lognormal": "-log({}) / 2", "gamma": "log({})"}
    instead = "If the weights count rows, set it to 'frequency'."
    if family in offsets:
        offset = offsets[family].format(quoted(column))
        instead = f"Write dispersion='~ offset({offset})' in place of the weights."
    return ModelError(
        f"The weight_type 'precision' is for the gaussian and student_t families, not {family}. "
        + instead
    )


def positive_rows(column: str, table: Table) -> Table:
    """Leave out the rows of weight 0."""
    values = table.numbers(column)
    if values.min(initial=0) < 0:
        least = f"{values.min():g} in {table.place(values.argmin())}"
        raise DataError(f"Weights cannot be negative, but {column!r} is {least}.")
    return table.where(values > 0)


def log_sigma_offset(column: str, table: Table) -> np.ndarray:
    """Return -log(w) / 2. It is NaN in a new row with no precision, whose mean needs none."""
    offset = np.full(len(table), np.nan)
    if column in table.source.columns and (given := ~table.missing(column)).any():
        precisions = table.where(given).numbers(column)
        offset[given] = -np.log(np.where(precisions > 0, precisions, np.nan)) / 2
    return offset
