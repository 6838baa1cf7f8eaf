"""What the responses share: a formula's right side, its options and its table, checked once."""

import dataclasses
from collections.abc import Hashable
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
from platewise.report.summary import Summary
from platewise.runtime.executor import Executor

_DEFAULT_FIT: dict[str, Any] = {"method": None, "batch_size": None, "budget": Budget()}


def _parse(text: str, texts: dict[str, str]) -> Formula:
    """Parse a formula that has no left side."""
    if not text.lstrip().startswith("~"):
        raise FormulaError(
            f"The responses are given apart, so write the formula like '~ x + (1 | group)', not "
            f"{text!r:.200}."
        )
    formula = parser.parse("response " + text.lstrip(), **texts)
    return dataclasses.replace(formula, texts=formula.texts | {"formula": text})


class Shared(NamedTuple):
    """All that `platewise.fit` would be given, but for the response."""

    formula: Formula
    table: Table
    family: Family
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
        formula = _parse(text, texts)
        require_whole_number("seed", seed, least=0)
        family = fitting.checked_family(formula, options, ml := ml or options.reml, _DEFAULT_FIT)
        table = formula.read(data)
        formula = formula.for_columns(table.source.names)
        for name in formula.columns[1:]:
            # Each column is then checked and parsed once.
            table.missing(name)
        return Shared(formula, table, family=family, options=options, ml=ml, seed=seed)

    def including(self, label: Hashable, cells: pa.Array) -> tuple[Formula, Table]:
        """Return the formula and the table of one response."""
        source, name = self.table.source, str(label)
        # The design may have a column of that name.
        while name in source.columns or name in self.formula.columns[1:]:
            name += "_"
        response = dataclasses.replace(expressions.column(name), text=str(label))
        formula = dataclasses.replace(self.formula, response=response)
        return formula, self.table.including(name, cells)

    def fit(self, label: Hashable, cells: pa.Array) -> Summary:
        """Fit one response as `platewise.fit` would."""
        formula, table = self.including(label, cells)
        how = _DEFAULT_FIT | {"ml": self.ml, "seed": self.seed, "executor": Executor()}
        return fitting.fit(formula, Pieces.of(table), self.options, Resources(), **how).summary()

    def rehearsed(self) -> fitting.Prepared:
        """Prepare a stand-in response that has no faults, so that any refusal is of the rest."""
        formula, table = self.including("response", pa.array(self._stand_in()))
        training = design.training_rows(formula, Pieces.of(table))
        # The names of an ordered response's parameters depend on its levels.
        is_named = not (self.ml or self.family.response_type.is_ordered)
        priors = self.options.priors or {} if is_named else None
        return fitting.prepare(formula, self.family, priors, training, Resources())

    def _stand_in(self) -> np.ndarray:
        count, response_type = len(self.table), self.family.response_type
        if not response_type.is_discrete:
            return np.random.default_rng(0).uniform(0.1, 0.9, count)
        values = np.zeros(count)
        usable = design.usable_rows(*self.including("response", pa.array(values)))[0]
        values[usable.rows[::2]] = 1
        if response_type.has_trials and self.formula.weights:
            trials = usable.numbers(self.formula.weights[0])
            values[usable.rows] = (trials + values[usable.rows]) // 2 / trials
        return values
