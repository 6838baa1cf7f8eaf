"""Sums and products of variables, multiplied out into terms.

The terms come in the order that formulaic gives them. The work is bounded, although the kth power
of n variables has n^k products.
"""

import ast
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator

from platewise.errors import FormulaError, excerpt
from platewise.mixed.formula import expressions, syntax, variables
from platewise.mixed.formula.expressions import Expression

Terms = tuple[tuple[Expression, ...], ...]
"""Each term is a product of expressions. The empty product is the intercept."""

_Sum = dict[frozenset[str], tuple[str, ...]]
"""Products in order. Each keeps its factors in the order in which it was first met."""

_ONE = ("1",)
_NESTED = "%in%"
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, ":": 3, "**": 4}
_END = "end"
_TOKEN = re.compile(
    rf"(?P<column>`[^`]*`)|(?P<value>{syntax.QUOTED.pattern}|[0-9.]+(?![\w.]))"
    rf"|(?P<call>[\w.]+[(\[]|\{{)|(?P<name>[\w.]+)|{_NESTED}|\*\s*\*|\S"
)
# Repeats are dropped, so a few terms can take many products to find.
_PRODUCTS_FOR_A_TERM = 100


def expand(text: str, most: int) -> Terms:
    """Return the terms by degree, refusing the text as soon as it has more than `most`."""
    plain, named = _with_placeholders(text)
    # There is an intercept unless it is taken away, and 0 stands for - 1.
    plain = re.sub(r"\b0\b", "- 1", f"1 + {plain} {_END}")
    plain = re.sub(r"[-+]( [-+])+", lambda signs: "+-"[signs[0].count("-") % 2], plain)
    expansion = _Expansion(text, plain.split()[::-1], most, most * _PRODUCTS_FOR_A_TERM)
    try:
        found = expansion.until(_END).values()
    except RecursionError as error:
        raise _unreadable(text, "There are too many powers of powers") from error
    products = sorted((() if term == _ONE else term for term in found), key=len)
    for name in itertools.chain(*products):
        if name not in named:
            raise _no_variable(name)
    return tuple(tuple(named[name] for name in term) for term in products)


def _with_placeholders(text: str) -> tuple[str, dict[str, Expression]]:
    """Give each variable a plain name, and put a space between all words."""
    words, named = [], {}
    for word in _words(text):
        if isinstance(word, Expression):
            word, _ = named.setdefault(word.text, (f"v{len(named)}", word))
        words.append(word)
    plain = " ".join(words)
    if re.search(rf"{_NESTED} (v\d+ : )*[^v]", plain):
        raise FormulaError(f"Put one term after %in%, as in b %in% a, in {_shown(text)}.")
    return plain.replace(_NESTED, ":"), dict(named.values())


def _words(text: str) -> Iterator[str | Expression]:
    """Yield the variables, whole numbers, operators and brackets. The brackets must match."""
    tokens = _TOKEN.finditer(text)
    for token in tokens:
        if token["call"]:
            depth, last = 1, token
            while depth:
                last = next(tokens)
                depth += (last[0][-1] in "([{") - (last[0] in ")]}")
            is_braced = token[0] == "{"
            yield _call(text[token.start() + is_braced : last.end() - is_braced])
        elif token["column"] or token["name"]:
            yield expressions.column(token[0].strip("`"))
        elif token["value"] and not token[0].isdecimal():
            raise _no_variable(token[0])
        else:
            yield "".join(token[0].split())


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


def _unreadable(text: str, reason: str) -> FormulaError:
    return FormulaError(f"Cannot read the terms {_shown(text)}: {reason}.")


@dataclasses.dataclass
class _Expansion:
    """A parser by precedence climbing, which multiplies out as it goes. `words` are last first."""

    text: str
    words: list[str]
    most: int
    products_left: int

    def until(self, closer: str) -> _Sum:
        found = self._operations({} if self.words[-1] in "+-" else self._operand(), 1)
        if (word := self.words.pop()) != closer:
            is_operand = word.isalnum() or word in "(["
            raise _unreadable(self.text, "Missing operator" if is_operand else f"Unknown {word!r}")
        return found

    def _operations(self, found: _Sum, least: int) -> _Sum:
        while (precedence := _PRECEDENCE.get(self.words[-1], 0)) >= least:
            symbol = self.words.pop()
            right = self._operations(self._operand(), precedence + (symbol != "**"))
            found = self._combined(symbol, found, right)
        return found

    def _operand(self) -> _Sum:
        if (word := self.words.pop()) in "([":
            return self.until(")" if word == "(" else "]")
        if word == _END or not word.isalnum():
            raise _unreadable(self.text, "An operator lacks a term")
        return self._added({}, [(word,)])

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
