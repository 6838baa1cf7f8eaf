"""The effects b = L u of every factor, and the likelihood of whole groups."""

import itertools
import math
from collections.abc import Iterable

import numpy as np
from scipy import sparse

from platewise.errors import ModelError
from platewise.integrate.ep import correction, rows
from platewise.integrate.ep.density import EPDensity
from platewise.integrate.ep.elimination import Pattern, inverse_root
from platewise.integrate.ep.propagation import Approximation, Propagation, Tolerance
from platewise.integrate.grouped import latents
from platewise.integrate.marginal_density import Particles, Positions, Vector
from platewise.model.latent_gaussian import LatentGaussian, Theta
from platewise.montecarlo.streams import stream

_NUMBERS_AT_ONCE = 2**19
_SKEWED = 0.1
_UNIT_PARTICLES = 32
_WIDTHS = 1.0, 2.0, 1.5, 2.0, 1.5, 1.0, 2.0, 1.5


def draws(
    target: EPDensity, positions: Positions, halvings: int, seed: int, count: int
) -> list[np.ndarray]:
    """Draw each factor's effects as (level, effect, draw), for the first `count` positions.

    Theta's draws are halved into regions. Each has the effects' posterior at its own centre, and a
    term that is linear in theta.
    """
    positions = positions[:count]
    fixed, loadings, _ = map(np.array, zip(*(target.theta(x)[1] for x in positions), strict=True))
    regions = latents.regions(loadings, halvings)
    propagation, pattern = target.propagation, target.propagation.pattern
    numbers = np.broadcast_to(np.arange(target.num_rows), pattern.index.shape)
    entries = propagation.columns.ravel(), (pattern.index.ravel(), numbers.ravel())
    design = sparse.csr_array(entries, (pattern.size, target.num_rows))
    found = np.empty((pattern.size, len(positions)), np.float32)

    def fill(region: Vector) -> None:
        members, rng = np.flatnonzero(regions == region), stream(seed, f"region {region}")
        at = target.approximate(positions[members].mean(axis=0))[1]
        at = at or target.approximate(np.median(positions, axis=0))[1]
        if at is None:
            raise ModelError("The groups' effects cannot be computed for this fit.")
        weighted = design * at.sites.precision
        products = weighted @ design.T, weighted @ propagation.model.fixed, design @ at.sites.shift
        # Every block has one shape, so that one program does them all.
        width = 2 << min(
            int(math.log2(max(_NUMBERS_AT_ONCE / max(pattern.size, target.num_rows), 1))), 4
        )
        for some in np.array_split(members, -(-len(members) // width)):
            half = rng.standard_normal((pattern.size, width // 2, 1))
            deviations = at.gaussian.place((half * [1, -1]).reshape(-1, width))
            deviations = metropolis_refined(rng, propagation, at, deviations)[:, : len(some)]
            found[:, some] = _linearised(at, products, fixed[some], loadings[some], deviations)

    target.during("Drawing group effects").over(fill, np.unique(regions))
    return by_factor(pattern, found)


def by_factor(pattern: Pattern, effects: np.ndarray) -> list[np.ndarray]:
    shapes = zip(pattern.places, pattern.counts, strict=True)
    return [effects[at].reshape(-1, count, effects.shape[1]).swapaxes(0, 1) for at, count in shapes]


def metropolis_refined(
    rng: np.random.Generator, propagation: Propagation, at: Approximation, deviations: np.ndarray
) -> np.ndarray:
    """Move Gaussian draws towards the true posterior, if some row's eta is skewed.

    Given the others, one factor's levels are independent. Each is proposed afresh from its Gaussian
    or a wider one, and accepted by its rows' ratios.
    """
    if propagation.model.is_gaussian or np.abs(at.moments[2]).max() < _SKEWED:
        return deviations
    pattern, precision, numbers = propagation.pattern, at.sites.precision, np.arange(len(at.sd))
    steps = []
    for factor, span, place in zip(
        propagation.model.factors, pattern.spans, pattern.places, strict=True
    ):
        a, size = at.gaussian.a[span], len(span)
        places = (pattern.index[span] - place.start).ravel(), np.tile(numbers, size)
        by_level = sparse.csr_array((np.ones(len(numbers)), (factor.level, numbers)))
        blocks = by_level @ (a[:, None] * a * precision).reshape(size**2, -1).T
        root = inverse_root(blocks.reshape(-1, size, size) + np.eye(size))
        steps.append((factor.level, place, sparse.csr_array((a.ravel(), places)), by_level, root))

    def log_ratios(distances: np.ndarray) -> np.ndarray:
        return propagation.run.by_row(rows.log_ratios, at.theta.extras, (at.sites, distances))

    distances = at.gaussian.spread(deviations)
    current = log_ratios(distances)
    for width, (level, place, a, by_level, root) in itertools.product(_WIDTHS, steps):
        shape = root.shape[1], len(root), -1
        slope = (deviations[place] + a @ (precision[:, None] * distances)).reshape(shape)
        old, new = np.einsum("gij,jgs->igs", root, slope), width * rng.standard_normal(slope.shape)
        move = np.einsum("gji,jgs->igs", root, new - old)
        threshold = np.sum(new**2 - old**2, axis=0) * (1 - width**-2) / 2
        threshold -= rng.exponential(size=threshold.shape)
        change = a.T @ move.reshape(a.shape[0], -1)
        proposed = log_ratios(distances + change)
        with np.errstate(invalid="ignore"):
            accept = by_level @ (proposed - current) > threshold
        deviations[place] += (move * accept).reshape(a.shape[0], -1)
        distances = distances + change * accept[level]
        current = np.where(accept[level], proposed, current)
    return deviations


def _linearised(
    at: Approximation,
    products: tuple,
    fixed: np.ndarray,
    loadings: np.ndarray,
    deviations: np.ndarray,
) -> np.ndarray:
    """The mean is L L' Z' shift. A change in L L' adds to it, and the sites offset part of that."""
    (squares, with_fixed, shifts), pattern, base = products, at.gaussian.pattern, at.theta.loadings
    change = loadings @ loadings.mT - base @ base.T
    added = times(pattern, change, np.broadcast_to(shifts[:, None], deviations.shape))
    moved = squares @ added + with_fixed @ (fixed - at.theta.fixed).T
    back = at.gaussian.solve(times(pattern, base.T[None], moved))
    return added + times(pattern, base[None], at.u[:, None] - back + deviations)


def times(pattern: Pattern, matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Multiply every level's part of each column by its factor's block of that column's matrix."""
    found, count = np.zeros(vectors.shape), vectors.shape[1]
    for span, place in zip(pattern.spans, pattern.places, strict=True):
        by_effect = vectors[place].reshape(len(span), -1, count)
        product = np.einsum("sij,jgs->igs", matrices[:, span][:, :, span], by_effect)
        found[place] = product.reshape(-1, count)
    return found


def unit_likelihoods(
    model: LatentGaussian, unit: np.ndarray, thetas: Iterable[Theta], offsets: np.ndarray
) -> np.ndarray:
    """Return the log-likelihood of each row's `unit`, as (unit, draw), with no effects left in it.

    Every factor must be nested in the units. `offsets` has each draw's, as (row, draw).
    """
    propagation, rng, start, found = Propagation(model), np.random.default_rng(0), None, []
    for theta, offset in zip(thetas, offsets.T, strict=True):
        if (at := propagation.approximate(theta, start, Tolerance(), offset)) is None:
            raise ModelError("The groups' likelihoods overflow at some draws of this fit.")
        values = _by_unit(propagation, at, unit, Particles.fresh(rng, _UNIT_PARTICLES))
        # With one factor, the particles correct whatever the sites have left undone.
        found.append(values if at.converged or len(model.factors) == 1 else values * np.nan)
        start = start or at.following
    return np.column_stack(found)


def _by_unit(
    propagation: Propagation, at: Approximation, unit: np.ndarray, particles: Particles
) -> np.ndarray:
    pattern, by_effect = propagation.pattern, at.by_effect
    if not propagation.model.is_gaussian:
        by_effect += correction.between_groups(propagation, at)
        by_effect[: pattern.groups] += correction.within_groups(propagation, at, particles)
    owner = np.zeros(pattern.size, np.intp)
    owner[pattern.index] = unit
    return np.bincount(unit, at.log_means) + np.bincount(owner, by_effect)
