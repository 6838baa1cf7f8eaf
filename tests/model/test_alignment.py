"""Rows that pandas would pair by label are never paired with other rows by position."""

import numpy as np
import pandas as pd
import pytest

import platewise as pw
from platewise.model.alignment import require_same_order

TABLE = pd.DataFrame({"x": [3.0, 1, 2, 5], "y": [1.0, 0, 4, 2], "g": [0, 1, 1, 0]})
SORTED = TABLE.sort_values("x")


@pytest.mark.parametrize(
    "call",
    [
        lambda: pw.fit(pw.DeepLatent(1), TABLE[["y", "g"]], covariates=SORTED[["x"]]),
        lambda: pw.fit(pw.from_numpyro(lambda x, y: None, "g"), {"x": SORTED.x, "y": TABLE.y}),
        lambda: pw.Groups(SORTED[["x", "y"]], TABLE.g),
        lambda: pw.Groups({"x": SORTED.x, "y": TABLE.y}, TABLE.g.to_numpy()),
    ],
)
def test_the_same_rows_in_two_orders_are_refused(call):
    with pytest.raises(pw.DataError, match="same labels in different orders"):
        call()


def test_other_labels_and_plain_arrays_are_paired_by_position():
    renumbered = TABLE.x.set_axis([7, 8, 9, 0])
    require_same_order(
        {"a": TABLE, "b": TABLE.y, "c": renumbered, "d": SORTED[:2], "e": np.ones(4)}
    )
