"""A mixed model, with its data in orthonormal coordinates, in the forms that the engines take."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from platewise.errors import DataError, ModelError, listed
from platewise.mixed import likelihood, priors, starts
from platewise.mixed.basis import Basis, orthonormalise
from platewise.mixed.design import Matrices, Matrix
from platewise.mixed.extras import Part
from platewise.mixed.families import Family, Response
from platewise.mixed.parameters import Parameters, block_diagonal, pairs
from platewise.model.crossed import Crossed, Factor, Globals
from platewise.model.groups import Groups
from platewise.model.hierarchy import GlobalDensity, Hierarchy
from platewise.model.space import unconstrain

_FAR = 3
_ROWS_IN_A_STAND_IN = 16


class Names(NamedTuple):
    """The vector's parameters, the columns that have none, and each factor's effects."""

    every: list[str]
    left_out: list[str]
    effects: dict[str, list[str]]


class MixedModel(NamedTuple):
    """Everything that an engine needs, and what turns its answer back into the user's terms.

    Attributes:
        rows: The data, in double precision.
        terms: The priors, or nothing for a maximum.
        parts: The family's extras.
        constant: The terms of the log-likelihood that the engines leave out.
        far_from_zero: The group slopes whose columns lie many sd from zero.
        starts: Where to search from. Such a slope can give two peaks: one where it hardly varies,
            and one where it does and the intercepts at zero are far apart.
    """

    family: Family
    rows: dict[str, Any]
    parameters: Parameters
    names: Names
    terms: list[priors.Term]
    fixed: Basis
    parts: list[Part]
    constant: float
    far_from_zero: list[str]
    starts: list[np.ndarray]

    def suits_single_precision(self, response: Response, groups: list[np.ndarray]) -> bool:
        """Tell whether float32's rounding, which grows with the counts, will be negligible."""
        plain = (
            self.family.name in ("bernoulli", "binomial", "poisson") and response.weights is None
        )
        if not (plain and groups and self.family.link in ("logit", "log")) or self.far_from_zero:
            return False
        counts = response.values if response.trials is None else response.trials / 4
        totals = np.bincount(groups[0], counts)
        # The first keeps the log-likelihood accurate, and the second differences of the gradient.
        return bool(totals.sum() < 3e5 + 8 * len(counts) and np.mean(totals**2) < 1e8)

    def log_prior(self) -> Partial | None:
        if self.parameters.ml:
            return None
        return Partial(priors.Prior.log_density, priors.Prior.of(self.terms, self.parameters))

    def hierarchy(self) -> Hierarchy:
        """Return a model of at most one grouping factor. With none, its one z has no effect."""
        return Hierarchy(
            global_start=self.starts[0],
            # Separate scalars keep the arithmetic on particles elementwise, which is far faster.
            local_start=(0.0,) * max(sum(self.parameters.blocks), 1),
            global_prior=self.log_prior(),
            derive=Partial(Parameters.for_groups, self.parameters),
            local_prior=likelihood.standard_normal,
            row_likelihood=likelihood.of_grouped_row(self.family),
        )

    def data(self, groups: list[np.ndarray], dtype: type) -> Groups:
        group = groups[0] if groups else np.arange(len(self.rows["fixed"])) // _ROWS_IN_A_STAND_IN
        return Groups(jax.tree.map(lambda x: x.astype(dtype, copy=False), self.rows), group)

    def crossed(self, groups: list[np.ndarray], *, single: bool) -> tuple[Crossed, Globals]:
        """Return a model of any number of grouping factors."""
        widths = np.cumsum([len(each) for each in self.names.effects.values()])
        columns = np.split(np.hstack(self.rows["group"]).T.copy(), widths[:-1])
        factors = [Factor(*each) for each in zip(groups, columns, strict=True)]
        offset = np.zeros(1) if self.rows["offset"] is None else self.rows["offset"]
        rest = self.rows["observed"], likelihood.of_row(self.family), self.family.is_gaussian
        space = unconstrain(self.starts[0], None, "global")[0]
        derive = Partial(Parameters.for_factors, self.parameters)
        density = GlobalDensity(space, self.log_prior(), derive)
        return Crossed(self.rows["fixed"], offset, factors, *rest, single), Globals(
            density, self.starts
        )


