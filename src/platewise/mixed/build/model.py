"""A mixed model, with its data in orthonormal coordinates, in the forms that the engines take."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from platewise.errors import DataError, ModelError, listed
from platewise.io.moments import Moments
from platewise.io.pieces import Pieces
from platewise.mixed.build import likelihood, priors, starts
from platewise.mixed.build.basis import Basis
from platewise.mixed.build.blocks import Block
from platewise.mixed.build.extras import Part
from platewise.mixed.build.parameters import Parameters, block_diagonal, pairs
from platewise.mixed.build.standard import Standard
from platewise.mixed.families import Family, suits_float32
from platewise.mixed.formula.design import Matrices
from platewise.model.crossed import Crossed, Factor, Globals
from platewise.model.groups import Groups
from platewise.model.hierarchy import GlobalDensity, Hierarchy
from platewise.model.shards import Shards
from platewise.model.space import unconstrain
from platewise.runtime.spill import Spill

_FAR = 3
_SAMPLE = 20_000
_ROWS_IN_A_STAND_IN = 16


class Names(NamedTuple):
    """The vector's parameters, the columns that have none, and each factor's effects."""

    every: list[str]
    left_out: list[str]
    effects: dict[str, list[str]]


class Rows(NamedTuple):
    """A block as the likelihood reads it, with each factor's groups."""

    columns: dict[str, Any]
    groups: list[np.ndarray]

    @property
    def units(self) -> np.ndarray:
        """Number the groups of the one factor. With none, some rows at a time stand in for one."""
        rows = np.arange(len(self.columns["fixed"]))
        return self.groups[0] if self.groups else rows // _ROWS_IN_A_STAND_IN


class MixedModel(NamedTuple):
    """Everything that an engine needs, and what turns its answer back into the user's terms.

    Attributes:
        rows: The data, in double precision.
        terms: The priors, or nothing for a maximum.
        parts: The family's extras.
        constant: The terms of the log-likelihood that the engines leave out.
        is_single: Whether float32's rounding, which grows with the counts, will be negligible.
        far_from_zero: The group slopes whose columns lie many sd from zero, unless the
            priors are for those columns centred.
        starts: Where to search from. Such a slope can give two peaks: one where it hardly varies,
            and one where it does and the intercepts at zero are far apart. So can a heavy-tailed
            prior that is far from the data.
    """

    family: Family
    rows: Pieces[Rows]
    parameters: Parameters
    names: Names
    terms: list[priors.Term]
    fixed: Basis
    parts: list[Part]
    constant: float
    is_single: bool
    far_from_zero: list[str]
    starts: list[np.ndarray]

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

    def data(self, dtype: type) -> Groups | Shards:
        def groups(rows: Rows) -> Groups:
            cast = jax.tree.map(lambda x: np.asarray(x, dtype, order="C"), rows.columns)
            return Groups(cast, rows.units)

        if self.rows.is_whole:
            return groups(self.rows.first)
        cluster, keep = self.rows.cluster, None if self.rows.is_resident else Spill().keep
        counts = cluster.gather(sum(self.rows.map(lambda x: int(x.units.max()) + 1).each()))
        first = sum(counts[: cluster.process_id])
        return Shards(self.rows.map(groups).each(), first, sum(counts), cluster, keep)

    def crossed(self) -> tuple[Crossed, Globals]:
        """Return a model of any number of grouping factors. The rows must be in one piece."""
        (rows, groups), widths = self.rows.first, list(map(len, self.names.effects.values()))
        columns = np.split(np.hstack(rows["group"]).T.copy(), np.cumsum(widths)[:-1])
        factors = [Factor(*each) for each in zip(groups, columns, strict=True)]
        offset = np.zeros(1) if rows["offset"] is None else rows["offset"]
        rest = rows["observed"], likelihood.of_row(self.family), self.family.is_gaussian
        space = unconstrain(self.starts[0], None, "global")[0]
        derive = Partial(Parameters.for_factors, self.parameters)
        of_theta = Globals(GlobalDensity(space, self.log_prior(), derive), self.starts)
        return Crossed(rows["fixed"], offset, factors, *rest, self.is_single), of_theta


class _Units(NamedTuple):
    """How the response is standardised.

    Attributes:
        centre: The eta that suits it as a whole, less the mean offset.
        spread: Its standard deviation, if the link is the identity, and otherwise 1.
        taken_off: If the family rescales it, the orthonormal coefficients of a fit to subtract.
        unit: And what the rest is divided by.
        start: The first coefficients, beyond those.
    """

    centre: float
    spread: float
    taken_off: np.ndarray
    unit: float
    start: np.ndarray

    @staticmethod
    def of(standard: Standard, family: Family) -> _Units:
        def sums(block: Block) -> np.ndarray:
            return np.r_[
                family.response_type.mean_parts(block.response), block.design.mean.offsets.sum()
            ]

        means, fixed = standard.plain.total(sums) / standard.num_rows, standard.fixed
        centre = family.response_type.centre(family.link, means[0] / means[1]) - means[2]
        spread, zeros = 1.0, np.zeros(len(fixed.mean))
        if family.link == "identity":
            moments = standard.plain.over(lambda x: Moments.of(x.response.values[:, None]))
            spread = float(Moments.joined(moments).sd[0])
        if not family.rescales:
            first = np.linalg.inv(fixed.triangle).T @ fixed.mean * centre
            return _Units(centre, spread, zeros, 1.0, starts.pooled(standard, family, first))
        fit = starts.least_squares(standard, lambda block: block.response.values)
        square = standard.mean(lambda x: np.sum(starts.residual(x, x.response.values, fit) ** 2))
        if not math.sqrt(square) > 1e-12 * spread:
            raise DataError("The fixed effects fit the response exactly, leaving nothing to model.")
        return _Units(centre, spread, fit, math.sqrt(square), zeros)

    def applied(self, block: Block) -> Block:
        """Standardise the response, which then has no offset."""
        values = starts.residual(block, block.response.values, self.taken_off) / self.unit
        design = block.design._replace(mean=block.design.mean._replace(offset=None))
        return block._replace(response=block.response._replace(values=values), design=design)


