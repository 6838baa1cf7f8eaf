"""Between-within degrees of freedom (Schluchter and Elashoff, 1990), for any coding of the design.

A combination of the fixed columns lies *between* groups if, in each group, it is a multiple of a
group effect's column: the intercept, a treatment that is given by group, or a slope that varies.
Each costs that effect one degree of freedom, and so does each of those of an enclosing factor.
Any other lies partly between them, by the share of its precision that comes from comparing groups.
"""

from __future__ import annotations

import bisect
from typing import NamedTuple

import numpy as np
lazy from jaxtyping import Float

from platewise.integrate.marginal_density import Vector
from platewise.mixed.build.basis import whitening
from platewise.mixed.build.likelihood import ModelRows
from platewise.mixed.build.model import MixedModel
from platewise.mixed.formula.groupings import crossproducts, is_constant_within

# A column is as good as constant in the groups if its variation within them is worth less than
# this many rows a group.
_ROWS_WITHIN = 0.25
# These stand in for infinite odds, and leave rounding errors in a direction negligible.
_MAX_ODDS = 1e10
# The logs of the noise among which to search, in millionths.
_LOG_NOISES = range(-30_000_000, 30_000_000)


class PartlyBetween(NamedTuple):
    """Orthonormal combinations of the columns that vary within groups, the least so first.

    Attributes:
        between: The fraction of each one's sum of squares that is between groups.
        per_size: The same sum, with each group's term divided by that group's size.
    """

    directions: Float[np.ndarray, "columns mixed"]
    between: Float[np.ndarray, " mixed"]
    per_size: Float[np.ndarray, " mixed"]


class Stratum(NamedTuple):
    """The groups of one effect, or the rows.

    Attributes:
        df: Its degrees of freedom.
        size: What maximum likelihood divides its sum of squares by, in place of `df`.
        directions: The coefficients of the orthonormal design that lie wholly in it.
        mixed: Those that may lie partly in it.
        group_sizes: Each group's weighted sum of squares of the effect's column.
    """

    df: float
    size: float
    directions: Float[np.ndarray, "columns directions"]
    mixed: PartlyBetween | None = None
    group_sizes: Float[np.ndarray, " groups"] | None = None


def of(model: MixedModel) -> list[Stratum]:
    """Return a stratum for each group effect."""
    flat = [(j, name) for j, names in enumerate(model.effects.values()) for name in names]
    if not flat:
        return []

    def sums(rows: ModelRows) -> tuple[list[np.ndarray], list[np.ndarray]]:
        scale = np.sqrt(_row_sizes(model, rows))[:, None]
        x = scale * rows.x
        z = scale * rows.z @ model.parameters.unit_triangle
        between, per_size, sizes = [], [], []
        for (j, _), column in zip(flat, z.T, strict=True):
            squares = np.bincount(rows.groups[j], column**2)
            has = squares > 1e-18
            totals = crossproducts(rows.groups[j], column[:, None], x)[has, 0]
            means = totals.T / squares[has]
            between.append(means @ totals)
            per_size.append(means @ means.T)
            sizes.append(squares[has])
        return [x.T @ x, np.array(between), np.array(per_size), np.array(len(x))], sizes

    products, sizes = zip(*model.rows.over(sums), strict=True)
    total, between, per_size, rows = map(np.add.reduce, zip(*products, strict=True))
    sizes = [np.concatenate(each) for each in zip(*sizes, strict=True)]
    basis, enclosing, found = whitening(total), _enclosing(model), {}
    for k in sorted(range(len(flat)), key=lambda k: model.counts[flat[k][0]]):
        (j, name), (shares, vectors) = flat[k], np.linalg.eigh(basis.T @ between[k] @ basis)
        directions = basis @ vectors[:, (1 - shares) * rows < _ROWS_WITHIN * len(sizes[k])]
        outer = [found[i, name] for i in enclosing[j] if (i, name) in found]
        df = max(len(sizes[k]) - directions.shape[1] - sum(each.df for each in outer), 1)
        used = directions.shape[1] - max((x.directions.shape[1] for x in outer), default=0)
        found[j, name] = Stratum(
            df=float(df), size=float(df + used), directions=directions, group_sizes=sizes[k]
        )
    for k, (j, name) in enumerate(flat):
        # The intercept is partly a multiple of an uncentred slope's column, but costs it nothing.
        whole = np.hstack([each.directions for (i, _), each in found.items() if i == j])
        axes, lengths, _ = np.linalg.svd(basis.T @ total @ whole)
        rest = basis @ axes[:, np.sum(lengths > 1e-3) :]
        shares, vectors = np.linalg.eigh(rest.T @ between[k] @ rest)
        directions = rest @ vectors[:, ::-1]
        divided = np.sum(per_size[k] @ directions * directions, axis=0)
        mixed = PartlyBetween(directions, between=np.clip(shares[::-1], 0, 1), per_size=divided)
        found[j, name] = found[j, name]._replace(mixed=mixed)
    return [found[each] for each in flat]


