"""A mixed model as a `Hierarchy`, with its data in orthonormal coordinates."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from platewise.errors import DataError, listed
from platewise.mixed import priors
from platewise.mixed.basis import Basis, orthonormalise
from platewise.mixed.design import Matrices, Matrix
from platewise.mixed.families import Family, Response
from platewise.mixed.parameters import Parameters
from platewise.model.groups import Groups
from platewise.model.hierarchy import Hierarchy

_START_ROWS = 20_000
_FAR = 3


class MixedModel(NamedTuple):
    """Everything that the engine needs, and what turns its answer back into the user's terms.

    Attributes:
        rows: The data, in double precision.
        constant: The terms of the log-likelihood that `hierarchy` leaves out.
        far_from_zero: The group slopes whose columns lie many sd from zero.
        other_starts: Where else to search from. Such a slope can give two peaks: one where it
            hardly varies, and one where it does and the intercepts at zero are far apart.
    """

    hierarchy: Hierarchy
    rows: dict[str, Any]
    parameters: Parameters
    prior: priors.Prior
    fixed: Basis
    constant: float
    far_from_zero: list[str]
    other_starts: list[np.ndarray]

    def suits_single_precision(self, response: Response, group: np.ndarray, family: Family) -> bool:
        """Tell whether float32's rounding, which grows with the counts, will be negligible."""
        if family.has_sigma or self.far_from_zero:
            return False
        counts = response.values if response.trials is None else response.trials / 4
        totals = np.bincount(group, counts)
        # The first keeps the log-likelihood accurate, and the second differences of the gradient.
        return bool(totals.sum() < 3e5 + 8 * len(group) and np.mean(totals**2) < 1e8)

    def data(self, group: np.ndarray, dtype: type) -> Groups:
        return Groups(jax.tree.map(lambda x: x.astype(dtype, copy=False), self.rows), group)


def build(design: Matrices, response: Response, family: Family, *, ml: bool) -> MixedModel:
    """Standardise the data, and write the model for them."""
    fixed, x = orthonormalise(design.fixed)
    bases, group_columns = zip(*map(_group_basis, design.blocks), strict=True)
    offset = np.zeros(1) if design.offset is None else design.offset
    centre = float(family.link(response.mean) - offset.mean())
    inverse, num_rows = np.linalg.inv(fixed.triangle), len(x)
    rows: dict[str, Any] = {"fixed": x, "group": group_columns, "offset": design.offset}
    if family.has_sigma:
        spread = float(np.std(response.values, ddof=1))
        least_squares, residual = _least_squares(x, response.values - offset)
        unit = float(np.sqrt(np.mean(residual**2)))
        if not unit > 1e-12 * spread:
            raise DataError("The fixed effects fit the response exactly, leaving nothing to model.")
        origin, start = inverse @ least_squares, np.zeros(len(inverse))
        response, rows["offset"] = Response(residual / unit), None
    else:
        spread, unit, origin = 1.0, 1.0, np.zeros(len(inverse))
        start = _pooled_fit(x, offset, response, family, inverse.T @ fixed.mean * centre)
    rows["response"], constant = family.columns(response)

    blocks = tuple(len(basis.mean) for basis in bases)
    triangle = np.zeros((sum(blocks), sum(blocks)))
    for basis, end in zip(bases, np.cumsum(blocks), strict=True):
        triangle[end - len(basis.mean) : end, end - len(basis.mean) : end] = basis.triangle
    parameters = Parameters(origin, unit * inverse, triangle, unit, blocks, ml)
    group_sd = np.concatenate([np.where(basis.sd > 0, basis.sd, 1) for basis in bases])
    prior = priors.default_prior(
        parameters, fixed, group_sd, centre=centre, spread=spread, has_sigma=family.has_sigma
    )
    far = [
        name
        for block, basis in zip(design.blocks, bases, strict=True)
        for name, mean, sd in zip(block.names, basis.mean, basis.sd, strict=True)
        if sum(blocks) > 1 and 0 < _FAR * sd < abs(mean)
    ]
    # Within a block the orthonormal design removes the shift. Between blocks it remains.
    shifts = np.concatenate([np.abs(basis.mean) for basis in bases]) / group_sd
    stretch = max(float(shifts.max()), 1.0) if len(blocks) > 1 else 1.0
    first, *others = parameters.starts(start, stretch, has_sigma=family.has_sigma)
    hierarchy = Hierarchy(
        global_start=first,
        # Separate scalars keep the arithmetic on particles elementwise, which is far faster.
        local_start=(0.0,) * sum(blocks),
        global_prior=Partial(priors.Prior.log_density, prior),
        derive=Partial(Parameters.for_groups, parameters),
        local_prior=_standard_normal,
        row_likelihood=_row_likelihood(family),
    )
    constant -= num_rows * math.log(unit)
    return MixedModel(
        hierarchy, rows, parameters, prior, fixed, constant, far, others if far else []
    )


