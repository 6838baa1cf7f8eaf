"""Each group's posterior at a fixed theta, by annealing from a Gaussian fitted to it.

Scouts anneal from the prior, which is standard normal. The Gaussian has their mean and the
curvature where they end, and is widened as they disagree. It depends on the group alone, so the
annealing that starts from it is unbiased, and no method's encoder is favoured.
"""

import dataclasses
import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from platewise.inference.stochastic.local_steps import Joint
from platewise.integrate.grouped import matrices
from platewise.montecarlo.ais import KEPT, Path, Tempered, temper
from platewise.montecarlo.logistic import log_standard_normal
from platewise.montecarlo.weights import jackknife_error, log_mean_exp, normalise
from platewise.runtime.compilation import jit
from platewise.runtime.pytrees import PyTree

_SCOUTING = 40
_ADAPTATION = 0.5
_RESAMPLING = 32
_TEMPERATURES = 128, 1024
_ELEMENTWISE = 16
# A posterior has heavier tails than its Gaussian, and annealing narrows more easily than it widens.
_MARGIN = 1.2

Chains = Float[np.ndarray, "latent chains slots"]


class Given(Protocol):
    """A model with its theta."""

    @property
    def model(self) -> Joint: ...

    @property
    def theta(self) -> PyTree: ...

    def curvature(self, batch: Any, z: np.ndarray) -> np.ndarray:
        """Return a positive definite curvature of -log p(z, y) for each slot, around its points."""
        ...


class Frame(NamedTuple):
    """z = mean + root e. Along the axes of e, the posterior has about this diagonal curvature."""

    mean: Any
    root: Any
    curvature: Any
    log_volume: Any

    @staticmethod
    def of(mean: np.ndarray, root: np.ndarray, curvature: np.ndarray) -> Frame:
        """Take a mean and a curvature as (coordinate, slot), and a root for each slot."""
        parts = mean, root, curvature, np.linalg.slogdet(root)[1]
        return Frame(*(part.astype(np.float32) for part in parts))

    def place(self, points: Chains) -> Chains:
        return self.mean[:, None] + (self.root @ points.transpose(2, 0, 1)).transpose(1, 2, 0)

    def standardise(self, z: Chains) -> Chains:
        centred = (z - self.mean[:, None]).transpose(2, 0, 1)
        return np.linalg.solve(self.root, centred).transpose(1, 2, 0)


