"""All that a mixed model's fit holds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from platewise.errors import DataError
from platewise.io import batches
from platewise.io.pieces import Pieces
from platewise.io.tables.table import Table
from platewise.mixed.coefficients import Coefficients
from platewise.mixed.effects import LazyEffects, Sampler
from platewise.mixed.formula import design
from platewise.mixed.predictor import Design, Predictor
from platewise.mixed.signature import Signature, are_close
from platewise.report.summary import Parameter, Summary


class Fitted(NamedTuple):
    """The parts of a fit.

    Attributes:
        draws: Those of the reported parameters.
        signature: None for a file of version 1.
        table: The training table, unless the fit was loaded or the table is large.
        profile: Gives the profile limits of a maximum that was not loaded.
        coefficients: Those of a maximum, unless its file is older than version 4. Where there are
            these, the first of the draws is the maximum itself.
    """

    summary: Summary
    draws: np.ndarray
    predictor: Predictor
    effects: LazyEffects
    signature: Signature | None
    table: Table | None = None
    profile: Callable[[], dict[str, Parameter]] | None = None
    coefficients: Coefficients | None = None

    @property
    def is_prior(self) -> bool:
        return self.summary.inference == "prior"

    def joint_samplers(self, rng: np.random.Generator, new: Design, count: int) -> list[Sampler]:
        """Return samplers under which the known groups have their true joint distribution."""
        if all(each.max() < 0 for each in new.groups):
            return []
        return [each.joint(rng, count).sampler(None) for each in self.effects()]

    def read(self, data: Any) -> Table:
        """Read a table or, given None, return the training table."""
        if data is not None:
            return self.predictor.formula.read(data)
        if self.table is None:
            raise DataError(
                "This needs the data, as a saved fit holds no rows, nor does a large one. Give "
                "data= in Python, or DATA or --data on the command line."
            )
        return self.table

    def batches(self, data: Any) -> Pieces[Table]:
        """Do the same, a batch at a time if it is a large Parquet file."""
        text = " ".join(self.predictor.formula.texts.values())
        return Pieces.of(self.read(None)) if data is None else batches.read(data, text)

    def training_rows(self, data: Any) -> Design:
        """Prepare the training rows, and refuse any others."""
        predictor = self.predictor
        training = design.training_rows(predictor.formula, Pieces.of(self.read(data)))
        new = predictor.rows(training.batches.first, "known")
        assert new is not None
        x, response = np.asarray(new.columns[0])[:, :-1], predictor.response(new.table)
        found = Signature.of(
            Signature.sums(response, x, slice(None), new.groups, np.arange(len(x)))
        )
        same = len(x) == self.summary.rows and all(each.min() >= 0 for each in new.groups)
        if not (same and all(map(are_close, self.signature or found, found, strict=True))):
            raise DataError(
                "This needs the table that was fitted, with its rows in the same order."
            )
        return new