def build(
    blocks: Pieces[Block],
    family: Family,
    factors: list[str],
    given_priors: Mapping[str, Any] | None,
) -> MixedModel:
    """Standardise the data, and write the model for them. Without priors, it is for a maximum."""
    standard = Standard.of(blocks)
    units, fixed, bases = _Units.of(standard, family), standard.fixed, standard.effects
    blocks = standard.blocks.map(units.applied) if family.rescales else standard.blocks
    design, stride = blocks.first.design, 1 if blocks.is_whole else -(-standard.num_rows // _SAMPLE)
    some = blocks.over(lambda x: x.response.values[::stride].copy()) if family.extras else []
    parts = [
        Part.of(extra, standard, _joined(some), 1 if j else units.unit)
        for j, extra in enumerate(family.extras)
    ]
    inverse = np.linalg.inv(fixed.triangle)
    parameters = Parameters(
        inverse @ units.taken_off,
        units.unit * inverse,
        _joined([part.origin for part in parts]),
        block_diagonal([part.matrix for part in parts]),
        block_diagonal([basis.triangle for basis in bases]),
        units.unit,
        tuple(len(basis.mean) for basis in bases),
        given_priors is None,
    )
    names = _names(design, fixed, factors, parameters, parts)
    means, sd = _joined([basis.mean for basis in bases]), _joined([basis.sd for basis in bases])
    scales, terms = np.where(sd > 0, sd, 1), []
    widths = [len(each) for each in names.effects.values()]
    is_far = (np.repeat(widths, np.array(widths, int)) > 1) & (sd > 0) & (_FAR * sd < np.abs(means))
    is_single = bool(factors) and not is_far.any()
    if given_priors is not None:
        defaults = _default_terms(names, fixed, parameters, parts, scales, *units[:2])
        terms = priors.replaced(defaults, given_priors)
        terms, centring = priors.centred(terms, defaults, len(fixed.mean), bases, is_far)
        if (is_centred := (centring != np.eye(len(sd))).any(axis=0)).any():
            triangle = parameters.group_triangle @ centring
            parameters = dataclasses.replace(parameters, centred_triangle=triangle)
            is_far &= ~is_centred

    far = [name for own in names.effects.values() for name in own]
    far = [name for name, flag in zip(far, is_far, strict=True) if flag]
    # Within a block the orthonormal design removes the shift. Between blocks it remains.
    is_split = any(len(factor) > 1 for factor in design.blocks)
    stretch = float(np.max(np.abs(means) / scales, initial=1)) if is_split else 1.0
    vectors = parameters.starts(units.start, stretch, _joined([part.start for part in parts]))
    rows, constant = _rows(blocks, family, parts, units.unit)
    likelihood.check(family, rows.first.columns["observed"], parameters.split(vectors[0])[3])
    is_single = is_single and _suits_single_precision(standard.plain, family)
    vectors = vectors if far else vectors[:1]
    vectors += priors.starts(terms, parameters, vectors[0], standard.num_rows)
    rest = fixed, parts, constant, is_single, far, vectors
    return MixedModel(family, rows, parameters, names, terms, *rest)


def _rows(
    blocks: Pieces[Block], family: Family, parts: list[Part], unit: float
) -> tuple[Pieces[Rows], float]:
    """Also return the terms of the log-likelihood that the engines leave out."""

    def read(block: Block) -> tuple[Rows, float]:
        design, response = block[:2]
        observed, constants = likelihood.observe(family, response, [x.side(block) for x in parts])
        columns = {"fixed": design.mean.values, "offset": design.mean.offset, "observed": observed}
        columns["group"] = tuple(each.values for factor in design.blocks for each in factor)
        return Rows(columns, block.groups), constants.sum() - response.total() * math.log(unit)

    both = blocks.map(read)
    return both.map(lambda each: each[0]), float(both.total(lambda each: each[1]))


def _suits_single_precision(blocks: Pieces[Block], family: Family) -> bool:
    def sums(block: Block) -> np.ndarray:
        values, trials, weights = block.response
        totals = np.bincount(block.groups[0], values if trials is None else trials / 4)
        return np.array(
            [weights is not None, len(values), len(totals), totals.sum(), totals @ totals]
        )

    if not suits_float32(family):
        return False
    weighted, rows, groups, total, squares = blocks.total(sums)
    # The first keeps the log-likelihood accurate, and the second differences of the gradient.
    return bool(not weighted and total < 3e5 + 8 * rows and squares / groups < 1e8)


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
