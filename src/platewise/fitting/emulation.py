"""The posterior of a large theta, from a surrogate that has predicted sweeps it had not seen.

Each round draws from the surrogate, sweeps at those draws, scores the surrogate on them, and
then fits it again with them included.
"""

import math
from typing import NamedTuple

import numpy as np

from platewise.fitting.marginal import Positions, Sweep
from platewise.fitting.newton import from_precision
from platewise.fitting.peak import Effort, Peak, Value, fewer, fresh
from platewise.fitting.surface import Surface
from platewise.montecarlo import skewed, surrogate, weights
from platewise.montecarlo.surrogate import Surrogate

SMALL = 12
"""Beyond a theta of this size, importance sampling needs too many draws to be tried first."""

_CHAINS = 512
_SHARING = 32
_FEWEST_IN_A_ROUND = 128
# Every fourth point is moved this much further out, so that the tails are learned too.
_OUTWARD = 1.4
_LIMITS = {"surrogate_shift": 0.1, "surrogate_stretch": 0.1, "log_weight_sd": 0.7}
# Importance sampling is better in the tails, so where it works a surrogate must be all but exact.
_STRICT_SHARE, _STRICT_ROUNDS = 0.3, 2
_MOST_DRIFT = 0.25


class Emulated(NamedTuple):
    """Draws of the last surrogate, and how the one before it did on new sweeps."""

    draws: Positions
    log_evidence: float
    error: float
    diagnostics: dict[str, float]
    passed: bool


