"""The expressions inside a formula's terms.

Nothing in a formula is ever run as Python. An expression is parsed, checked here against a list
of operators and calls, and then walked by `evaluation`.
"""

import ast
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from platewise.errors import FormulaError, nearest
from platewise.mixed.formula import calls, syntax

OPERATORS: dict[type, Any] = {
    **{ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide},
    **{ast.Pow: np.power, ast.Mod: np.mod, ast.FloorDiv: np.floor_divide},
    **{ast.USub: np.negative, ast.UAdd: np.positive},
    **{ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal},
    **{ast.Eq: np.equal, ast.NotEq: np.not_equal},
    **{ast.And: np.logical_and, ast.Or: np.logical_or, ast.Not: np.logical_not},
}
PI = "pi"
"""As in R, this is the constant unless the table has a column of that name."""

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
        return calls.name_of(self.node)

    def argument(self, index: int) -> Expression:
        assert isinstance(self.node, ast.Call)
        return self.part(self.node.args[index])

    def part(self, node: ast.expr) -> Expression:
        used = dict.fromkeys(name for name in _names(node) if name in self.columns)
        return Expression(ast.unparse(node), node, tuple(used))

    def option(self, name: str) -> ast.expr | None:
        """Return an option of the outermost call."""
        assert isinstance(self.node, ast.Call)
        return calls.option(self.node, name)

    def columns_outside(self, function: str) -> list[str]:
        """Name the columns that are used other than after the first argument of a function."""
        return [name for name in _names(self.node, function) if name in self.columns]

    @property
    def stepped_columns(self) -> set[str]:
        """The columns in which the value jumps."""
        steps = (x for x in ast.walk(self.node) if isinstance(x, ast.expr) and _is_step(x))
        return {name for node in steps for name in _names(node)}

    def with_constant_pi(self) -> Expression:
        others = tuple(name for name in self.columns if name != PI)
        return self if isinstance(self.node, ast.Name) else Expression(self.text, self.node, others)


def _names(node: ast.AST, cut_short: str | None = None) -> Iterator[str]:
    children = ast.iter_child_nodes(node)
    if isinstance(node, ast.Name):
        yield node.id
    elif isinstance(node, ast.Call):
        children = calls.operands(node)[: 1 if calls.name_of(node) == cut_short else None]
    for child in children:
        yield from _names(child, cut_short)


def _is_step(node: ast.expr) -> bool:
    is_division = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod | ast.FloorDiv)
    name = str(calls.name_of(node)).removeprefix("np.")
    return is_division or is_logical(node) or name in calls.STEPS


def column(name: str) -> Expression:
    """Return the expression that is just one column."""
    return Expression(name, ast.Name(name), (name,))


def parse(text: str) -> Expression:
    """Parse an expression, refusing everything outside the documented list."""
    node, aliases = syntax.tree(text)
    checker = _Checker(text.strip(), aliases)
    is_matrix = calls.name_of(node) in calls.MATRICES
    node = checker.call(node) if isinstance(node, ast.Call) and is_matrix else checker.labels(node)
    return Expression(text.strip(), node, tuple(dict.fromkeys(_names(node))))


def has_labels(node: ast.expr) -> bool:
    """Tell whether an expression gives labels, whatever its columns hold."""
    match node:
        case ast.Call(_, [_, *branches]) if calls.name_of(node) == "ifelse":
            return any(map(has_labels, branches))
    return isinstance(calls.constant(node), str) or calls.name_of(node) in calls.FACTORS


def is_logical(node: ast.expr) -> bool:
    """Tell whether an expression is true or false, whatever its columns hold."""
    match node:
        case ast.Compare() | ast.BoolOp() | ast.UnaryOp(ast.Not()) | ast.Constant(bool()):
            return True
        case ast.Call(_, [_, *branches]) if calls.name_of(node) == "ifelse":
            return all(map(is_logical, branches))
    return False


@dataclasses.dataclass
class _Checker:
    text: str
    aliases: dict[str, str]

    def labels(self, node: ast.expr) -> ast.expr:
        """Check an expression that stands where labels may, as well as numbers."""
        if isinstance(node, ast.Call) and has_labels(node):
            return self.call(node)
        return node if has_labels(node) else self.numbers(node)

    def numbers(self, node: ast.expr) -> ast.expr:
        match syntax.dotted(node):
            case "TRUE" | "FALSE":
                return ast.Constant(calls.constant(node))
            case "np.pi":
                return ast.Constant(math.pi)
            case str(name):
                return ast.Name(self.aliases.get(name, name).strip("`"))
        match node:
            case ast.Constant(value=int() | float()):
                return node
            case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
                return ast.UnaryOp(op, self.numbers(operand))
            case ast.BinOp(left, ast.MatMult(), right):
                return self._membership(left, right)
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return ast.BinOp(self.numbers(left), op, self.numbers(right))
            case ast.BoolOp(op, operands):
                return ast.BoolOp(op, list(map(self.numbers, operands)))
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as op], [ast.Constant(str()) as label]):
                return ast.Compare(self.labels(left), [op], [label])
            case ast.Compare(ast.Constant(str()) as label, [ast.Eq() | ast.NotEq() as op], [right]):
                return ast.Compare(self.labels(right), [op], [label])
            case ast.Compare(left, [op], [right]) if type(op) in OPERATORS:
                return ast.Compare(self.numbers(left), [op], [self.numbers(right)])
            case ast.Call() if has_labels(node) or calls.name_of(node) in calls.MATRICES:
                raise FormulaError(f"{calls.name_of(node)}() cannot stand inside {self.text!r}.")
            case ast.Call():
                return self.call(node)
        raise FormulaError(
            f"{self.text!r} is not allowed in a formula. An expression may hold columns, numbers, "
            "arithmetic, comparisons joined by & or |, and the documented calls."
        )

    def _membership(self, left: ast.expr, right: ast.expr) -> ast.expr:
        if (members := calls.constants(right)) is None:
            raise FormulaError(f"%in% needs constants such as c('a', 'b'), in {self.text!r}.")
        is_text = any(isinstance(each, str) for each in members)
        listed = ast.List([ast.Constant(str(each) if is_text else each) for each in members])
        return ast.Compare((self.labels if is_text else self.numbers)(left), [ast.In()], [listed])

    def call(self, node: ast.Call) -> ast.Call:
        name = calls.name_of(node) or ""
        if name not in calls.ALL:
            hint = nearest(name, [each for each in calls.ALL if "np." not in each] + ["offset"])
            hint = "Add it as a term of its own." if name == "offset" else hint
            raise FormulaError(f"The call in {self.text!r} is not allowed. {hint}")
        calls.require_arguments(node, self.text)
        first, *others = calls.operands(node)
        checked = [(self.labels if name in calls.FACTORS else self.numbers)(first)]
        checked += map(self.labels if name in ("ifelse", "ave") else self.numbers, others)
        return ast.Call(node.func, checked + node.args[len(checked) :], node.keywords)
