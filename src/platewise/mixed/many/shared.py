"""What the responses share: a formula's right side, its options and its table, checked once."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from platewise.errors import FormulaError, require_whole_number
from platewise.inference.budget import Budget
from platewise.io.pieces import Pieces
from platewise.io.resources import Resources
from platewise.io.tables.table import Table
from platewise.mixed import fitting
from platewise.mixed.families import Family
from platewise.mixed.formula import design, expressions, parser
from platewise.mixed.formula.parser import Formula
from platewise.mixed.many.responses import Column
from platewise.report.summary import Summary
from platewise.runtime.executor import Executor

_DEFAULT_FIT: dict[str, Any] = {"method": None, "batch_size": None, "budget": Budget()}


class Shared(NamedTuple):
    """All that `platewise.fit` would be given, but for the response."""

    formula: Formula
    table: Table
    options: fitting.Options
    ml: bool
    seed: int

    @staticmethod
    def of(
        text: str,
        texts: dict[str, str],
        data: Any,
        options: fitting.Options,
        *,
        ml: bool,
        seed: int,
    ) -> Shared:
        require_whole_number("seed", seed, least=0)
        formula = _parse(text, texts)
        table = formula.read(data)
        formula = formula.for_columns(table.source.names)
        for name in formula.columns[1:]:
            # Each column is then found and parsed once.
            table.missing(name)
        return Shared(formula, table=table, options=options, ml=ml or options.reml, seed=seed)

    @property
    def family(self) -> Family:
        return fitting.checked_family(self.formula, self.options, self.ml, _DEFAULT_FIT)

    @property
    def has_built_in_family(self) -> bool:
        return isinstance(self.options.family, str)

    def including(self, column: Column) -> tuple[Formula, Table]:
        """Return the formula and the table of one response."""
        if isinstance(column.cells, Exception):
            raise column.cells
        name = text = str(column.label)
        # The design may have a column of that name.
        while name in self.table.source.columns:
            name += "_"
        response = dataclasses.replace(expressions.column(name), text=text)
        formula = dataclasses.replace(self.formula, response=response)
        return formula, self.table.including(name, column.cells)

    def fit(self, column: Column) -> Summary:
        """Fit one response as `platewise.fit` would."""
        formula, table = self.including(column)
        how = _DEFAULT_FIT | {"ml": self.ml, "seed": self.seed, "executor": Executor()}
        return fitting.fit(formula, Pieces.of(table), self.options, Resources(), **how).summary()

    def rehearsed(self) -> tuple[fitting.Prepared, design.TrainingRows]:
        """Prepare a stand-in response that has no faults, so that any refusal is of the rest."""
        family, (formula, table) = self.family, self._including(self._stand_in())
        training = design.training_rows(formula, Pieces.of(table))
        # The names that priors can have depend on an ordered response's levels.
        has_priors = not (self.ml or family.response_type.is_ordered)
        priors = (self.options.priors or {}) if has_priors else None
        return fitting.prepare(formula, family, priors, training, Resources()), training

    def _including(self, values: np.ndarray) -> tuple[Formula, Table]:
        return self.including(Column(number=0, label="each response", cells=pa.array(values)))

    def _stand_in(self) -> np.ndarray:
        count, response_type = len(self.table), self.family.response_type
        if not response_type.is_discrete:
            return np.random.default_rng(0).uniform(0.1, 0.9, count)
        values = np.zeros(count)
        usable = design.usable_rows(*self._including(values))[0]
        values[usable.rows[::2]] = 1
        if response_type.has_trials and self.formula.weights:
            trials = usable.numbers(self.formula.weights[0])
            values[usable.rows] = (trials + values[usable.rows]) // 2 / trials
        return values


def _parse(text: str, texts: dict[str, str]) -> Formula:
    """Parse a formula that has no left side."""
    if not text.lstrip().startswith("~"):
        raise FormulaError(
            "The responses are given apart, so write the formula like '~ x + (1 | group)', not "
            f"{text!r:.200}."
        )
    formula = parser.parse("response " + text.lstrip(), **texts)
    return dataclasses.replace(formula, texts=formula.texts | {"formula": text})
