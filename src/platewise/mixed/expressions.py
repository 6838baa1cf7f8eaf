"""The expressions inside a formula's terms, read by a small interpreter.

Nothing in a formula is ever run as Python. An expression is parsed, checked against the
tables below, and then walked.
"""

import ast
import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from platewise.errors import DataError, FormulaError, excerpt, nearest
from platewise.io.moments import Moments
from platewise.io.table import Table
from platewise.mixed import limits

_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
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

QUOTED = re.compile(r"""`[^`]*`|'[^']*'|"[^"]*\"""")
# A name may have a digit after a dot, as R's often do and Python's cannot.
_QUOTED_OR_NAME = re.compile(QUOTED.pattern + r"|(?<![\w.])[^\W\d][\w.]*")
# Python warns of these as it parses: a number that runs into a keyword, and what a string with
# a prefix or an escaped quote may hide. No documented expression has one.
_WARNED_OF = re.compile(
    r"(?<!\w)\d\w*(\.\w*)?(and|else|for|i[fns]|not|or)|\b(?i:r?[bft]|[bft]r)'|\\"
)
_ESCAPE = re.compile(r"""\\([\\'"abfnrtvxNuU\n]|(?![4-7][0-7]{2})[0-7])?""")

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

    def argument(self, index: int) -> Expression:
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
    node, aliases = _syntax_tree(text)
    checker = _Checker(text, aliases)
    node = checker.check(node, outermost=True)
    return Expression(text.strip(), node, tuple(checker.columns))


def tidied(text: str) -> str:
    """Respace an expression as Python would, so that one variable has one name."""
    tree, aliases = _syntax_tree(text)
    aliases |= {name: name for name in aliases.values()}
    functions = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in aliases and node not in functions:
            node.id = f"`{aliases[node.id]}`"
    return ast.unparse(tree)


def _syntax_tree(text: str) -> tuple[ast.expr, dict[str, str]]:
    """Return a tree that is shallow enough to walk, and the quoted names that it has aliases of."""
    names: dict[str, str] = {}

    def placeholder(found: re.Match[str]) -> str:
        is_name = found[0][0] not in "'\""
        if found[0].startswith("`") or (is_name and re.search(r"\.\d", found[0])):
            return names.setdefault(found[0].strip("`"), f"_quoted_{len(names)}_")
        if is_name:
            return found[0]
        is_raw = re.search(r"\b[rR]$", text[max(found.start() - 2, 0) : found.start()])
        # A backslash that escapes nothing stands for itself, but Python would warn of it.
        return found[0] if is_raw else _ESCAPE.sub(lambda x: x[0] if x[1] else r"\\", found[0])

    plain, shown = _QUOTED_OR_NAME.sub(placeholder, text).strip(), excerpt(text.strip())
    unreadable = FormulaError(
        f"Cannot read {shown}. Put a name with spaces or symbols in `back quotes`."
    )
    too_deep = FormulaError(
        f"{shown} is more than {limits.MOST_OPERATIONS} operations deep, which is the limit. "
        "Compute it as a column of the table."
    )
    if "" in names or _WARNED_OF.search(QUOTED.sub("''", plain)):
        raise unreadable
    try:
        tree = ast.parse(plain, mode="eval").body
    except (RecursionError, MemoryError) as error:
        raise too_deep from error
    except (SyntaxError, ValueError) as error:
        raise unreadable from error
    level: list[ast.AST] = [tree]
    for _ in range(limits.MOST_OPERATIONS + 2):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        if not level:
            break
    else:
        raise too_deep
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, int) and node.value > 1e308:
            raise FormulaError(f"A number in {shown} is too large.")
    return tree, {alias: name for name, alias in names.items()}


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
            case ast.Constant(value=int() | float()):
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
    require_moderate([expression.text], values[:, None], table)
    return values


def require_moderate(names: list[str], columns: np.ndarray, table: Table) -> None:
    """Refuse a value that is not a number, or whose square could not be summed."""
    largest = limits.LARGEST_VALUE
    if not (-largest <= columns.min(initial=0) and columns.max(initial=0) <= largest):
        row, column = np.argwhere(~(np.abs(columns) <= largest))[0]
        value = columns[row, column]
        advice = f" Beyond {largest:g} it is too large to compute with. Rescale it."
        raise DataError(
            f"{names[column]} is {value:g} in {table.place(row)}.{advice * math.isfinite(value)}"
        )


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
            if f"{name} has {label}" not in state:
                every = set().union(*table.over(lambda batch: batch.labels(name).levels))
                if label not in every:
                    hint = nearest(label, sorted(every))
                    raise DataError(f"Column {name!r} never is {label!r}. {hint}")
                state[f"{name} has {label}"] = {}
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
    if (key := ast.unparse(node)) not in state:
        inner = Expression(ast.unparse(node.args[0]), node.args[0], ())
        moments = Moments.joined(
            table.over(lambda x: Moments.of(numbers(inner, x, state)[:, None]))
        )
        scale = float(moments.sd[0]) if name == "scale" else 1.0
        state[key] = {"center": float(moments.mean[0]), "scale": scale or 1.0}
    return (values - state[key]["center"]) / state[key]["scale"]
