"""The posterior of each group's z: joint draws with theta, or moments given theta."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from platewise.integrate.grouped.importance import Estimate
from platewise.integrate.grouped.marginal import Marginal, Particles, Positions, Vector
from platewise.model.layout import Part
from platewise.montecarlo.weights import normalise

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

    def read(part: Part, estimate: Estimate) -> tuple[np.ndarray, np.ndarray]:
        z, log_weights = _particles(part, estimate)
        return z, np.cumsum(normalise(log_weights), axis=0)

    def pick(z: np.ndarray, cumulative: np.ndarray) -> np.ndarray:
        chosen = np.sum(cumulative[:-1] < rng.random(z.shape[2]), axis=0)
        return z[:, chosen, np.arange(z.shape[2])]

    target, seeds = target.during("Drawing group effects"), rng.integers(2**32, size=len(positions))

    def of_shard(shard: Marginal) -> np.ndarray:
        visits = shard.visit(positions, requests, read)
        draws = [np.hstack([pick(*each) for each in outcomes]) for _, outcomes in visits]
        return np.stack(draws)[..., np.argsort(shard.groups)]

    with jax.enable_x64():
        requests = [target.request(Particles(count, int(each)), False, keep=True) for each in seeds]
        return np.concatenate(list(map(of_shard, target.by_shard())), axis=-1)


def resampled(
    target: Marginal, positions: Positions, count: int, seed: int, num_draws: int
) -> Float[np.ndarray, "points size groups"]:
    """Draw z for the first `num_draws` positions."""
    return joint_draws(seed, target, positions[:num_draws], count)


def moments(seed: int, target: Marginal, position: Vector, count: int) -> LatentMoments:
    """Return the weighted moments of the particles at one theta."""
    size = len(target.model.local_start)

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

    target = target.during("Summarising group effects")
    flat = _over_particles(target, position, Particles(count, seed), summarise)
    mean, root, skew = np.split(flat, [size, size + size**2])
    return LatentMoments(mean, root.reshape(size, size, -1), skew.reshape(size, size, size, -1))


def modes(target: Marginal, positions: Positions) -> Float[np.ndarray, "points size groups"]:
    """Return every group's mode at each theta."""

    def read(part: Part, estimate: Estimate) -> np.ndarray:
        return np.asarray(estimate.mode).take(part.leaders, axis=1)

    with jax.enable_x64():
        requests = [target.request(Particles(1, 0), False, range(0))] * len(positions)
        visits = target.during("Summarising group effects").visit(positions, requests, read)
        found = np.stack([np.concatenate(outcomes, axis=1) for _, outcomes in visits])
    return found[:, :, np.argsort(target.groups)]


def local_modes(target: Marginal, position: Vector, starts: np.ndarray | None = None) -> LocalModes:
    """Search for a mode of each of `target.groups`, by default from the last one found."""

    def read(part: Part, estimate: Estimate) -> LocalModes:
        found = np.where(np.asarray(estimate.effective_size) > 0, estimate.log_evidence, -np.inf)
        arrays = estimate.mode, estimate.root, np.nan_to_num(found, nan=-np.inf, neginf=-np.inf)
        return LocalModes(*(np.moveaxis(np.asarray(x), -1, 0)[part.leaders] for x in arrays))

    if starts is not None:
        target = dataclasses.replace(target, modes=target.by_lane(starts))
    request = target.request(Particles(16, 0), gradient=False)
    [(_, outcomes)] = target.visit(position[None], [request], read)
    return LocalModes(*map(np.concatenate, zip(*outcomes, strict=True)))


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


def _particles(part: Part, estimate: Estimate) -> tuple[np.ndarray, ...]:
    arrays = estimate.z, estimate.log_weights
    return tuple(np.asarray(array).take(part.leaders, axis=-1) for array in arrays)


def _over_particles(
    target: Marginal,
    position: Vector,
    particles: Particles,
    reduce: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> np.ndarray:
    """Reduce all of each group's particles and log weights. Groups are the last axis."""
    per_part = particles.number * max(len(part.groups) for part in target.parts)
    stride, pieces = max(_PARTICLES_AT_ONCE // per_part, 1), []
    with jax.enable_x64():
        blocks = [range(block, block + 1) for block in range(particles.num_blocks)]
        requests = [target.request(particles, False, block, keep=True) for block in blocks]
        for first in range(0, len(target.parts), stride):
            some = target.on(target.parts[first : first + stride])
            visits = some.visit(np.tile(position, (len(blocks), 1)), requests, _particles)
            for outcomes in zip(*(by_part for _, by_part in visits), strict=True):
                z, log_weights = zip(*outcomes, strict=True)
                pieces.append(reduce(np.concatenate(z, axis=1), np.concatenate(log_weights)))
    return np.concatenate(pieces, axis=-1)[..., np.argsort(target.groups)]
