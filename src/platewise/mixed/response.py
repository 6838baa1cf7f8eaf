"""Read the response, and check it against the family's support."""

import numpy as np

from platewise.errors import DataError, FormulaError, listed
from platewise.io.table import Table
from platewise.mixed import expressions, variables
from platewise.mixed.expressions import Expression, State
from platewise.mixed.families import Family, Response


def read(expression: Expression, table: Table, family: Family) -> tuple[Response, list[str]]:
    """Return the response, and a note that says which value is the success."""
    if expression.call == "cbind":
        if family.support != "trials":
            raise FormulaError(
                f"{expression.text} needs the family 'binomial', not {family.name!r}."
            )
        successes, failures = (_counts(expression.argument(j), table, family) for j in (0, 1))
        if not (successes.any() and failures.any()):
            lacking = "failures" if successes.any() else "successes"
            raise DataError(f"{expression.text} has no {lacking}, so there is nothing to fit.")
        return Response(successes, successes + failures), []

    notes = []
    if family.support in ("binary", "trials"):
        values, success = _outcomes(expression, table, family)
        notes = [f"A success is {success}."]
    elif variables.is_factor(expression, table):
        raise DataError(
            f"A {family.name} response is a number, but {expression.text} holds labels. For two "
            "labels, use the family 'bernoulli'."
        )
    elif family.support == "count":
        values = _counts(expression, table, family)
    else:
        values = expressions.numbers(expression, table, {})
    if np.ptp(values) == 0:
        raise DataError(f"The response {expression.text} has the same value in every row.")
    return Response(values), notes


def _outcomes(expression: Expression, table: Table, family: Family) -> tuple[np.ndarray, str]:
    state: State = {}
    if variables.is_factor(expression, table):
        levels = variables.learn_levels(expression, table, state)
        if len(levels) > 2:
            raise DataError(
                f"A {family.name} response has two values, but {expression.text} has "
                f"{len(levels)}: {listed(levels)}."
            )
        codes = variables.codes(expression, table, state)
        return codes.astype(float), f"{expression.text} = {levels[-1]!r}"
    values = expressions.numbers(expression, table, state)
    wrong = (values != 0) & (values != 1)
    if wrong.any():
        raise DataError(
            f"A {family.name} response is 0 or 1, but {expression.text} is "
            f"{values[wrong.argmax()]:g} in {table.place(wrong.argmax())}. Write a comparison "
            "such as 'y > 1 ~ ...', or for counts use 'cbind(successes, failures) ~ ...' with "
            "the family 'binomial'."
        )
    simple = expression.columns == (expression.text.strip("`"),)
    return values, f"{expression.text} = 1 (true)" if simple else expression.text


def _counts(expression: Expression, table: Table, family: Family) -> np.ndarray:
    values = expressions.numbers(expression, table, {})
    whole = np.round(values)
    # A proportion times its trials is a whole number only up to rounding.
    wrong = (whole < 0) | (np.abs(values - whole) > 1e-6) | (whole > 2**53)
    if wrong.any():
        value = values[wrong.argmax()]
        hint = " Are there more successes than trials?" * int(
            value < 0 and family.support == "trials"
        )
        raise DataError(
            f"A {family.name} count is a whole number that is not negative, but "
            f"{expression.text} is {value:.10g} in {table.place(wrong.argmax())}.{hint}"
        )
    return whole
