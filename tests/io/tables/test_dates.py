"""Dates and durations are days, however they are typed or spelled."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import platewise as pw
from platewise.io.tables.table import Table
from platewise.mixed.formula import design, parser

DATES = [datetime.date(2024, 2, 2), datetime.date(1999, 9, 23)]
DAYS = [(each - datetime.date(1970, 1, 1)).days for each in DATES]


def days(values):
    table = Table.read({"x": values}, "x")
    table = table.where(~table.missing("x"))
    assert not table.is_factor("x")
    return table.numbers("x").tolist()


@pytest.mark.parametrize(
    "style",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m/%d/%y", "%d-%b-%y"),
        *("%d %B %Y", "%b %d, %Y", "%A, %B %d, %Y", "%d%b%Y", "%Y-%m-%dT%H:%M:%SZ"),
    ],
)
def test_a_spelled_date_is_days_since_1970(style):
    assert days([None, *(each.strftime(style) for each in DATES)]) == DAYS


def test_a_typed_date_is_days_since_1970():
    instants = pd.to_datetime([*DATES, None])
    for values in DATES, instants, instants.as_unit("ns"), pl.Series(DATES):
        assert days(values) == DAYS
    assert days(pa.array(DATES, pa.date64())) == DAYS


def test_a_time_is_a_fraction_of_a_day_in_universal_time():
    texts = ["2024-02-02 18:00", "2024-02-02 6:00:00 PM", "2024-02-02T21:00:00+03:00"]
    assert days([*texts, "2024-02-02"]) == [DAYS[0] + 0.75] * 3 + [DAYS[0]]
    assert days(pd.to_datetime(texts[2:])) == [DAYS[0] + 0.75]
    assert days([datetime.time(6)]) == [0.25]


def test_a_duration_is_days():
    spans = pd.to_timedelta([1.5, -0.25, 3], "D")
    for values in spans, list(map(str, spans)), list(map(str, spans.to_pytimedelta())):
        assert days(values) == [1.5, -0.25, 3]
    assert days(np.array([36], "m8[h]")) == [1.5]
    assert days(["36:00:00", "6:00:00"]) == [1.5, 0.25]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["01/02/2024", "03/04/2024"], "several ways"),
        (["13/02/24", "14/02/24"], "several ways"),
        (["13/02/2024", "02/13/2024"], "several ways"),
        (["02-Feb-55", "03-Mar-81"], "several ways"),
        (["Feb-24", "Mar-24"], "several ways"),
        (["2024-02-30", "2024-02-01"], "or in none"),
        (["2024-02-01", "2024-02-02", "soon"], "'soon' in row 3, which is not a date"),
        (["02-Okt-24", "03-Mai-24"], "'02-Okt-24' in row 1"),
        (["10:30", "11:15"], "'10:30' in row 1"),
    ],
)
def test_a_date_that_has_no_one_meaning_is_refused(values, message):
    with pytest.raises(pw.DataError, match=message):
        days(values)


def test_new_rows_need_dates_durations_or_numbers_where_the_fitted_ones_had_them():
    spellings = {
        "dates": [DATES, ["02-Feb-24", "23-Sep-99"], [None, "2024-02-02"]],
        "durations": [pd.to_timedelta([1, 2], unit="D"), ["3 days", "36:00:00"]],
        "numbers": [[45324, 36426], ["45324.5", "36426"]],
    }
    parsed = parser.parse("y ~ center(x)")
    for fitted, [first, *_] in spellings.items():
        state = design.learn_state(parsed, Table.read({"x": first}, "x"))
        for kind, columns in spellings.items():
            for table in (Table.read({"x": each}, "x") for each in columns):
                design.require_same_kinds(table.assigned("x", 19_000.0), state)
                if kind == fitted:
                    design.require_same_kinds(table, state)
                    continue
                with pytest.raises(pw.DataError, match=f"'x' held {fitted} in the fit"):
                    design.require_same_kinds(table, state)
