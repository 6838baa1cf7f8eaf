"""The values of a term's variables: numbers, factors, polynomials and splines."""

import ast
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
lazy from scipy.interpolate import BSpline

from platewise.errors import DataError, FormulaError, listed, nearest
from platewise.io import partition
from platewise.io.moments import Moments
from platewise.io.tables import labels
from platewise.io.tables.table import Labels, Table
from platewise.mixed.formula import calls, evaluation, expressions, spellings
from platewise.mixed.formula.coding import Columns, Factor
from platewise.mixed.formula.expressions import Expression, State

_MAX_DEGREE, _MAX_COLUMNS = 20, 100
_THINNING = 64

_Argument = Callable[[Table], np.ndarray]


def options(expression: Expression) -> dict[str, Any]:
    """Read the options of a basis or a factor, which are constants and are never evaluated."""
    if expression.call == "poly":
        if not isinstance(raw := calls.constant(expression.option("raw"), False), bool):
            raise FormulaError(f"raw must be TRUE or FALSE in {expression.text}.")
        return {"degree": _whole(expression, "degree", range(1, _MAX_DEGREE + 1)), "raw": raw}
    if expression.call == "ns":
        return {"df": _whole(expression, "df", range(1, _MAX_COLUMNS + 1)), "degree": 3}
    if expression.call == "bs":
        degree = _whole(expression, "degree", range(1, 6), 3)
        df = _whole(expression, "df", range(degree, _MAX_COLUMNS + 1), degree)
        return {"df": df, "degree": degree}
    return _factor_options(expression) if expression.call in calls.FACTORS else {}


def _factor_options(expression: Expression) -> dict[str, Any]:
    found: dict[str, Any] = {}
    inner = expression.argument(0)
    if inner.call in calls.FACTORS and options(inner).keys() & {"sum", "baseline"}:
        raise FormulaError(f"Give the contrasts in the outermost call of {expression.text}.")
    match expression.option("contrasts"):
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
    if (node := expression.option("levels")) is not None:
        if (levels := calls.constants(node)) is None:
            raise FormulaError(f"The levels in {expression.text} must be a list like ['a', 'b'].")
        found["levels"] = list(map(str, levels))
    if expression.call == "relevel":
        found["first"] = calls.constant(expression.option("ref"))
        if type(found["first"]) not in (str, int):
            raise FormulaError(f"{expression.text} needs a level, as in relevel(f, ref='b').")
    return found


def _whole(expression: Expression, name: str, allowed: range, default: int | None = None) -> int:
    value = calls.constant(expression.option(name), default)
    if isinstance(value, int) and value in allowed:
        return value
    raise FormulaError(f"{expression.text} needs a {name} from {allowed[0]} to {allowed[-1]}.")


def layers(expression: Expression) -> list[Expression]:
    """Return an expression, and each in turn that a call such as `factor` wraps."""
    found = [expression]
    while found[-1].call in calls.FACTORS:
        found.append(found[-1].argument(0))
    return found


def is_factor(expression: Expression, table: Table) -> bool:
    """Decide, from the training rows, whether an expression is a factor."""
    if isinstance(expression.node, ast.Name) and expression.columns:
        return table.is_factor(expression.node.id)
    return expressions.has_labels(expression.node)


def is_boolean(expression: Expression, table: Table) -> bool:
    """Tell whether an expression is true or false, and so is coded as a factor is."""
    inner = expression.argument(0) if expression.call == "I" else expression
    if isinstance(inner.node, ast.Name) and inner.columns:
        return table.is_boolean(inner.node.id)
    return expressions.is_logical(inner.node)


def is_coded(variable: Expression, state: State) -> bool:
    """Tell whether a variable was learned to be a factor or a boolean."""
    return not {"levels", "boolean"}.isdisjoint(state.get(variable.text, {}))


def margins(term: tuple[Expression, ...], factors: Collection[str]) -> Iterator[frozenset[str]]:
    """Yield the variables of a term without each subset of some of its factors."""
    product = frozenset(each.text for each in term)
    for size in range(len(factors) + 1):
        yield from map(product.difference, itertools.combinations(sorted(factors), size))


