"""Orthonormal polynomials, and regression splines with knots at quantiles of the training rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
lazy from scipy.interpolate import BSpline

from platewise.errors import DataError
from platewise.io.moments import Moments
from platewise.io.tables.table import Table
from platewise.mixed.formula import evaluation
from platewise.mixed.formula.expressions import Expression, State

_THINNING = 64

_Argument = Callable[[Table], np.ndarray]


def columns(call: Expression, table: Table, state: State, options: dict[str, Any]) -> np.ndarray:
    """Evaluate `poly`, `bs` or `ns`, without the constant. What `state` lacks is learned."""

    def x(rows: Table) -> np.ndarray:
        return evaluation.numbers(call.argument(0), rows, state)

    values, text, degree, natural = x(table), call.text, options["degree"], call.call == "ns"
    if options.get("raw"):
        return np.column_stack([values**power for power in range(1, degree + 1)])
    if call.call == "poly":
        learned = state.get(text) or state.setdefault(text, _polynomial(x, table, text, degree))
        powers = _powers(values, learned["center"], learned["scale"], degree)
        return (powers @ np.array(learned["weights"]))[:, 1:]
    if text not in state:
        df, some = options["df"], values if table.whole is None else _thinned(x, table)
        knots = np.quantile(some, np.linspace(0, 1, df - (1 if natural else degree) + 2))
        if len(np.unique(some)) <= df or np.diff(knots).min() <= 0:
            raise DataError(f"{text} has too few different values for {df} degrees of freedom.")
        state[text] = {"knots": knots.tolist()}
    return _spline(values, state[text]["knots"], degree=degree, natural=natural)


def _powers(x: np.ndarray, center: float, scale: float, degree: int) -> np.ndarray:
    return np.vander((x - center) / scale, degree + 1, increasing=True)


def _polynomial(x: _Argument, table: Table, text: str, degree: int) -> dict[str, Any]:
    """Find the weights that make the powers orthonormal, by a QR decomposition in batches."""

    def survey(batch: Table) -> tuple[Moments, np.ndarray]:
        distinct = np.unique(values := x(batch))
        return Moments.of(values[:, None]), np.r_[distinct[: degree + 1], distinct[-1]]

    moments, some = zip(*table.over(survey), strict=True)
    if len(distinct := np.unique(np.concatenate(some))) <= degree:
        raise DataError(f"{text} needs more than {degree} different values.")
    center, scale = float(Moments.joined(moments).mean[0]), float(np.ptp(distinct) / 2)
    triangles = table.over(lambda rows: np.linalg.qr(_powers(x(rows), center, scale, degree), "r"))
    r = np.linalg.qr(np.vstack(triangles), "r")
    weights = np.linalg.inv(r * np.sign(np.diag(r))[:, None])
    return {"center": center, "scale": scale, "weights": weights.tolist()}


def _thinned(x: _Argument, table: Table) -> np.ndarray:
    """Return evenly spaced order statistics of each batch, and the two ends."""

    def of(batch: Table) -> tuple[np.ndarray, np.ndarray]:
        values = np.sort(x(batch))
        return values[_THINNING // 2 :: _THINNING].copy(), values[[0, -1]]

    inner, ends = map(np.concatenate, zip(*table.over(of), strict=True))
    return np.r_[ends.min(), inner, ends.max()]


def _spline(x: np.ndarray, knots: list[float], *, degree: int, natural: bool) -> np.ndarray:
    """Beyond the outer knots a natural spline is straight, and any other carries its curve on."""
    padded = np.pad(knots, degree, "edge")
    spline = BSpline(padded, np.eye(len(padded) - degree - 1)[:, 1:], degree)
    if not natural:
        return spline(x)
    linear_at_ends = np.linalg.qr(spline([knots[0], knots[-1]], 2).T, "complete").Q[:, 2:]
    inside = np.clip(x, knots[0], knots[-1])
    return (spline(inside) + (x - inside)[:, None] * spline(inside, 1)) @ linear_at_ends
