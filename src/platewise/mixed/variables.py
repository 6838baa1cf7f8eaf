"""The values of a term's variables: numbers, factors, polynomials and splines."""

import ast
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import contrasts

from platewise.errors import DataError, FormulaError, listed, nearest
from platewise.io import labels, partition
from platewise.io.moments import Moments
from platewise.io.table import Labels, Table
from platewise.mixed import expressions, splines
from platewise.mixed.expressions import BASES, FACTOR_CALLS, Expression, State

_MOST_DEGREE, _MOST_COLUMNS = 20, 100
_THINNING = 64
# This leads every level that formulaic sees, since it drops the columns of names like `__a`.
_LEVEL_MARK = "\x01"


def plain_name(column: str) -> str:
    """Remove the marks from a column's name. A boolean's contrast is named like the boolean."""
    return column.replace("[T.True]", "").replace(_LEVEL_MARK, "")


def options(expression: Expression) -> dict[str, Any]:
    """Read the options of a basis or of `C`, which are constants and are never evaluated."""
    if expression.call == "poly":
        return {"degree": _whole(expression, "degree", range(1, _MOST_DEGREE + 1))}
    if expression.call == "ns":
        return {"df": _whole(expression, "df", range(1, _MOST_COLUMNS + 1)), "degree": 3}
    if expression.call == "bs":
        degree = _whole(expression, "degree", range(1, 6), 3)
        df = _whole(expression, "df", range(degree, _MOST_COLUMNS + 1), degree)
        return {"df": df, "degree": degree}
    if expression.call not in FACTOR_CALLS:
        return {}
    found: dict[str, Any] = {}
    match expression.option(1, "contrasts"):
        case None | ast.Attribute(ast.Name("contr"), "treatment"):
            pass
        case ast.Attribute(ast.Name("contr"), "sum"):
            found["sum"] = True
        case ast.Call(ast.Attribute(ast.Name("contr"), "treatment"), [ast.Constant(base)], []):
            found["baseline"] = str(base)
        case _:
            raise FormulaError(
                f"The contrasts in {expression.text} must be contr.treatment, "
                "contr.treatment('baseline') or contr.sum."
            )
    match expression.option(2, "levels"):
        case None:
            pass
        case ast.List(items) if all(isinstance(item, ast.Constant) for item in items):
            found["levels"] = [str(ast.literal_eval(item)) for item in items]
        case _:
            raise FormulaError(f"The levels in {expression.text} must be a list like ['a', 'b'].")
    return found


def _whole(expression: Expression, name: str, allowed: range, default: int | None = None) -> int:
    match expression.option(BASES[str(expression.call)].index(name) + 1, name):
        case ast.Constant(int(value)) if value in allowed:
            return value
        case None if default is not None:
            return default
    raise FormulaError(f"{expression.text} needs a {name} from {allowed[0]} to {allowed[-1]}.")


def is_factor(expression: Expression, table: Table) -> bool:
    """Decide, from the training rows, whether an expression is a factor."""
    if isinstance(expression.node, ast.Name):
        return table.is_factor(expression.node.id)
    return expression.call in FACTOR_CALLS


def is_boolean(expression: Expression, table: Table) -> bool:
    """Tell whether an expression is true or false, and so is coded as a factor is."""
    node = expression.argument(0).node if expression.call == "I" else expression.node
    return (
        table.is_boolean(node.id) if isinstance(node, ast.Name) else isinstance(node, ast.Compare)
    )


def factor(expression: Expression, table: Table, state: State) -> Labels:
    """Return a factor's labels, in the order that its `levels` option gives, if any."""
    inner = expression.argument(0) if expression.call in FACTOR_CALLS else expression
    if isinstance(inner.node, ast.Name):
        return table.labels(inner.node.id)
    values, codes = np.unique(expressions.numbers(inner, table, state), return_inverse=True)
    if isinstance(inner.node, ast.Compare):
        return Labels(codes, [str(bool(value)) for value in values], False)
    return Labels(codes, [str(value).removesuffix(".0") for value in values], True)


def learn_levels(expression: Expression, table: Table, state: State) -> list[str]:
    """Record a factor's levels in `state`, and return them."""
    found = factor(expression, _witnesses(expression, table, state), state)
    levels = found.levels
    if (declared := options(expression).get("levels")) is not None:
        each_once = found._replace(codes=np.arange(len(levels)))
        rank = labels.Known(declared, False).match(each_once)
        if rank.min() < 0:
            raise DataError(f"{expression.text} leaves out the level {levels[rank.argmin()]!r}.")
        levels = [levels[index] for index in np.argsort(rank)]
    state[expression.text] = {"levels": levels, "numeric": found.numeric}
    return levels


def _witnesses(expression: Expression, table: Table, state: State) -> Table:
    """Return rows that have every level of the whole table between them."""
    if table.whole is None:
        return table

    def of(batch: Table) -> Any:
        firsts = np.unique(factor(expression, batch, state).codes, return_index=True)[1]
        return partition.to_arrow(batch, firsts)

    factor(expression, table, state)
    return partition.from_arrow(table.over(of), table.source)