def learn_levels(expression: Expression, table: Table, state: State) -> list[str]:
    """Record a factor's levels in `state`, and return them."""
    found = evaluation.labels(expression, _witnesses(expression, table, state), state)
    levels, (*outer, inner) = found.levels, layers(expression)
    if isinstance(inner.node, ast.Name) and not any(x.call in calls.VERBATIM for x in outer):
        spellings.require_distinct(inner.node.id, levels)
    for layer in reversed(outer):
        levels = _reordered(layer, levels, found.numeric)
    state[expression.text] = {"levels": levels, "numeric": found.numeric}
    return levels


def _reordered(expression: Expression, levels: list[str], numeric: bool) -> list[str]:
    chosen = options(expression)
    if "levels" in chosen:
        each_once = Labels(np.arange(len(levels)), levels, numeric)
        rank = labels.Known(chosen["levels"], False).match(each_once)
        if rank.min() < 0:
            raise DataError(f"{expression.text} leaves out the level {levels[rank.argmin()]!r}.")
        return [levels[index] for index in np.argsort(rank)]
    if (first := chosen.get("first")) is None:
        return levels
    # As in R, a number is a place among the levels.
    if isinstance(first, int) and not 1 <= first <= len(levels):
        raise DataError(
            f"{expression.text} asks for level number {first} of {len(levels)}. For the level "
            f"of that name, write '{first}'."
        )
    index = first - 1 if isinstance(first, int) else _place(first, expression, levels, numeric)
    return [levels[index], *levels[:index], *levels[index + 1 :]]


def _place(baseline: str, expression: Expression, levels: list[str], numeric: bool) -> int:
    [index] = labels.Known(levels, numeric).match(Labels(np.zeros(1, int), [baseline], False))
    if index < 0:
        hint = nearest(baseline, levels)
        raise DataError(f"The baseline of {expression.text} is not in the data. {hint}")
    return index


def _witnesses(expression: Expression, table: Table, state: State) -> Table:
    """Return rows that have every level of the whole table between them."""
    if table.whole is None:
        return table

    def of(batch: Table) -> Any:
        firsts = np.unique(evaluation.labels(expression, batch, state).codes, return_index=True)[1]
        return partition.to_arrow(batch, firsts)

    evaluation.labels(expression, table, state)
    return partition.from_arrow(table.over(of), table.source)


def codes(expression: Expression, table: Table, state: State) -> np.ndarray:
    """Return each row's index among the levels that were learned."""
    learned, found = state[expression.text], evaluation.labels(expression, table, state)
    matched = labels.Known(learned["levels"], learned["numeric"]).match(found)
    if matched.min() < 0:
        position = matched.argmin()
        raise DataError(
            f"{expression.text} is {found.levels[found.codes[position]]!r} in "
            f"{table.place(position)}, but the fit only saw {listed(learned['levels'])}."
        )
    return matched


def values(expression: Expression, table: Table, state: State) -> Columns | Factor:
    """Evaluate a variable to its columns, or to a factor that is still to be coded."""
    text = expression.text
    if "levels" in state.get(text, {}):
        return _factor(expression, codes(expression, table, state), state)
    if expression.call in calls.BASES:
        try:
            basis = _basis(expression, table, state).T
        except np.linalg.LinAlgError as error:
            raise DataError(f"The values in {text} are too extreme. Rescale them.") from error
        return Columns(names=[f"{text}[{j + 1}]" for j in range(len(basis))], values=basis)
    numbers = evaluation.numbers(expression, table, state)
    if "boolean" not in state.get(text, {}):
        return Columns(names=[text], values=numbers[None])
    if (wrong := (numbers != 0) & (numbers != 1)).any():
        raise DataError(f"{text} is neither true nor false in {table.place(wrong.argmax())}.")
    indicators = [f"{text}[False]", f"{text}[True]"]
    return Factor(codes=numbers.astype(int), indicators=indicators, contrasts=[text, text])


