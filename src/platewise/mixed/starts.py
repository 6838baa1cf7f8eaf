"""Rough fits without groups, as places to start from."""

import numpy as np

from platewise.mixed.families import Family, Response
from platewise.mixed.families.links import LINKS

_ROWS = 20_000


def least_squares(orthonormal: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return coefficients and residuals. A second pass mends a response far from zero."""
    first = y @ orthonormal / len(y)
    coefficients = first + (y - orthonormal @ first) @ orthonormal / len(y)
    return coefficients, y - orthonormal @ coefficients


def pooled(
    x: np.ndarray, offset: np.ndarray, response: Response, family: Family, start: np.ndarray
) -> np.ndarray:
    """Match the means of some of the rows."""
    if family.support == "ordered":
        return start
    if family.support in ("positive", "real"):
        return least_squares(x, LINKS[family.link].forward(response.values) - offset)[0]
    trials = np.ones(1) if response.trials is None else response.trials
    rows, inverse = slice(None, None, -(-len(x) // _ROWS)), LINKS[family.link].inverse
    y, trials, offset = (each[rows] for each in (response.values, trials, offset))
    every, x, coefficients = x, x[rows], start
    for _ in range(6):
        eta = np.clip(x @ coefficients + offset, -30, 30)
        mean = trials * inverse(eta)
        slope = (trials * inverse(eta + 1e-4) - mean) / 1e-4
        # The ridge keeps a coefficient that predicts perfectly from running away.
        gradient = (y - mean) @ x - (coefficients - start)
        step = np.linalg.solve(x.T * slope @ x + np.eye(len(start)), gradient)
        coefficients = coefficients + step / max(np.abs(x @ step).max() / 3, 1)
    # An outlying row that was not among these must not overflow.
    change = coefficients - start
    reach = 15 if family.link in ("logit", "log") else 3
    return start + change / max(np.abs(every @ change).max() / reach, 1)
