"""A fitted mixed model."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
lazy import xarray
lazy from matplotlib.figure import Figure

from platewise.errors import ModelError, require_whole_number
from platewise.io.archive import container
from platewise.io.tables.table import Table
from platewise.mixed import families
from platewise.mixed.families import Family
from platewise.mixed.fitted import Fitted
from platewise.mixed.predictor import GroupChoice, index_of
from platewise.report.fit import Fit, Rebuild
from platewise.report.frames import Frame
from platewise.report.progress import ProgressOption, reporting
from platewise.runtime.settings import usual_arithmetic, with_usual_arithmetic
lazy from platewise.mixed import storage
lazy from platewise.mixed.postfit import (
    comparison,
    export,
    leave_out,
    plots,
    pointwise,
    prediction,
    residuals,
)
lazy from platewise.mixed.postfit.averages import Averages, By
lazy from platewise.mixed.postfit.groups import group_effects, intraclass
lazy from platewise.mixed.postfit.leave_out import LeaveOut
lazy from platewise.report import arviz

UNSEEN = "rows_in_unseen_groups"


@with_usual_arithmetic
class MixedFit(Fit):
    """What `platewise.fit` returns for a formula, and what `platewise.load` reads.

    Where `data` is optional it is the training table, which a fit keeps until it is saved if it has
    at most 500,000 rows. `groups`, `scale` and `seed` always mean what they do in `predict`.
    """

    def __init__(self, fitted: Fitted) -> None:
        self.fitted, self._summary = fitted, fitted.summary

    def draws(self) -> pd.DataFrame:
        """Return equally weighted draws of the parameters, a column for each.

        They are of the posterior or, with `ml`, of a distribution with the summary's limits.
        """
        names = pd.Index(list(self._summary.parameters))
        return Frame(self.fitted.draws.copy(), columns=names)

    def group_effects(self, factor: str | None = None) -> pd.DataFrame:
        """Return every group's deviations from the fixed effects, with their uncertainty.

        There is a row for each group and effect. The columns are the grouping columns, `effect`,
        `estimate`, `sd`, `lower` and `upper`. Several factors are stacked, and named in a first
        column, `factor`, unless one is asked for.
        """
        return group_effects(self.fitted, factor)

    def predict(
        self,
        data: Any = None,
        *,
        groups: GroupChoice = "known",
        scale: str = "response",
        observation: bool = False,
        seed: int = 0,
        progress: ProgressOption = None,
    ) -> pd.DataFrame:
        """Return the `mean` of each row's expected response, and its `lower` and `upper` limits.

        With `known` groups, one that the fit saw has its own effects, and any other is averaged
        over the population. `new` and `zero` need no grouping columns. With `observation`, the
        limits are those of a new observation. A row with a missing value gets missing predictions.
        """
        batches = self.predict_batches(
            data, groups=groups, scale=scale, observation=observation, seed=seed, progress=progress
        )
        frames = list(batches)
        frame = frames[0] if len(frames) == 1 else pd.concat(frames)
        frame.attrs[UNSEEN] = sum(each.attrs[UNSEEN] for each in frames)
        return frame

    def predict_batches(
        self,
        data: Any = None,
        *,
        groups: GroupChoice = "known",
        scale: str = "response",
        observation: bool = False,
        seed: int = 0,
        progress: ProgressOption = None,
    ) -> Iterator[pd.DataFrame]:
        """Yield the rows of `predict` in order, never holding all of a large Parquet file's."""
        require_whole_number("seed", seed, least=0)
        if not isinstance(observation, bool | np.bool):
            raise ModelError(f"observation must be True or False, not {observation!r:.80}.")
        how: dict[str, Any] = {"groups": groups, "scale": scale, "observation": observation}
        with reporting(progress) as report:
            for table in self.fitted.batches(data).each():
                columns, unseen = prediction.predict(
                    self.fitted, table, seed=seed, progress=report, **how
                )
                frame = Frame(columns, index_of(table))
                frame.attrs[UNSEEN] = unseen
                yield frame

    def simulate(
        self,
        data: Any = None,
        num_draws: int = 100,
        *,
        groups: GroupChoice = "known",
        seed: int = 0,
    ) -> pd.DataFrame:
        """Draw new responses. Each column is a whole data set, from one draw of the parameters."""
        fitted = self.fitted
        require_whole_number("num_draws", num_draws, least=1, most=fitted.predictor.num_draws)
        require_whole_number("seed", seed, least=0)
        table = fitted.read(data)
        return Frame(prediction.simulate(fitted, table, groups, num_draws, seed), index_of(table))

    def marginal_effects(
        self,
        predictors: str | Sequence[str] | None = None,
        data: Any = None,
        *,
        by: By | None = None,
        groups: GroupChoice = "new",
        scale: str = "response",
        seed: int = 0,
    ) -> pd.DataFrame:
        """Return each predictor's effect on the expected response, averaged over the rows.

        That is a number's slope, or each level's difference from the first. With `by`, a predictor
        or a dictionary such as `{"month": [2, 8]}`, every row is set to each such value in turn.
        The effect is the population's unless `groups` says otherwise, and the result says which.
        """
        over, formula = self._averages(data, groups, scale, seed), self.fitted.predictor.formula
        held, parts = over.split(by)
        if predictors is None:
            predictors = [name for name in formula.covariates if name != held]
        names: Any = [predictors] if np.ndim(predictors) == 0 else predictors
        found = {
            (value, name, label): average
            for value, part in parts.items()
            for name in names
            for label, average in part.effects(name)
        }
        return over.frame(found, [held, "predictor", "change"])

    def contrast(
        self,
        first: Mapping[str, Any],
        second: Mapping[str, Any] | None = None,
        data: Any = None,
        *,
        by: By | None = None,
        groups: GroupChoice = "new",
        scale: str = "response",
        seed: int = 0,
    ) -> pd.DataFrame:
        """Set some predictors in every row, in two ways, and compare the mean expected responses.

        Without `second`, the comparison is with the rows as they are. With `by`, as for
        `marginal_effects`, `change` is each later value's difference less the first one's.
        The means are the population's unless `groups` says otherwise, and the result says which.
        """
        if not all(isinstance(each, Mapping) for each in (first, second or {})):
            raise ModelError("A contrast takes dictionaries of values, such as {'dose': 2}.")
        over = self._averages(data, groups, scale, seed)
        held, parts = over.split(by)
        found = {}
        for value, part in parts.items():
            a, b = part.pair(first, second or {})
            found |= {(value, "first"): a, (value, "second"): b, (value, "difference"): a - b}
            if len(found) > 3:
                found[value, "change"] = a - b - found[next(iter(parts)), "difference"]
        return over.frame(found, [held, None])

    def residuals(
        self, data: Any = None, *, groups: GroupChoice = "known", seed: int = 0
    ) -> pd.DataFrame:
        """Return each row's `observed` response, its `mean`, their `residual`, and its `quantile`.

        That is the response's rank among simulated ones, and is uniform under any family. Rows that
        were fitted are simulated given one draw of the effects, which `seed` chooses.
        """
        require_whole_number("seed", seed, least=0)
        table = self.fitted.read(data)
        observed, mean, quantile, _ = residuals.of(self.fitted, table, groups, seed)
        columns = {"observed": observed, "mean": mean, "residual": observed - mean}
        return Frame(columns | {"quantile": quantile}, index_of(table))

    def icc(self) -> pd.DataFrame:
        """Return each factor's intraclass correlation: its share of the variance of a row."""
        return intraclass(self.fitted)

    def with_profile(self) -> MixedFit:
        """Return an `ml` or `reml` fit whose scales have limits from the profile likelihood."""
        if self.fitted.profile is None:
            raise ModelError(
                "A profile needs an ml or reml fit, and not one that was loaded or unpickled."
            )
        old, note = self._summary, "The limits of scales are from the profile likelihood."
        parameters, notes = old.parameters | self.fitted.profile(), [*old.notes, note]
        summary = dataclasses.replace(old, parameters=parameters, notes=[*dict.fromkeys(notes)])
        profiled = MixedFit(self.fitted._replace(summary=summary))
        profiled.input_files = self.input_files
        return profiled

    def loo(self, unit: str = "rows", data: Any = None, *, seed: int = 0) -> LeaveOut:
        """Score a posterior by leaving out one of its `rows`, or one of its `groups`, at a time.

        Those are the groups of `independent_factor`, unless `unit` names another factor.
        """
        if self._summary.aic is not None or self.fitted.is_prior:
            raise ModelError("Leaving out needs a posterior, and not ml, reml or prior_only.")
        require_whole_number("seed", seed, least=0)
        return leave_out.score(self.fitted, self.fitted.training_rows(data), unit, seed)

    def independent_factor(self, data: Any = None) -> str:
        """Name the factor with the most levels or, if that is nested, the outermost around it."""
        new = self.fitted.training_rows(data)
        return list(self._summary.groups)[pointwise.independent_factor(self.fitted.predictor, new)]

    def plot(
        self,
        kind: str = "coefficients",
        data: Any = None,
        *,
        predictor: str | None = None,
        by: By | None = None,
    ) -> Figure:
        """Draw `coefficients`, `groups`, `check`, `residuals`, `convergence`, or an `effect`.

        That is one `predictor`'s, with a curve for each value of `by`.
        """
        return plots.draw(self.fitted, kind, data, predictor, by)

    def to_arviz(
        self,
        num_draws: int | None = None,
        *,
        data: Any = None,
        unit: str = "rows",
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        seed: int = 0,
    ) -> xarray.DataTree:
        """Return joint draws of the parameters and the groups' effects, as one chain.

        There are 1,000 by default, and at most 2,048. Given the training table, or if the fit holds
        up to 20,000 rows, the tree also has `observed_data`, `posterior_predictive` and the
        `log_likelihood` of each `unit`, as for `loo`.
        """
        most = self.fitted.predictor.num_draws
        num_draws = min(1000, most) if num_draws is None else num_draws
        require_whole_number("num_draws", num_draws, least=1, most=most)
        require_whole_number("seed", seed, least=0)
        groups, labels = export.groups_and_labels(self.fitted, num_draws, data, unit, seed)
        return arviz.tree(self._summary, groups, labels, coords, dims)

    def _write(self, path: container.Destination) -> None:
        storage.write(path, self.fitted)

    def _rebuild(self) -> Rebuild:
        family, table = self.fitted.predictor.family, self.fitted.table
        users = None if family.name in families.NAMES else family
        # A fresh table leaves the parsed copies of its columns behind.
        table = None if table is None else Table(table.source, table.rows)
        return functools.partial(_rebuilt, family=users, table=table)

    def _averages(self, data: Any, groups: GroupChoice, scale: str, seed: int) -> Averages:
        require_whole_number("seed", seed, least=0)
        return Averages(self.fitted, self.fitted.read(data), groups=groups, scale=scale, seed=seed)


@usual_arithmetic()
def compare(fits: Mapping[str, MixedFit] | Sequence[MixedFit], data: Any = None) -> pd.DataFrame:
    """Compare mixed models of the same response in the same rows.

    Posteriors are ranked by leaving out rows, and also get the same for groups, and their log
    evidence. Maxima are listed by size, with AIC, BIC and likelihood-ratio tests. Only posteriors
    that were loaded need their `data`.
    """
    names = list(fits) if isinstance(fits, Mapping) else None
    every = list(fits.values()) if isinstance(fits, Mapping) else fits
    is_several = isinstance(every, Sequence) and len(every) > 1
    if not (is_several and all(isinstance(fit, MixedFit) for fit in every)):
        raise ModelError(
            "compare takes two or more different mixed-model fits, as a list or a dictionary."
        )
    return comparison.table([fit.fitted for fit in every], names, data)


def _rebuilt(contents: container.Contents, family: Family | None, table: Table | None) -> MixedFit:
    return MixedFit(storage.read(contents, family)._replace(table=table))
