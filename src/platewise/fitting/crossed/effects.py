"""The effects b = L u of every factor, and the likelihood of whole groups."""

import numpy as np
from scipy import sparse

from platewise.errors import ModelError
from platewise.fitting.crossed import remainder
from platewise.fitting.crossed.density import Density
from platewise.fitting.crossed.elimination import Pattern
from platewise.fitting.crossed.propagation import Approximation, Propagation
from platewise.fitting.marginal import Particles, Positions, Vector
from platewise.montecarlo.streams import stream

_NUMBERS_AT_ONCE = 2**21


def draws(
    seed: int, target: Density, positions: Positions, regions: np.ndarray
) -> list[np.ndarray]:
    """Draw each factor's effects as (level, effect, draw), to line up with `positions`.

    Each region of theta has the Gaussian at its own centre, with a mean that is linear in theta.
    """
    propagation, pattern = target.propagation, target.propagation.pattern
    rows = np.broadcast_to(np.arange(target.num_rows), pattern.index.shape)
    entries = propagation.columns.ravel(), (pattern.index.ravel(), rows.ravel())
    design = sparse.csr_array(entries, (pattern.size, target.num_rows))
    found = np.empty((pattern.size, len(positions)), np.float32)

    def fill(region: Vector) -> None:
        members, rng = np.flatnonzero(regions == region), stream(seed, f"region {region}")
        at = target.approximate(positions[members].mean(axis=0))[1]
        at = at or target.approximate(np.median(positions, axis=0))[1]
        if at is None:
            raise ModelError("The groups' effects cannot be computed for this fit.")
        weighted = design * at.sites.precision
        products = weighted @ design.T, weighted @ propagation.model.fixed, design @ at.sites.force
        for some in np.array_split(members, -(-len(members) * pattern.size // _NUMBERS_AT_ONCE)):
            fixed, loadings, _ = zip(*(target.theta(positions[i])[1] for i in some), strict=True)
            half = rng.standard_normal((pattern.size, -(-len(some) // 2)))
            noise = np.hstack([half, -half])[:, : len(some)]
            found[:, some] = _near(at, products, np.array(fixed), np.array(loadings), noise)

    target.during("Drawing group effects").over(fill, np.unique(regions))
    shapes = zip(pattern.places, pattern.counts, strict=True)
    return [found[at].reshape(-1, count, len(positions)).swapaxes(0, 1) for at, count in shapes]


def _near(
    at: Approximation, products: tuple, fixed: np.ndarray, loadings: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """The mean is L L' Z' force. A change in L L' adds c to it, and the rows push back on that."""
    (squares, with_fixed, forces), pattern, own = products, at.gaussian.pattern, at.theta.loadings
    change = loadings @ loadings.mT - own @ own.T
    added = _times(pattern, change, np.broadcast_to(forces[:, None], noise.shape))
    pushed = squares @ added + with_fixed @ (fixed - at.theta.fixed).T
    back = at.gaussian.solve(_times(pattern, own.T[None], pushed))
    return added + _times(pattern, own[None], at.u[:, None] - back + at.gaussian.place(noise))


def _times(pattern: Pattern, matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Multiply every level's part of each column by its factor's block of that column's matrix."""
    found, count = np.zeros(vectors.shape), vectors.shape[1]
    for span, place in zip(pattern.spans, pattern.places, strict=True):
        by_effect = vectors[place].reshape(len(span), -1, count)
        product = np.einsum("sij,jgs->igs", matrices[:, span][:, :, span], by_effect)
        found[place] = product.reshape(-1, count)
    return found


def group_values(
    propagation: Propagation, at: Approximation, unit: np.ndarray, particles: Particles
) -> np.ndarray:
    """Split the log-likelihood by each row's `unit`, within which every factor must be nested."""
    pattern, by_effect = propagation.pattern, at.by_effect
    if not propagation.model.is_gaussian:
        by_effect += remainder.between_groups(propagation, at)
        by_effect[: pattern.groups] += remainder.within_groups(propagation, at, particles)
    owner = np.zeros(pattern.size, np.intp)
    owner[pattern.index] = unit
    return np.bincount(unit, at.log_means) + np.bincount(owner, by_effect)
