"""The calls that a formula may hold, and their arguments. Their names and meanings are R's."""

import ast
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from platewise.errors import FormulaError
from platewise.mixed.formula import syntax

_SHARED_WITH_NUMPY = (
    *("log", "log2", "log10", "log1p", "exp", "expm1", "sqrt", "abs", "sign"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
    *("floor", "trunc", "round"),
)
_OWN: dict[str, Callable[..., np.ndarray]] = {
    "I": np.asarray,
    "ceiling": np.ceil,
    "as.numeric": np.asarray,
    "as.integer": np.trunc,
    "plogis": lambda x: 1 / (1 + np.exp(-x)),
    "qlogis": lambda p: np.log(p) - np.log1p(-p),
    "pmax": lambda *each: functools.reduce(np.maximum, each),
    "pmin": lambda *each: functools.reduce(np.minimum, each),
    "ifelse": lambda test, yes, no: np.where(np.isnan(test), np.nan, np.where(test, yes, no)),
}
ELEMENTWISE = _OWN | {
    prefix + name: getattr(np, name) for name in _SHARED_WITH_NUMPY for prefix in ("", "np.")
}
STEPS = ("sign", "floor", "ceiling", "trunc", "round", "as.integer")
SUMMARIES: dict[str, Callable[[np.ndarray], Any]] = {
    **{name: getattr(np, name) for name in ("mean", "median", "min", "max")},
    "sd": lambda x: np.sqrt(np.sum((x - x.mean()) ** 2) / np.float64(len(x) - 1)),
}
STANDARDISING = ("center", "scale")
VERBATIM = ("C", "factor", "as.factor")
"""These take labels exactly as they are written, however alike they look."""
FACTORS = (*VERBATIM, "relevel")
BASES = ("poly", "bs", "ns")
MATRICES = (*BASES, "cbind")
ALL = (*ELEMENTWISE, *SUMMARIES, *STANDARDISING, "ave", *FACTORS, *MATRICES)

_OPERANDS = {"cbind": ["successes", "failures"], "ifelse": ["test", "yes", "no"]}
_VARIADIC = ("pmax", "pmin", "ave")
_OPTIONS = {name: ["na_rm"] for name in SUMMARIES} | {
    "log": ["base"],
    "round": ["digits"],
    "scale": ["center", "scale"],
    "ave": ["FUN"],
    "poly": ["degree", "raw"],
    "bs": ["df", "degree"],
    "ns": ["df"],
    "C": ["contrasts", "levels"],
    "factor": ["levels"],
    "relevel": ["ref"],
}
_MAX_IN_A_RANGE = 5_000


def name_of(node: ast.expr) -> str | None:
    """Return the function's name, if the node is a call."""
    return syntax.dotted(node.func) if isinstance(node, ast.Call) else None


def operands(call: ast.Call) -> list[ast.expr]:
    """Return the arguments that are evaluated for each row. The others are constant options."""
    name = str(name_of(call))
    return call.args if name in _VARIADIC else call.args[: len(_OPERANDS.get(name, "x"))]


def option(call: ast.Call, name: str) -> ast.expr | None:
    """Return an option, whether it is given by position or by name."""
    given = zip(_OPTIONS.get(str(name_of(call)), []), call.args[len(operands(call)) :])  # noqa: B905
    return (dict(given) | {each.arg: each.value for each in call.keywords}).get(name)


def require_arguments(call: ast.Call, text: str) -> None:
    name = str(name_of(call))
    needed, options = _OPERANDS.get(name, ["x"]), _OPTIONS.get(name, [])
    given, named = len(call.args) - len(operands(call)), [each.arg for each in call.keywords]
    fits = len(call.args) >= len(needed) and given <= len(options)
    fits = fits and len(set(named) & set(options[given:])) == len(named)
    if not (fits and all(_suits(name, each, option(call, each)) for each in options)):
        usage = {"FUN": "FUN=mean", "na_rm": "na.rm=TRUE"}
        shown = [*needed, *["..."] * (name in _VARIADIC), *(usage.get(x, x) for x in options)]
        constants = ", with constants for its options" * (fits and name != "ave")
        raise FormulaError(
            f"Wrong arguments in {text!r}. Write {name}({', '.join(shown)}){constants}."
        )


def _suits(function: str, name: str, node: ast.expr | None) -> bool:
    """Check an option, unless it is a basis's or a factor's, which have messages of their own."""
    if node is None or function in (*FACTORS, *BASES):
        return True
    if name == "FUN":
        return syntax.dotted(node) == "mean"
    value = constant(node)
    if name == "digits":
        return isinstance(value, int) and abs(value) < 300
    return isinstance(value, bool if name == "na_rm" else int | float)


def constant(node: ast.expr | None, default: Any = None) -> Any:
    """Return a number, a label or a truth value, `default` for no node, and else None."""
    match node:
        case None:
            return default
        case ast.Name("TRUE" | "T" | "FALSE" | "F" as word):
            return word[0] == "T"
        case ast.Constant(int() | float() | str() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
            return -value
    return None


def constants(node: ast.expr) -> list[Any] | None:
    """Read `c('a', 'b')`, `['a', 'b']`, `1:3` or one constant, and give None for anything else."""
    match node:
        case ast.Call(ast.Name(syntax.RANGE), [ast.Constant(int(a)), ast.Constant(int(b))]):
            step = 1 if a <= b else -1
            return list(range(a, b + step, step)) if abs(b - a) < _MAX_IN_A_RANGE else None
        case ast.Call(ast.Name("c"), items, []) | ast.List(items):
            found = [constants(item) for item in items]
            return [x for each in found for x in each or ()] if found and all(found) else None
        case ast.Name("T" | "F"):
            return None
    return None if (value := constant(node)) is None else [value]
