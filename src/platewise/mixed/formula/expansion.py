"""Sums and products of variables, multiplied out into terms.

formulaic reads the operators, and the terms come in its order. Its own expansion is not used, as
that has no bound: it takes n^k steps for the kth power of n variables.
"""

import ast
import dataclasses
import itertools
import re
from collections.abc import Iterable
from typing import Any

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos import tokenize
from formulaic.parser.types import ASTNode, Token

from platewise.errors import FormulaError, excerpt
from platewise.mixed.formula import expressions, syntax, variables
from platewise.mixed.formula.expressions import Expression

Terms = tuple[tuple[Expression, ...], ...]
"""Each term is a product of expressions. The empty product is the intercept."""

_Sum = dict[frozenset[str], tuple[str, ...]]
"""Products in order. Each keeps its factors in the order in which it was first met."""

_ONE = ("1",)
_NESTED = "%in%"
# Repeats are dropped, so a few terms can take many products to find.
_PRODUCTS_FOR_A_TERM = 100


def expand(text: str, most: int) -> Terms:
    """Return the terms by degree, refusing the text as soon as it has more than `most`."""
    try:
        plain, named = _with_placeholders(text)
        tree = DefaultFormulaParser().get_ast(plain)
        found = _Expansion(text, most, most * _PRODUCTS_FOR_A_TERM).of(tree).values()
    except (FormulaicError, RecursionError) as error:
        raise FormulaError(f"Cannot read the terms {_shown(text)}: {_reason(error)}") from error
    products = sorted((() if term == _ONE else term for term in found), key=len)
    for name in itertools.chain(*products):
        if name not in named:
            raise _no_variable(name)
    return tuple(tuple(named[name] for name in term) for term in products)


def _with_placeholders(text: str) -> tuple[str, dict[str, Expression]]:
    """Give each variable a plain name, so that formulaic never reads Python or quotes."""
    words, named = [], {}
    for token in tokenize(text):
        word = token.token
        if token.kind in (Token.Kind.NAME, Token.Kind.PYTHON):
            variable = expressions.column(word) if token.kind is Token.Kind.NAME else _call(word)
            word, _ = named.setdefault(variable.text, (f"v{len(named)}", variable))
        elif token.kind is Token.Kind.VALUE and not word.isdecimal():
            raise _no_variable(word)
        words.append(_NESTED if word == "in" and token.kind is Token.Kind.OPERATOR else word)
    plain = " ".join(words)
    if re.search(rf"{_NESTED} (v\d+ : )*[^v]", plain):
        raise FormulaError(f"Put one term after %in%, as in b %in% a, in {_shown(text)}.")
    return plain.replace(_NESTED, ":"), dict(named.values())


def intercept_in_r(text: str) -> bool:
    """Tell whether R gives these terms an intercept. Its last 0 or 1 decides, even in brackets."""
    words = re.sub(r"\*\* ((?:\( )*)\d+", r"\1", _with_placeholders(text)[0])
    if product := re.search(r"\b([01]) [:*/]", words):
        raise _no_variable(product[1])
    found, outer, is_added = True, [True], True
    for word in re.findall(r"v\d+|\d+|[-+()]", words):
        if word in ("0", "1"):
            found = is_added == (word == "1")
        elif word in "+-":
            is_added = outer[-1] == (word == "+")
        elif word == "(":
            outer.append(is_added)
        elif word == ")":
            is_added = outer.pop()
    return found


def _call(text: str) -> Expression:
    expression = expressions.parse(syntax.tidied(text))
    if not expression.columns or expression.call == "cbind":
        raise _no_variable(expression.text)
    if isinstance(expression.node, ast.Call):
        variables.options(expression)
    return expression


def _no_variable(text: str) -> FormulaError:
    return FormulaError(f"{_shown(text)} cannot be part of a term. Put arithmetic inside I().")


def _shown(text: str) -> str:
    return excerpt(text.strip(" +"))


def _reason(error: Exception) -> str:
    reason = str(error).split("\n")[0]
    # This one would name the placeholders.
    return "Missing operator." if reason.startswith("Missing operator") else reason[:200]


@dataclasses.dataclass
class _Expansion:
    text: str
    most: int
    products_left: int

    def of(self, node: Any) -> _Sum:
        # A long sum leans to the left, further than Python could recurse.
        later = []
        while isinstance(node, ASTNode) and len(arguments := list(node.args)) == 2:
            later.append((node.operator.symbol, arguments[1]))
            node = arguments[0]
        found = self._operand(node)
        for symbol, right in reversed(later):
            found = self._combined(symbol, found, self.of(right))
        return found

    def _operand(self, node: Any) -> _Sum:
        if isinstance(node, Token):
            return self._added({}, [(node.token,)])
        if node is None or node.operator.symbol not in "+-~":
            raise FormulaError(f"Cannot read the terms {_shown(self.text)}.")
        return {} if node.operator.symbol == "-" else self.of(*node.args)

    def _combined(self, symbol: str, left: _Sum, right: _Sum) -> _Sum:
        """Apply an operator, changing `left`."""
        match symbol, list(right.values()):
            case "+", terms:
                return self._added(left, terms)
            case "-", _:
                for key in right:
                    left.pop(key, None)
                return left
            case ":", _:
                return self._product(left, right)
            case "*", terms:
                return self._added(left, [*terms, *self._product(left, right).values()])
            case "/", _ if left:
                parent = self._added({}, [tuple(dict.fromkeys(itertools.chain(*left.values())))])
                return self._added(left, self._product(parent, right).values())
            case "**", [(power,)] if power.isdecimal() and float(power) >= 1:
                return self._power(left, float(power))
            case "**", _:
                raise FormulaError(
                    f"The power in {_shown(self.text)} must be a whole number above 0. For the "
                    "power of a column's values, write I(x ** 2)."
                )
        raise FormulaError(f"Cannot read the {symbol} in {_shown(self.text)}.")

    def _power(self, base: _Sum, power: float) -> _Sum:
        found, before = base, None
        while power > 1 and before != (terms := list(found.values())):
            found, before, power = self._product(found, base), terms, power - 1
        return found

    def _product(self, left: _Sum, right: _Sum) -> _Sum:
        pairs = itertools.product(left.values(), right.values())
        return self._added({}, (tuple(dict.fromkeys(a + b)) for a, b in pairs))

    def _added(self, found: _Sum, terms: Iterable[tuple[str, ...]]) -> _Sum:
        for term in terms:
            found.setdefault(frozenset(term), term)
            self.products_left -= 1 + len(term) // 16
            if len(found) > self.most or self.products_left < 0:
                raise FormulaError(
                    f"{_shown(self.text)} multiplies out to too many terms. The limit here is "
                    f"{self.most:,}. Use a lower power, or write out the interactions that matter."
                )
        return found
