"""The small real table that comes with the package: a slice of nycflights13, which is CC0."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

PATH = Path(__file__).with_name("flights.csv")


def demo_table() -> "pd.DataFrame":
    """Return 2,153 flights from New York on 60 days of 2013, and whether each arrived late."""
    import pandas as pd

    return pd.read_csv(PATH)
