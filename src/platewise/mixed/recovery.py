"""Recover the groups' effects from a finished fit, in a form that needs no rows."""

import functools
import itertools
import math

import numpy as np

from platewise.inference.policy import Policy
from platewise.inference.result import CORRECTED, Result
from platewise.integrate.grouped import latents
from platewise.integrate.grouped.marginal import Marginal
from platewise.mixed.build.model import MixedModel
from platewise.mixed.build.parameters import Parameterisation
from platewise.mixed.effects import NUM_DRAWS, Drawn, Effects, Expanded, LazyEffects
from platewise.mixed.formula.design import spans
from platewise.montecarlo.streams import stream
from platewise.runtime.executor import Executor
lazy from platewise.integrate.ep import effects as crossed_effects
lazy from platewise.integrate.ep.density import EPDensity

# The draws of this many effects take 16 MB.
_MAX_DRAWN = 2000
# Effects that have no compact form get fewer draws once those would take 64 MB.
_MAX_NUMBERS, _MIN_DRAWS = 2**24, 256
# The coefficient of variation of a scale that about 50 groups estimate.
_VAGUE = 0.1


def plan(
    model: MixedModel, result: Result | None, vectors: np.ndarray, seed: int
) -> tuple[int, LazyEffects]:
    """Return the number of draws that the effects will have, and what works them out once."""
    parameters, counts, widths = model.parameters, model.counts, model.widths
    target, size = result and result.density, int(np.dot(counts, widths))
    if not size:
        return NUM_DRAWS, list
    executor = target.executor if isinstance(target, Marginal) else Executor()
    if result is not None and isinstance(target, Marginal) and not target.is_split:
        effects = functools.partial(_of_one_factor, result, target, parameters, seed)
        return NUM_DRAWS, _once(lambda: [effects()], executor)
    count = int(np.clip(2 ** math.floor(math.log2(_MAX_NUMBERS / size)), _MIN_DRAWS, NUM_DRAWS))

    def drawn() -> list[Effects]:
        loadings = parameters.inner_loadings(vectors[:count])
        if result is None:
            rng, blocks = stream(seed, "prior effects"), (loadings[:, x, x] for x in spans(widths))
            pairs = zip(blocks, counts, strict=True)
            found = [(x @ rng.standard_normal((*x.shape[:2], n))).T for x, n in pairs]
        elif result.factor_effects is not None and parameters.ml:
            found = _of_maximum(result, loadings, seed, count)
        elif result.factor_effects is not None:
            found = result.factor_effects(seed, count)
        else:
            local = loadings @ result.local_draws(seed, count)
            found = [np.concatenate(executor.gather(local.T))]
        return [Drawn(_compact(parameters.unit * each, parameters)) for each in found]

    return count, _once(drawn, executor)


def takes_any_draws(result: Result) -> bool:
    """Tell whether effects can be paired with other draws of theta than the engine's."""
    target = result.density
    return target is not None and not (isinstance(target, Marginal) and target.is_split)


def _of_maximum(result: Result, loadings: np.ndarray, seed: int, count: int) -> list[np.ndarray]:
    """Draw several factors' effects, with the mean that they have at the maximum."""
    target = result.density
    assert isinstance(target, EPDensity)
    halvings = Policy(target).effect_halvings(is_nonlinear=_is_vague(loadings))
    found = crossed_effects.draws(target, result.draws, halvings, seed, count)
    if (at := target.approximate(result.centre)[1]) is None:
        return found
    pattern = target.propagation.pattern
    means = crossed_effects.times(pattern, at.theta.loadings[None], at.u[:, None])
    for draws, mean in zip(found, crossed_effects.by_factor(pattern, means), strict=True):
        draws += mean - draws.mean(axis=-1, keepdims=True, dtype=float)
    return found


def _is_vague(loadings: np.ndarray) -> bool:
    """Tell whether some scale's draws vary too much for the effects to be linear in it."""
    sd = np.linalg.norm(loadings, axis=-1)
    return bool(np.any(sd.std(axis=0) > _VAGUE * sd.mean(axis=0)))


def _compact(values: np.ndarray, parameters: Parameterisation) -> np.ndarray:
    """Halve the memory, unless single precision could not hold the squares of the response."""
    return values.astype(np.float32 if 1e-15 < parameters.unit < 1e15 else float, copy=False)


def _once(effects: LazyEffects, executor: Executor) -> LazyEffects:
    """Wait until they are needed, unless other processes have to take part."""
    effects = functools.cache(effects)
    if executor.gathers_groups:
        effects()
    return effects


def _of_one_factor(
    result: Result, target: Marginal, parameters: Parameterisation, seed: int
) -> Effects:
    """Draw the effects if they are few, unless that is slow and theta is Gaussian anyway."""
    draws = result.draws[:NUM_DRAWS]
    size, corrected = target.totals.groups * sum(parameters.blocks), result.tier in CORRECTED
    loadings = parameters.unit * parameters.inner_loadings(draws)
    is_worth_drawing = Policy(target).draws_effects_exactly or corrected
    if size <= _MAX_DRAWN and not parameters.ml and is_worth_drawing:
        z = latents.joint_draws(seed, target, draws, target.num_particles)
        local = _compact((loadings @ z).transpose(2, 1, 0), parameters)
        return Drawn(np.concatenate(target.executor.gather(local)))

    # The effects are far from linear in a scale that the data leave uncertain.
    is_curved = _is_vague(loadings) if parameters.ml else corrected
    halvings = 0 if not is_curved else 4 if size <= 50_000 else 3
    regions = latents.regions(loadings, halvings)
    centres = [draws[regions == region].mean(axis=0) for region in range(2**halvings)]
    centres = np.array(centres if is_curved else [result.centre])
    count, axes = max(4 * target.num_particles, 64), result.curvature.root
    local = []
    for shard in target.by_shard():
        expansions = [_expand(shard, axes, parameters, centre, count, seed) for centre in centres]
        local.append([np.stack(each) for each in zip(*expansions, strict=True)])
        if parameters.ml and is_curved:
            # The effects are estimated at the maximum, and only their spread is from the draws.
            at_maximum = _expand(shard, axes, parameters, result.centre, count, seed)[0]
            local[-1][0] += at_maximum - local[-1][0].mean(axis=0)
    every = itertools.chain.from_iterable(target.executor.gather(local))
    mean, slope, root, skew = (np.concatenate(each, axis=1) for each in zip(*every, strict=True))
    deviations = np.linalg.solve(result.curvature.root, (draws - centres[regions]).T).T
    return Expanded(mean, slope=slope, root=root, skew=skew, regions=regions, deviations=deviations)


def _expand(
    target: Marginal,
    axes: np.ndarray,
    parameters: Parameterisation,
    centre: np.ndarray,
    count: int,
    seed: int,
) -> list[np.ndarray]:
    """Return the mean, slope, root and skew of every group's effects at one theta."""
    step = 0.05 / np.maximum(np.abs(axes).max(axis=0), 1)
    points = centre + np.vstack([0 * step, (axes * step).T])
    loadings = parameters.unit * parameters.inner_loadings(points)
    modes = loadings @ latents.modes(target, points)
    slope = (modes[1:] - modes[0]).transpose(2, 1, 0) / step
    mean, root, skew = latents.moments(seed, target, centre, count)
    compact = slope, loadings[0] @ root.transpose(2, 0, 1), np.moveaxis(skew, -1, 0)
    return [(loadings[0] @ mean).T, *(_compact(each, parameters) for each in compact)]
