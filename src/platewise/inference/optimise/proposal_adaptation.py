"""Adapt the local step to posteriors of z that are not log-concave.

Particles around one mode cannot report what they never reach, so this looks for it: other modes,
by searching from scattered starts, and heavy tails, by trying particles that have them.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from platewise.inference.optimise.mode_search import fresh
from platewise.inference.verdict import Problem, graded
from platewise.integrate.grouped import mixture
from platewise.integrate.grouped.importance import BLOCK, Estimate
from platewise.integrate.grouped.marginal import Marginal, Particles, Vector
from platewise.model.layout import Part, lanes_last

_MAX_MODES = 6
_SAMPLED_CHUNKS = 4
# A mode this many nats below another is left to the particles' tails.
_NEGLIGIBLE = 7.0
_TAIL = 0.3
_TRIAL_PARTICLES = 128


class _Modes(NamedTuple):
    """A mode of each group. The group is the first axis, after any axis of modes."""

    centre: np.ndarray
    root: np.ndarray
    log_mass: np.ndarray


def adapt(
    rng: np.random.Generator, target: Marginal, position: Vector
) -> tuple[Marginal, list[Problem]]:
    """Return the target with the proposal that its groups need: itself, if Laplace's will do.

    Each process adapts to its own groups.
    """
    plain = target.on(target.parts)
    own, lost = _adapt(rng.spawn(1)[0], plain, position)
    changed, losses = zip(*target.cluster.gather((own is not plain, lost)), strict=True)
    if any(changed):
        target = dataclasses.replace(target, programs=own.programs, modes=own.modes, tail=own.tail)
    cause = f"A group's posterior has more than {_MAX_MODES} separate peaks."
    return target, graded(
        max(losses), 0.02, 0.1, cause, "Give z a prior that rules some of them out."
    )


def _adapt(rng: np.random.Generator, target: Marginal, position: Vector) -> tuple[Marginal, float]:
    """Also return the largest share of a group's mass that is in modes with no proposal."""
    looking, lost = target.during("Looking for other modes"), 0.0
    found = _all_modes(rng, _sample(looking, _SAMPLED_CHUNKS), position)
    if np.isfinite(found.log_mass[1]).any():
        if len(target.parts) > _SAMPLED_CHUNKS:
            found = _all_modes(rng, looking, position)
        with np.errstate(invalid="ignore"):
            masses = np.nan_to_num(np.exp(found.log_mass - found.log_mass[0]))
        lost = float(np.max(masses[_MAX_MODES:].sum(axis=0) / np.maximum(masses.sum(axis=0), 1)))
        target = _split(target, found)
    if _has_heavy_tails(rng, _sample(target.during(looking.stage), 2), position):
        target = dataclasses.replace(target, tail=_TAIL)
    return target, lost


def _sample(target: Marginal, count: int) -> Marginal:
    """Take chunks from across the layout, which is sorted by the groups' size."""
    chosen = np.unique(np.linspace(0, len(target.parts) - 1, count).round().astype(int))
    return target.on([target.parts[index] for index in chosen])


