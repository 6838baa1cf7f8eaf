"""A decoder with its parameters, and what follows from it without any inference."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from platewise.deep import networks
from platewise.deep.model import DeepBatch, DeepModel, DeepTheta
from platewise.deep.scaling import Data
from platewise.inference.stochastic.batch_density import Points
from platewise.runtime.compilation import jit

_SMALL_WEIGHTS = 2**12
_LARGE_WEIGHTS = 200_000
_JACOBIAN_NUMBERS = 2**24
_CURVATURE_DRAWS = 256
_SPECTRUM_DRAWS = 1024


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Its methods take and return NumPy arrays, in the model's units."""

    model: DeepModel
    theta: DeepTheta
    latent: int

    @property
    def is_large(self) -> bool:
        """Tell whether an evaluation costs enough that chains must be few."""
        return networks.num_weights(self.theta.network) > _LARGE_WEIGHTS or self.latent > 32

    @property
    def drawing_chains(self) -> int:
        """Each gives 32 draws, so four already put a posterior mean within about 0.1 sd."""
        if self.is_large:
            return 2
        return 4 if networks.num_weights(self.theta.network) > _SMALL_WEIGHTS else 16

    @property
    def cells(self) -> int:
        return len(self.model.marginals.eta)

    @property
    def slots(self) -> int:
        """Return the number of examples to take at a time, whose Jacobians must fit in memory."""
        return 1 << min(max(int(math.log2(_JACOBIAN_NUMBERS / self.cells / self.latent)), 0), 6)

    def run(self, program: Any, *arguments: Any) -> Any:
        outputs = jit(program, large=True)(self.model, self.theta, *arguments)
        return jax.tree.map(np.asarray, outputs)

    def blocks(self, data: Data) -> Iterator[tuple[slice, DeepBatch]]:
        """Yield some rows, and their batch. Very few examples get a narrower batch."""
        count = len(data.x)
        slots = self.slots if count > 16 else min(self.slots, 16)
        for first in range(0, count, slots):
            rows = slice(first, min(first + slots, count))
            yield rows, jax.device_put(DeepBatch.of(data, np.arange(rows.start, rows.stop), slots))

    def mean(self, batch: DeepBatch, z: np.ndarray) -> Float[np.ndarray, "slots cells"]:
        """Average E[x | z] over points given as (draw, coordinate, particle, slot)."""
        return self.run(_mean, batch.covariates, z.astype(np.float32)).T

    def draw(self, rng: np.random.Generator, mean: Any, *, exact_constants: bool = True) -> Any:
        """Draw cells, given E[x | z]. By default, a constant column gets no noise."""
        log_dispersion = self.model.log_dispersion(jax.tree.map(np.asarray, self.theta))
        drawn = self.model.likelihood.draw(rng, mean, np.asarray(log_dispersion))
        constant = (np.asarray(self.model.marginals.gain) == 0) & exact_constants
        return np.where(constant, mean, drawn).astype(np.float32)

    def means_at(self, z: Float[np.ndarray, "examples latent"], covariates: Any) -> np.ndarray:
        """Return E[x | z], a row for each example."""
        # A batch has a place for one more matrix of examples, and z takes it.
        return np.concatenate(
            [
                self.mean(batch, np.asarray(batch.x)[None, :, None])[: rows.stop - rows.start]
                for rows, batch in self.blocks(Data(z, covariates))
            ]
        )

    def curvature(
        self, batch: DeepBatch, z: np.ndarray
    ) -> Float[np.ndarray, "slots latent latent"]:
        """Return the Gauss-Newton curvature of -log p(z, x), averaged over each slot's points."""
        found = self.run(_curvature, batch, z.astype(np.float32)).astype(float)
        found[~np.isfinite(found).all(axis=(1, 2))] = 0
        # Rounding can leave a large matrix of low rank slightly indefinite.
        return found * (1 + 1e-5 * np.eye(self.latent)) + np.eye(self.latent)

    def typical_curvature(self, rng: np.random.Generator, covariates: np.ndarray) -> np.ndarray:
        """Average the curvature over the prior, with every cell observed."""
        found = [self.curvature(*each) for each in self._prior(rng, covariates, _CURVATURE_DRAWS)]
        found = np.concatenate(found)
        # Under an exponential link, one far draw would outweigh all the others.
        sizes = np.trace(found, axis1=1, axis2=2)
        return np.mean(found * np.minimum(3 * np.median(sizes) / sizes, 1)[:, None, None], axis=0)

    def mean_jacobian(self, rng: np.random.Generator, covariates: np.ndarray) -> np.ndarray:
        """Return the mean of d E[x | z] / dz over the prior, as (cell, coordinate)."""
        blocks = self._prior(rng, covariates, _SPECTRUM_DRAWS)
        return np.mean([self.run(_mean_jacobian, *each) for each in blocks], axis=0, dtype=float)

    def independent(self, data: Data) -> np.ndarray:
        """Return each example's log density if the columns were independent.

        Counts may be overdispersed, or a Poisson model would be credited for that alone.
        """
        name, found = self.model.likelihood_name, []
        for each in [name, "negative_binomial"] if name == "poisson" else [name]:
            alone = dataclasses.replace(
                self, model=dataclasses.replace(self.model, likelihood_name=each)
            )
            values = [
                alone.run(_independent, batch)[batch.filled] for _, batch in self.blocks(data)
            ]
            found.append(np.concatenate(values))
        return max(found, key=np.mean)

    def _prior(
        self, rng: np.random.Generator, covariates: np.ndarray, count: int
    ) -> Iterator[tuple[DeepBatch, np.ndarray]]:
        """Yield mirrored pairs of draws of z, each with the covariates of a random example."""
        x, filled = np.zeros((self.cells, self.slots), np.float32), np.ones(self.slots, bool)
        for _ in range(count // (2 * self.slots)):
            z = rng.standard_normal((self.latent, 1, self.slots), np.float32)
            batch = DeepBatch(
                x, covariates[rng.integers(len(covariates), size=self.slots)].T, filled
            )
            yield batch, np.concatenate([z, -z], axis=1)


def _mean(model: DeepModel, theta: DeepTheta, covariates: Array, z: Array) -> Array:
    def add(total: Array, points: Points) -> tuple[Array, None]:
        return total + model.likelihood.mean(model.eta(theta, covariates, points)).mean(1), None

    return lax.scan(add, jnp.zeros((len(model.marginals.eta), z.shape[-1])), z)[0] / len(z)


def _jacobian(
    model: DeepModel, theta: DeepTheta, batch: DeepBatch, z: Array
) -> tuple[Array, Array]:
    """Return the Jacobian of eta as (cell, slot, coordinate), and eta, at one z for each slot."""

    def shifted(shift: Array) -> tuple[Array, Array]:
        eta = model.eta(theta, batch.covariates, (z + shift[:, None])[:, None])[:, 0]
        return eta, eta

    return jax.jacfwd(shifted, has_aux=True)(jnp.zeros(len(z)))


def _curvature(model: DeepModel, theta: DeepTheta, batch: DeepBatch, z: Points) -> Array:
    def one(points: Array) -> Array:
        jacobian, eta = _jacobian(model, theta, batch, points)
        weights = model.likelihood.information(eta, model.log_dispersion(theta)[:, None])
        scaled = jacobian * jnp.sqrt(jnp.where(jnp.isnan(batch.x), 0, weights))[:, :, None]
        return jnp.einsum("csi,csj->sij", scaled, scaled)

    return lax.map(one, jnp.moveaxis(z, 1, 0)).mean(axis=0)


def _mean_jacobian(model: DeepModel, theta: DeepTheta, batch: DeepBatch, z: Points) -> Array:
    def one(points: Array) -> Array:
        jacobian, eta = _jacobian(model, theta, batch, points)
        link = jax.jvp(model.likelihood.mean, (eta,), (jnp.ones_like(eta),))[1]
        return jnp.mean(jacobian * link[:, :, None], axis=1)

    return lax.map(one, jnp.moveaxis(z, 1, 0)).mean(axis=0)


def _independent(model: DeepModel, theta: DeepTheta, batch: DeepBatch) -> Array:
    alone = theta._replace(dispersion=0 * theta.dispersion)
    return model.log_likelihood(alone, batch, model.marginals.eta[:, None, None])[0]