@dataclasses.dataclass
class Posterior:
    """The fitted Gaussians of one batch, with each chain's step size."""

    rng: np.random.Generator
    given: Given
    batch: Any
    frame: Frame
    log_step: Float[np.ndarray, "chains slots"]

    @staticmethod
    def fit(
        rng: np.random.Generator,
        given: Given,
        batch: Any,
        typical: Float[np.ndarray, "latent latent"],
        seen: Float[np.ndarray, " slots"],
        chains: int,
    ) -> Posterior:
        """Scout, with a mass from the `typical` curvature and the share of data that was `seen`."""
        size, slots = len(typical), len(batch.filled)
        values, axes = np.linalg.eigh(typical)
        curvature = 1 + np.outer(np.maximum(values - 1, 0), seen)
        prior = Frame.of(np.zeros((size, slots)), np.tile(axes, (slots, 1, 1)), curvature)
        log_step = np.full((chains, slots), math.log(0.8 * size**-0.25))
        self = Posterior(rng, given, batch, prior, log_step)
        scouts = self._run(self._fresh(), Path(0, 1, _SCOUTING, _ADAPTATION))
        heights = scouts.log_densities[(_SCOUTING - 1) % KEPT]
        z = prior.place(np.take_along_axis(scouts.end, _survivors(heights, 3, size)[None], axis=1))

        values, axes = np.linalg.eigh(given.curvature(batch, z))
        values = np.maximum(values.T, 1)
        self.frame = Frame.of(z.mean(axis=1), axes / np.sqrt(values.T)[:, None], values**0)
        pilot = self._run(self.frame.standardise(z), Path(1, 1, KEPT + 4, _ADAPTATION))
        kept = _survivors(pilot.log_densities.mean(axis=0), 1, size)
        draws = np.take_along_axis(pilot.draws, kept[None, None], axis=2)
        self.frame = _covering(self.frame, values, draws)
        steps = np.take_along_axis(pilot.log_step, kept, axis=0)
        self.log_step = np.broadcast_to(steps.mean(axis=0), steps.shape)
        return self

    @property
    def enough_temperatures(self) -> int:
        """Return a number that grows, as annealing's bias does, with the path's squared length."""
        squares = np.sum(np.log(self.frame.curvature) ** 2, axis=0)[np.asarray(self.batch.filled)]
        return int(np.clip(5 * squares.mean(), *_TEMPERATURES))

    def forward(self, temperatures: int | None) -> Float[np.ndarray, "2 slots"]:
        """Return the logarithm of an unbiased estimate of p(y), and its error."""
        log_weights = self._log_weights(self._fresh(), 0, 1, temperatures)
        return np.stack([log_mean_exp(log_weights), jackknife_error(log_weights)])

    def reverse(self, temperatures: int | None, z: np.ndarray) -> Float[np.ndarray, " slots"]:
        """Return an upper bound on log p(y) in expectation, given an exact draw of each z."""
        start = np.repeat(self.frame.standardise(z[:, None]), len(self.log_step), axis=1)
        return -log_mean_exp(self._log_weights(start, 1, 0, temperatures))

    def draws(self, rounds: int) -> Float[np.ndarray, "draws latent chains slots"]:
        """Anneal, resample the chains by their weights, and keep `rounds` times `KEPT` states."""
        annealed, kept = self._run(self._fresh(), Path(0, 1, _RESAMPLING)), []
        chains, slots = self.log_step.shape
        ends = np.cumsum(normalise(_comparable(annealed.log_weights)), axis=0)
        marks = (np.arange(chains)[:, None] + self.rng.random(slots)) / chains
        chosen = np.sum(ends[None, :-1] < marks[:, None], axis=1)
        start = np.take_along_axis(annealed.end, chosen[None], axis=1)
        for _ in range(rounds):
            run = self._run(start, Path(1, 1, KEPT))
            start, kept = run.end, kept + list(map(self.frame.place, run.draws))
        return np.stack(kept)

    def _fresh(self) -> Chains:
        return self.rng.standard_normal((len(self.frame.mean), *self.log_step.shape))

    def _log_weights(
        self, start: Chains, first: int, last: int, temperatures: int | None
    ) -> Float[np.ndarray, "chains slots"]:
        path = Path(first, last, temperatures or self.enough_temperatures)
        return _comparable(self._run(start, path).log_weights)

    def _run(self, start: Chains, path: Path) -> Any:
        """Return a `Tempered` of NumPy arrays."""
        kinds = np.float32, np.float32, np.int32, np.float32
        path = Path(*(kind(each) for kind, each in zip(kinds, path, strict=True)))
        state = (np.asarray(each, np.float32) for each in (start, self.log_step))
        seed = self.rng.integers(2**32, dtype=np.uint32)
        inputs = self.given.model, self.given.theta, self.batch, self.frame, *state, path, seed
        return jax.tree.map(np.asarray, jit(_temper, large=True)(*inputs))


def _comparable(log_values: np.ndarray) -> np.ndarray:
    """Give a chain whose density overflowed no weight."""
    return np.nan_to_num(log_values.astype(float), nan=-1e30, posinf=-1e30, neginf=-1e30)


def _survivors(heights: np.ndarray, spreads: float, size: int) -> np.ndarray:
    """Return each chain's number, or the best one's if it is stuck far below that."""
    heights = _comparable(heights)
    near = heights > heights.max(axis=0) - 6 - spreads * math.sqrt(size)
    return np.where(near, np.arange(len(heights))[:, None], heights.argmax(axis=0))


def _covering(frame: Frame, values: np.ndarray, draws: np.ndarray) -> Frame:
    """Widen a frame towards the prior, the more so the more widely its chains are spread.

    A curved or divided posterior is wider than its curvature `values` say. A few chains show that
    only in a few directions, so it is assumed of all that the data inform.
    """
    means, informed = draws.mean(axis=0), 1 - 1 / values + 1e-6
    variances = draws.var(axis=0).mean(axis=1) + means.var(axis=1, ddof=1)
    spread = np.maximum(np.average(variances, axis=0, weights=informed), 1)
    curvature = values / (1 + (values - 1) / (_MARGIN * spread**2))
    root = frame.root * np.sqrt(curvature.T)[:, None]
    return Frame.of(frame.place(means.mean(axis=1, keepdims=True))[:, 0], root, curvature)


def _temper(
    model: Joint,
    theta: PyTree,
    batch: Any,
    frame: Frame,
    start: Array,
    log_step: Array,
    path: Path,
    seed: Array,
) -> Tempered:
    target, lanes = model.target(theta, batch), jnp.moveaxis(frame.root, 0, -1)

    def log_ratio(theta: PyTree, points: Array) -> Array:
        if len(points) <= _ELEMENTWISE:
            shift = matrices.product(lanes, points)
        else:
            shift = jnp.einsum("sij,jcs->ics", frame.root, points)
        log_p = target.log_joint(theta, frame.mean[:, None] + shift)
        return log_p + frame.log_volume[None] - log_standard_normal(points)

    density = target.density(log_ratio)
    return temper(jax.random.key(seed), density, start, log_step, frame.curvature, path)
