"""Each example's posterior at a fixed theta, by annealing from a Gaussian fitted to it.

The proposal is adapted by pilot chains that anneal from the prior. It has their mean and the
curvature where they end, and is widened as they disagree. It depends on the example alone, so the
annealing that starts from it is unbiased, and no method's encoder is favoured.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from platewise.deep.decoder import Decoder
from platewise.deep.model import DeepBatch, DeepModel, DeepTheta
from platewise.integrate.grouped import matrices
from platewise.montecarlo.ais import NUM_KEPT, AISResult, AnnealingPath, ais
from platewise.montecarlo.hmc import AnyArray
from platewise.montecarlo.logistic import log_standard_normal
from platewise.montecarlo.weights import jackknife_error, log_mean_exp, normalise, resample

_PILOT_TEMPERATURES = 40
_ADAPTATION = 0.5
_RESAMPLING = 32
_TEMPERATURES = 128, 1024
_ELEMENTWISE = 16
# A posterior has heavier tails than its Gaussian, and annealing narrows more easily than it widens.
_MARGIN = 1.2

Positions = Float[np.ndarray, "latent chains slots"]


class AISProposal[A: AnyArray](NamedTuple):
    """z = mean + root e. Along the axes of e, the posterior has about this diagonal curvature."""

    mean: A
    root: A
    curvature: A
    log_volume: A

    @staticmethod
    def of(mean: np.ndarray, root: np.ndarray, curvature: np.ndarray) -> AISProposal:
        """Take a mean and a curvature as (coordinate, slot), and a root for each slot."""
        log_volume = np.linalg.slogdet(root)[1]
        proposal = AISProposal(mean=mean, root=root, curvature=curvature, log_volume=log_volume)
        return jax.tree.map(lambda part: part.astype(np.float32), proposal)

    def place(self, points: Positions) -> Positions:
        shift = np.matmul(self.root, points.transpose(2, 0, 1)).transpose(1, 2, 0)
        return np.add(self.mean[:, None], shift)

    def standardise(self, z: Positions) -> Positions:
        centred = (z - self.mean[:, None]).transpose(2, 0, 1)
        return np.linalg.solve(self.root, centred).transpose(1, 2, 0)


class BatchPosterior:
    """The fitted Gaussians of one batch, with each chain's step size."""

    def __init__(
        self,
        rng: np.random.Generator,
        decoder: Decoder,
        batch: DeepBatch,
        typical: Float[np.ndarray, "latent latent"],
        chains: int,
    ) -> None:
        """Adapt the proposals. The first mass is the `typical` curvature, for the cells seen."""
        size, slots, seen = len(typical), len(batch.filled), 1 - np.isnan(batch.x).mean(axis=0)
        values, axes = np.linalg.eigh(typical)
        curvature = 1 + np.outer(np.maximum(values - 1, 0), seen)
        prior = AISProposal.of(np.zeros((size, slots)), np.tile(axes, (slots, 1, 1)), curvature)
        self.rng, self.decoder, self.batch, self.proposal = rng, decoder, batch, prior
        self.log_step = np.full((chains, slots), math.log(0.8 * size**-0.25))
        annealed = self._run(self._fresh(), 0, 1, _PILOT_TEMPERATURES, _ADAPTATION)
        kept = _survivors(annealed.log_densities[(_PILOT_TEMPERATURES - 1) % NUM_KEPT], 3, size)
        z = prior.place(np.take_along_axis(annealed.end, kept[None], axis=1))

        values, axes = np.linalg.eigh(decoder.curvature(batch, z))
        values = np.maximum(values.T, 1)
        self.proposal = AISProposal.of(z.mean(axis=1), axes / np.sqrt(values.T)[:, None], values**0)
        pilot = self._run(self.proposal.standardise(z), 1, 1, NUM_KEPT + 4, _ADAPTATION)
        kept = _survivors(pilot.log_densities.mean(axis=0), 1, size)
        draws = np.take_along_axis(pilot.draws, kept[None, None], axis=2)
        self.proposal = _widened(self.proposal, values, draws)
        steps = np.take_along_axis(pilot.log_step, kept, axis=0)
        self.log_step = np.broadcast_to(steps.mean(axis=0), steps.shape)

    @property
    def enough_temperatures(self) -> int:
        """Return a number that grows, as annealing's bias does, with the path's squared length."""
        squares = np.sum(np.log(self.proposal.curvature) ** 2, axis=0)[
            np.asarray(self.batch.filled)
        ]
        return int(np.clip(5 * squares.mean(), *_TEMPERATURES))

    def forward(self, temperatures: int | None) -> Float[np.ndarray, "2 slots"]:
        """Return the logarithm of an unbiased estimate of p(x), and its error."""
        run = self._run(self._fresh(), 0, 1, temperatures or self.enough_temperatures)
        log_weights = _comparable(run.log_weights)
        return np.stack([log_mean_exp(log_weights), jackknife_error(log_weights)])

    def reverse(self, temperatures: int | None, z: np.ndarray) -> Float[np.ndarray, " slots"]:
        """Return an upper bound on log p(x) in expectation, given an exact draw of each z."""
        start = np.repeat(self.proposal.standardise(z[:, None]), len(self.log_step), axis=1)
        run = self._run(start, 1, 0, temperatures or self.enough_temperatures)
        return -log_mean_exp(_comparable(run.log_weights))

    def draws(self, rounds: int) -> Float[np.ndarray, "draws latent chains slots"]:
        """Anneal, resample the chains by weight, and keep `rounds` times `NUM_KEPT` states."""
        annealed, kept = self._run(self._fresh(), 0, 1, _RESAMPLING), []
        weights = normalise(_comparable(annealed.log_weights))
        chosen = np.stack([resample(self.rng, each, len(each)) for each in weights.T], axis=1)
        start = np.take_along_axis(annealed.end, chosen[None], axis=1)
        for _ in range(rounds):
            run = self._run(start, 1, 1, NUM_KEPT)
            start, kept = run.end, kept + list(map(self.proposal.place, run.draws))
        return np.stack(kept)

    def _fresh(self) -> Positions:
        return self.rng.standard_normal((len(self.proposal.mean), *self.log_step.shape))

    def _run(
        self, start: Positions, first: int, last: int, length: int, adaptation: float = 0.0
    ) -> AISResult[np.ndarray]:
        """Follow an `AnnealingPath`, and return NumPy arrays."""
        path = AnnealingPath(
            first=np.float32(first),
            last=np.float32(last),
            length=np.int32(length),
            adaptation=np.float32(adaptation),
        )
        state = (np.asarray(each, np.float32) for each in (start, self.log_step))
        seed = self.rng.integers(2**32, dtype=np.uint32)
        return self.decoder.run(_anneal, self.batch, self.proposal, *state, path, seed)


