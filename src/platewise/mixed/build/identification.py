"""Find the variances and correlations that a design cannot identify, whatever the response.

The rows' covariance is linear in the entries of the effects' covariance and in the rows' residual
variance: V = sum of v_t B_t. The fixed effects hide all of V but P V P, where P projects their
columns out. So the v are identified if the matrices P B_t P are linearly independent, which their
Gram matrix tells. It needs only sums over the rows that share two factors' levels.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import numpy as np
lazy from jaxtyping import Float

from platewise.errors import listed
from platewise.inference.verdict import Problem
from platewise.io.pieces import Pieces
from platewise.mixed.build.basis import whitening
from platewise.mixed.build.likelihood import ModelRows
from platewise.mixed.build.model import MixedModel
from platewise.mixed.build.parameters import entries
from platewise.mixed.formula.design import spans
from platewise.mixed.formula.groupings import Levels, cells, crossproducts, members
from platewise.runtime.settings import one_blas_thread

_SINGULAR = 1e-10
_INVOLVED = 1e-3
_SAMPLE_GROUPS, _SAMPLE_ROWS = 200, 4000


class _Component(NamedTuple):
    """Its B_t has (z_i z_j' + z_j z_i') / 2 among each level's rows, for an entry i, j."""

    level: Levels
    z: Float[np.ndarray, "rows columns"]
    entries: tuple[np.ndarray, np.ndarray]


class _Components(NamedTuple):
    x: Float[np.ndarray, "rows columns"]
    factors: list[_Component]


@one_blas_thread()
def problems(model: MixedModel) -> list[Problem]:
    """Name the parameters that cannot be told apart, and say why."""
    if not model.effects:
        return []
    design = functools.partial(_design, model, _has_sigma(model) or _has_single_outcomes(model))
    # What some rows identify, all do. So most large tables are never read again.
    sample = Pieces.of(design(first := model.rows.first, _sample(first)))
    if not all(model.rows.cluster.gather(bool(_null_spaces(sample)[0].size))):
        return []
    hidden, aliased = _null_spaces(model.rows.map(design))
    if not hidden.size:
        return []
    names, factors = _involved(model, hidden)
    if hidden.shape[1] > aliased.shape[1]:
        why = "the fixed effects already account for the differences between those groups"
        step = "Remove the group term, or the fixed terms that tell its groups apart."
    elif None in factors:
        why = "a group has no more rows than effects, so they look just like the rows' own noise"
        step = "Remove the group term, or give it fewer effects."
    elif len(factors) > 1:
        why = f"the factors {listed(filter(None, factors))} group the rows in the same way"
        step = "Remove one of those group terms."
    else:
        why = "a predictor in the group term is constant within groups, or its levels never meet"
        step = "Remove its slope, or give each level a variance of its own, as in (0 + a || g)."
    cause = f"The design cannot identify {listed(names)}: {why}."
    if model.parameters.ml:
        return [Problem("unreliable", cause, step)]
    return [Problem("caution", f"{cause} Only the priors decide that.", step)]


def _sample(rows: ModelRows) -> np.ndarray:
    """Choose some rows of the first groups of each factor."""
    rng, found = np.random.default_rng(0), []
    for level in rows.groups:
        some = np.flatnonzero(level < _SAMPLE_GROUPS)
        found.append(rng.choice(some, min(len(some), _SAMPLE_ROWS), replace=False))
    return np.unique(np.concatenate(found))


def _design(
    model: MixedModel, has_noise: bool, rows: ModelRows, chosen: np.ndarray | slice = slice(None)
) -> _Components:
    """If the residual noise can pass for a group effect, it is a factor with a level for each."""
    z, factors = np.hstack([x[chosen] for x in rows.blocks]), []
    first, second = _by_factor(model)
    for level, span in zip(rows.groups, spans(model.widths), strict=True):
        inside = (span.start <= first) & (first < span.stop)
        free = first[inside] - span.start, second[inside] - span.start
        factors.append(_Component(level=level[chosen], z=z[:, span], entries=free))
    ones, side = np.ones((len(z), 1)), _has_sigma(model) and rows.observed.sides[0]
    noise = _noise(*(each[chosen] for each in side)) if side else ones
    if has_noise and (count := noise.shape[1]):
        free, columns = (np.arange(count), np.full(count, count)), np.hstack([noise, ones])
        factors.append(_Component(level=np.arange(len(z)), z=columns, entries=free))
    return _Components(rows.x[chosen], factors)


def _by_factor(model: MixedModel) -> tuple[np.ndarray, np.ndarray]:
    """Return the free entries of the effects' covariance row by row, and so factor by factor."""
    rows, columns = entries(model.parameters.blocks)
    order = np.lexsort((columns, rows))
    return rows[order], columns[order]