def codes(expression: Expression, table: Table, state: State) -> np.ndarray:
    """Return each row's index among the levels that were learned."""
    learned, found = state[expression.text], factor(expression, table, state)
    matched = labels.Known(learned["levels"], learned["numeric"]).match(found)
    if matched.min() < 0:
        position = matched.argmin()
        raise DataError(
            f"{expression.text} is {found.levels[found.codes[position]]!r} in "
            f"{table.place(position)}, but the fit only saw {listed(learned['levels'])}."
        )
    return matched


def values(expression: Expression, table: Table, state: State) -> Any:
    """Evaluate a variable to something that formulaic can encode."""
    if "levels" in state.get(expression.text, {}):
        return _encodable(expression, codes(expression, table, state), state)
    if expression.call == "poly":
        return _polynomial(expression, table, state)
    if expression.call in BASES:
        return _spline(expression, table, state)
    numbers = expressions.numbers(expression, table, state)
    if "boolean" not in state.get(expression.text, {}):
        return numbers
    if (wrong := (numbers != 0) & (numbers != 1)).any():
        raise DataError(
            f"{expression.text} is neither true nor false in {table.place(wrong.argmax())}."
        )
    return pd.Series(pd.Categorical.from_codes(numbers.astype(int), ["False", "True"]))


def _encodable(expression: Expression, codes: np.ndarray, state: State) -> Any:
    learned, chosen = state[expression.text], options(expression)
    levels = learned["levels"]
    marked = [_LEVEL_MARK + level for level in levels]
    coding = contrasts.SumContrasts() if "sum" in chosen else contrasts.TreatmentContrasts()
    if (baseline := chosen.get("baseline")) is not None:
        wanted = Labels(np.zeros(1, int), [baseline], False)
        [index] = labels.Known(levels, learned["numeric"]).match(wanted)
        if index < 0:
            hint = nearest(baseline, levels)
            raise DataError(f"The baseline of {expression.text} is not in the data. {hint}")
        coding = contrasts.TreatmentContrasts(base=marked[index])
    series = pd.Series(pd.Categorical.from_codes(codes, marked))
    return contrasts.C(series, coding, levels=marked)


def _spline(expression: Expression, table: Table, state: State) -> dict[int, np.ndarray]:
    x = expressions.numbers(expression.argument(0), table, state)
    chosen = options(expression) | {"natural": expression.call == "ns"}
    if expression.text not in state:
        state[expression.text] = splines.learn(
            _quantiles(expression, table, state), expression.text, **chosen
        )
    del chosen["df"]
    return dict(enumerate(splines.basis(x, state[expression.text]["knots"], **chosen).T, 1))


def _quantiles(expression: Expression, table: Table, state: State) -> np.ndarray:
    """Return the argument's values or, for a table in batches, evenly spaced ones and the ends."""
    if table.whole is None:
        return expressions.numbers(expression.argument(0), table, state)

    def of(batch: Table) -> tuple[np.ndarray, np.ndarray]:
        x = np.sort(expressions.numbers(expression.argument(0), batch, state))
        return x[_THINNING // 2 :: _THINNING].copy(), x[[0, -1]]

    inner, ends = map(np.concatenate, zip(*table.over(of), strict=True))
    return np.r_[ends.min(), inner, ends.max()]


def _learn_polynomial(expression: Expression, table: Table, state: State) -> dict[str, Any]:
    def x(batch: Table) -> np.ndarray:
        return expressions.numbers(expression.argument(0), batch, state)

    def survey(batch: Table) -> tuple[Moments, np.ndarray]:
        distinct = np.unique(values := x(batch))
        return Moments.of(values[:, None]), np.r_[distinct[:size], distinct[-1]]

    def triangle(batch: Table) -> Any:
        return np.linalg.qr(np.vander((x(batch) - center) / scale, size, increasing=True), "r")

    size = options(expression)["degree"] + 1
    moments, some = zip(*table.over(survey), strict=True)
    if len(distinct := np.unique(np.concatenate(some))) < size:
        raise DataError(f"{expression.text} needs more than {size - 1} different values.")
    center, scale = float(Moments.joined(moments).mean[0]), float(np.ptp(distinct) / 2)
    r = np.linalg.qr(np.vstack(table.over(triangle)), "r")
    weights = np.linalg.inv(r * np.sign(np.diag(r))[:, None])
    return {"center": center, "scale": scale, "weights": weights.tolist()}


def _polynomial(expression: Expression, table: Table, state: State) -> dict[int, np.ndarray]:
    """Return polynomials that are orthonormal over the training rows, as R's `poly` does."""
    x, degree = (
        expressions.numbers(expression.argument(0), table, state),
        options(expression)["degree"],
    )
    if expression.text not in state:
        state[expression.text] = _learn_polynomial(expression, table, state)
    learned = state[expression.text]
    powers = np.vander((x - learned["center"]) / learned["scale"], degree + 1, increasing=True)
    basis = powers @ np.array(learned["weights"])
    return {power: basis[:, power] for power in range(1, degree + 1)}
