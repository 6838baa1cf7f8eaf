"""The first part of training: a variational autoencoder that pays only a part of its KL term.

Chains that start cold settle wherever a random decoder leaves them. An encoder orders the latent
space far sooner, and at a discount it has no reason to switch directions off.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from platewise.deep.model import Batch, Model, Theta
from platewise.deep.networks import Network
from platewise.fitting.ascent import Carried, Step, Tally
from platewise.fitting.programs import jit

# A chain that an encoder put further out than this might never come back.
_FURTHEST = 10.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Opening:
    """A rule for `Ascent`. It carries what `ByEncoder` does, and its dial weights the KL term."""

    model: Model

    def __call__(self, key: Array, carried: Carried, batch: Batch, kl_weight: Array) -> Step:
        model = self.model

        def objective(theta: Theta, learned: tuple[Network, Any]) -> Array:
            q = model.proposal(learned[0], batch)
            z = q.place(jax.random.normal(key, q.mean.shape, q.mean.dtype)[:, None])
            eta = model.eta(theta.two_way("float32"), batch.covariates, z)
            [fit] = model.log_likelihood(theta, batch, eta)
            kl = jnp.sum(q.mean**2 + q.root**2 - 1, axis=0) / 2 - q.log_volume
            return jnp.where(batch.filled, fit - kl_weight * kl, 0).mean()

        gradient, visits = jax.grad(objective, (0, 1))(*carried[:2]), batch.filled.sum()
        return Step(gradient, carried.shared, None, Tally(visits, visits))

    def draws(self, rng: np.random.Generator, encoder: Network, batches: Batch) -> np.ndarray:
        """Draw each example's z from the encoder, as (batch, coordinate, slot)."""
        mean, sd = map(np.asarray, jit(_encoded, large=True)(self.model, encoder, batches))
        with np.errstate(all="ignore"):
            z = mean + sd * rng.standard_normal(mean.shape, np.float32)
        return np.clip(np.nan_to_num(z), -_FURTHEST, _FURTHEST)


def _encoded(model: Model, encoder: Network, batches: Batch) -> Any:
    return lax.map(lambda batch: model.proposal(encoder, batch), batches)
