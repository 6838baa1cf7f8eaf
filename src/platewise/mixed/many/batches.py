"""Maxima of a small design with at most one factor, for a batch of responses at a time.

What depends on the design alone is worked out once, and the searches share their sweeps.
"""

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from platewise.inference import lockstep
from platewise.inference.result import Result
from platewise.integrate.grouped.linear.layout import ROWS_IN_A_CALL
from platewise.integrate.grouped.responses import ResponseLanes
from platewise.mixed import fitting
from platewise.mixed.build import assembly, identification, pieces
from platewise.mixed.build.model import MixedModel
from platewise.mixed.build.standard import Standard
from platewise.mixed.formula.design import TrainingRows
from platewise.mixed.formula.groupings import Grouping
from platewise.mixed.many.responses import Column
from platewise.mixed.many.results import Outcome
from platewise.mixed.many.shared import Shared
from platewise.mixed.maximum import diagnostics, intervals, sampling_distribution, strata
from platewise.montecarlo import quantiles
from platewise.runtime.settings import keep_freed_memory, usual_arithmetic


class Batcher(NamedTuple):
    """The design of the table's usable `rows`."""

    shared: Shared
    rows: np.ndarray
    standard: Standard
    groupings: list[Grouping]
    strata: list[strata.Stratum]

    @staticmethod
    def of(shared: Shared, rehearsal: fitting.Prepared, training: TrainingRows) -> Batcher | None:
        """Return None unless the responses' rows differ only in y, and one search is enough."""
        model, family, formula = rehearsal.model, shared.family, rehearsal.formula
        is_plain = shared.ml and not shared.options.reml and len(model.groups) <= 1
        has_one_mode = (family.log_concave or not model.groups) and len(model.starts) == 1
        is_shared = not (family.response_type.is_ordered or (family.rescales and formula.sides))
        is_small = shared.has_built_in_family and model.num_rows <= ROWS_IN_A_CALL
        if not (is_plain and has_one_mode and is_shared and is_small):
            return None
        if identification.problems(model):
            return None
        grouped = pieces.build(formula, family, rehearsal.state, training, 1, model.rows.cluster)
        return Batcher(
            shared=shared,
            rows=training.batches.first.rows,
            standard=Standard.of(grouped.pieces),
            groupings=grouped.groupings,
            strata=strata.of(model),
        )

    @usual_arithmetic()
    @quantiles.from_scipy()
    def outcomes(self, batch: Iterable[Column]) -> dict[int, Outcome]:
        """Leave any that is incomplete or doubtful to the ordinary fit, which reports errors."""
        keep_freed_memory()
        models, found = {}, {}
        for column in batch:
            with contextlib.suppress(Exception):
                if model := self._model(column):
                    models[column.number] = model
        for is_single in {model.is_single for model in models.values()}:
            alike = [number for number, model in models.items() if model.is_single == is_single]
            with contextlib.suppress(Exception):
                for place, result in self._maxima([models[number] for number in alike]).items():
                    found[alike[place]] = self._outcome(models[alike[place]], result)
        return found

    def _model(self, column: Column) -> MixedModel | None:
        family, (formula, table) = self.shared.family, self.shared.including(column)
        table = dataclasses.replace(table, rows=self.rows)
        if table.missing(formula.response.columns[0]).any():
            return None
        standard = self.standard.with_response(family.read(formula, table, {})[0])
        pieces.require_response(formula, family, standard.plain, self.groupings)
        return assembly.build(standard, family, {x.name: len(x) for x in self.groupings}, None)

    def _maxima(self, models: list[MixedModel]) -> dict[int, Result]:
        both = [model.latent_gaussian() for model in models]
        lanes = ResponseLanes.of([rows for rows, _ in both], both[0][1].derive)
        starts = np.array([model.starts[0] for model in models])
        return lockstep.maxima(np.random.default_rng(self.shared.seed), lanes, starts)

    def _outcome(self, model: MixedModel, result: Result) -> Outcome:
        sampling = sampling_distribution.of(model, result, self.strata)
        problems = diagnostics.examined(model, result, sampling, result.draws).problems
        values = intervals.wald(model, result.centre, sampling)
        parameters = dict(zip(model.reported_names, values, strict=True))
        return Outcome.of(parameters, problems, model.num_rows)
