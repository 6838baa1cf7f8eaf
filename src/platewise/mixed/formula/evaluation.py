"""A small interpreter, which gives a checked expression's value in each row of a table."""

import ast
import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from platewise.errors import DataError, FormulaError, nearest
from platewise.io.moments import Moments
from platewise.io.tables.labels import compact
from platewise.io.tables.table import Labels, Table
from platewise.mixed.formula import calls, expressions, groupings, limits, spellings
from platewise.mixed.formula.expressions import OPERATORS, Expression, State
from platewise.mixed.formula.groupings import Grouping


@np.errstate(all="ignore")
def numbers(expression: Expression, table: Table, state: State) -> np.ndarray:
    """Evaluate to one finite number for each row. Calls that `state` lacks are learned."""
    values = _Interpreter(expression, table, state).number(expression.node)
    values = np.broadcast_to(values, len(table))
    require_moderate([expression.text], values[:, None], table)
    return values


@np.errstate(all="ignore")
def labels(expression: Expression, table: Table, state: State) -> Labels:
    """Evaluate to a label for each row. The levels are sorted, unless a column declares them."""
    return _Interpreter(expression, table, state).label(expression.node)


def is_complete(table: Table, columns: Iterable[str]) -> np.ndarray:
    return ~functools.reduce(np.logical_or, map(table.missing, columns), np.zeros(len(table), bool))


def require_moderate(names: list[str], columns: np.ndarray, table: Table) -> None:
    """Refuse a value that is not a number, or whose square could not be summed."""
    largest = limits.LARGEST_VALUE
    if not (-largest <= columns.min(initial=0) and columns.max(initial=0) <= largest):
        row, column = np.argwhere(~(np.abs(columns) <= largest))[0]
        value = columns[row, column]
        advice = f" Beyond {largest:g} it is too large to compute with. Rescale it."
        raise DataError(
            f"{names[column]} is {value:g} in {table.place(row)}.{advice * math.isfinite(value)}"
        )