def build(
    design: Matrices,
    response: Response,
    family: Family,
    factors: list[str],
    given_priors: Mapping[str, Any] | None,
) -> MixedModel:
    """Standardise the data, and write the model for them. Without priors, it is for a maximum."""
    fixed, x = orthonormalise(design.mean.columns)
    offset = np.zeros(1) if design.mean.offset is None else design.mean.offset
    centre, inverse = family.centre(response) - offset.mean(), np.linalg.inv(fixed.triangle)
    rows: dict[str, Any] = {"fixed": x, "offset": design.mean.offset}
    if family.rescales:
        spread = float(np.std(response.values, ddof=1))
        least_squares, residual = starts.least_squares(x, response.values - offset)
        unit = float(np.sqrt(np.mean(residual**2)))
        if not unit > 1e-12 * spread:
            raise DataError("The fixed effects fit the response exactly, leaving nothing to model.")
        origin, start = inverse @ least_squares, np.zeros(len(inverse))
        response, rows["offset"] = response._replace(values=residual / unit), None
    else:
        spread, unit, origin = 1.0, 1.0, np.zeros(len(inverse))
        start = starts.pooled(x, offset, response, family, inverse.T @ fixed.mean * centre)
    parts = [
        Part.of(extra, design.sides.get(str(extra.role)), response.values, 1 if j else unit)
        for j, extra in enumerate(family.extras)
    ]
    rows["observed"], constants = likelihood.observe(family, response, [x.side for x in parts])
    total_weight = len(x) if response.weights is None else response.weights.sum()
    constant = float(constants.sum() - total_weight * math.log(unit))

    matrices = [block for factor in design.blocks for block in factor]
    orthonormal = [_group_basis(block) for block in matrices]
    bases, rows["group"] = [each[0] for each in orthonormal], tuple(x[1] for x in orthonormal)
    parameters = Parameters(
        origin,
        unit * inverse,
        _joined([part.origin for part in parts]),
        block_diagonal([part.matrix for part in parts]),
        block_diagonal([basis.triangle for basis in bases]),
        unit,
        tuple(len(basis.mean) for basis in bases),
        given_priors is None,
    )
    names = _names(design, fixed, factors, parameters, parts)
    means, sd = _joined([basis.mean for basis in bases]), _joined([basis.sd for basis in bases])
    scales, terms = np.where(sd > 0, sd, 1), []
    if given_priors is not None:
        terms = _default_terms(names, fixed, parameters, parts, scales, centre, spread)
        terms = priors.replaced(terms, given_priors)

    widths = [len(each) for each in names.effects.values()]
    is_far = (np.repeat(widths, np.array(widths, int)) > 1) & (sd > 0) & (_FAR * sd < np.abs(means))
    far = [name for block in matrices for name in block.names]
    far = [name for name, flag in zip(far, is_far, strict=True) if flag]
    # Within a block the orthonormal design removes the shift. Between blocks it remains.
    is_split = any(len(factor) > 1 for factor in design.blocks)
    stretch = float(np.max(np.abs(means) / scales, initial=1)) if is_split else 1.0
    vectors = parameters.starts(start, stretch, _joined([part.start for part in parts]))
    likelihood.check(family, rows["observed"], parameters.split(vectors[0])[3])
    rest = fixed, parts, constant, far, vectors if far else vectors[:1]
    return MixedModel(family, rows, parameters, names, terms, *rest)


def _joined(vectors: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0), *vectors])


def _names(
    design: Matrices, fixed: Basis, factors: list[str], parameters: Parameters, parts: list[Part]
) -> Names:
    columns = np.array(design.mean.columns.names, object)
    effects = {
        factor: [name for block in blocks for name in block.names]
        for factor, blocks in zip(factors, design.blocks, strict=True)
    }
    flat = [(name, factor) for factor, own in effects.items() for name in own]
    correlated = zip(*pairs(parameters.blocks), strict=True)
    every = [
        *columns[fixed.kept],
        *(f"sd({name}|{factor})" for name, factor in flat),
        *(f"cor({flat[j][0]},{flat[i][0]}|{flat[i][1]})" for i, j in correlated),
        *(name for part in parts for name in part.names),
    ]
    if not every:
        raise ModelError("The formula has no parameters to fit.")
    if repeated := [name for name in dict.fromkeys(every) if every.count(name) > 1]:
        raise DataError(f"Two parameters would be called {listed(repeated)}. Rename the column.")
    left_out = [*columns[~fixed.kept], *(name for part in parts for name in part.left_out)]
    return Names(every, left_out, effects)


def _default_terms(
    names: Names,
    fixed: Basis,
    parameters: Parameters,
    parts: list[Part],
    scales: np.ndarray,
    centre: float,
    spread: float,
) -> list[priors.Term]:
    size = len(fixed.mean)
    terms = priors.of_regression(fixed, names.every[:size], 0, centre=centre, spread=spread)
    middle = names.every[size : len(names.every) - len(parameters.extra_origin)]
    terms += priors.of_groups(parameters.blocks, priors.WIDTH * spread / scales, middle, size)
    for part in parts:
        terms += part.terms(len(terms), spread)
    return terms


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