def _factor(expression: Expression, codes: np.ndarray, state: State) -> Factor:
    learned, chosen = state[expression.text], options(expression)
    levels, is_sum = learned["levels"], "sum" in chosen
    baseline = len(levels) - 1 if is_sum else 0
    if "baseline" in chosen:
        baseline = int(_place(chosen["baseline"], expression, levels, learned["numeric"]))
    return Factor(
        codes=codes,
        indicators=[f"{expression.text}[{level}]" for level in levels],
        contrasts=[f"{expression.text}[{'S' if is_sum else 'T'}.{level}]" for level in levels],
        baseline=baseline,
        is_sum=is_sum,
    )


def _basis(call: Expression, table: Table, state: State) -> np.ndarray:
    """Evaluate `poly`, `bs` or `ns`, without the constant. What `state` lacks is learned.

    Polynomials are orthonormal, and splines have their knots at quantiles of the training rows.
    """

    def x(rows: Table) -> np.ndarray:
        return evaluation.numbers(call.argument(0), rows, state)

    values, text, chosen = x(table), call.text, options(call)
    degree, natural = chosen["degree"], call.call == "ns"
    if chosen.get("raw"):
        return np.column_stack([values**power for power in range(1, degree + 1)])
    if call.call == "poly":
        learned = state.get(text) or state.setdefault(text, _polynomial(x, table, text, degree))
        powers = _powers(values, learned["center"], learned["scale"], degree)
        return (powers @ np.array(learned["weights"]))[:, 1:]
    if text not in state:
        df, some = chosen["df"], values if table.whole is None else _thinned(x, table)
        knots = np.quantile(some, np.linspace(0, 1, df - (1 if natural else degree) + 2))
        if len(np.unique(some)) <= df or np.diff(knots).min() <= 0:
            raise DataError(f"{text} has too few different values for {df} degrees of freedom.")
        state[text] = {"knots": knots.tolist()}
    return _spline(values, state[text]["knots"], degree=degree, natural=natural)


def _powers(x: np.ndarray, center: float, scale: float, degree: int) -> np.ndarray:
    return np.vander((x - center) / scale, degree + 1, increasing=True)


def _polynomial(x: _Argument, table: Table, text: str, degree: int) -> dict[str, Any]:
    """Find the weights that make the powers orthonormal, by a QR decomposition in batches."""

    def survey(batch: Table) -> tuple[Moments, np.ndarray]:
        distinct = np.unique(values := x(batch))
        return Moments.of(values[:, None]), np.r_[distinct[: degree + 1], distinct[-1]]

    moments, some = zip(*table.over(survey), strict=True)
    if len(distinct := np.unique(np.concatenate(some))) <= degree:
        raise DataError(f"{text} needs more than {degree} different values.")
    center, scale = float(Moments.joined(moments).mean[0]), float(np.ptp(distinct) / 2)
    triangles = table.over(lambda rows: np.linalg.qr(_powers(x(rows), center, scale, degree), "r"))
    r = np.linalg.qr(np.vstack(triangles), "r")
    weights = np.linalg.inv(r * np.sign(np.diag(r))[:, None])
    return {"center": center, "scale": scale, "weights": weights.tolist()}


def _thinned(x: _Argument, table: Table) -> np.ndarray:
    """Return evenly spaced order statistics of each batch, and the two ends."""

    def of(batch: Table) -> tuple[np.ndarray, np.ndarray]:
        values = np.sort(x(batch))
        return values[_THINNING // 2 :: _THINNING].copy(), values[[0, -1]]

    inner, ends = map(np.concatenate, zip(*table.over(of), strict=True))
    return np.r_[ends.min(), inner, ends.max()]


def _spline(x: np.ndarray, knots: list[float], *, degree: int, natural: bool) -> np.ndarray:
    """Beyond the outer knots a natural spline is straight, and any other carries its curve on."""
    padded = np.pad(knots, degree, "edge")
    spline = BSpline(padded, np.eye(len(padded) - degree - 1)[:, 1:], degree)
    if not natural:
        return spline(x)
    linear_at_ends = np.linalg.qr(spline([knots[0], knots[-1]], 2).T, "complete").Q[:, 2:]
    inside = np.clip(x, knots[0], knots[-1])
    return (spline(inside) + (x - inside)[:, None] * spline(inside, 1)) @ linear_at_ends
