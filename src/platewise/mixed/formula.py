"""A formula split into its response, fixed terms, offsets and group terms."""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from platewise.errors import FormulaError, excerpt
from platewise.io.table import Table
from platewise.mixed import expansion, expressions, limits
from platewise.mixed.expansion import Terms
from platewise.mixed.expressions import Expression

_CLOSER = {"(": ")", "[": "]", "{": "}"}


@dataclasses.dataclass(frozen=True)
class GroupTerm:
    """One `(terms | group)`. `grouping` is the columns whose combinations are the groups."""

    terms: Terms
    correlated: bool
    grouping: tuple[str, ...]


class Side(NamedTuple):
    """What stands to the right of a `~`."""

    fixed: Terms
    offsets: tuple[Expression, ...]
    group_terms: tuple[GroupTerm, ...]


@dataclasses.dataclass(frozen=True)
class Formula:
    """A parsed formula, with the options that also name columns.

    Attributes:
        texts: The `formula`, and any `dispersion`, `zero_inflation` and `weights`, as given.
        mean: The formula's own right side. The terms of one grouping factor are neighbours.
        sides: Those of `dispersion` and `zero_inflation`, if they have more than an intercept.
    """

    texts: dict[str, str]
    response: Expression
    mean: Side
    sides: dict[str, Side]

    @property
    def weights(self) -> list[str]:
        """The column of weights, if there is one."""
        return [self.texts["weights"]] if "weights" in self.texts else []

    @property
    def groupings(self) -> list[tuple[str, ...]]:
        return list(dict.fromkeys(term.grouping for term in self.mean.group_terms))

    @property
    def grouping_columns(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.groupings for name in each))

    @property
    def variables(self) -> list[Expression]:
        """The distinct expressions in the fixed and group terms."""
        terms = [*self.mean.fixed, *(x for each in self.mean.group_terms for x in each.terms)]
        terms += [term for side in self.sides.values() for term in side.fixed]
        return list({each.text: each for term in terms for each in term}.values())

    @property
    def predictors(self) -> list[str]:
        """The columns that a prediction needs, apart from the groupings."""
        offsets = (each for side in (self.mean, *self.sides.values()) for each in side.offsets)
        used = (name for each in (*self.variables, *offsets) for name in each.columns)
        return list(dict.fromkeys(used))

    @property
    def columns(self) -> list[str]:
        """All that a fit needs."""
        return [*self.response.columns, *self.predictors, *self.grouping_columns, *self.weights]

    def read(self, data: Any) -> Table:
        return Table.read(data, " ".join(self.texts.values()))


def parse(formula: str, **options: str) -> Formula:
    """Parse and check a formula and its options, without evaluating any of them."""
    for role, text in ({"formula": formula} | options).items():
        if len(text) > limits.MOST_CHARACTERS:
            raise FormulaError(
                f"The {role} has {len(text):,} characters, and the limit is "
                f"{limits.MOST_CHARACTERS:,}."
            )
    halves = _split(_with_python_powers(formula), "~")
    if len(halves) != 2 or not all(half.strip() for half in halves):
        raise FormulaError(f"{formula!r} is not of the form 'response ~ terms + (1 | group)'.")
    response, sides = expressions.parse(halves[0]), {}
    if response.call in expressions.BASES or not response.columns:
        raise FormulaError(f"{response.text!r} cannot be a response.")
    for role, text in options.items():
        if role == "weights":
            continue
        *before, right = _split(_with_python_powers(text), "~")
        side = _side(right)
        if "".join(before).strip() or side.group_terms:
            raise FormulaError(f"{role} takes fixed terms alone, as in '~ x + f', not {text!r}.")
        if side != Side(((),), (), ()):
            sides[role] = side
    return Formula({"formula": formula} | options, response, _side(halves[1]), sides)


def _side(text: str) -> Side:
    fixed, offsets, groups = [], [], []
    for sign, piece in _signed_pieces(text):
        if "|" in _masked(piece):
            for term in _group_terms(sign, piece):
                groups.append(term)
                if len(groups) > limits.MOST_EFFECTS_IN_ALL:
                    raise FormulaError(
                        f"There are more than {limits.MOST_EFFECTS_IN_ALL} group terms, which is "
                        "the limit on their effects in all."
                    )
        elif (opening := re.match(r"offset\s*(?=\()", piece)) and _is_enclosed(
            inside := piece[opening.end() :]
        ):
            if sign == "-":
                raise FormulaError(f"An offset cannot be subtracted. Write + offset(-{inside}).")
            offsets.append(dataclasses.replace(expressions.parse(inside[1:-1]), text=piece))
            if offsets[-1].call in (*expressions.FACTOR_CALLS, *expressions.BASES, "cbind"):
                raise FormulaError(f"{piece!r} is not one number for each row.")
        else:
            fixed.append(sign + piece)
    by_factor: dict[frozenset[str], list[GroupTerm]] = {}
    for term in groups:
        alike = by_factor.setdefault(frozenset(term.grouping), [])
        alike.append(dataclasses.replace(term, grouping=alike[0].grouping) if alike else term)
    in_order = tuple(term for alike in by_factor.values() for term in alike)
    return Side(_terms(" ".join(fixed) or "1", limits.MOST_TERMS), tuple(offsets), in_order)


def _group_terms(sign: str, piece: str) -> Iterator[GroupTerm]:
    """Yield one term or, for `a/b`, those of `a` and `a:b`."""
    sides = _split(piece[1:-1], "|") if _is_enclosed(piece) else []
    correlated = len(sides) == 2
    if sign == "-" or not (correlated or (len(sides) == 3 and not sides[1])):
        raise FormulaError(
            f"Cannot read the group term in {piece!r}. It must stand in its own brackets and be "
            "added to the rest, as in 'y ~ x + (1 | g)' or, for a slope, 'y ~ x + (1 + x | g)'."
        )
    nests = [[name.strip() for name in _split(each, ":")] for each in _split(sides[-1], "/")]
    if not all(re.fullmatch(r"`[^`]+`|(?!\d)[\w.]+", name) for each in nests for name in each):
        raise FormulaError(
            f"The right of the bar in {piece!r} must name a column, as in (1 | g), (1 | a:b) or "
            "(1 | a/b)."
        )
    if not sides[0].strip() or not (terms := _terms(sides[0], limits.MOST_EFFECTS_IN_ALL)):
        raise FormulaError(f"{piece!r} has no effects. Write (1 | g) for an intercept.")
    for names in itertools.accumulate(nests):
        yield GroupTerm(terms, correlated, tuple(dict.fromkeys(name.strip("`") for name in names)))


def _terms(text: str, most: int) -> Terms:
    if found := re.search(r"%in%|(?<![\w.])\.(?![\w.])", _masked(text)):
        raise FormulaError(f"{found[0]!r} is not supported. Write the terms out, as in a + a:b.")
    return expansion.expand(text, most)


def _masked(text: str) -> str:
    """Blank out whatever is quoted, so that its punctuation is not taken for syntax."""
    return expressions.QUOTED.sub(lambda found: "_" * len(found[0]), text)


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
        if len(expected) > limits.MOST_BRACKETS:
            raise FormulaError(
                f"The brackets in {excerpt(text.strip())} are nested more than "
                f"{limits.MOST_BRACKETS} deep, which is the limit."
            )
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