def _least_squares(orthonormal: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return coefficients and residuals. A second pass mends a response far from zero."""
    first = y @ orthonormal / len(y)
    coefficients = first + (y - orthonormal @ first) @ orthonormal / len(y)
    return coefficients, y - orthonormal @ coefficients


def _pooled_fit(
    x: np.ndarray, offset: np.ndarray, response: Response, family: Family, start: np.ndarray
) -> np.ndarray:
    """Roughly fit the model without groups to some of the rows, as a place to start from."""
    trials = np.ones(1) if response.trials is None else response.trials
    rows = slice(None, None, -(-len(x) // _START_ROWS))
    y, trials, offset = (each[rows] for each in (response.values, trials, offset))
    every, x, coefficients = x, x[rows], start
    for _ in range(6):
        eta = np.clip(x @ coefficients + offset, -30, 30)
        mean = trials * family.mean(eta)
        slope = (trials * family.mean(eta + 1e-4) - mean) / 1e-4
        # The ridge keeps a coefficient that predicts perfectly from running away.
        gradient = (y - mean) @ x - (coefficients - start)
        step = np.linalg.solve(x.T * slope @ x + np.eye(len(start)), gradient)
        coefficients = coefficients + step / max(np.abs(x @ step).max() / 3, 1)
    # An outlying row that was not among these must not overflow.
    change = coefficients - start
    return start + change / max(np.abs(every @ change).max() / 15, 1)


def _group_basis(block: Matrix) -> tuple[Basis, np.ndarray]:
    basis, columns = orthonormalise(block)
    varies = np.zeros(len(block.names), bool)
    varies[basis.kept] = (basis.sd > 0) | (basis.mean == 1)
    if not varies.all():
        names = [name for name, fine in zip(block.names, varies, strict=True) if not fine]
        raise DataError(
            f"The group effect {listed(names)} is constant, or a combination of the others in "
            "its term. Remove it."
        )
    return basis, columns


def _standard_normal(z: tuple[Array, ...], _: Any) -> Array:
    return jnp.asarray(-0.5 * sum(each * each for each in z) - len(z) / 2 * math.log(2 * math.pi))


@functools.cache
def _row_likelihood(family: Family) -> Callable[..., Array]:
    """Return the same function for every fit of a family, so that they share programs."""

    def log_likelihood(row: dict[str, Any], z: tuple[Array, ...], theta: dict[str, Any]) -> Array:
        eta = jnp.sum(row["fixed"] * theta["fixed"])
        eta = eta if row["offset"] is None else eta + row["offset"]
        blocks = zip(row["group"], theta["loadings"], strict=True)
        slopes = [jnp.sum(values * column) for values, columns in blocks for column in columns]
        for slope, coordinate in zip(slopes, z, strict=True):
            eta = eta + slope * coordinate
        return family.log_likelihood(row["response"], eta, theta["log_sigma"])

    return log_likelihood