def _has_heavy_tails(rng: np.random.Generator, target: Marginal, position: Vector) -> bool:
    """Tell whether heavy-tailed particles come nearer to what many more of them give."""
    heavy = dataclasses.replace(target, tail=_TAIL)

    def values(target: Marginal, count: int) -> np.ndarray:
        return target.by_group(position, fresh(rng, count))[0]

    # Few groups need repeats, as an error from the tails is rare and large.
    repeats = range(min(-(-256 // len(target.groups)), 8))
    best = values(heavy, 8 * _TRIAL_PARTICLES)
    with np.errstate(invalid="ignore"):
        light_error, heavy_error = (
            np.mean([(values(each, _TRIAL_PARTICLES) - best) ** 2 for _ in repeats])
            for each in (target, heavy)
        )
    return bool(light_error > 1.5 * heavy_error + 1e-8)


def _all_modes(rng: np.random.Generator, target: Marginal, position: Vector) -> _Modes:
    """Return the modes by falling mass. Repeated and negligible ones come last, with none."""
    found = [_climb(target, position, None)]
    for start in _starts(rng, found[0]):
        new = _climb(target, position, start)
        for old in found:
            with np.errstate(all="ignore"):
                sd = np.minimum(*(np.linalg.norm(each.root, axis=1) for each in (old, new)))
                same = np.abs((new.centre - old.centre) / sd).max(axis=1) < 0.5
            new.log_mass[same & np.isfinite(old.log_mass)] = -np.inf
        found.append(new)
    modes = _Modes(*map(np.stack, zip(*found, strict=True)))
    modes.log_mass[modes.log_mass < modes.log_mass.max(axis=0) - _NEGLIGIBLE] = -np.inf
    order = np.argsort(-modes.log_mass, axis=0, kind="stable"), np.arange(len(target.groups))
    return _Modes(*(each[order] for each in modes))


def _starts(rng: np.random.Generator, first: _Modes) -> Iterator[np.ndarray]:
    """Scatter on the scale of each group's own posterior, and on that of all the groups."""
    for reach, across in ((4, 1), (15, 3)):
        near, far = rng.standard_normal((2, *first.centre.shape))
        near, far = (x / np.sqrt(np.mean(x**2, axis=1, keepdims=True)) for x in (near, far))
        own = reach * np.einsum("gab,ga->gb", first.root, near)
        shared = across * (first.centre.std(axis=0) + 0.5) * far
        yield from (first.centre + step for step in (own, -own, shared, -shared))
    yield from (rng.permutation(first.centre) for _ in range(3))
    yield -first.centre


def _climb(target: Marginal, position: Vector, starts: np.ndarray | None) -> _Modes:
    def read(part: Part, estimate: Estimate) -> _Modes:
        found = np.where(np.asarray(estimate.effective_size) > 0, estimate.log_evidence, -np.inf)
        arrays = estimate.mode, estimate.root, np.nan_to_num(found, nan=-np.inf, neginf=-np.inf)
        return _Modes(*(np.moveaxis(np.asarray(x), -1, 0)[part.leaders] for x in arrays))

    if starts is not None:
        target = dataclasses.replace(target, modes=_by_lane(target, starts))
    request = target.request(Particles(BLOCK, 0), gradient=False)
    [(_, outcomes)] = target.visit(position[None], [request], read)
    return _Modes(*map(np.concatenate, zip(*outcomes, strict=True)))


def _split(target: Marginal, found: _Modes) -> Marginal:
    """Anchor a piece at each mode. A group with fewer modes repeats its greatest."""
    real = np.isfinite(found.log_mass[:_MAX_MODES])
    real = real[: real.sum(axis=0).max()]
    index = np.arange(len(real))[:, None] * real, np.arange(len(target.groups))
    centre, root, log_mass = (np.swapaxes(each[index], 0, 1) for each in found)
    root = np.where(np.isfinite(log_mass)[..., None, None], root, np.eye(centre.shape[-1]))
    log_mass = np.nan_to_num(log_mass, neginf=0)
    log_height = log_mass - log_mass[:, :1] - np.linalg.slogdet(root)[1]
    anchors = mixture.Anchors(centre, centre, np.linalg.inv(np.swapaxes(root, -1, -2)), log_height)
    return target.with_estimate(mixture.estimate, _by_lane(target, anchors))


def _by_lane(target: Marginal, by_group: np.ndarray | mixture.Anchors) -> dict:
    """Spread values, in the order of `target.groups`, over each chunk's lanes."""
    order, found = np.argsort(target.groups), {}
    for part in target.parts:
        places = order[np.searchsorted(target.groups, np.asarray(part.chunk.group), sorter=order)]
        lanes = lanes_last(by_group, places, target.dtype.type)
        found[part.number] = jax.device_put(lanes, part.device)
    return found