def _has_sigma(model: MixedModel) -> bool:
    return model.family.rescales or model.family.is_gaussian


def _has_single_outcomes(model: MixedModel) -> bool:
    """One outcome shows which side of a threshold a latent variable fell on, but not its scale."""
    if not (response_type := model.family.response_type).has_trials:
        return response_type.is_categorical
    has_more = any(rows.observed.y[-1].max() > 1 for rows in model.rows.each())
    return not any(model.rows.cluster.gather(has_more))


def _noise(columns: np.ndarray, offset: np.ndarray) -> Float[np.ndarray, "rows parameters"]:
    """Return the slopes of each row's residual variance in the coefficients of its formula.

    Their rank is the same at almost any coefficients, though not at zero.
    """
    log_sigma = np.tanh(columns @ np.cos(1 + np.arange(columns.shape[1])) / 4) + offset
    return columns * np.exp(2 * log_sigma)[:, None]


def _null_spaces(designs: Pieces[_Components]) -> tuple[np.ndarray, np.ndarray]:
    """Return the changes of the v that leave P V P as it is, and those that leave V itself."""
    basis = whitening(designs.total(lambda each: each.x.T @ each.x))
    sums = designs.over(functools.partial(_sums, basis))
    gram, crossed, fixed, sizes = map(np.add.reduce, zip(*sums, strict=True))
    scale = 1 / np.sqrt(np.where(sizes > 0, sizes, 1))

    def null_space(matrix: np.ndarray) -> np.ndarray:
        values, vectors = np.linalg.eigh(matrix * np.outer(scale, scale))
        return scale[:, None] * vectors[:, values < _SINGULAR]

    return null_space(gram - 2 * crossed + fixed @ fixed.T), null_space(gram)


def _sums(basis: np.ndarray, design: _Components) -> list[np.ndarray]:
    """Return tr(B_t B_s), tr(X' B_t B_s X) and X' B_t X for an orthonormal X, and B_t's scale."""
    x, factors = design.x @ basis, design.factors
    with_x = [crossproducts(each.level, each.z, x) for each in factors]
    blocks, sizes = {}, []
    for f, h in itertools.combinations_with_replacement(range(len(factors)), 2):
        first, second = factors[f], factors[h]
        cell = cells(first.level, second.level)
        shared, row = crossproducts(cell, first.z, second.z), members(cell)
        through_x = with_x[f][first.level[row]] @ with_x[h][second.level[row]].mT
        (i, j), (k, m) = (x[:, None] for x in first.entries), second.entries
        sums = np.array([np.tensordot(shared, each, (0, 0)) for each in (shared, through_x)])
        orders = (i, k, j, m), (j, k, i, m), (i, m, j, k), (j, m, i, k)
        blocks[f, h] = sum(sums[:, *order] for order in orders) / 4
        blocks[h, f] = blocks[f, h].mT
        if f == h:
            squares = np.einsum("cii->ci", shared)
            sizes.append((squares.T @ squares)[first.entries])
    every = range(len(factors))
    gram, crossed = np.block([[blocks[f, h] for h in every] for f in every])
    halves = [
        products[:, i].T @ products[:, j]
        for products, each in zip(with_x, factors, strict=True)
        for i, j in zip(*each.entries, strict=True)
    ]
    fixed = np.array([(half + half.T).ravel() / 2 for half in halves])
    return [gram, crossed, fixed, np.concatenate(sizes)]


def _involved(model: MixedModel, null: np.ndarray) -> tuple[list[str], list[str | None]]:
    """Return the parameters that some change moves, and their factors. None is the rows' noise."""
    (first, second), triangle = _by_factor(model), model.parameters.unit_triangle
    changes = np.zeros((null.shape[1], *triangle.shape))
    changes[:, first, second] = null[: len(first)].T
    inverse = np.linalg.inv(triangle)
    changes = inverse @ (changes + changes.mT) @ inverse.T
    rows, columns = entries(model.parameters.blocks)
    moves = np.abs(np.hstack([changes[:, rows, columns], null[len(first) :].T]))
    is_moved = np.any(moves > _INVOLVED * moves.max(axis=1, keepdims=True), axis=0)
    owners = [factor for factor, effects in model.effects.items() for _ in effects]
    owners = [owners[row] for row in rows]
    # The noise of a binary or ordered response is no parameter, so it has no name.
    names = model.names[len(model.parameters.origin) :]
    names = names if _has_sigma(model) else names[: len(owners)]
    moved = np.flatnonzero(is_moved)
    factors = dict.fromkeys(owners[j] if j < len(owners) else None for j in moved)
    return [names[j] for j in moved if j < len(names)], list(factors)
