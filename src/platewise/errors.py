"""The errors that platewise raises on purpose."""

import math
import numbers
from collections.abc import Iterable
from typing import Any
lazy import difflib


class PlatewiseError(ValueError):
    """Input that platewise cannot use. The message names the cause."""


class FormulaError(PlatewiseError):
    """A formula is malformed, or asks for something that is not allowed."""


class DataError(PlatewiseError):
    """A table or an array does not suit the model."""


class ModelError(PlatewiseError):
    """A model, or an option of its fit, is not valid."""


class FileError(PlatewiseError):
    """A file cannot be read or written."""


class ClusterError(PlatewiseError):
    """Another process of the same fit has failed, or cannot be reached."""


def require_whole_number(name: str, value: Any, *, least: int, most: float = math.inf) -> None:
    """Refuse an option that is not a whole number in its range."""
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (whole and least <= int(value) <= most):
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ModelError(f"{name} must be a whole number {span}, not {value!r}.")


def require_positive(name: str, value: Any, *, or_zero: bool = False) -> None:
    """Refuse an option that is not a finite number above zero."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and (0 < float(value) < math.inf or (or_zero and value == 0))):
        span = "of at least 0" if or_zero else "above 0"
        raise ModelError(f"{name} must be a number {span}, not {value!r}.")


def require_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    """Refuse an option that is not one of its choices."""
    if value not in list(choices):
        raise ModelError(f"There is no {name} called {value!r}. {nearest(str(value), choices)}")


def nearest(name: str, choices: Iterable[str]) -> str:
    """Suggest the choice that a misspelt name was meant to be, or list the choices."""
    choices = list(choices)
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    if close:
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    return f"Choose from {listed(choices, most=20)}."


def excerpt(text: str, *, most: int = 80) -> str:
    """Quote a text, or the start of a long one."""
    return repr(text if len(text) <= most else text[:most] + "...")


def brief(error: Exception) -> str:
    """Give the type of an error in the user's code, and the first line of its message."""
    return f"{type(error).__name__}: {str(error).strip().split('\n')[0].rstrip('.')}"


def listed(names: Iterable[str], *, most: int = 5) -> str:
    """Quote the first few names, and count the rest."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(repr(name) for name in names[:most]) + rest