def _row_sizes(model: MixedModel, rows: ModelRows) -> Float[np.ndarray, " rows"]:
    """Return what each row counts for, by its weight and its trials or exposure."""
    response_type = model.family.response_type
    if response_type.has_trials:
        return rows.weights * rows.observed.y[-1]
    if response_type.is_count and model.family.link == "log" and rows.offset is not None:
        return rows.weights * np.exp(rows.offset)
    return rows.weights


def conditional_variances(model: MixedModel, vector: Vector) -> list[float]:
    """Return each effect's variance given the others of its group, for its unit column."""
    loadings = np.linalg.solve(
        model.parameters.unit_triangle, model.parameters.inner_loadings(vector)
    )
    count = len(loadings)
    return [np.linalg.qr(np.roll(loadings, -j - 1, 0).T, "r")[-1, -1] ** 2 for j in range(count)]


def weighed(
    stratum: Stratum, root: Float[np.ndarray, "columns columns"], variance: float
) -> tuple[Stratum, Float[np.ndarray, "columns directions"]]:
    """Charge a stratum for its mixed directions, and return the root of all its directions' odds.

    With a fraction b between groups of size n, and a precision w in a row, a direction has the
    precision w (1 - b) + b / (1 / w + n variance). The fit gives that, and so w. The second term's
    share is also the share of its estimate's variance that the groups' means cause.

    Args:
        stratum: That of a group effect, or of the rows.
        root: A root of the coefficients' covariance. The odds are in its coordinates.
        variance: The effect's.
    """
    count = stratum.directions.shape[1]
    mixed = stratum.mixed or PartlyBetween(
        stratum.directions[:, :0], between=np.empty(0), per_size=np.empty(0)
    )
    axes, triangle = np.linalg.qr(
        np.linalg.solve(root, np.hstack([stratum.directions, mixed.directions]))
    )
    b, precision = mixed.between, np.diag(triangle)[count:] ** 2
    k = precision * variance * b / np.maximum(mixed.per_size, 1e-100)
    shares = 2 * b / (1 + k + np.sqrt((k - 1) ** 2 + 4 * (1 - b) * k))
    odds = np.r_[np.full(count, _MAX_ODDS), shares / np.maximum(1 - shares, 1 / _MAX_ODDS)]
    return stratum._replace(df=max(stratum.df - float(shares @ shares), 1.0)), axes * np.sqrt(odds)


def effective(stratum: Stratum, sd: float, error: float) -> Stratum:
    """Count unequal groups by what they tell of their sd, given its estimate and error.

    That is w, the square of a group's reliability, so there are sum(w)^2 / sum(w^2) in effect. The
    reliabilities follow from the groups' sizes, since sum(w) is sd^2 / (2 error^2).
    """
    if stratum.group_sizes is None or not len(stratum.group_sizes) or not error > 0:
        return stratum
    sizes, counts = np.unique(stratum.group_sizes / stratum.group_sizes.max(), return_counts=True)

    def weights(log_noise: int) -> np.ndarray:
        return (sizes / (sizes + np.exp(log_noise / 1e6))) ** 2

    at = bisect.bisect(_LOG_NOISES, -((sd / error) ** 2) / 2, key=lambda x: -(counts @ weights(x)))
    w = weights(_LOG_NOISES.start + at)
    fraction = (counts @ w) ** 2 / (counts @ w**2) / counts.sum()
    fraction = max(float(fraction), 1 / stratum.df)
    return stratum._replace(df=stratum.df * fraction, size=stratum.size * fraction)


def without_reading(model: MixedModel) -> list[Stratum]:
    """Take every column to lie between groups, which changes nothing where they are very many."""
    size = len(model.parameters.origin)
    every = [model.groups[factor] for factor, names in model.effects.items() for _ in names]
    return [Stratum(df=max(n - size, 1), size=n, directions=np.eye(size)) for n in every]


def _enclosing(model: MixedModel) -> list[list[int]]:
    """Return the factors that each is nested in."""
    if len(counts := model.counts) < 2:
        return [[]]
    groups = model.rows.first.groups
    return [
        [i for i, n in enumerate(counts) if n < count and is_constant_within(inner, groups[i])]
        for inner, count in zip(groups, counts, strict=True)
    ]
