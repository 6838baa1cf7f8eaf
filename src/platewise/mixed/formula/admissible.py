"""Formulas that can be read, but not fitted.

A design that is too large is refused from its terms, before any column is made. A model that is not
the one that its writer would expect is refused only by a new fit, since a saved fit keeps the
meaning that it had.
"""

import ast
import itertools
import math
from collections.abc import Iterable, Iterator

from platewise.errors import DataError, FormulaError, excerpt
from platewise.io.tables.table import Table
from platewise.mixed.formula import calls, evaluation, expansion, limits, variables
from platewise.mixed.formula.expansion import Terms
from platewise.mixed.formula.expressions import Expression, State
from platewise.mixed.formula.parser import Formula

# Coding the terms holds this many copies of the design at once, and so does standardising it.
_COPIES = 3
# No machine is short of this, so a small design need not ask.
_SMALL_BYTES = 2**26
_WITHOUT_TERMS = {
    "dispersion": "For one dispersion in all rows, leave the option out. For standard deviations "
    "that are known, write '~ 0 + offset(log(se))'. A model with no residual is not supported.",
    "zero_inflation": "For no extra zeros, leave the option out. For one chance of them, write "
    "'~ 1'.",
}


def require_plain_meaning(formula: Formula) -> None:
    """Make the checks that need no data."""
    for role, side in formula.sides.items():
        if not (side.fixed or side.offsets):
            raise FormulaError(
                f"{role}={formula.texts[role]!r} has no terms. {_WITHOUT_TERMS[role]}"
            )
    for text, terms in _sums(formula):
        if expansion.intercept_in_r(text) != (() in terms):
            raise FormulaError(
                f"In R, the 0 or 1 inside {excerpt(text.strip(' +'))} acts on the whole formula. "
                "Write it outside the brackets, as in x * z - 1."
            )
    _require_response_apart(formula)


def _sums(formula: Formula) -> Iterator[tuple[str, Terms]]:
    yield from ((side.text, side.fixed) for side in (formula.mean, *formula.sides.values()))
    yield from ((term.text, term.terms) for term in formula.mean.group_terms)


def _require_response_apart(formula: Formula) -> None:
    """A response of several columns may share some with the right, as in `post - pre ~ pre`."""
    response, right = formula.response, [*formula.variables, *formula.offsets]
    wholes = [response, *(map(response.argument, (0, 1)) if response.call == "cbind" else ())]
    used = {*formula.predictors, *formula.grouping_columns}
    if len(response.columns) > 1:
        used = {each.node.id for each in right if isinstance(each.node, ast.Name)}
    is_repeated = any(ast.compare(whole.node, each.node) for whole in wholes for each in right)
    if used >= set(response.columns) or is_repeated:
        raise FormulaError(
            f"The response {response.text} is also on the right of a ~, where it would explain "
            "itself. Remove it there."
        )


def require_margins(formula: Formula, state: State) -> None:
    """Refuse an interaction that R codes with fewer columns than it spans.

    R gives a factor of a term its contrasts if the rest of that term is part of an earlier one
    (Chambers and Hastie, 1992), though the rest may then be in the model nowhere.
    """
    for _, terms in _sums(formula):
        factors = {x.text for term in terms for x in term if variables.is_coded(x, state)}
        products = [frozenset(each.text for each in term) for term in terms]
        # With no intercept, R gives all its levels to the first factor that it meets.
        met = ((j, x.text) for j, term in enumerate(terms) for x in term if x.text in factors)
        first = None if () in terms else next(met, None)
        spanned, holders = set[frozenset[str]](), dict[str, set[int]]()
        for j, product in enumerate(products):
            full = []
            for name in product & factors:
                earlier = [holders.get(other, set()) for other in product - {name}]
                if (j, name) == first or (earlier and not set.intersection(*earlier)):
                    full.append(name)
            spanned.update(variables.margins(terms[j], full))
            for name in product:
                holders.setdefault(name, set()).add(j)
        for term, product in zip(terms, products, strict=True):
            for margin in variables.margins(term, product & factors):
                if margin and margin not in spanned:
                    lower = _name(each for each in term if each.text in margin)
                    raise FormulaError(
                        f"R would code {_name(term)} without the lower term {lower}, in a way that "
                        "depends on the order of the terms. Add that term to the formula."
                    )


