"""Adapt the local step to posteriors of z that are not log-concave.

Particles around one mode cannot report what they never reach, so this looks for it: other modes,
by searching from scattered starts, and heavy tails, by trying particles that have them.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from platewise.inference.policy import fresh
from platewise.inference.verdict import Problem, graded
from platewise.integrate.grouped.latents import LocalModes, local_modes
from platewise.integrate.grouped.marginal import Marginal
from platewise.integrate.marginal_density import Vector
lazy from platewise.integrate.grouped.traced import mixture

_STAGE = "Looking for other modes"
_MAX_MODES = 6
_SAMPLED_CHUNKS = 4
# A mode this many nats below another is left to the particles' tails.
_NEGLIGIBLE = 7.0
_TAIL = 0.3
_TRIAL_PARTICLES = 128


def adapt(
    rng: np.random.Generator, density: Marginal, position: Vector
) -> tuple[Marginal, list[Problem]]:
    """Return the density with the proposal that its groups need: itself, if Laplace's will do.

    Each process adapts to its own groups.
    """
    plain = density.alone()
    adapted, lost = _adapt(rng.spawn(1)[0], plain, position)
    changed, losses = zip(*density.executor.gather((adapted is not plain, lost)), strict=True)
    if any(changed):
        density = dataclasses.replace(adapted, executor=density.executor, totals=density.totals)
    cause = f"A group's posterior has more than {_MAX_MODES} separate peaks."
    step = "Give z a prior that rules some of them out."
    return density, graded(max(losses), 0.02, 0.1, cause, step)


def _adapt(rng: np.random.Generator, density: Marginal, position: Vector) -> tuple[Marginal, float]:
    """Also return the largest share of a group's mass that is in modes with no proposal."""
    looking, lost = density.during(_STAGE), 0.0
    found = _all_modes(rng, looking.sampled(_SAMPLED_CHUNKS), position)
    if np.isfinite(found.log_mass[1]).any():
        if len(density.parts) > _SAMPLED_CHUNKS:
            found = _all_modes(rng, looking, position)
        with np.errstate(invalid="ignore"):
            masses = np.nan_to_num(np.exp(found.log_mass - found.log_mass[0]))
        lost = float(np.max(masses[_MAX_MODES:].sum(axis=0) / np.maximum(masses.sum(axis=0), 1)))
        density = _split(density, found)
    if _has_heavy_tails(rng, density.during(_STAGE).sampled(2), position):
        density = dataclasses.replace(density, tail=_TAIL)
    return density, lost


def _has_heavy_tails(rng: np.random.Generator, density: Marginal, position: Vector) -> bool:
    """Tell whether heavy-tailed particles come nearer to what many more of them give."""
    heavy = dataclasses.replace(density, tail=_TAIL)

    def values(density: Marginal, count: int) -> np.ndarray:
        return fresh(rng, density, count).by_group(position)[0]

    # Few groups need repeats, as an error from the tails is rare and large.
    repeats = range(min(-(-256 // len(density.groups)), 8))
    best = values(heavy, 8 * _TRIAL_PARTICLES)
    with np.errstate(invalid="ignore"):
        light_error, heavy_error = (
            np.mean([(values(each, _TRIAL_PARTICLES) - best) ** 2 for _ in repeats])
            for each in (density, heavy)
        )
    return bool(light_error > 1.5 * heavy_error + 1e-8)


def _all_modes(rng: np.random.Generator, density: Marginal, position: Vector) -> LocalModes:
    """Return the modes by falling mass. Repeated and negligible ones come last, with none."""
    found = [local_modes(density, position)]
    for start in _starts(rng, found[0]):
        new = local_modes(density, position, start)
        for old in found:
            with np.errstate(all="ignore"):
                sd = np.minimum(*(np.linalg.norm(each.root, axis=1) for each in (old, new)))
                same = np.abs((new.centre - old.centre) / sd).max(axis=1) < 0.5
            new.log_mass[same & np.isfinite(old.log_mass)] = -np.inf
        found.append(new)
    modes = LocalModes(*map(np.stack, zip(*found, strict=True)))
    modes.log_mass[modes.log_mass < modes.log_mass.max(axis=0) - _NEGLIGIBLE] = -np.inf
    order = np.argsort(-modes.log_mass, axis=0, kind="stable"), np.arange(len(density.groups))
    return LocalModes(*(each[order] for each in modes))


def _starts(rng: np.random.Generator, first: LocalModes) -> Iterator[np.ndarray]:
    """Scatter on the scale of each group's own posterior, and on that of all the groups."""
    for reach, across in ((4, 1), (15, 3)):
        near, far = rng.standard_normal((2, *first.centre.shape))
        near, far = (x / np.sqrt(np.mean(x**2, axis=1, keepdims=True)) for x in (near, far))
        within = reach * np.einsum("gab,ga->gb", first.root, near)
        between = across * (first.centre.std(axis=0) + 0.5) * far
        yield from (first.centre + step for step in (within, -within, between, -between))
    yield from (rng.permutation(first.centre) for _ in range(3))
    yield -first.centre


def _split(density: Marginal, found: LocalModes) -> Marginal:
    """Anchor a piece at each mode. A group with fewer modes repeats its greatest."""
    real = np.isfinite(found.log_mass[:_MAX_MODES])
    real = real[: real.sum(axis=0).max()]
    index = np.arange(len(real))[:, None] * real, np.arange(len(density.groups))
    centre, root, log_mass = (np.swapaxes(each[index], 0, 1) for each in found)
    root = np.where(np.isfinite(log_mass)[..., None, None], root, np.eye(centre.shape[-1]))
    log_mass = np.nan_to_num(log_mass, neginf=0)
    log_mode_density = log_mass - log_mass[:, :1] - np.linalg.slogdet(root)[1]
    anchors = mixture.Anchors(
        centre, centre, np.linalg.inv(np.swapaxes(root, -1, -2)), log_mode_density
    )
    return density.with_mixture(anchors)
