"""The effects b = L u of every factor, and the likelihood of whole groups."""

import itertools
from collections.abc import Callable, Iterable

import numpy as np

from platewise.errors import ModelError
from platewise.integrate.ep import correction
from platewise.integrate.ep.density import EPDensity
from platewise.integrate.ep.elimination import inverse_root
from platewise.integrate.ep.indexing import flattened, totals
from platewise.integrate.ep.pattern import Pattern
from platewise.integrate.ep.propagation import Approximation, Propagation, Tolerance
from platewise.integrate.grouped import latents
from platewise.integrate.marginal_density import Particles, Positions, Vector
from platewise.model.latent_gaussian import LatentGaussian, Theta
from platewise.montecarlo.streams import stream

_NUMBERS_AT_ONCE, _MIN_DRAWS_AT_ONCE = 2**19, 16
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
    fixed, loadings, _ = target.theta(positions)[1]
    regions = latents.regions(loadings, halvings)
    propagation, pattern = target.propagation, target.propagation.pattern
    width = max(_NUMBERS_AT_ONCE // max(pattern.size, target.num_rows), _MIN_DRAWS_AT_ONCE)
    found = np.empty((pattern.size, len(positions)), np.float32)

    def fill(region: Vector) -> None:
        members, rng = np.flatnonzero(regions == region), stream(seed, f"region {region}")
        at = target.approximate(positions[members].mean(axis=0))[1]
        at = at or target.approximate(np.median(positions, axis=0))[1]
        if at is None:
            raise ModelError("The groups' effects cannot be computed for this fit.")
        means = _linearised(propagation, at)
        for some in np.array_split(members, -(-len(members) // width)):
            deviations = at.gaussian.place(correction.antithetic(rng, len(some), pattern.size))
            u = at.u + metropolis_refined(rng, propagation, at, deviations)
            found[:, some] = times(pattern, at.theta.loadings[None], u.T)
            found[:, some] += means(fixed[some], loadings[some])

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
    or a wider one, and accepted by its rows' ratios. The draws are (draw, effect).
    """
    if propagation.model.is_gaussian or np.abs(at.moments[2]).max() < _SKEWED:
        return deviations
    pattern, precision, steps = propagation.pattern, at.sites.precision, []
    for span, place, count in zip(pattern.spans, pattern.places, pattern.counts, strict=True):
        a, level = at.gaussian.a[span], pattern.index[span[0]] - place.start
        blocks = totals(level, a[:, None] * a * precision, count).T + np.eye(len(a))
        steps.append((level, place, a, inverse_root(blocks)))

    def log_ratios(distances: np.ndarray) -> np.ndarray:
        return propagation.likelihood.log_ratios(at.theta.extras, at.sites, distances)

    distances = at.gaussian.spread(deviations)
    current = log_ratios(distances)
    for width, (level, place, a, root) in itertools.product(_WIDTHS, steps):
        slope = totals(level, a * precision * distances[:, None], len(root))
        slope += deviations[:, place].reshape(slope.shape)
        old, new = np.einsum("gij,sjg->sig", root, slope), width * rng.standard_normal(slope.shape)
        move = np.einsum("gji,sjg->sig", root, new - old)
        threshold = np.sum(new**2 - old**2, axis=1) * (1 - width**-2) / 2
        threshold -= rng.exponential(size=threshold.shape)
        moved = distances + np.einsum("in,sin->sn", a, move.take(level, -1))
        proposed = log_ratios(moved)
        with np.errstate(invalid="ignore"):
            accept = totals(level, proposed - current, len(root)) > threshold
        deviations[:, place] += flattened(move * accept[:, None])
        accept = accept.take(level, -1)
        distances, current = np.where(accept, moved, distances), np.where(accept, proposed, current)
    return deviations


def _linearised(
    propagation: Propagation, at: Approximation
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Return how the mean of b changes with beta and L, to first order in beta and L L'.

    The mean is L L' Z' shift. A change in L L' adds to it, and the sites offset part of that.
    """
    pattern, z, base = propagation.pattern, propagation.columns, at.theta.loadings
    i, j = np.array([x for span in pattern.spans for x in itertools.product(span, span)]).T
    units = np.eye(len(z))[i, :, None] * np.eye(len(z))[j, None]
    added = times(pattern, units, np.outer(pattern.gather(z, at.sites.shift), np.ones(len(i))))
    in_eta = itertools.chain((pattern.spread(z, x) for x in added.T), propagation.model.fixed.T)
    moved = np.array([at.gaussian.gather(at.sites.precision * each) for each in in_eta])
    slopes = -times(pattern, base[None], at.gaussian.solve(moved).T)
    slopes[:, : len(i)] += added

    def change(fixed: np.ndarray, loadings: np.ndarray) -> np.ndarray:
        covariances = loadings @ loadings.mT - base @ base.T
        return slopes @ np.hstack([covariances[:, i, j], fixed - at.theta.fixed]).T

    return change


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