def require_whole_branches(formula: Formula, table: Table, gaps: dict[str, int]) -> None:
    """Refuse to drop a row for a gap in a branch of `ifelse`, which that row may not take."""
    every = [formula.response, *formula.variables, *formula.offsets]
    needed = {name for each in every for name in each.columns_outside("ifelse")} if gaps else set()
    needed = gaps.keys() & {*needed, *formula.grouping_columns, *formula.weights}
    for name in sorted(gaps.keys() - needed):
        if (lost := table.missing(name) & evaluation.is_complete(table, needed)).any():
            raise DataError(
                f"Column {name!r}, a branch of ifelse(), is missing in "
                f"{table.place(lost.argmax())}. Fill its gaps, or compute ifelse() as a column."
            )


def require_room(formula: Formula, state: State, num_rows: int) -> int:
    """Return a design's width, unless it has too many columns, effects or cells for the memory."""
    fixed = [side.fixed for side in (formula.mean, *formula.sides.values())]
    width = sum(count_columns(terms, state) for terms in fixed)
    if width > limits.MAX_COLUMNS:
        raise too_many_columns(tuple(itertools.chain(*fixed)), state)
    effects = dict.fromkeys(formula.groupings, 0)
    for term in formula.mean.group_terms:
        effects[term.grouping] += count_columns(term.terms, state)
        if effects[term.grouping] > limits.MAX_EFFECTS:
            name = ":".join(term.grouping)
            raise FormulaError(
                f"Each group of {excerpt(name)} would have more than {limits.MAX_EFFECTS} "
                f"effects, which is the limit. {_widest(term.terms, state)} For a factor f of many "
                "levels, write (1 | g) + (1 | g:f) in place of (f | g)."
            )
    if sum(effects.values()) > limits.MAX_EFFECTS_IN_ALL:
        raise FormulaError(
            f"The group terms have {sum(effects.values()):,} effects in all, and the limit is "
            f"{limits.MAX_EFFECTS_IN_ALL}."
        )
    width += sum(effects.values())
    needed = _COPIES * 8 * num_rows * width
    if needed > _SMALL_BYTES and needed > (memory := limits.memory()):
        raise DataError(
            f"A design of {num_rows:,} rows and {width:,} columns needs at least "
            f"{needed / 1e9:,.1f} GB of memory, and there is {memory / 1e9:,.1f} GB. Use fewer "
            "rows or terms, or write a factor f of many levels as (1 | f)."
        )
    return width


def too_many_columns(terms: Terms, state: State) -> FormulaError:
    return FormulaError(
        f"The design would have more than {limits.MAX_COLUMNS:,} columns, which is the limit. "
        f"{_widest(terms, state)} A factor f of many levels is better written as (1 | f)."
    )


def count_columns(terms: Terms, state: State) -> int:
    """Count the columns that code some terms, stopping at any number above the limit.

    A term spans its numeric part times the contrasts of every subset of its factors, and the
    coding has the columns of each such product once.
    """
    spanned, total = set(), 0
    for term in terms:
        if (span := _span(term, state)) > limits.MAX_COLUMNS:
            return span
        factors = [each.text for each in term if variables.is_coded(each, state)]
        widths = {each.text: _width(each, state) - (each.text in factors) for each in term}
        new = set(variables.margins(term, factors)) - spanned
        total += sum(math.prod(map(widths.__getitem__, margin)) for margin in new)
        spanned |= new
        if total > limits.MAX_COLUMNS:
            break
        if len(new) > 2**limits.MAX_FACTORS_WITHOUT_MARGINS:
            raise FormulaError(
                f"{_name(term)} crosses more than {limits.MAX_FACTORS_WITHOUT_MARGINS} factors "
                "without their lower terms, which is the limit. Write * in place of :."
            )
    return total


def _widest(terms: Terms, state: State) -> str:
    term = max(terms, key=lambda term: _span(term, state))
    span = _span(term, state)
    return f"The term {_name(term)} spans {span:,}." if 1 < span < 10**18 else "Remove terms."


def _name(term: Iterable[Expression]) -> str:
    return excerpt(":".join(each.text for each in term))


def _span(term: tuple[Expression, ...], state: State) -> int:
    return math.prod(_width(each, state) for each in term)


def _width(variable: Expression, state: State) -> int:
    if variables.is_coded(variable, state):
        return len(state[variable.text].get("levels", (False, True)))
    if variable.call in calls.BASES:
        options = variables.options(variable)
        return options.get("df", options["degree"])
    return 1
