"""The posterior of a large theta: a surrogate proposes, and the true density weights.

Each round draws from the surrogate, sweeps at those draws, and fits it again with them included,
until it predicts sweeps that it has not seen well enough to be an importance proposal.
"""

import math
from typing import NamedTuple

import numpy as np

from platewise.inference.optimise.hessian import from_precision
from platewise.inference.optimise.mode_search import Mode
from platewise.inference.policy import fresh, thinned
from platewise.inference.posterior.proposal import skewed, surrogate
from platewise.inference.posterior.sampling import Standardised, Weighted
from platewise.inference.result import Result
from platewise.integrate.marginal_density import Positions, Vector
from platewise.montecarlo import spread

SMALL = 12
"""Up to a theta of this size, a skewed proposal adapts in fewer sweeps than a surrogate needs."""

_CHAINS = 512
_SHARING = 32
_MAX_SLOPE = 1e4
_POOL, _BATCH = 16_384, 256
_MIN_IN_A_ROUND = 128
# Half of the points are moved out, or the surrogate's tails would be too light to propose with.
_OUTWARD, _FAR_COORDINATES, _FAR = 1.4, 3, (2.5, 5.5)
_MIN_ROUNDS = 3
# Log weights of this sd leave 45% of the draws effective, and another fit then follows.
_MAX_LOG_WEIGHT_SD = 0.9


class _Anchor(NamedTuple):
    """A point where the log density and its gradient are known accurately."""

    point: Vector
    value: float
    gradient: Vector


def sample(
    rng: np.random.Generator, target: Standardised, start: skewed.Skewed, mode: Mode
) -> Result | None:
    """Return the weighted draws of a surrogate, or None if none comes close to the density."""
    target, size = target.during("Fitting a surrogate"), len(mode.position)
    batch = _SHARING * -(-max(_MIN_IN_A_ROUND, 2 * size) // _SHARING)
    origin = target.conditional.inverse(mode.position[None])
    accurate = fresh(rng, target.marginal, 8 * mode.density.num_particles)
    [value], [gradient] = target._replace(marginal=accurate).evaluate(origin, gradient=True)
    log_density = mode.value + target.conditional.forward(origin)[1][0]
    anchor = _Anchor(point=origin[0], value=log_density, gradient=gradient)
    pool = skewed.forward(start, rng.standard_normal((max(_CHAINS, batch), size)))[0]
    centre, root = pool.mean(axis=0), start.root
    typical, model = np.arange(batch) % 2 > 0, None
    points, gradients = np.empty((0, size)), np.empty((0, size))
    for number in range(target.effort.surrogate_rounds if value > -np.inf else 0):
        standard = np.linalg.solve(root, (pool - centre).T).T
        far = _in_long_tails(rng, standard, batch) if number else _OUTWARD * standard[:batch]
        new = centre + np.where(typical[:, None], standard[:batch], far) @ root.T
        # More particles are the other thing that a surrogate which keeps failing may need.
        count = thinned(mode.density).num_particles << max(number // 3 - 1, 0)
        target = target._replace(marginal=target.marginal.with_particles(count))
        values, slopes = _sweeps(rng, target, anchor, new, gradient=True)
        # A point against a wall of the density would overflow the regression.
        finite = np.isfinite(values) & (np.abs(slopes @ root).max(axis=1) < _MAX_SLOPE)
        if finite[typical].mean() <= 0.9:
            break
        gaps = None if model is None else (values - model.log_density(new))[typical & finite]
        points, gradients = np.r_[points, new[finite]], np.r_[gradients, slopes[finite]]
        model = surrogate.fit(centre, root, points, gradients)
        pool = surrogate.sample(rng, model, pool, 1)
        if gaps is not None and number + 1 >= _MIN_ROUNDS and gaps.std() <= _MAX_LOG_WEIGHT_SD:
            found = _weigh(rng, target.during("Importance sampling"), model, pool, anchor)
            return found._replace(error=math.hypot(found.error, mode.error))
        centre, root = pool.mean(axis=0), _updated_root(pool, root)
    return None


def _in_long_tails(rng: np.random.Generator, standard: Positions, count: int) -> Positions:
    """Move a few coordinates of each point far out, the skewed ones most often."""
    skewness, points = np.mean(standard**3, axis=0), standard[:count].copy()
    chances = np.abs(skewness) + 0.05
    for point in points:
        moved = rng.choice(len(point), _FAR_COORDINATES, replace=False, p=chances / chances.sum())
        point[moved] = np.sign(skewness[moved]) * rng.uniform(*_FAR, len(moved))
    return points


def _weigh(
    rng: np.random.Generator,
    target: Standardised,
    model: surrogate.Surrogate,
    pool: Positions,
    anchor: _Anchor,
) -> Result:
    """Sweep at draws of the surrogate, and more often at those that decide an interval."""
    pool = surrogate.sample(rng, model, pool, -(-_POOL // len(pool)))
    log_normaliser, error = surrogate.log_normaliser(rng, model, pool[: _POOL // 4])
    chances = spread.emphasis(target.reported(pool), np.full(len(pool), 1 / len(pool)))
    points, log_weights = pool[:0], np.empty(0)
    while True:
        picked = rng.choice(len(pool), _BATCH, p=chances)
        values = _sweeps(rng, target, anchor, pool[picked], gradient=False)[0]
        values -= model.log_density(pool[picked]) + np.log(len(pool) * chances[picked])
        points = np.r_[points, pool[picked]]
        log_weights = np.r_[log_weights, values + log_normaliser]
        weighted = Weighted(target, points, log_weights)
        if weighted.is_finished:
            found = weighted.posterior(rng, "surrogate")
            return found._replace(error=math.hypot(found.error, error))


def _updated_root(pool: Positions, root: np.ndarray) -> np.ndarray:
    """Update a root of the covariance, leaving out changes of correlation that are only noise."""
    standard = np.atleast_2d(np.cov(np.linalg.solve(root, pool.T)))
    sd = np.sqrt(np.diag(standard))
    change = standard / np.outer(sd, sd) - np.eye(len(sd))
    kept = max(1 - len(sd) ** 2 / len(pool) / np.sum(change**2), 0)
    covariance = root * sd @ (np.eye(len(sd)) + kept * change) @ (root * sd).T
    return from_precision(np.linalg.inv(covariance)).root


def _sweeps(
    rng: np.random.Generator,
    target: Standardised,
    anchor: _Anchor,
    points: Positions,
    *,
    gradient: bool,
) -> tuple[np.ndarray, Positions]:
    """Return log densities and gradients, from few particles.

    Each few points share particles with a sweep at the anchor, where the truth is known. That
    removes most of those particles' error, and the rest differs from one few to the next.
    """
    sets = points.reshape(-1, _SHARING, points.shape[1])
    sets = np.concatenate([np.broadcast_to(anchor.point, sets[:, :1].shape), sets], axis=1)
    seeds = [each for _ in sets for each in [int(rng.integers(2**32))] * (_SHARING + 1)]
    values, slopes = target.evaluate(np.concatenate(sets), gradient=gradient, seeds=seeds)
    values, slopes = values.reshape(len(sets), -1), slopes.reshape(sets.shape)
    slopes = slopes[:, 1:] - slopes[:, :1] + anchor.gradient
    with np.errstate(invalid="ignore"):
        values = np.ravel(values[:, 1:] - values[:, :1] + anchor.value)
    return np.where(np.isfinite(values), values, -np.inf), np.concatenate(slopes)
