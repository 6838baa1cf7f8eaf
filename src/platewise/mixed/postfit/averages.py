"""Averages of the expected response over a table: marginal effects, contrasts and curves."""

import ast
import copy
import dataclasses
import datetime
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from platewise.errors import DataError, ModelError, nearest, require_choice
from platewise.io.tables import dates
from platewise.io.tables.numerals import BOOLEAN, NUMBER, TRUE
from platewise.io.tables.table import Table
from platewise.mixed.fitted import Fitted
from platewise.mixed.formula import variables
from platewise.mixed.postfit import population, slopes
from platewise.mixed.predictor import Design, GroupChoice
from platewise.montecarlo.quantiles import ndtr
from platewise.montecarlo.streams import stream
from platewise.report.frames import Frame
from platewise.report.summary import Parameter, describe
from platewise.runtime.settings import one_blas_thread
from platewise.runtime.threads import in_parallel

_WORK, _MIN_DRAWS = 2e7, 256
_ONE_SD = tuple(ndtr([-1, 1]))
_MAX_VALUES = 24
_WHOSE = {
    "new": "These are for the population of groups, and not only for those in the data.",
    "known": "These are for the groups in the data, with their own effects, and not for the "
    "population of groups.",
    "zero": "These are for a group whose effects are zero.",
}

By = str | Mapping[str, Sequence[Any]]
"""A predictor to hold at each of its values in turn, or at the listed ones."""


@dataclasses.dataclass(frozen=True)
class Average:
    """A mean over some rows, or a difference of such means.

    Attributes:
        columns: The same mean of eta's kept columns, and then of its offset.
    """

    draws: np.ndarray
    estimate: float
    columns: np.ndarray

    def __sub__(self, other: Average) -> Average:
        return Average(
            draws=self.draws - other.draws,
            estimate=self.estimate - other.estimate,
            columns=self.columns - other.columns,
        )


