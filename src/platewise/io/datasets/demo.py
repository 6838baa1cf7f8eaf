"""The small real data that come with the package.

The flights are a slice of nycflights13, which is CC0. The digits are the test set of "Optical
Recognition of Handwritten Digits" (Alpaydin and Kaynak, UCI repository), which is CC BY 4.0.
"""

from pathlib import Path

lazy import numpy as np
lazy import pandas as pd

lazy from platewise.io import arrays

PATH = Path(__file__).with_name("flights.csv")
DIGITS = Path(__file__).with_name("digits.npz")


def demo_table() -> pd.DataFrame:
    """Return 2,153 flights from New York on 60 days of 2013, and whether each arrived late."""
    return pd.read_csv(PATH)


def demo_digits() -> np.ndarray:
    """Return 1,797 handwritten digits, as 8 x 8 images with grey levels from 0 to 16."""
    return arrays.read(DIGITS)  # type: ignore[return-value]
