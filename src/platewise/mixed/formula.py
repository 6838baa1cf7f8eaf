"""A formula split into its response, fixed terms, offsets and group terms."""

import ast
import dataclasses
import re
from collections.abc import Iterator

import formulaic
from formulaic.errors import FormulaicError

from platewise.errors import FormulaError
from platewise.mixed import expressions, variables
from platewise.mixed.expressions import Expression

Terms = tuple[tuple[Expression, ...], ...]
"""Each term is a product of expressions. The empty product is the intercept."""

_QUOTED = re.compile(r"""`[^`]*`|'[^']*'|"[^"]*\"""")
_CLOSER = {"(": ")", "[": "]", "{": "}"}


@dataclasses.dataclass(frozen=True)
class GroupTerm:
    """The left side of one `(terms | group)`."""

    terms: Terms
    correlated: bool


@dataclasses.dataclass(frozen=True)
class Formula:
    """A parsed formula. `grouping` is the columns whose combinations are the groups."""

    text: str
    response: Expression
    fixed: Terms
    offsets: tuple[Expression, ...]
    group_terms: tuple[GroupTerm, ...]
    grouping: tuple[str, ...]

    @property
    def group_name(self) -> str:
        return ":".join(self.grouping)

    @property
    def variables(self) -> list[Expression]:
        """The distinct expressions in the fixed and group terms."""
        terms = self.fixed + tuple(term for each in self.group_terms for term in each.terms)
        return list({each.text: each for term in terms for each in term}.values())

    @property
    def predictors(self) -> list[str]:
        """The columns that a prediction needs, apart from the grouping."""
        used = (name for each in (*self.variables, *self.offsets) for name in each.columns)
        return list(dict.fromkeys(used))


def parse(text: str) -> Formula:
    """Parse and check a formula, without evaluating any of it."""
    sides = _split(_with_python_powers(text), "~")
    if len(sides) != 2 or not all(side.strip() for side in sides):
        raise FormulaError(f"{text!r} is not of the form 'response ~ terms + (1 | group)'.")
    response = expressions.parse(sides[0])
    if response.call == "poly" or not response.columns:
        raise FormulaError(f"{response.text!r} cannot be a response.")
    fixed, offsets, groups = [], [], []
    for sign, piece in _signed_pieces(sides[1]):
        if "|" in _masked(piece):
            groups.append(_group_term(sign, piece))
        elif (opening := re.match(r"offset\s*(?=\()", piece)) and _is_enclosed(
            inside := piece[opening.end() :]
        ):
            if sign == "-":
                raise FormulaError(f"An offset cannot be subtracted. Write + offset(-{inside}).")
            offsets.append(dataclasses.replace(expressions.parse(inside[1:-1]), text=piece))
            if offsets[-1].call in (*expressions.FACTOR_CALLS, "poly", "cbind"):
                raise FormulaError(f"{piece!r} is not one number for each row.")
        else:
            fixed.append(sign + piece)
    if not groups:
        raise FormulaError(f"{text!r} has no group term. Add one, such as '+ (1 | group)'.")
    groupings = list({frozenset(each): each for _, each in reversed(groups)}.values())
    if len(groupings) > 1:
        names = " and ".join(repr(":".join(each)) for each in groupings[::-1])
        raise FormulaError(f"The formula groups by {names}, but only one factor is supported.")
    terms = _terms(" ".join(fixed) or "1")
    return Formula(text, response, terms, tuple(offsets), tuple(g for g, _ in groups), groupings[0])


def _group_term(sign: str, piece: str) -> tuple[GroupTerm, tuple[str, ...]]:
    sides = _split(piece[1:-1], "|") if _is_enclosed(piece) else []
    correlated = len(sides) == 2
    if sign == "-" or not (correlated or (len(sides) == 3 and not sides[1])):
        raise FormulaError(
            f"Cannot read the group term in {piece!r}. It must stand in its own brackets and be "
            "added to the rest, as in 'y ~ x + (1 | g)' or, for a slope, 'y ~ x + (1 + x | g)'."
        )
    if "/" in _masked(sides[-1]):
        raise FormulaError(
            f"{piece!r} nests one factor in another, but only one factor is supported. "
            "Write a:b for one group for each combination."
        )
    names = [name.strip() for name in _split(sides[-1], ":")]
    if not all(re.fullmatch(r"`[^`]+`|(?!\d)[\w.]+", name) for name in names):
        raise FormulaError(
            f"The right of the bar in {piece!r} must name a column, as in (1 | g) or (1 | a:b)."
        )
    if not sides[0].strip() or not (terms := _terms(sides[0])):
        raise FormulaError(f"{piece!r} has no effects. Write (1 | g) for an intercept.")
    return GroupTerm(terms, correlated), tuple(dict.fromkeys(name.strip("`") for name in names))


