"""The step by which to differentiate each row of a design with respect to one predictor."""

from collections.abc import Callable

import numpy as np

from platewise.errors import DataError
from platewise.mixed.predictor import Design

_STEP, _TOLERANCE, _ROUNDING = 1e-6, 1e-5, 1e-14
_MAX_REDUCTIONS = 6


def steps(name: str, base: Design, design_at: Callable[[np.ndarray], Design]) -> np.ndarray:
    """Return a small step for each row, and a smaller one where the design is steep.

    Under log(x), a step that is small beside the spread of x can be large beside its least value.

    Raises:
        DataError: If some row's difference quotient grows without bound, as sqrt(x) does at 0.
    """
    values, before = base.table.numbers(name), base.stacked()
    spread = values.std() + 1e-3 * np.abs(values).max() or 1.0
    sizes, usual = np.full(len(values), _STEP * spread), np.ptp(before, axis=0) / spread

    def quotient(step: np.ndarray) -> np.ndarray:
        return np.abs((design_at(values + step).stacked() - before) / step[:, None])

    def exact(step: np.ndarray) -> np.ndarray:
        return (values + step) - values

    sign, is_steep = 1, np.zeros(len(values), bool)
    try:
        whole = quotient(exact(sizes))
    except DataError:
        # The largest value is at the edge of a function's domain, as in log(1 - x).
        sign, whole = -1, quotient(exact(-sizes))
    for _ in range(_MAX_REDUCTIONS):
        allowed = _TOLERANCE * (whole + usual) + _ROUNDING * np.abs(before) / sizes[:, None]
        is_steep = (quotient(exact(sign * sizes / 2)) - whole > allowed).any(axis=1)
        if not is_steep.any():
            return exact(sign * sizes)
        relative = np.where(values == 0, np.inf, _STEP * np.abs(values))
        sizes = np.where(is_steep, np.minimum(sizes / 100, relative), sizes)
        if not exact(sign * sizes / 2).all():
            break
        whole = quotient(exact(sign * sizes))
    place = base.table.place(is_steep.argmax())
    raise DataError(f"The slope in {name!r} is infinite in {place}. Use a contrast.")
