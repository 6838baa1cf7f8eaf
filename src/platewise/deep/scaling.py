"""Between the user's units and the model's, in which every cell is of order one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from platewise.deep import examples
from platewise.deep.examples import Cells, Form
from platewise.deep.spec import DeepLatent
from platewise.errors import DataError
from platewise.inference.verdict import Problem
from platewise.runtime import spill
from platewise.runtime.stacks import in_blocks

# Beyond this, the square of a standardised number overflows in single precision.
_MAX_VALUE = 1e12
_LEVELS = 8
_MIN_IDS = 20
_EXAMINED = 5000


class Data(NamedTuple):
    """Examples and covariates in the model's units, a row for each. NaN is unobserved."""

    x: np.ndarray
    covariates: np.ndarray

    def take(self, rows: np.ndarray | slice) -> Data:
        return Data(self.x[rows], self.covariates[rows])

    def observed(self) -> np.ndarray:
        """Count each example's observed cells."""
        return np.concatenate(
            [np.sum(~np.isnan(self.x[rows]), axis=1) for rows in in_blocks(self.x)]
        )


class ColumnSummary(NamedTuple):
    """Each column's mean, variance and number of observed cells."""

    mean: np.ndarray
    variance: np.ndarray
    number: np.ndarray

    @staticmethod
    def of(values: np.ndarray, monotone: Callable = np.asarray) -> ColumnSummary:
        """Sum in double precision, a block at a time, about a value that each column holds.

        They are those of a `monotone` function of the values.
        """
        origin = monotone(np.fmax.reduce(values, axis=0)).astype(float)
        sums = np.zeros((3, values.shape[1]))
        for rows in in_blocks(values):
            shifted = monotone(values[rows]) - origin
            missing = np.isnan(shifted)
            shifted[missing] = 0
            squares = np.einsum("ij,ij->j", shifted, shifted)
            sums += shifted.sum(axis=0), squares, len(shifted) - missing.sum(axis=0)
        shift, square = sums[:2] / np.maximum(sums[2], 1)
        variance = np.maximum(square - shift**2, 0)
        return ColumnSummary(mean=origin + shift, variance=variance, number=sums[2])

    def pooled(self) -> ColumnSummary:
        """Give every column the mean of their variances."""
        variance = np.average(self.variance, weights=self.number)
        return self._replace(variance=np.full_like(self.variance, variance))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scaling:
    """What a fit remembers of its data.

    Attributes:
        units: Each column's centre, and then its unit.
        covariate_units: The same for the covariates.
        grey_range: The range of the training data, if they were binarised at its middle.
        shared_noise: Whether all columns have one dispersion.
        bounds: The ends of each Gaussian column's scale, which may be infinite, if they are known.
    """

    likelihood: str
    form: Form
    covariate_form: Form
    units: np.ndarray
    covariate_units: np.ndarray
    grey_range: tuple[float, float] | None
    shared_noise: bool
    bounds: np.ndarray | None = None

    @staticmethod
    def of(spec: DeepLatent, cells: Cells, covariates: Cells) -> Scaling:
        values, gaussian = cells.values, spec.likelihood == "gaussian"
        if (empty := np.isnan(np.fmax.reduce(values, axis=0))).any():
            raise DataError(
                f"Nothing can be learned of {cells.column(np.argmax(empty))}, which is missing in "
                "every example. Leave it out."
            )
        noise = spec.noise or ("shared" if len(cells.shape) > 1 else "columns")
        shared = gaussian and noise == "shared"
        units = _units(values, shared) if gaussian else np.outer([0, 1], np.ones(values.shape[1]))
        grey = _range(values) if spec.binarise else None
        if grey is not None and grey[0] == grey[1]:
            raise DataError(f"Every cell is {grey[0]:g}, so there is nothing to binarise.")
        scaling = Scaling(
            likelihood=spec.likelihood,
            form=Form(cells.shape, cells.names),
            covariate_form=Form(covariates.shape, covariates.names),
            units=units,
            covariate_units=_units(covariates.values),
            grey_range=grey,
            shared_noise=shared,
        )
        return scaling.with_bounds_of(cells)

    def with_bounds_of(self, cells: Cells) -> Scaling:
        """Learn where the training data's scales end. Other likelihoods keep to their support."""
        if self.likelihood != "gaussian":
            return self
        return dataclasses.replace(self, bounds=_bounds(cells.values, self.shared_noise))

    def matched(self, data: Any, covariates: Any) -> tuple[Cells, Cells]:
        return examples.matched(data, covariates, self.form, self.covariate_form)

    def apply(self, cells: Cells, covariates: Cells, memory: float | None = None) -> Data:
        """Refuse cells that the likelihood cannot have, and standardise the rest."""
        if self.likelihood == "gaussian":
            convert = functools.partial(_standardised, units=self.units)
        else:
            convert = self._binarising(cells) if self.likelihood == "bernoulli" else self._counts
        values = cells.values
        if convert is not None or values.dtype != np.float32:
            values = spill.empty(values.shape, memory)
            for rows in in_blocks(values):
                values[rows] = convert(cells.take(rows)) if convert else cells.values[rows]
        return Data(values, self.covariates(covariates))

    def covariates(self, cells: Cells) -> np.ndarray:
        return _standardised(cells, self.covariate_units)

    def problems(self, cells: Cells, data: Data) -> list[Problem]:
        """Name a column of the training data that no Gaussian describes, or that is an id."""
        if cells.names is not None and len(ids := _ids(cells.values[:_EXAMINED])):
            cause = f"The whole numbers in {cells.column(ids[0])} only rise, as ids do."
            return [Problem("caution", cause, "Drop it, or make it a covariate.")]
        if self.likelihood != "gaussian":
            return []
        x = data.x[:: 1 + len(data.x) // _EXAMINED]
        x = x.reshape(-1, 1) if self.shared_noise else x
        x = np.where(np.isnan(x).all(axis=0), 0, x)
        lowest, low, high, highest = np.nanquantile(x, [0, 0.025, 0.975, 1], axis=0)
        if (binary := (lowest < highest) & ~((lowest < x) & (x < highest)).any(axis=0)).any():
            which = "the data" if self.shared_noise else cells.column(np.argmax(binary))
            cause = f"There are only two values in {which}, whose density can grow without limit."
            step = "Drop it or make it a covariate. If all are binary, use bernoulli."
            return [Problem("caution", cause, step)] * (len(x) > 2)
        # The middle 95% of a Gaussian spans four sd.
        if (narrow := (low < high) & (high - low < 0.4)).any():
            sizes = (
                np.fmax(np.fmax.reduce(data.x, axis=0), -np.fmin.reduce(data.x, axis=0)) * narrow
            )
            worst = cells.find(lambda rows: (np.abs(data.x[rows]) == sizes.max()) & narrow)
            cause = f"A few cells swamp the scale of the rest: {worst}."
            step = "Mark them as missing if they are codes, or take logarithms."
            return [Problem("caution", cause, step)]
        return []

    def restore(self, values: np.ndarray) -> np.ndarray:
        """Return cells, on the last axis, in the user's units and shape."""
        if self.likelihood == "gaussian":
            values = self.units[0] + self.units[1] * values
        return values.reshape(*values.shape[:-1], *self.form.shape)

    def on_scale(self, values: np.ndarray) -> np.ndarray:
        """Restore the model's means or draws, and move any beyond a column's scale to its end."""
        restored = self.restore(values)
        if self.bounds is None:
            return restored
        return np.clip(restored, *self.bounds.reshape(2, *self.form.shape))

    def log_volume(self, data: Data) -> np.ndarray:
        """Return what each example's log density loses in the user's units."""
        return np.einsum("ij,j->i", ~np.isnan(data.x), np.log(self.units[1]))

    def _counts(self, cells: Cells) -> np.ndarray:
        values = cells.values
        if (wrong := (values < 0) | (values % 1 > 0) | (values > np.float64(_MAX_VALUE))).any():
            raise DataError(
                f"The {self.likelihood} likelihood needs counts, but {cells.first(wrong)}. For "
                "other numbers, use the gaussian likelihood."
            )
        return values

    def _binarising(self, cells: Cells) -> Callable[[Cells], np.ndarray] | None:
        """Return what turns the cells into 0 and 1, or None if they are that already."""
        values = cells.values
        wrong = cells.find(lambda rows: ((x := values[rows]) != 0) & (x != 1) & ~np.isnan(x))
        # Only beside many grey levels from zero up can 0 and 1 be told from raw data.
        evident = self.grey_range is None or self.grey_range[0] == 0 < self.grey_range[1] - _LEVELS
        if evident and not wrong:
            return None
        low, high = _range(values)
        if self.grey_range is None:
            raise DataError(
                f"The bernoulli likelihood needs 0 or 1, but the data run from {low:g} to "
                f"{high:g}, and {wrong}. To cut them at the middle of that range, fit "
                "with binarise=True, or --binarise."
            )
        bottom, top = self.grey_range
        span = top - bottom
        if low < bottom - span / 2 or high > top + span / 2 or 0 <= low < high <= 1 < span / 2:
            raise DataError(
                f"The fit binarised data that ran from {bottom:g} to {top:g}, but these run from "
                f"{low:g} to {high:g}. Put them on the same scale."
            )
        return lambda some: np.where(
            np.isnan(some.values), np.nan, some.values > (bottom + top) / 2
        )


def _range(values: np.ndarray) -> tuple[float, float]:
    return float(np.nanmin(values)), float(np.nanmax(values))


def _bounds(values: np.ndarray, shared: bool) -> np.ndarray:
    """Return each column's least and greatest possible value, as far as the data show them.

    An extreme that several cells share is the end of a scale, as of ratings. One that a single cell
    holds is only the end of the sample, and the truth may lie beyond it. Then the sign still holds,
    and so does 1 for a proportion.
    """
    ends = np.stack([np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)])
    if shared:
        ends[:] = [[np.nanmin(ends)], [np.nanmax(ends)]]
    ties = sum(np.sum(values[rows] == ends[:, None], axis=1) for rows in in_blocks(values))
    is_tied = (np.sum(ties, axis=1, keepdims=True) if shared else ties) > 1
    low, high = ends
    floor = np.where(low >= 0, 0, -np.inf)
    ceiling = np.select([high <= 0, (low >= 0) & (high <= 1)], [0, 1], np.inf)
    return np.where(is_tied, ends, [floor, ceiling])


def _ids(values: np.ndarray) -> np.ndarray:
    """Return the columns of whole numbers that only rise, if there are enough rows to tell."""
    is_id = (np.diff(values, axis=0) > 0).all(axis=0) & (values == values.round()).all(axis=0)
    return np.flatnonzero(is_id & (len(values) >= _MIN_IDS))


def _units(values: np.ndarray, shared: bool = False) -> np.ndarray:
    moments = ColumnSummary.of(values)
    mean, variance, _ = moments.pooled() if shared else moments
    fallback = np.where((mean == 0) | shared, 1, np.abs(mean))
    return np.stack([mean, np.where(variance > 0, np.sqrt(variance), fallback)])


def _standardised(cells: Cells, units: np.ndarray) -> np.ndarray:
    values = cells.values - units[0]
    values /= units[1]
    if (far := np.abs(values) > _MAX_VALUE).any():
        raise DataError(f"In the data, {cells.first(far)}, which is far outside the fitted range.")
    return values.astype(np.float32)