def _terms(text: str) -> Terms:
    """Expand `a * b` and the like with formulaic, whose parser evaluates nothing."""
    if found := re.search(r"%in%|(?<![\w.])\.(?![\w.])", _masked(text)):
        raise FormulaError(f"{found[0]!r} is not supported. Write the terms out, as in a + a:b.")
    try:
        expanded = formulaic.Formula.from_spec(text)
    except (FormulaicError, SyntaxError, RecursionError, ValueError, TypeError) as error:
        reason = str(error).split("\n")[0]
        raise FormulaError(f"Cannot read the terms {text.strip(' +')!r}: {reason}") from error
    if not isinstance(expanded, formulaic.SimpleFormula):
        raise FormulaError(f"Cannot read the terms {text.strip(' +')!r}.")
    return tuple(
        tuple(_variable(factor.expr, factor.eval_method.value) for factor in term.factors)
        if term.degree
        else ()
        for term in expanded
    )


def _variable(text: str, kind: str) -> Expression:
    expression = expressions.column(text) if kind == "lookup" else expressions.parse(text)
    if not expression.columns or expression.call == "cbind":
        raise FormulaError(f"{text!r} cannot be part of a term. Put arithmetic inside I().")
    if isinstance(expression.node, ast.Call):
        variables.options(expression)
    return expression


def _masked(text: str) -> str:
    """Blank out whatever is quoted, so that its punctuation is not taken for syntax."""
    return _QUOTED.sub(lambda found: "_" * len(found[0]), text)


def _with_python_powers(text: str) -> str:
    """Write ^ as **. Python would read it as another operator, of lower precedence."""
    return "".join("**" if seen == "^" else c for c, seen in zip(text, _masked(text), strict=True))


def _outside_brackets(text: str) -> Iterator[tuple[int, str]]:
    """Yield the characters that no bracket encloses, and each outermost opening bracket."""
    expected = []
    for index, character in enumerate(_masked(text)):
        if character in "`'\"":
            raise FormulaError(f"The quote {character} in {text.strip()!r} is never closed.")
        if character == "#":
            raise FormulaError(f"Put a name with # in `back quotes`, in {text.strip()!r}.")
        if character in _CLOSER.values():
            if not expected or expected.pop() != character:
                raise FormulaError(f"The bracket {character} in {text.strip()!r} closes nothing.")
        elif not expected:
            yield index, character
        if character in _CLOSER:
            expected.append(_CLOSER[character])
    if expected:
        raise FormulaError(f"A closing {expected[-1]} is missing from {text.strip()!r}.")


def _is_enclosed(text: str) -> bool:
    return [character for _, character in _outside_brackets(text)] == ["("]


def _split(text: str, separators: str) -> list[str]:
    cuts = [index for index, character in _outside_brackets(text) if character in separators]
    return [text[a + 1 : b] for a, b in zip([-1, *cuts], [*cuts, len(text)], strict=True)]


def _signed_pieces(text: str) -> Iterator[tuple[str, str]]:
    """Cut at every outer + and -. A sign with nothing after it joins the next one."""
    signs = [character for _, character in _outside_brackets(text) if character in "+-"]
    pieces, negative = _split(text, "+-"), False
    if not pieces[-1].strip():
        raise FormulaError(f"A term is missing at the end of {text.strip()!r}.")
    for sign, piece in zip(["+", *signs], pieces, strict=True):
        negative ^= sign == "-"
        if piece.strip():
            yield "-" if negative else "+", piece.strip()
            negative = False