def _comparable(log_values: np.ndarray) -> np.ndarray:
    """Give a chain whose density overflowed no weight."""
    return np.nan_to_num(log_values.astype(float), nan=-1e30, posinf=-1e30, neginf=-1e30)


def _survivors(log_densities: np.ndarray, spreads: float, size: int) -> np.ndarray:
    """Return each chain's number, or the best one's if it is stuck far below that."""
    log_densities = _comparable(log_densities)
    near = log_densities > log_densities.max(axis=0) - 6 - spreads * math.sqrt(size)
    return np.where(near, np.arange(len(log_densities))[:, None], log_densities.argmax(axis=0))


def _widened(proposal: AISProposal, values: np.ndarray, draws: np.ndarray) -> AISProposal:
    """Widen a proposal towards the prior, the more so the more widely its chains are spread.

    A curved or divided posterior is wider than its curvature `values` say. A few chains show that
    only in a few directions, so it is assumed of all that the data inform.
    """
    means, informed = draws.mean(axis=0), 1 - 1 / values + 1e-6
    variances = draws.var(axis=0).mean(axis=1) + means.var(axis=1, ddof=1)
    spread = np.maximum(np.average(variances, axis=0, weights=informed), 1)
    curvature = values / (1 + (values - 1) / (_MARGIN * spread**2))
    root = proposal.root * np.sqrt(curvature.T)[:, None]
    return AISProposal.of(proposal.place(means.mean(axis=1, keepdims=True))[:, 0], root, curvature)


def _anneal(
    model: DeepModel,
    theta: DeepTheta,
    batch: DeepBatch,
    proposal: AISProposal,
    start: Array,
    log_step: Array,
    path: AnnealingPath,
    seed: Array,
) -> AISResult:
    target, root = model.target(theta, batch), jnp.moveaxis(proposal.root, 0, -1)

    def log_ratio(theta: DeepTheta, points: Array) -> Array:
        if len(points) <= _ELEMENTWISE:
            shift = matrices.product(root, points)
        else:
            shift = jnp.einsum("sij,jcs->ics", proposal.root, points)
        log_p = target.log_joint(theta, proposal.mean[:, None] + shift)
        return log_p + proposal.log_volume[None] - log_standard_normal(points)

    density = target.density(log_ratio)
    return ais(jax.random.key(seed), density, start, log_step, proposal.curvature, path)
