"""What is kept of each response's fit, and the frame of them all."""

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import pandas as pd

from platewise.errors import PlatewiseError, brief
from platewise.inference.verdict import Problem, verdict
from platewise.report.frames import Frame
from platewise.report.summary import Parameter

_UNKNOWN = Parameter(estimate=math.nan, sd=math.nan, lower=math.nan, upper=math.nan)


class Outcome(NamedTuple):
    """One response's estimates, its verdict with any cause, and the number of rows it used."""

    parameters: dict[str, Parameter]
    verdict: str
    cause: str
    rows: int

    @staticmethod
    def of(parameters: dict[str, Parameter], problems: list[Problem], rows: int) -> Outcome:
        cause = " ".join(f"{each.cause} {each.next_step}" for each in problems)
        return Outcome(parameters=parameters, verdict=verdict(problems), cause=cause, rows=rows)

    @staticmethod
    def failed(error: Exception) -> Outcome:
        is_meant = isinstance(error, PlatewiseError)
        cause = str(error) if is_meant else f"The fit failed with {brief(error)}."
        return Outcome(parameters={}, verdict="failed", cause=cause, rows=0)


def frame(labels: list[Hashable], outcomes: Iterable[Outcome], names: list[str]) -> pd.DataFrame:
    """A response that failed has NaN for each of the parameters' `names`."""
    unknown, keys, rows = dict.fromkeys(names, _UNKNOWN), [], []
    for label, (parameters, *rest) in zip(labels, outcomes, strict=True):
        for name, values in (parameters or unknown).items():
            keys.append((label, name))
            rows.append((*values, *rest))
    # With levels in the order of the rows, pandas takes the index to be sorted, and looks up fast.
    codes, levels = zip(*(pd.Series(x).factorize() for x in zip(*keys, strict=True)), strict=True)
    index = pd.MultiIndex(levels, codes, names=["response", "parameter"])
    return Frame(rows, index=index, columns=[*Parameter._fields, *Outcome._fields[1:]])