class Averages:
    """Means over a table's rows. All of them share their draws of the effects."""

    def __init__(
        self, fitted: Fitted, table: Table, *, groups: GroupChoice, scale: str, seed: int
    ) -> None:
        require_choice("scale", scale, ("response", "link"))
        predictor = fitted.predictor
        if (new := predictor.rows(table, groups)) is None:
            raise DataError("No row of the table has every column that a prediction needs.")
        self._predictor, self.table, self._maximum = predictor, new.table, fitted.coefficients
        self._groups: GroupChoice = groups
        self._is_linear = scale == "link" or predictor.is_linear
        self._held: dict[str, Any] = {}
        count = max(int(_WORK / len(new.table)), _MIN_DRAWS)
        self._count = min(count - count % 2, predictor.num_draws)
        self._known = fitted.joint_samplers(stream(seed, "joint effects"), new, self._count)

    def at(self, values: Mapping[str, Any]) -> Average:
        """Average with some predictors set to the same value in every row."""
        return self._mean(self._rows(values))

    def pair(self, first: Mapping[str, Any], second: Mapping[str, Any]) -> list[Average]:
        """Do that for two settings, if the training data could tell them apart."""
        self._predictor.require_estimable(*(rows := (self._rows(first), self._rows(second))))
        return list(map(self._mean, rows))

    def describe(self, average: Average) -> Parameter:
        """Summarise an average. One that is linear in a maximum's coefficients needs no draws."""
        draws, columns, maximum = average.draws, average.columns, self._maximum
        if maximum is not None and self._is_linear:
            fixed = self._fixed(columns)[: len(draws)]
            # The known groups' own intercepts cancel in a difference.
            if np.abs(draws - fixed).max() <= 1e-6 * fixed.std():
                return maximum.describe(columns[None, :-1], columns[-1])[0]
        _, sd, lower, upper = describe(draws)
        # Where the tails are heavy, a few draws decide the variance but not the central interval.
        central = float(np.ptp(np.quantile(draws, _ONE_SD)) / 2)
        if maximum is not None:
            sd = central
        elif not self._is_linear and self._predictor.family.link == "log":
            sd = min(sd, population.MAX_EXCESS * central)
        estimate = min(max(average.estimate, lower), upper)
        return Parameter(estimate=estimate, sd=sd, lower=lower, upper=upper)

    def frame(self, found: dict[tuple, Average], names: list[str | None]) -> pd.DataFrame:
        """Summarise averages whose keys start with a value of `by`, if its name is not None."""
        index = pd.MultiIndex.from_tuples(list(found), names=names)
        index = index.droplevel(0) if names[0] is None else index
        frame = Frame(list(map(self.describe, found.values())), index, pd.Index(Parameter._fields))
        if self._predictor.groupings:
            frame.attrs |= {"groups": self._groups, "note": _WHOSE[self._groups]}
        return frame

    def _rows(self, values: Mapping[str, Any]) -> Design:
        """Set some predictors to one value each, or to an array."""
        table = self.table
        for name in values.keys() & self._held:
            raise ModelError(f"{name!r} cannot be both the predictor that changes and `by`.")
        for name, value in (self._held | dict(values)).items():
            self._require_predictor(name)
            if isinstance(value, str | datetime.date | datetime.timedelta | np.datetime64):
                value = self._from_text(name, str(value))
            if np.shape(value) not in ((), (len(table),)):
                raise ModelError(f"{name!r} must be set to one value, not {value!r}.")
            table = table.assigned(name, value)
        new = self._predictor.rows(table, self._groups)
        if new is None or len(new.table) < len(table):
            raise DataError("A predictor cannot be set to a missing value.")
        return new

    @one_blas_thread()
    def _mean(self, new: Design, weights: np.ndarray | None = None) -> Average:
        """Average the rows' expected responses, each times its weight."""
        predictor, count = self._predictor, len(new.table)
        shares = (np.ones(count) if weights is None else weights) / count
        columns = shares @ np.asarray(new.columns[0])
        if self._is_linear and not self._known:
            draws = self._fixed(columns)
            return Average(draws=draws, estimate=float(draws.mean()), columns=columns)

        @np.errstate(over="ignore")
        def total(rows: np.ndarray) -> np.ndarray:
            linear = predictor.draw(new, rows, self._known, self._count)
            if self._is_linear:
                draws, estimates = linear.eta, linear.eta.mean(axis=1)
            else:
                draws = population.means(predictor, linear)
                estimates = population.estimate(predictor, linear, draws)
            if self._maximum is not None:
                estimates = np.where(new.has_no_group(rows), draws[:, 0], estimates)
            return np.r_[shares[rows] @ estimates, shares[rows] @ draws]

        found = np.sum([*in_parallel(total, list(new.batches(self._count)))], axis=0)
        return Average(draws=found[1:], estimate=float(found[0]), columns=columns)

    def _fixed(self, columns: np.ndarray) -> np.ndarray:
        return self._predictor.linears[0].coefficients @ columns[:-1] + columns[-1]

    def _from_text(self, name: str, text: str) -> Any:
        """Read a setting as the command line gives it, whatever the types of the table."""
        levels = self.levels(name) or []
        if levels and levels[0] is False and re.match(BOOLEAN, text):
            return bool(re.fullmatch(TRUE, text))
        if not levels and re.match(dates.WRITTEN, text):
            if (days := dates.written(pa.array([text]))) is None:
                raise ModelError(f"Write the date {text!r} as year, month and day: 2024-01-31.")
            return days[0]
        if not levels and not re.match(NUMBER, text):
            raise ModelError(f"{name!r} must be set to a number, not {text!r}.")
        return {str(x): x for x in levels}.get(text, text)

    def split(
        self, by: By | None, whole: Table | None = None
    ) -> tuple[str | None, dict[Any, Averages]]:
        """Return a predictor's name, and each value with the averages that hold it there.

        If these rows are a sample, the values are those of the `whole` table.
        """
        if by is None:
            return None, {None: self}
        if isinstance(by, Mapping) and len(by) == 1:
            [(name, values)] = by.items()
            values = np.array(values, object).ravel().tolist()
            if not values or not all(isinstance(each, Hashable) for each in values):
                raise ModelError(f"by must list some single values of {name!r}.")
        elif isinstance(by, str):
            name, levels = by, self.levels(by)
            values = levels or np.unique((whole or self.table).numbers(by))
            if not levels and len(values) > _MAX_VALUES:
                raise ModelError(
                    f"{by!r} has {len(values):,} different values. List those that you want, as in "
                    f"by={{{by!r}: [1, 2]}} or --by {by}=1,2."
                )
        else:
            raise ModelError("by must name one predictor, or be like {'month': [2, 8]}.")
        parts: dict[Any, Averages] = {value: copy.copy(self) for value in values}
        for value, part in parts.items():
            part._held = {name: value}
        return name, parts

    def levels(self, name: str) -> list[Any] | None:
        """Return the values of a predictor that is a factor or has only two, or else None."""
        self._require_predictor(name)
        state = self._predictor.state
        for variable in self._predictor.formula.variables:
            inner = variables.layers(variable)[-1]
            learned = state.get(variable.text, {})
            if isinstance(inner.node, ast.Name) and inner.node.id == name and "levels" in learned:
                numeric = learned["numeric"]
                return [ast.literal_eval(x) if numeric else x for x in learned["levels"]]
        if self.table.is_boolean(name):
            return [False, True]
        if any(key.startswith(f"{name} has ") for key in state):
            return self.table.labels(name).levels
        return [0, 1] if np.unique(self.table.numbers(name)).tolist() == [0, 1] else None

    def effects(self, name: str) -> Iterator[tuple[str, Average]]:
        """Yield each level's difference from the first, or else the slope."""
        if (levels := self.levels(name)) is not None:
            first = self.at({name: levels[0]})
            yield from ((f"{x} - {levels[0]}", self.at({name: x}) - first) for x in levels[1:])
            return
        values = self.table.numbers(name)
        if self._predictor.formula.has_steps(name):
            raised, given = self.pair({name: values + 1}, {})
            yield "+1", raised - given
            return
        base = self._rows({name: values})
        steps = slopes.steps(name, base, lambda x: self._rows({name: x}))
        self._predictor.require_estimable(moved := self._rows({name: values + steps}), base)
        if self._is_linear:
            yield "slope", self._mean(base.slopes_to(moved, steps))
        else:
            yield "slope", self._mean(moved, 1 / steps) - self._mean(base, 1 / steps)

    def _require_predictor(self, name: str) -> None:
        if name not in (names := self._predictor.formula.predictors):
            raise ModelError(f"{name!r} is not a predictor. {nearest(str(name), names)}")
