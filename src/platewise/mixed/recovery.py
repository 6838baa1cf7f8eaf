"""Recover the groups' effects from a finished fit, in a form that needs no rows."""

import numpy as np

from platewise.fitting import latents
from platewise.fitting.result import Result, Sweeps
from platewise.mixed.effects import NUM_DRAWS, Drawn, Effects, Expanded
from platewise.mixed.parameters import Parameters

# The draws of this many effects take 16 MB.
_MOST_DRAWN = 2000


def group_effects(result: Result, parameters: Parameters, seed: int) -> Effects:
    """Draw the effects if they are few, unless that is slow and theta is Gaussian anyway."""
    assert result.sweeps is not None
    (target, particles), draws = result.sweeps, result.draws[:NUM_DRAWS]
    size = len(target.groups) * sum(parameters.blocks)
    corrected = result.tier in ("surrogate", "importance", "mcmc")
    loadings = parameters.unit * parameters.inner_loadings(draws)
    if size <= _MOST_DRAWN and not parameters.ml and (target.is_cheap or corrected):
        z = latents.joint_draws(seed, target, draws, particles.number)
        return Drawn((loadings @ z).transpose(2, 1, 0).astype(np.float32))

    # The effects are far from linear in a scale that the data leave uncertain.
    halvings = 0 if not corrected else 4 if size <= 50_000 else 3
    regions = _regions(loadings, halvings)
    centres = [draws[regions == region].mean(axis=0) for region in range(2**halvings)]
    centres = np.array(centres if corrected else [result.centre])
    expansions = [
        _expand(result.sweeps, result.shape.root, parameters, centre, seed) for centre in centres
    ]
    mean, slope, root, skew = (np.stack(each) for each in zip(*expansions, strict=True))
    deviations = np.linalg.solve(result.shape.root, (draws - centres[regions]).T).T
    return Expanded(mean, slope, root, skew, regions, deviations)


def _regions(loadings: np.ndarray, halvings: int) -> np.ndarray:
    """Halve the draws again and again, along the loading that is least certain for its size."""
    typical = np.sqrt(np.mean(np.sum(loadings**2, axis=2, keepdims=True), axis=0))
    features = (loadings / typical).reshape(len(loadings), -1)
    regions = np.zeros(len(features), np.int64)
    for level in range(halvings):
        for region in range(2**level):
            members = np.flatnonzero(regions == region)
            widest = features[members, features[members].var(axis=0).argmax()]
            regions[members[np.argsort(widest)[len(members) // 2 :]]] += 2**level
    return regions


def _expand(
    sweeps: Sweeps, axes: np.ndarray, parameters: Parameters, centre: np.ndarray, seed: int
) -> list[np.ndarray]:
    """Return the mean, slope, root and skew of every group's effects at one theta."""
    step = 0.05 / np.maximum(np.abs(axes).max(axis=0), 1)
    points = centre + np.vstack([0 * step, (axes * step).T])
    loadings = parameters.unit * parameters.inner_loadings(points)
    modes = loadings @ latents.modes(sweeps.target, points)
    slope = (modes[1:] - modes[0]).transpose(2, 1, 0) / step
    count = max(4 * sweeps.particles.number, 64)
    mean, root, skew = latents.moments(seed, sweeps.target, centre, count)
    compact = slope, loadings[0] @ root.transpose(2, 0, 1), np.moveaxis(skew, -1, 0)
    return [(loadings[0] @ mean).T, *(each.astype(np.float32) for each in compact)]
