"""Read the response, and check it against the family's support."""

import ast

import numpy as np

from platewise.errors import DataError, FormulaError, listed
from platewise.io.tables.table import Table, quoted
from platewise.mixed.families import Family, Response
from platewise.mixed.formula import evaluation, expressions, variables, weights
from platewise.mixed.formula.expressions import Expression, State
from platewise.mixed.formula.parser import Formula

_MAX_LEVELS = 30
_RANGES = {"positive": (np.inf, "above 0"), "unit": (1, "strictly between 0 and 1")}


def read(
    formula: Formula, table: Table, family: Family, state: State
) -> tuple[Response, list[str]]:
    """Return the response, and a note on how it was coded. What `state` lacks is learned."""
    expression, notes = formula.response, []
    if formula.precisions and not family.rescales:
        raise weights.no_precision(formula.precisions[0], family.name)
    has_counts = formula.weights and not formula.precisions
    repeats = table.numbers(formula.weights[0]) if has_counts else None
    untyped = [weights.AS_FREQUENCIES] * bool(has_counts and "weight_type" not in formula.texts)
    if expression.call == "cbind":
        if family.support != "trials":
            raise FormulaError(
                f"{expression.text} needs the family 'binomial', not {family.name!r}."
            )
        halves = map(expression.argument, (0, 1))
        successes, failures = (_counts(each, table, family, state) for each in halves)
        return Response(successes, successes + failures, repeats), untyped
    if family.support == "trials" and repeats is not None:
        return _proportions(expression, table, family, state, repeats)

    if family.support in ("binary", "trials"):
        values, success = _outcomes(expression, table, family, state)
        notes = [f"A success is {success}."]
    elif family.support == "ordered":
        values = _ordered(expression, table, state)
        notes = [f"The order is {' < '.join(state[expression.text]['levels'])}."]
    elif variables.is_factor(expression, table):
        raise DataError(
            f"A {family.name} response is a number, but {expression.text} holds labels. For two "
            "labels, use the family 'bernoulli'."
        )
    elif family.support == "count":
        values = _counts(expression, table, family, state)
    else:
        values = evaluation.numbers(expression, table, state)
    if family.support in _RANGES:
        most, allowed = _RANGES[family.support]
        if (wrong := (values <= 0) | (values >= most)).any():
            raise DataError(
                f"A {family.name} response is {allowed}, but {expression.text} is "
                f"{values[wrong.argmax()]:g} in {table.place(wrong.argmax())}."
            )
    trials = np.ones(len(values)) if family.support == "trials" else None
    return Response(values, trials, repeats), notes + untyped


def trial_columns(formula: Formula, family: Family) -> list[str]:
    """Name the columns that a new response needs, though its mean does not."""
    if family.support != "trials":
        return formula.precisions
    return list(formula.response.columns) if formula.response.call == "cbind" else formula.weights


def trials(formula: Formula, table: Table, family: Family) -> np.ndarray:
    if formula.response.call == "cbind":
        return np.add(*(_counts(formula.response.argument(j), table, family, {}) for j in (0, 1)))
    counts = [_counts(expressions.column(name), table, family, {}) for name in formula.weights]
    return counts[0] if counts else np.ones(len(table))


def extremes(response: Response) -> np.ndarray:
    """Return the greatest value and its negative, and the most failures and trials."""
    values, trials = response.values, np.ones(1) if response.trials is None else response.trials
    return np.array([values.max(), -values.min(), (trials - values).max(), trials.max()])


def require_variation(expression: Expression, extremes: list[np.ndarray]) -> None:
    """Refuse a response that is constant, given the `extremes` of its pieces."""
    greatest, minus_least, failures, trials = np.max(extremes, axis=0)
    if trials == 1:
        if greatest == -minus_least:
            raise DataError(f"The response {expression.text} has the same value in every row.")
    elif not (greatest and failures):
        lacking = "failures" if greatest else "successes"
        raise DataError(f"{expression.text} has no {lacking}, so there is nothing to fit.")


def _proportions(
    expression: Expression, table: Table, family: Family, state: State, trials: np.ndarray
) -> tuple[Response, list[str]]:
    if variables.is_factor(expression, table):
        shares, success = _outcomes(expression, table, family, state)
    else:
        shares, success = evaluation.numbers(expression, table, state), expression.text
    counts = np.array([shares * trials, (1 - shares) * trials])
    if (wrong := _is_no_count(counts).any(axis=0)).any():
        row = wrong.argmax()
        raise DataError(
            f"With weights, a {family.name} response is the share of that many trials, but "
            f"{shares[row]:.10g} of {trials[row]:g} in {table.place(row)} is no whole number of "
            "them. Give the share in full, or write cbind(successes, failures)."
        )
    note = f"The weights are trials, of which {success} is the share of successes."
    return Response(np.round(counts[0]), np.round(trials)), [note]


def _ordered(expression: Expression, table: Table, state: State) -> np.ndarray:
    if expression.text not in state:
        levels = variables.learn_levels(expression, table, state)
        *outer, inner = variables.layers(expression)
        name = inner.columns[0] if isinstance(inner.node, ast.Name) else None
        is_declared = any("levels" in variables.options(each) for each in outer)
        is_declared |= name is not None and table.declares_order(name)
        if len(levels) > 2 and variables.is_factor(inner, table) and not is_declared:
            raise DataError(
                f"The labels of {expression.text} have no order. Give it, as in "
                f"C({quoted(name) if name else inner.text}, levels={levels[:3]})."
            )
        if len(levels) > _MAX_LEVELS:
            raise DataError(
                f"An ordinal response has at most {_MAX_LEVELS} values, but {expression.text} "
                f"has {len(levels)}."
            )
    return variables.codes(expression, table, state).astype(float)


def _outcomes(
    expression: Expression, table: Table, family: Family, state: State
) -> tuple[np.ndarray, str]:
    if variables.is_factor(expression, table):
        learned = state.get(expression.text)
        levels = learned["levels"] if learned else variables.learn_levels(expression, table, state)
        if len(levels) > 2:
            raise DataError(
                f"A {family.name} response has two values, but {expression.text} has "
                f"{len(levels)}: {listed(levels)}."
            )
        codes = variables.codes(expression, table, state)
        return codes.astype(float), f"{expression.text} = {levels[-1]!r}"
    values = evaluation.numbers(expression, table, state)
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


def _counts(expression: Expression, table: Table, family: Family, state: State) -> np.ndarray:
    values = evaluation.numbers(expression, table, state)
    if (wrong := _is_no_count(values)).any():
        value = values[wrong.argmax()]
        hint = " Are there more successes than trials?" * int(
            value < 0 and family.support == "trials"
        )
        raise DataError(
            f"A {family.name} count is a whole number that is not negative, but "
            f"{expression.text} is {value:.10g} in {table.place(wrong.argmax())}.{hint}"
        )
    return np.round(values)


def _is_no_count(values: np.ndarray) -> np.ndarray:
    # A proportion times its trials is a whole number only up to rounding.
    whole = np.round(values)
    return (whole < 0) | (np.abs(values - whole) > 1e-6) | (whole > 2**53)
