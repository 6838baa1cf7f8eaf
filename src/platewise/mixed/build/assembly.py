"""From the pieces of the training rows to a `MixedModel`: its parameters, priors and starts."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from platewise.errors import DataError, ModelError, listed
from platewise.io.pieces import Pieces
from platewise.mixed.build import likelihood, priors
from platewise.mixed.build.extras import ExtraPredictor
from platewise.mixed.build.likelihood import ModelRows
from platewise.mixed.build.model import MixedModel
from platewise.mixed.build.parameters import Parameterisation, block_diagonal, joined, pairs
from platewise.mixed.build.pieces import Piece
from platewise.mixed.build.pooled import PooledFit
from platewise.mixed.build.standard import Standard
from platewise.mixed.families import Family
from platewise.mixed.formula.design import repeated

_SAMPLE = 20_000
# The families and links whose terms lose few digits in float32.
_SUIT_FLOAT32 = ("poisson", "log"), ("bernoulli", "logit"), ("binomial", "logit")


def build(
    standard: Standard,
    family: Family,
    groups: dict[str, int],
    given_priors: Mapping[str, object] | None,
) -> MixedModel:
    """Write the model for standardised data. Without priors, it is for a maximum."""
    plain, pooled = standard.plain, PooledFit.of(standard, family)
    pieces = standard.pieces.map(pooled.residuals) if family.rescales else standard.pieces
    extras = _extras(family, standard, pieces, pooled.unit)
    parameters = _parameters(standard, pooled, extras, ml=given_priors is None)
    columns = ([name for block in each for name in block.names] for each in standard.factors)
    effects = dict(zip(groups, columns, strict=True))
    flat = [(name, factor) for factor, each in effects.items() for name in each]
    names = _names(standard, flat, extras)

    is_far, terms = standard.is_far_from_zero, []
    is_single = bool(groups) and not is_far.any() and _suits_single_precision(plain, family)
    if given_priors is not None:
        defaults = _default_priors(standard, pooled, names, extras)
        terms = priors.replaced(defaults, given_priors)
        terms, centring = priors.centred(terms, defaults, standard, is_far)
        if (is_centred := (centring != np.eye(len(centring))).any(axis=0)).any():
            triangle = parameters.group_triangle @ centring
            parameters = dataclasses.replace(parameters, centred_triangle=triangle)
            is_far &= ~is_centred

    starts = parameters.starts(pooled.start, _stretch(standard), joined(x.start for x in extras))
    starts = starts if is_far.any() else starts[:1]
    at_priors = priors.starts(
        terms, parameters, starts[0], standard.num_rows, has_noise=family.rescales
    )
    rows, constant = _rows(pieces, family, extras, pooled.unit)
    likelihood.check(family, rows.first.observed, parameters.split(starts[0])[3])
    return MixedModel(
        family=family,
        rows=rows,
        num_rows=standard.num_rows,
        groups=groups,
        parameters=parameters,
        names=names,
        effects=effects,
        terms=terms,
        fixed=standard.fixed,
        extras=extras,
        constant=constant,
        is_single=is_single,
        far_from_zero=[flat[j][0] for j in np.flatnonzero(is_far)],
        starts=starts + at_priors,
    )


def _extras(
    family: Family, standard: Standard, pieces: Pieces[Piece], unit: float
) -> list[ExtraPredictor]:
    """Start each from a sample of the response. Only the first can be in the response's units."""
    if not family.extras:
        return []
    stride = 1 if pieces.is_whole else -(-standard.num_rows // _SAMPLE)
    y = joined(pieces.over(lambda piece: piece.response.values[::stride].copy()))
    return [
        ExtraPredictor.of(extra, standard, y, 1 if j else unit)
        for j, extra in enumerate(family.extras)
    ]


def _parameters(
    standard: Standard, pooled: PooledFit, extras: list[ExtraPredictor], *, ml: bool
) -> Parameterisation:
    inverse = np.linalg.inv(standard.fixed.triangle)
    return Parameterisation(
        origin=inverse @ pooled.subtracted,
        to_coefficients=pooled.unit * inverse,
        extra_origin=joined(extra.origin for extra in extras),
        to_extras=block_diagonal(extra.matrix for extra in extras),
        group_triangle=block_diagonal(basis.triangle for basis in standard.effects),
        unit=pooled.unit,
        blocks=standard.blocks,
        ml=ml,
    )


def _names(
    standard: Standard, flat: list[tuple[str, str]], extras: list[ExtraPredictor]
) -> list[str]:
    """`flat` has the name of each group effect, and that of its factor."""
    correlated = zip(*pairs(standard.blocks), strict=True)
    every = [
        *standard.fixed.names,
        *(f"sd({name}|{factor})" for name, factor in flat),
        *(f"cor({flat[j][0]},{flat[i][0]}|{flat[i][1]})" for i, j in correlated),
        *(name for extra in extras for name in extra.names),
    ]
    if not every:
        raise ModelError("The formula has no parameters to fit.")
    if twice := repeated(every):
        raise DataError(f"Two parameters would be called {listed(twice)}. Rename the column.")
    return every


def _stretch(standard: Standard) -> float:
    """Return how many times larger than modest a second start's effects are.

    Within a block the orthonormal design removes a column's shift. Between blocks it remains.
    """
    if all(len(blocks) == 1 for blocks in standard.factors):
        return 1.0
    return float(np.max(np.abs(standard.effect_means) / standard.effect_scales, initial=1))


def _default_priors(
    standard: Standard, pooled: PooledFit, names: list[str], extras: list[ExtraPredictor]
) -> list[priors.Term]:
    fixed, spread = standard.fixed, pooled.spread
    terms = priors.of_regression(fixed, fixed.names, 0, centre=pooled.centre, spread=spread)
    scales = priors.WIDTH * spread / standard.effect_scales
    terms += priors.of_groups(standard.blocks, scales, names, len(terms))
    for extra in extras:
        terms += extra.terms(len(terms), spread)
    return terms


def _rows(
    pieces: Pieces[Piece], family: Family, extras: list[ExtraPredictor], unit: float
) -> tuple[Pieces[ModelRows], float]:
    """Also return the terms of the log-likelihood that the engines leave out."""

    def read(piece: Piece) -> tuple[ModelRows, float]:
        design, response = piece.design, piece.response
        observed, constants = likelihood.observe(family, response, [x.side(piece) for x in extras])
        rows = ModelRows(
            x=design.mean.values,
            blocks=tuple(block.values for factor in design.blocks for block in factor),
            observed=observed,
            offset=design.mean.offset,
            groups=piece.groups,
        )
        return rows, constants.sum() - response.total() * math.log(unit)

    both = pieces.map(read)
    return both.map(lambda each: each[0]), float(both.total(lambda each: each[1]))


def _suits_single_precision(pieces: Pieces[Piece], family: Family) -> bool:
    def sums(piece: Piece) -> np.ndarray:
        values, trials, weights = piece.response
        totals = np.bincount(piece.groups[0], values if trials is None else trials / 4)
        return np.array(
            [weights is not None, len(values), len(totals), totals.sum(), totals @ totals]
        )

    if (family.name, family.link) not in _SUIT_FLOAT32:
        return False
    weighted, rows, groups, total, squares = pieces.total(sums)
    # The first keeps the log-likelihood accurate, and the second differences of the gradient.
    return bool(not weighted and total < 3e5 + 8 * rows and squares / groups < 1e8)
