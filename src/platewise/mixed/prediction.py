"""Predictions from a fit's draws. They need NumPy only."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import numpy as np

from platewise.errors import DataError, ModelError, nearest
from platewise.fitting.threads import in_parallel
from platewise.io.table import Table
from platewise.mixed import design
from platewise.mixed.design import Grouping
from platewise.mixed.effects import NUM_DRAWS, Effects
from platewise.mixed.expressions import State
from platewise.mixed.families import Family
from platewise.mixed.formula import Formula
from platewise.montecarlo.lattice import normal_points
from platewise.report.summary import INTERVAL

GroupChoice = Literal["known", "new", "zero"]

_ROWS_AT_ONCE = 64


@dataclasses.dataclass(frozen=True)
class Predictor:
    """What a fit keeps in order to predict, apart from the known groups' effects.

    Attributes:
        state: What the formula's terms learned from the training rows.
        kept: Which fixed columns have a coefficient.
        aliases: The others, as the combinations of those that they were in training.
        coefficients: Draws of the fixed effects.
        loadings: Draws of a factor of the group effects' covariance.
        to_orthonormal: Maps a row of the group design to the columns that `Effects` take.
    """

    formula: Formula
    family: Family
    state: State
    grouping: Grouping
    kept: np.ndarray
    aliases: np.ndarray
    effect_names: list[str]
    coefficients: np.ndarray
    loadings: np.ndarray
    to_orthonormal: np.ndarray

    def predict(
        self,
        table: Table,
        effects: Callable[[], Effects],
        groups: GroupChoice,
        seed: int,
        progress: Callable[[str, int, int], None] | None,
    ) -> tuple[np.ndarray, int]:
        """Return each row's mean, lower and upper limit, and how many are in unseen groups."""
        if groups not in (choices := ("known", "new", "zero")):
            raise ModelError(f"groups cannot be {groups!r}. {nearest(str(groups), choices)}")
        if groups == "known" and (absent := set(self.formula.grouping) - set(table.source.names)):
            raise DataError(
                f"The data have no column {min(absent)!r}. {table.suggestion(min(absent))} "
                "To predict for unseen groups without it, set groups to 'new'."
            )
        needed = self.formula.predictors + list(self.formula.grouping) * (groups == "known")
        complete, _ = design.complete_rows(table, needed)
        result = np.full((len(table), 3), np.nan)
        if not len(complete):
            return result, 0
        matrices = design.matrices(self.formula, complete, self.state)
        x = self._estimable(matrices.fixed, complete)
        z = np.hstack([block.values for block in matrices.blocks])
        offset = np.zeros(len(x)) if matrices.offset is None else matrices.offset
        group = self.grouping.find(complete) if groups == "known" else np.full(len(x), -1)
        noise = self._noise(seed)
        known = effects().sampler(noise) if group.max() >= 0 else None
        with_offset = np.ones((x.shape[1] + 1, NUM_DRAWS))
        with_offset[:-1] = self.coefficients[:NUM_DRAWS].T
        population = np.einsum("sef,sf->es", self.loadings[:NUM_DRAWS], noise) * (groups != "zero")

        def summarise(rows: np.ndarray) -> np.ndarray:
            fixed = np.column_stack([x[rows], offset[rows]]) @ with_offset
            is_known = known is not None and group[rows[0]] >= 0
            if known is not None and is_known:
                eta = known(group[rows], z[rows] @ self.to_orthonormal)
            else:
                eta = z[rows] @ population
            eta += fixed
            with np.errstate(over="ignore"):
                limits = self.family.mean(_interval(eta))
                if self.family.log_normal and not is_known and groups != "zero":
                    eta = fixed + self._variances(z[rows]) / 2
                return np.column_stack([self.family.mean(eta).mean(axis=1), limits])

        batches = _batches(np.flatnonzero(group >= 0)) + _batches(np.flatnonzero(group < 0))
        for index, values in enumerate(in_parallel(summarise, batches)):
            result[complete.rows[batches[index]]] = values
            if progress is not None:
                progress("Predicting", index + 1, len(batches))
        return result, int(np.sum(group < 0)) if groups == "known" else 0

    def group_effects(self, effects: Effects) -> np.ndarray:
        """Return the mean, sd and limits of every effect of every group, group by group."""
        size, sampler = len(self.effect_names), effects.sampler(self._noise(0))

        def summarise(entries: np.ndarray) -> np.ndarray:
            draws = sampler(entries // size, self.to_orthonormal[entries % size])
            return np.column_stack([draws.mean(axis=1), draws.std(axis=1), _interval(draws)])

        return np.vstack([*in_parallel(summarise, _batches(np.arange(len(self.grouping) * size)))])

    def _variances(self, z: np.ndarray) -> np.ndarray:
        """Return the variance of z'b for each draw, capped at the upper limit of its interval.

        A scale's posterior has a power-law tail, so without the cap the mean of exp(z'b) would
        be infinite, and its estimate a matter of the one largest draw.
        """
        spread = np.tensordot(z, self.loadings[:NUM_DRAWS], (1, 1))
        variances = np.einsum("rse,rse->rs", spread, spread)
        return np.minimum(variances, _interval(variances.copy())[:, 1:])

    def _noise(self, seed: int) -> np.ndarray:
        """Draw once for all groups. Each row is summarised alone, so they can share."""
        return normal_points(np.random.default_rng(seed), NUM_DRAWS, len(self.effect_names))

    def _estimable(self, fixed: design.Matrix, table: Table) -> np.ndarray:
        """Return the kept columns, refusing a row that needs a coefficient that was left out."""
        x, others = fixed.values[:, self.kept], fixed.values[:, ~self.kept]
        allowed = 1e-5 * (np.abs(x) @ np.abs(self.aliases) + np.abs(others)) + 1e-9
        if len(wrong := np.argwhere(np.abs(others - x @ self.aliases) > allowed)):
            name = fixed.names[np.flatnonzero(~self.kept)[wrong[0, 1]]]
            raise DataError(
                f"Cannot predict {table.place(wrong[0, 0])}: it needs the effect of {name!r}, "
                "which the training data could not tell from the others."
            )
        return x


def _batches(indices: np.ndarray) -> list[np.ndarray]:
    return [indices[at : at + _ROWS_AT_ONCE] for at in range(0, len(indices), _ROWS_AT_ONCE)]


def _interval(draws: np.ndarray) -> np.ndarray:
    """Return each row's limits. Selecting in place is far faster than `np.quantile`."""
    rank = round(INTERVAL[0] * draws.shape[1] - 0.5)
    draws.partition(rank, axis=1)
    draws[:, rank + 1 :].partition(-1 - rank, axis=1)
    return draws[:, [rank, -1 - rank]]