def emulate(
    rng: np.random.Generator, target: Surface, peak: Peak, top: Value, count: int, effort: Effort
) -> Emulated:
    """Add rounds until the surrogate passes, and return `count` draws of it."""
    target, size = target.during("Fitting a surrogate"), len(peak.position)
    share, rounds = (
        (1, effort.surrogate_rounds) if size > SMALL else (_STRICT_SHARE, _STRICT_ROUNDS)
    )
    fewest = _FEWEST_IN_A_ROUND // (1 if size > SMALL or target.is_cheap else 2)
    batch = _SHARING * -(-max(fewest, 2 * size) // _SHARING)
    anchor = target.sweep(peak.position, fresh(rng, 8 * peak.particles.number))
    centre, covariance = peak.position, peak.curvature.covariance
    pool = centre + rng.standard_normal((_CHAINS, size)) @ peak.curvature.root.T
    typical = np.arange(batch) % 4 > 0
    model, points, gradients, scores = None, np.empty((0, size)), np.empty((0, size)), {}
    for number in range(rounds):
        new = centre + (pool[:batch] - centre) * np.where(typical, 1, _OUTWARD)[:, None]
        # More particles are the other thing that a surrogate which keeps failing may need.
        particles = fewer(peak.particles, target).number << max(number // 3 - 1, 0)
        values, slopes = _relative_sweeps(rng, target, anchor, new, particles)
        finite = np.isfinite(values)
        if not (finite[typical].mean() > 0.9 and anchor.value > -np.inf):
            break
        if model is not None:
            scores = _score(model, new[typical], values[typical], slopes[typical])
        passed = bool(scores) and all(scores[name] <= share * _LIMITS[name] for name in _LIMITS)
        points, gradients = np.r_[points, new[finite]], np.r_[gradients, slopes[finite]]
        root = from_precision(np.linalg.inv(covariance)).root
        model = surrogate.fit(centre, root, points, gradients)
        each = -(-(count if passed else 2 * batch) // _CHAINS)
        tested, pool = pool, surrogate.sample(rng, model, pool[:_CHAINS], each)
        # The refit is itself untested, and may have opened a tail where no sweep has been.
        if passed and _drift(tested, pool) <= _MOST_DRIFT:
            value, error = _log_evidence(rng, model, pool, new[typical], values[typical])
            diagnostics = scores | {"surrogate_sweeps": len(points)}
            draws = rng.permutation(pool)[:count]
            return Emulated(
                draws, top.value + value, math.hypot(top.error, error), diagnostics, True
            )
        centre, covariance = pool.mean(axis=0), _covariance(pool, root)
    return Emulated(pool, math.nan, math.nan, scores, False)


def _drift(before: Positions, after: Positions) -> float:
    """Return the largest change of a mean, in sd, or of the log of an sd."""
    sd = before.std(axis=0)
    changes = (after.mean(axis=0) - before.mean(axis=0)) / sd, np.log(after.std(axis=0) / sd)
    return float(np.abs(changes).max())


def _covariance(pool: Positions, root: np.ndarray) -> np.ndarray:
    """Update the covariance, leaving out the changes of correlation that are only noise."""
    standard = np.atleast_2d(np.cov(np.linalg.solve(root, pool.T)))
    sd = np.sqrt(np.diag(standard))
    change = standard / np.outer(sd, sd) - np.eye(len(sd))
    kept = max(1 - len(sd) ** 2 / len(pool) / np.sum(change**2), 0)
    return root * sd @ (np.eye(len(sd)) + kept * change) @ (root * sd).T


def _relative_sweeps(
    rng: np.random.Generator, target: Surface, anchor: Sweep, points: Positions, count: int
) -> tuple[np.ndarray, Positions]:
    """Return log densities less the anchor's, and gradients.

    Each few points share particles with a sweep at the anchor, where the truth is known. That
    removes most of those particles' error, and the rest differs from one few to the next.
    """
    sets = points.reshape(-1, _SHARING, points.shape[1])
    sets = np.concatenate([np.broadcast_to(anchor.position, sets[:, :1].shape), sets], axis=1)
    particles = [each for _ in sets for each in [fresh(rng, count)] * (_SHARING + 1)]
    values, slopes = target.evaluate(np.concatenate(sets), particles, gradient=True)
    values, slopes = values.reshape(len(sets), -1), slopes.reshape(sets.shape)
    slopes = slopes[:, 1:] - slopes[:, :1] + anchor.gradient
    with np.errstate(invalid="ignore"):
        return (values[:, 1:] - values[:, :1]).ravel(), np.concatenate(slopes)


def _score(
    model: Surrogate, draws: Positions, values: np.ndarray, slopes: Positions
) -> dict[str, float]:
    """Estimate the surrogate's worst error of a mean, in sd, and of an sd, as a share.

    By Stein's identity, those are to first order the mean of the gradient's error r, and half
    the mean of u r.
    """
    state = model.at(model.standardise(draws))
    sd, errors = state.position.std(axis=0), slopes @ model.root - state.gradient
    log_weights = (values - state.log_density).reshape(-1, _SHARING * 3 // 4)
    centred = state.position - state.position.mean(axis=0)
    with np.errstate(invalid="ignore"):
        return {
            "surrogate_shift": float(np.abs(errors.mean(axis=0) * sd).max()),
            "surrogate_stretch": float(np.abs(np.mean(errors * centred, axis=0)).max() / 2),
            "log_weight_sd": math.sqrt(log_weights.var(axis=1, ddof=1).mean()),
        }


def _log_evidence(
    rng: np.random.Generator,
    model: Surrogate,
    draws: Positions,
    swept: Positions,
    values: np.ndarray,
) -> tuple[float, float]:
    """Bridge from the surrogate to a proposal of known volume, and add its gap from the truth."""
    u = model.standardise(draws)
    proposal = skewed.symmetric(u.mean(axis=0), np.cov(u.T))
    inside, outside = (
        model.at(points).log_density - skewed.log_density(proposal, points)
        for points in (u, skewed.sample(rng, proposal, len(u)))
    )
    volume, error = weights.bridge_log_normaliser(inside, outside, len(u) / 2)
    gaps = (values - model.at(model.standardise(swept)).log_density).reshape(-1, _SHARING * 3 // 4)
    by_set = np.array([weights.log_mean_exp(each) for each in gaps])
    error = math.hypot(error, by_set.std(ddof=1) / math.sqrt(len(by_set)))
    return volume + np.linalg.slogdet(model.root)[1] + float(by_set.mean()), error
