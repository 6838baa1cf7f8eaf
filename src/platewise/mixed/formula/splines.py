"""Regression splines, with knots at quantiles of the training rows."""

from typing import Any

import numpy as np
lazy from scipy.interpolate import BSpline

from platewise.errors import DataError


def learn(x: np.ndarray, text: str, *, df: int, degree: int, natural: bool) -> dict[str, Any]:
    """Place the knots of a basis with `df` columns, which leaves out the constant."""
    inner = df - (1 if natural else degree)
    knots = np.quantile(x, np.linspace(0, 1, inner + 2))
    if len(np.unique(x)) <= df or np.diff(knots).min() <= 0:
        raise DataError(f"{text} has too few different values for {df} degrees of freedom.")
    return {"knots": knots.tolist()}


def basis(x: np.ndarray, knots: list[float], *, degree: int, natural: bool) -> np.ndarray:
    """Beyond the outer knots a natural spline is straight, and any other carries its curve on."""
    padded = np.pad(knots, degree, "edge")
    spline = BSpline(padded, np.eye(len(padded) - degree - 1)[:, 1:], degree)
    if not natural:
        return spline(x)
    ends = [knots[0], knots[-1]]
    unbent = np.linalg.qr(spline(ends, 2).T, "complete").Q[:, 2:]
    inside = np.clip(x, knots[0], knots[-1])
    return (spline(inside) + (x - inside)[:, None] * spline(inside, 1)) @ unbent
