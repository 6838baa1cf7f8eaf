"""The posterior of each group's z: joint draws with theta, or moments given theta."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
lazy from jaxtyping import Float

from platewise.integrate.grouped.marginal import Marginal, Visit
from platewise.integrate.marginal_density import BLOCK, Positions, Vector
from platewise.montecarlo.weights import normalise
from platewise.runtime.pytrees import map_arrays

_PARTICLES_AT_ONCE = 2**22


class LatentMoments(NamedTuple):
    """The first three moments of z given theta.

    z = mean + root x, where x has unit covariance and the third moments `skew`.
    """

    mean: Float[np.ndarray, "size groups"]
    root: Float[np.ndarray, "size size groups"]
    skew: Float[np.ndarray, "size size size groups"]


class LocalModes(NamedTuple):
    """A mode of each group. The group is the first axis, after any axis of modes."""

    centre: np.ndarray
    root: np.ndarray
    log_mass: np.ndarray


def joint_draws(
    seed: int, target: Marginal, positions: Positions, count: int
) -> Float[np.ndarray, "points size groups"]:
    """For each theta, draw every group's z by resampling fresh particles."""
    rng = np.random.default_rng(seed)
    target = target.during("Drawing group effects").with_particles(count)
    seeds, thetas = rng.integers(2**32, size=len(positions)), target.thetas(positions)

    def of_shard(shard: Marginal) -> np.ndarray:
        uniform = rng.random((len(positions), len(shard.groups)))
        ends = np.cumsum([len(part.groups) for part in shard.parts])
        by_part = dict(zip((x.number for x in shard.parts), np.hsplit(uniform, ends), strict=False))

        def pick(visit: Visit) -> np.ndarray:
            z, log_weights = _particles(visit)
            cumulative = np.cumsum(normalise(log_weights.swapaxes(0, 1)), axis=0)
            chosen = np.sum(cumulative[:-1] < by_part[visit.part.number][visit.points], axis=0)
            return np.take_along_axis(z, chosen[:, None, None], axis=2)[:, :, 0]

        return _in_order(shard, shard.visit(thetas, pick, seeds=seeds, keep=True))

    return np.concatenate(list(map(of_shard, target.by_shard())), axis=-1)


def resampled(
    target: Marginal, positions: Positions, count: int, seed: int, num_draws: int
) -> Float[np.ndarray, "points size groups"]:
    """Draw z for the first `num_draws` positions."""
    return joint_draws(seed, target, positions[:num_draws], count)


def moments(seed: int, target: Marginal, position: Vector, count: int) -> LatentMoments:
    """Return the weighted moments of the particles at one theta."""
    size = target.local_size

    def summarise(z: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
        weights = normalise(log_weights)
        mean = np.einsum("akg,kg->ag", z, weights)
        centred = z - mean[:, None]
        covariance = np.einsum("akg,bkg->gab", centred * weights, centred)
        jitter = 1e-10 * np.einsum("gaa->ga", covariance)[:, None] + 1e-30
        root = np.linalg.cholesky(covariance + jitter * np.eye(size))
        standard = np.einsum("gab,bkg->akg", np.linalg.inv(root), centred)
        skew = np.einsum("akg,bkg,ckg->abcg", standard * weights, standard, standard)
        return np.concatenate([mean, root.reshape(-1, size**2).T, skew.reshape(size**3, -1)])

    target = target.during("Summarising group effects").with_particles(count, seed)
    theta, pieces = target.thetas(position[None]), []
    blocks = [range(block, block + 1) for block in range(target.particles.num_blocks)]
    stride = max(_PARTICLES_AT_ONCE // (count * max(len(x.groups) for x in target.parts)), 1)
    for first in range(0, len(target.parts), stride):
        some = target.alone(target.parts[first : first + stride])
        by_block = [some.visit(theta, _particles, blocks=block, keep=True) for block in blocks]
        for of_part in zip(*by_block, strict=True):
            z, log_weights = zip(*of_part, strict=True)
            pieces.append(summarise(np.concatenate(z, axis=2)[0], np.hstack(log_weights)[0]))
    flat = _in_order(target, pieces)
    mean, root, skew = np.split(flat, [size, size + size**2])
    return LatentMoments(
        mean=mean, root=root.reshape(size, size, -1), skew=skew.reshape(size, size, size, -1)
    )


def modes(target: Marginal, positions: Positions) -> Float[np.ndarray, "points size groups"]:
    """Return every group's mode at each theta."""

    def read(visit: Visit) -> np.ndarray:
        return visit.by_group(visit.found.by_lane.mode)

    target = target.during("Summarising group effects")
    return _in_order(target, target.visit(target.thetas(positions), read, blocks=range(0)))


def local_modes(target: Marginal, position: Vector, starts: np.ndarray | None = None) -> LocalModes:
    """Search for a mode of each of `target.groups`, by default from the last one found."""

    def read(visit: Visit) -> LocalModes:
        found = visit.found.by_lane
        fields = found.mode, found.root, found.log_evidence, found.effective_size
        centre, root, log_mass, size = (np.moveaxis(visit.by_group(x)[0], -1, 0) for x in fields)
        log_mass = np.where((size > 0) & ~np.isnan(log_mass), log_mass, -np.inf)
        return LocalModes(centre=centre, root=root, log_mass=log_mass)

    target = (target if starts is None else target.starting_from(starts)).with_particles(BLOCK, 0)
    by_part = target.visit(target.thetas(position[None]), read)
    return map_arrays(lambda *x: np.concatenate(x), *by_part)


def regions(loadings: np.ndarray, halvings: int) -> np.ndarray:
    """Halve the draws again and again, along the loading that is least certain for its size."""
    typical = np.sqrt(np.mean(np.sum(loadings**2, axis=2, keepdims=True), axis=0))
    features = (loadings / typical).reshape(len(loadings), -1)
    found = np.zeros(len(features), np.int64)
    for level in range(halvings):
        for region in range(2**level):
            members = np.flatnonzero(found == region)
            widest = features[members, features[members].var(axis=0).argmax()]
            found[members[np.argsort(widest)[len(members) // 2 :]]] += 2**level
    return found


def _particles(visit: Visit) -> tuple[np.ndarray, np.ndarray]:
    return visit.by_group(visit.found.by_lane.z), visit.by_group(visit.found.by_lane.log_weights)


def _in_order(target: Marginal, by_part: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(by_part, axis=-1)[..., np.argsort(target.groups)]
