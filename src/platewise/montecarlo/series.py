"""The series that the special functions sum, in arithmetic that suits any kind of array."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
FAR_BELOW = -30.0
"""Where the normal tail is left to its asymptotic series."""

# The coefficients of 1 / w, 1 / w^3 and so on in Stirling's series, good to 1e-13 from w = 7 up.
_STIRLING = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360
_SHIFT = 7


def polynomial(coefficients: Sequence[float], x: Any) -> Any:
    """Sum by Horner's rule. The constant comes first."""
    total = x * coefficients[-1]
    for each in coefficients[-2:0:-1]:
        total += each
        total *= x
    total += coefficients[0]
    return total


def log_gamma(order: int, x: Any, log: Callable[[Any], Any]) -> Any:
    """Return a derivative of log Gamma: Stirling's series at w = x + 7, less the logs between."""
    w, sign = x + _SHIFT, (-1) ** order
    terms = [sign * c * math.perm(2 * j + order, order) for j, c in enumerate(_STIRLING)]
    inverse = 1 / w
    total = polynomial(terms, inverse * inverse)
    total *= _power(inverse, order + 1)
    if order == 0:
        total += LOG_ROOT_TWO_PI
        total -= log(functools.reduce(operator.imul, ((x + k) * inverse for k in range(_SHIFT))))
        total += (x - 0.5) * log(w) - w
        return total
    powers = functools.reduce(operator.iadd, (_power(1 / (x + k), order) for k in range(_SHIFT)))
    powers += _power(inverse, order) / 2
    powers *= sign * math.factorial(order - 1)
    total += powers
    total += log(w) if order == 1 else sign * math.factorial(order - 2) * _power(inverse, order - 1)
    return total


def _power(x: Any, exponent: int) -> Any:
    """NumPy would copy for the first power, and call the slow `pow` from the third."""
    return functools.reduce(operator.mul, [x] * exponent)
