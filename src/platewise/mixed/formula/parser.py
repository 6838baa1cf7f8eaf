"""A formula split into its response, fixed terms, offsets and group terms."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from platewise.errors import FormulaError, ModelError, excerpt, require_choice
from platewise.io.tables.table import Table
from platewise.mixed.formula import calls, expansion, expressions, limits, syntax
from platewise.mixed.formula.expansion import Terms
from platewise.mixed.formula.expressions import PI, Expression, State

INSTEAD_OF_SAMPLING = (
    "Sampling weights need design-based standard errors, which are not supported. Leave the "
    "weights out, and put the variables that the sample was drawn by among the predictors."
)
_CLOSER = {"(": ")", "[": "]", "{": "}"}
_GROUPING = re.compile(
    rf"(?P<call>({'|'.join(map(re.escape, calls.VERBATIM))})\s*\(\s*)?"
    r"(?P<column>`[^`]+`|(?!\d)[\w.]+)(?(call)\s*\))"
)
_RESPELT = re.compile(syntax.QUOTED.pattern + r"|(?P<package>\b(base|stats|splines)::)|\^")


@dataclasses.dataclass(frozen=True)
class GroupTerm:
    """One `(terms | group)`.

    Attributes:
        grouping: The columns whose combinations are the groups.
        verbatim: Those of them that stand inside `C()`.
        text: The terms, as they were written.
    """

    terms: Terms
    correlated: bool
    grouping: tuple[str, ...]
    verbatim: frozenset[str]
    text: str


@dataclasses.dataclass(frozen=True)
class Side:
    """What stands to the right of a `~`. `text` is the fixed terms, as they were written."""

    fixed: Terms
    offsets: tuple[Expression, ...]
    group_terms: tuple[GroupTerm, ...]
    text: str = dataclasses.field(default="1", compare=False)

    def mapped(self, change: Callable[[Expression], Expression]) -> Side:
        def of(terms: Terms) -> Terms:
            return tuple(tuple(map(change, term)) for term in terms)

        offsets = tuple(map(change, self.offsets))
        groups = tuple(dataclasses.replace(x, terms=of(x.terms)) for x in self.group_terms)
        return Side(fixed=of(self.fixed), offsets=offsets, group_terms=groups, text=self.text)


NO_TERMS = Side(fixed=((),), offsets=(), group_terms=())


@dataclasses.dataclass(frozen=True)
class Formula:
    """A parsed formula, with the options that also name columns.

    Attributes:
        texts: The `formula`, and any `dispersion`, `zero_inflation`, `weights` and
            `weight_type`, as given.
        mean: The formula's right side. The terms of one grouping factor are neighbours.
        sides: Those of `dispersion` and `zero_inflation`, if they have more than an intercept.
            Precision weights always have a `dispersion`.
        has_constant_pi: Whether it uses `pi`, and that is not a column.
    """

    texts: dict[str, str]
    response: Expression
    mean: Side
    sides: dict[str, Side]
    has_constant_pi: bool = False

    def for_columns(self, names: list[str]) -> Formula:
        """Take `pi` inside an expression for the number, as R does if no column has that name."""
        return self._with_constant_pi() if PI in self.columns and PI not in names else self

    def for_state(self, state: State) -> Formula:
        """Read `pi` as the fit that learned this state did."""
        return self._with_constant_pi() if "constant" in state.get(PI, {}) else self

    def _with_constant_pi(self) -> Formula:
        change = Expression.with_constant_pi
        sides = {role: side.mapped(change) for role, side in self.sides.items()}
        response, mean = change(self.response), self.mean.mapped(change)
        return Formula(self.texts, response=response, mean=mean, sides=sides, has_constant_pi=True)

    @property
    def weights(self) -> list[str]:
        """The column of weights, if there is one."""
        return [self.texts["weights"]] if "weights" in self.texts else []

    @property
    def precisions(self) -> list[str]:
        """The same, if they are precisions."""
        return self.weights if self.texts.get("weight_type") == "precision" else []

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
    def offsets(self) -> list[Expression]:
        return [each for side in (self.mean, *self.sides.values()) for each in side.offsets]

    @property
    def covariates(self) -> list[str]:
        """The columns that have an effect: those of the variables, but for the groups of `ave`."""
        used = {name for each in self.variables for name in each.columns_outside("ave")}
        return [name for name in self.predictors if name in used]

    def has_steps(self, name: str) -> bool:
        """Tell whether a number enters through a comparison or a rounding, and so has no slope."""
        return any(name in each.stepped_columns for each in self.variables)

    @property
    def predictors(self) -> list[str]:
        """The columns that a prediction needs, apart from the groupings."""
        used = (name for each in (*self.variables, *self.offsets) for name in each.columns)
        return list(dict.fromkeys(used))

    @property
    def columns(self) -> list[str]:
        """All that a fit needs."""
        return [*self.response.columns, *self.predictors, *self.grouping_columns, *self.weights]

    def read(self, data: Any) -> Table:
        return Table.read(data, " ".join(self.texts.values()))


def parse(formula: str, **options: str) -> Formula:
    """Parse and check a formula and its options, without evaluating any of them."""
    for role, text in (texts := {"formula": formula} | options).items():
        if len(text) > limits.MAX_CHARACTERS:
            raise FormulaError(
                f"The {role} has {len(text):,} characters, and the limit is "
                f"{limits.MAX_CHARACTERS:,}."
            )
    halves = _split(_respelt(formula), "~")
    if len(halves) != 2 or not all(half.strip() for half in halves):
        raise FormulaError(f"{formula!r} is not of the form 'response ~ terms + (1 | group)'.")
    response, sides = expressions.parse(halves[0]), {}
    if response.call in calls.BASES or not response.columns:
        raise FormulaError(f"{response.text!r} cannot be a response.")
    for role, text in options.items():
        if role in ("weights", "weight_type"):
            continue
        *before, right = _split(_respelt(text), "~")
        side = _side(right)
        if "".join(before).strip() or side.group_terms:
            raise FormulaError(f"{role} takes fixed terms alone, as in '~ x + f', not {text!r}.")
        if side != NO_TERMS:
            sides[role] = side
    if (weight_type := options.get("weight_type")) is not None:
        require_choice("weight_type", weight_type, ("frequency", "precision", "sampling"))
        if "weights" not in options:
            raise ModelError("weight_type needs weights, the name of their column.")
        if weight_type == "sampling":
            raise ModelError(INSTEAD_OF_SAMPLING)
        if weight_type == "precision":
            sides.setdefault("dispersion", NO_TERMS)
    return Formula(texts, response=response, mean=_side(halves[1]), sides=sides)


def _side(text: str) -> Side:
    fixed, offsets, groups = [], [], []
    for sign, piece in _signed_pieces(text):
        if "|" in _without_calls(piece):
            for term in _group_terms(sign, piece):
                groups.append(term)
                if len(groups) > limits.MAX_EFFECTS_IN_ALL:
                    raise FormulaError(
                        f"There are more than {limits.MAX_EFFECTS_IN_ALL} group terms, which is "
                        "the limit on their effects in all."
                    )
        elif (call := re.match(r"offset\s*(?=\()", piece)) and _is_enclosed(piece[call.end() :]):
            offsets.append(_offset(sign, piece, piece[call.end() :]))
        else:
            fixed.append(sign + piece)
    by_factor: dict[frozenset[str], list[GroupTerm]] = {}
    for term in groups:
        alike = by_factor.setdefault(frozenset(term.grouping), [])
        alike.append(dataclasses.replace(term, grouping=alike[0].grouping) if alike else term)
    in_order = tuple(term for alike in by_factor.values() for term in alike)
    written = " ".join(fixed) or "1"
    terms = _terms(written, limits.MAX_TERMS)
    return Side(fixed=terms, offsets=tuple(offsets), group_terms=in_order, text=written)


def _offset(sign: str, piece: str, inside: str) -> Expression:
    if sign == "-":
        raise FormulaError(f"An offset cannot be subtracted. Write + offset(-{inside}).")
    offset = expressions.parse(inside[1:-1])
    if offset.call in calls.MATRICES or expressions.has_labels(offset.node):
        raise FormulaError(f"{piece!r} is not one number for each row.")
    return dataclasses.replace(offset, text=piece)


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
    found = {name: _GROUPING.fullmatch(name) for each in nests for name in each}
    columns = {name: x["column"].strip("`") for name, x in found.items() if x}
    if len(columns) < len(found):
        raise FormulaError(
            f"The right of the bar in {piece!r} must name a column, as in (1 | g), (1 | a:b) or "
            "(1 | a/b)."
        )
    if not (text := sides[0]).strip() or not (terms := _terms(text, limits.MAX_EFFECTS_IN_ALL)):
        raise FormulaError(f"{piece!r} has no effects. Write (1 | g) for an intercept.")
    verbatim = frozenset(columns[name] for name, x in found.items() if x and x["call"])
    for names in itertools.accumulate(nests):
        grouping = tuple(dict.fromkeys(map(columns.__getitem__, names)))
        yield GroupTerm(
            terms, correlated=correlated, grouping=grouping, verbatim=verbatim, text=text
        )


def _terms(text: str, most: int) -> Terms:
    if re.search(r"(?<![\w.])\.(?![\w.])", _masked(text)):
        raise FormulaError("'.' is not supported. Write the terms out, as in a + b.")
    return expansion.expand(text, most)


def _masked(text: str) -> str:
    """Blank out whatever is quoted, so that its punctuation is not taken for syntax."""
    return syntax.QUOTED.sub(lambda found: "_" * len(found[0]), text)


def _without_calls(text: str) -> str:
    """Keep what stands outside every call, where a bar means a group term and not `or`."""
    kept, inside = [], [False]
    for found in re.finditer(r"(?s)(?P<call>(?<![\w.])[\w.]+\s*\(|\{)|.", _masked(text)):
        if found["call"] or found[0] in "([":
            inside.append(inside[-1] or bool(found["call"]))
        elif found[0] in ")]}":
            inside.pop()
        elif not inside[-1]:
            kept.append(found[0])
    return "".join(kept)


def _respelt(text: str) -> str:
    """Drop R's `splines::`, and write ^ as **, since Python gives ^ another precedence."""
    return _RESPELT.sub(lambda x: "" if x["package"] else "**" if x[0] == "^" else x[0], text)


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
        if len(expected) > limits.MAX_BRACKETS:
            raise FormulaError(
                f"The brackets in {excerpt(text.strip())} are nested more than "
                f"{limits.MAX_BRACKETS} deep, which is the limit."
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
