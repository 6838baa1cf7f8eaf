"""The expressions inside a formula's terms, read by a small interpreter.

Nothing in a formula is ever run as Python. An expression is parsed, checked against the
tables below, and then walked.
"""

import ast
import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from platewise.errors import DataError, FormulaError, nearest
from platewise.io.table import Table

_ELEMENTWISE: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    prefix + name: getattr(np, name)
    for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos")
    for prefix in ("", "np.")
} | {"I": np.asarray}
_STANDARDISING = ("center", "scale")
FACTOR_CALLS = ("C", "factor")
BASES = {"poly": ["degree"], "bs": ["df", "degree"], "ns": ["df"]}
# These give more than one number for a row, so they can only be a whole term.
_OUTERMOST = (*FACTOR_CALLS, *BASES, "cbind")
_OPERATORS: dict[type, Any] = {
    **{ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide},
    **{ast.Pow: np.power, ast.USub: np.negative, ast.UAdd: np.positive},
    **{ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal},
    **{ast.Eq: np.equal, ast.NotEq: np.not_equal},
}

State = dict[str, Any]
"""What each stateful call learned from the training rows, by its text. It is plain JSON."""


@dataclasses.dataclass(frozen=True)
class Expression:
    """A checked expression. `node` holds column names in full, however they were quoted."""

    text: str
    node: ast.expr
    columns: tuple[str, ...]

    @property
    def call(self) -> str | None:
        """The name of the outermost call, if there is one."""
        return _dotted(self.node.func) if isinstance(self.node, ast.Call) else None

    def argument(self, index: int) -> "Expression":
        assert isinstance(self.node, ast.Call)
        node = self.node.args[index]
        return Expression(ast.unparse(node), node, self.columns)

    def option(self, index: int, name: str) -> ast.expr | None:
        """Return an argument of the outermost call, given by position or by name."""
        assert isinstance(self.node, ast.Call)
        named = [keyword.value for keyword in self.node.keywords if keyword.arg == name]
        return next(iter(self.node.args[index : index + 1] + named), None)


def column(name: str) -> Expression:
    """Return the expression that is just one column."""
    return Expression(name, ast.Name(name), (name,))


def parse(text: str) -> Expression:
    """Parse an expression, refusing everything outside the documented list."""
    names: dict[str, str] = {}

    def placeholder(found: re.Match[str]) -> str:
        if not found[0].startswith("`"):
            return found[0]
        return names.setdefault(found[0][1:-1], f"_quoted_{len(names)}_")

    try:
        plain = re.sub(r"""`[^`]+`|'[^']*'|"[^"]*\"""", placeholder, text)
        node = ast.parse(plain.strip(), mode="eval").body
        checker = _Checker(text, {alias: name for name, alias in names.items()})
        node = checker.check(node, outermost=True)
    except (SyntaxError, RecursionError, MemoryError, OverflowError) as error:
        raise FormulaError(
            f"Cannot read {text.strip()!r}. Put a name with spaces or symbols in `back quotes`."
        ) from error
    return Expression(text.strip(), node, tuple(checker.columns))


@dataclasses.dataclass
class _Checker:
    text: str
    aliases: dict[str, str]
    columns: dict[str, None] = dataclasses.field(default_factory=dict)

    def check(self, node: ast.expr, *, outermost: bool = False) -> ast.expr:
        if (name := _dotted(node)) is not None:
            name = self.aliases.get(name, name)
            self.columns[name] = None
            return ast.Name(name)
        match node:
            case ast.Constant(value=int() | float() as value):
                float(value)
                return node
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return ast.UnaryOp(op, self.check(operand))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return ast.BinOp(self.check(left), op, self.check(right))
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as op], [ast.Constant(str()) as label]):
                if _dotted(left) is not None:
                    return ast.Compare(self.check(left), [op], [label])
            case ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return ast.Compare(self.check(left), [op], [self.check(right)])
            case ast.Call():
                return self._call(node, outermost)
        raise FormulaError(
            f"{self.text.strip()!r} is not allowed in a formula. An expression may hold columns, "
            "numbers, + - * / **, one comparison and the documented calls."
        )

    def _call(self, node: ast.Call, outermost: bool) -> ast.Call:
        name, allowed = _dotted(node.func) or "", (*_ELEMENTWISE, *_STANDARDISING, *_OUTERMOST)
        if name not in allowed:
            hint = nearest(name, [each for each in allowed if "." not in each] + ["offset"])
            hint = "Add it as a term of its own." if name == "offset" else hint
            raise FormulaError(f"The call in {self.text.strip()!r} is not allowed. {hint}")
        if name in _OUTERMOST and not outermost:
            raise FormulaError(f"{name}() cannot stand inside {self.text.strip()!r}.")
        evaluated = 2 if name == "cbind" else 1
        options = (BASES | {"C": ["contrasts", "levels"]}).get(name, [])
        named = [keyword.arg for keyword in node.keywords]
        given = len(node.args) - evaluated
        if not (0 <= given <= len(options) and set(named) <= set(options[given:])):
            usage = ", ".join(["successes, failures" if name == "cbind" else "x", *options])
            raise FormulaError(f"Wrong arguments in {self.text.strip()!r}. Write {name}({usage}).")
        checked = [self.check(argument) for argument in node.args[:evaluated]]
        return ast.Call(node.func, checked + node.args[evaluated:], node.keywords)


def _dotted(node: ast.expr) -> str | None:
    """Return a name such as `Sepal.Length`, which Python takes for an attribute."""
    if isinstance(node, ast.Attribute):
        owner = _dotted(node.value)
        return None if owner is None else f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def numbers(expression: Expression, table: Table, state: State) -> np.ndarray:
    """Evaluate to one finite number for each row. Calls that `state` lacks are learned."""
    with np.errstate(all="ignore"):
        values = np.broadcast_to(_evaluate(expression.node, table, state), len(table))
    if not np.isfinite(values).all():
        position = np.argmin(np.isfinite(values))
        raise DataError(f"{expression.text} is {values[position]} in {table.place(position)}.")
    return values


def _evaluate(node: ast.expr, table: Table, state: State) -> Any:
    match node:
        case ast.Name(name):
            return table.numbers(name)
        case ast.Constant(int() | float() as value):
            return np.float64(value)
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_evaluate(operand, table, state))
        case ast.Compare(ast.Name(name), [op], [ast.Constant(str(label))]):
            codes, levels, _ = table.labels(name)
            if f"{name} has {label}" not in state and label not in levels:
                raise DataError(f"Column {name!r} never is {label!r}. {nearest(label, levels)}")
            state.setdefault(f"{name} has {label}", {})
            return _OPERATORS[type(op)](np.array(levels, object), label).astype(float)[codes]
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            sides = _evaluate(left, table, state), _evaluate(right, table, state)
            result = np.asarray(_OPERATORS[type(op)](*sides), float)
            # A comparison with NaN is false, which would hide the log of a negative number.
            return np.where(np.isnan(sides[0]) | np.isnan(sides[1]), np.nan, result)
    assert isinstance(node, ast.Call)
    name, values = _dotted(node.func), _evaluate(node.args[0], table, state)
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name](values)
    if not np.isfinite(values).all():
        return values
    if (key := ast.unparse(node)) not in state:
        scale = float(np.std(values, ddof=1)) if name == "scale" and np.ptp(values) > 0 else 1.0
        state[key] = {"center": float(np.mean(values)), "scale": scale}
    return (values - state[key]["center"]) / state[key]["scale"]
