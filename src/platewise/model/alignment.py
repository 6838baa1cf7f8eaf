"""Arrays are paired by position, where users of pandas may expect them to be paired by label."""

import itertools
from collections.abc import Mapping
from typing import Any

from platewise.errors import DataError


def require_same_order(named: Mapping[str, Any]) -> None:
    """Refuse pandas objects that have the same rows in different orders, and ignore any others."""
    indexes = [(name, each.index) for name, each in named.items() if hasattr(each, "iloc")]
    for (name, index), (other_name, other) in itertools.combinations(indexes, 2):
        if len(index) == len(other) and not index.equals(other) and set(index) == set(other):
            raise DataError(
                f"The indexes of {name!r} and {other_name!r} have the same labels in different "
                "orders. Align them with .loc, or pair them by position with .to_numpy()."
            )
