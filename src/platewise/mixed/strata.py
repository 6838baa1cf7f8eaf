"""Between-within degrees of freedom (Schluchter and Elashoff, 1990), for any coding of the design.

A combination of the fixed columns lies *between* groups if, in each group, it is a multiple of a
group effect's column: the intercept, a treatment that is given by group, or a slope that varies.
Each costs that effect one degree of freedom, and so does each of those of an enclosing factor.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from platewise.mixed import crossproducts
from platewise.mixed.model import MixedModel, Rows

# A column is as good as constant in the groups if its variation within them is worth less than
# this many rows a group.
_ROWS_WITHIN = 0.25


class Stratum(NamedTuple):
    """The groups of one effect, or the rows.

    Attributes:
        df: Its degrees of freedom.
        size: What maximum likelihood divides its sum of squares by, in place of `df`.
        directions: The coefficients of the orthonormal design that lie in it.
    """

    df: float
    size: float
    directions: Float[np.ndarray, "columns directions"]


def of(model: MixedModel, counts: list[int]) -> list[Stratum]:
    """Return a stratum for each effect, given each factor's number of groups."""
    flat = [(j, name) for j, own in enumerate(model.names.effects.values()) for name in own]
    if not flat:
        return []
    triangle = model.parameters.group_triangle

    def sums(rows: Rows) -> list[np.ndarray]:
        x = np.ascontiguousarray(rows.columns["fixed"])
        z = crossproducts.effect_columns(rows) @ (triangle / np.linalg.norm(triangle, axis=0))
        between, active = [], []
        for (j, _), column in zip(flat, z.T, strict=True):
            squares = np.bincount(rows.groups[j], column**2)
            has = squares > 1e-18
            totals = crossproducts.by_level(rows.groups[j], column[:, None], x)[has, 0]
            between.append(totals.T / squares[has] @ totals)
            active.append(has.sum())
        return [x.T @ x, np.array(between), np.array(active), np.array(len(x))]

    total, between, active, rows = crossproducts.totals(model.rows, sums)
    basis, enclosing, found = crossproducts.whitening(total), _enclosing(model, counts), {}
    for k in sorted(range(len(flat)), key=lambda k: counts[flat[k][0]]):
        (j, name), (shares, vectors) = flat[k], np.linalg.eigh(basis.T @ between[k] @ basis)
        directions = basis @ vectors[:, (1 - shares) * rows < _ROWS_WITHIN * active[k]]
        outer = [found[i, name] for i in enclosing[j] if (i, name) in found]
        df = max(active[k] - directions.shape[1] - sum(each.df for each in outer), 1)
        own = directions.shape[1] - max((x.directions.shape[1] for x in outer), default=0)
        found[j, name] = Stratum(float(df), float(df + own), directions)
    return [found[each] for each in flat]


def without_reading(model: MixedModel, counts: list[int]) -> list[Stratum]:
    """Take every column to lie between groups, which changes nothing where they are very many."""
    size, widths = len(model.parameters.origin), map(len, model.names.effects.values())
    every = np.repeat(counts, list(widths)).tolist() if counts else []
    return [Stratum(max(count - size, 1), count, np.eye(size)) for count in every]


def _enclosing(model: MixedModel, counts: list[int]) -> list[list[int]]:
    """Return the factors that each is nested in."""
    if len(counts) < 2:
        return [[]]
    groups, found = model.rows.first.groups, []
    for inner, count in zip(groups, counts, strict=True):
        member = crossproducts.members(inner)[inner]
        fewer = (i for i in range(len(counts)) if counts[i] < count)
        found.append([i for i in fewer if np.array_equal(groups[i][member], groups[i])])
    return found
