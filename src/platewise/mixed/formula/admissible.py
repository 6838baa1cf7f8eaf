"""Formulas that can be read, but whose model is not the one that their writer would expect.

A new fit refuses them. Reading does not, since a saved fit keeps the meaning that it had.
"""

import ast
from collections.abc import Iterator

from platewise.errors import DataError, FormulaError, excerpt
from platewise.io.tables.table import Table
from platewise.mixed.formula import evaluation, expansion, variables
from platewise.mixed.formula.expansion import Terms
from platewise.mixed.formula.expressions import State
from platewise.mixed.formula.parser import Formula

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
    written = {ast.dump(each.node) for each in right}
    if used >= set(response.columns) or any(ast.dump(each.node) in written for each in wholes):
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
        first = None if () in terms else _first_factor(terms, factors)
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
                    lower = ":".join(each.text for each in term if each.text in margin)
                    raise FormulaError(
                        f"R would code {excerpt(':'.join(each.text for each in term))} without "
                        f"the lower term {excerpt(lower)}, in a way that depends on the order of "
                        "the terms. Add that term to the formula."
                    )


def _first_factor(terms: Terms, factors: set[str]) -> tuple[int, str] | None:
    found = ((j, each.text) for j, term in enumerate(terms) for each in term)
    return next((each for each in found if each[1] in factors), None)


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