@dataclasses.dataclass(frozen=True)
class _Interpreter:
    whole: Expression
    table: Table
    state: State

    def number(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name):
                return self.table.numbers(name) if name in self.whole.columns else np.float64(np.pi)
            case ast.Constant(int() | float() as value):
                return np.float64(value)
            case ast.Compare(left, [op], [ast.Constant(str(label))]):
                found = self._has_label(left, [label])
                return found if isinstance(op, ast.Eq) else 1 - found
            case ast.Compare(left, [ast.In()], [ast.List() as listed]):
                members = calls.constants(listed) or []
                if isinstance(members[0], str):
                    return self._has_label(left, members)
                return _or_nan(np.isin(values := self.number(left), members), [values])
            case ast.UnaryOp(op, operand):
                return self._operation(op, [operand])
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._operation(op, [left, right])
            case ast.BoolOp(op, operands):
                return self._operation(op, operands)
        assert isinstance(node, ast.Call)
        return self._call(node, str(calls.name_of(node)))

    def _operation(self, op: ast.AST, nodes: list[ast.expr]) -> np.ndarray:
        function, values = OPERATORS[type(op)], list(map(self.number, nodes))
        result = functools.reduce(function, values) if len(values) > 1 else function(*values)
        return _or_nan(result, values)

    def _call(self, node: ast.Call, name: str) -> Any:
        if name == "ave":
            return self._group_means(node)
        first, *others = map(self.number, calls.operands(node))
        if name in ("as.numeric", "as.integer"):
            self._require_no_factor(node)
        if (base := calls.option(node, "base")) is not None:
            return np.log(first) / np.log(np.float64(calls.constant(base)))
        if name == "round":
            return np.round(first, int(calls.constant(calls.option(node, "digits"), 0)))
        if name in calls.ELEMENTWISE:
            return calls.ELEMENTWISE[name](first, *others)
        if (key := ast.unparse(node)) not in self.state:
            self.state[key] = (self._summary if name in calls.SUMMARIES else self._units)(node)
        learned = self.state[key]
        if name in calls.SUMMARIES:
            return np.float64(learned["value"])
        return (first - learned["center"]) / learned["scale"]

    def _require_no_factor(self, node: ast.Call) -> None:
        inner = node.args[0]
        is_column = isinstance(inner, ast.Name) and inner.id in self.whole.columns
        if is_column and self.table.declares_order(ast.unparse(inner)):
            raise FormulaError(
                f"In R, {ast.unparse(node)} is the place of a factor's level, and not its value. "
                "Compute the one that you mean as a column."
            )

    def _units(self, node: ast.Call) -> dict[str, float]:
        """Learn what `scale` or `center` takes off, and divides by."""
        inner = self.whole.part(node.args[0])
        moments = Moments.joined(
            self.table.over(lambda x: Moments.of(numbers(inner, x, self.state)[:, None]))
        )
        mean, count = float(moments.mean[0]), moments.num_rows
        center = calls.constant(calls.option(node, "center"), True)
        scale = calls.constant(calls.option(node, "scale"), calls.name_of(node) == "scale")
        center = mean if center is True else float(center)
        # R divides by the root mean square about the centre, which is the sd about the mean.
        shift = (mean - center) * math.sqrt(count / max(count - 1, 1))
        scale = math.hypot(moments.sd[0], shift) if scale is True else float(scale)
        return {"center": center, "scale": scale or 1.0}

    def _summary(self, node: ast.Call) -> dict[str, float]:
        inner = self.whole.part(node.args[0])
        values = self.table.over(lambda x: numbers(inner, _every_row(x, inner), self.state))
        return {"value": float(calls.SUMMARIES[str(calls.name_of(node))](np.concatenate(values)))}

    def _group_means(self, node: ast.Call) -> np.ndarray:
        """A group that the fit saw keeps its mean. A new one has the mean of its rows here."""
        call, names = self.whole.part(node), tuple(map(ast.unparse, node.args[1:])) or ("",)
        values, found = self._with_groups(node)
        if call.text not in self.state:

            def sums(batch: Table) -> pd.DataFrame:
                every = dataclasses.replace(self, table=_every_row(batch, call))
                values, found = every._with_groups(node)
                grouping, group = groupings.groups_of(names, found)
                totals = {"sum": np.bincount(group, values), "count": np.bincount(group)}
                return pd.DataFrame(totals, pd.MultiIndex.from_arrays(grouping.labels()))

            totals: Any = pd.concat(self.table.over(sums)).groupby(level=[*range(len(names))]).sum()
            ids = [totals.index.get_level_values(j).tolist() for j in range(len(names))]
            for each, column in zip(node.args[1:], ids, strict=False):
                if isinstance(each, ast.Name):
                    spellings.require_distinct(each.id, list(dict.fromkeys(column)))
            means, numeric = (totals["sum"] / totals["count"]).tolist(), [x.numeric for x in found]
            self.state[call.text] = {"groups": ids, "numeric": numeric, "means": means}
        learned = self.state[call.text]
        codes, levels = zip(*(pd.factorize(np.array(x, object)) for x in learned["groups"]))  # noqa: B905
        levels, codes = list(map(compact, levels)), np.column_stack(codes)
        known = Grouping(names, levels=levels, numeric=learned["numeric"], codes=codes)
        place, group = known.match(found), groupings.groups_of(names, found)[1]
        if place.min() < 0 and self.table.source.row_numbers is not None:
            raise DataError(
                f"{call.text} needs all the rows of the new group in "
                f"{self.table.place(place.argmin())}, but this table is read in batches. Give it "
                "as a data frame."
            )
        here = np.bincount(group, values) / np.bincount(group)
        return np.where(place < 0, here[group], np.array(learned["means"])[place])

    def _with_groups(self, node: ast.Call) -> tuple[np.ndarray, list[Labels]]:
        values = numbers(self.whole.part(node.args[0]), self.table, self.state)
        return values, list(map(self.label, node.args[1:] or [ast.Constant("")]))

    def label(self, node: ast.expr) -> Labels:
        match node:
            case ast.Name(name) if name in self.whole.columns:
                return self.table.labels(name)
            case ast.Constant(str(text)):
                return Labels(np.zeros(len(self.table), int), [text], False)
            case ast.Call(_, [inner, *_]) if calls.name_of(node) in calls.FACTORS:
                return self.label(inner)
            case ast.Call(_, [test, yes, no]) if expressions.has_labels(node):
                holds = numbers(self.whole.part(test), self.table, self.state) != 0
                texts = np.empty(len(holds), object)
                for branch, rows in ((yes, holds), (no, ~holds)):
                    codes, levels, _ = self.label(branch)
                    texts[rows] = np.array(levels, object)[codes[rows]]
                levels = sorted(set(texts), key=lambda text: (text.casefold(), text))
                return Labels(pd.Index(levels, object).get_indexer(texts), levels, False)
        values = numbers(self.whole.part(node), self.table, self.state)
        values, codes = np.unique(values + 0.0, return_inverse=True)
        if expressions.is_logical(node):
            return Labels(codes, [str(bool(value)) for value in values], False)
        return Labels(codes, [str(value).removesuffix(".0") for value in values], True)

    def _has_label(self, node: ast.expr, wanted: list[str]) -> np.ndarray:
        """Refuse a label that no training row has, and one that some row spells another way."""
        found, name = self.label(node), ast.unparse(node)
        if unseen := [label for label in wanted if f"{name} has {label}" not in self.state]:
            batches = self.table.over(
                lambda x: dataclasses.replace(self, table=x).label(node).levels
            )
            every = sorted(set().union(*batches))
            for label in unseen:
                if label not in every:
                    raise DataError(f"Column {name!r} never is {label!r}. {nearest(label, every)}")
                is_unique = isinstance(node, ast.Name)
                self.state[f"{name} has {label}"] = {"unique": True} if is_unique else {}
        for label in wanted:
            if self.state[f"{name} has {label}"]:
                others = [x for x in spellings.resembling(label, found.levels) if x not in wanted]
                spellings.require_distinct(name, [label, *others])
        return np.array([level in wanted for level in found.levels], float)[found.codes]


def _or_nan(result: Any, operands: list[Any]) -> np.ndarray:
    """A comparison with NaN is false, which would hide the log of a negative number."""
    return np.where(functools.reduce(np.logical_or, map(np.isnan, operands)), np.nan, result)


def _every_row(table: Table, expression: Expression) -> Table:
    """Return all rows that have an expression's columns. R too takes means before it drops any."""
    every = dataclasses.replace(table, rows=np.arange(table.source.num_rows), whole=None)
    return every.where(is_complete(every, expression.columns))
