"""The size of a design, counted from its terms and refused before any column is made."""

import itertools
import math

from platewise.errors import DataError, FormulaError, excerpt
from platewise.mixed.formula import calls, limits, variables
from platewise.mixed.formula.expansion import Terms
from platewise.mixed.formula.expressions import Expression, State
from platewise.mixed.formula.parser import Formula

# Coding the terms holds this many copies of the design at once, and so does standardising it.
_COPIES = 3
# No machine is short of this, so a small design need not ask.
_SMALL_BYTES = 2**26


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


def _name(term: tuple[Expression, ...]) -> str:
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
