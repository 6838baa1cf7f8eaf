"""The first part of training: a variational autoencoder that pays only a part of its KL term.

Chains that start cold settle wherever a random decoder leaves them. An encoder orders the latent
space far sooner, and at a discount it has no reason to switch directions off.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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

    def draw(self, encoder: Network, batch: Batch, noise: np.ndarray) -> np.ndarray:
        """Turn standard normal noise into a draw of each example's z from the encoder."""
        mean, sd = map(np.asarray, jit(Model.proposal, large=True)(self.model, encoder, batch))
        with np.errstate(all="ignore"):
            return np.clip(np.nan_to_num(mean + sd * noise), -_FURTHEST, _FURTHEST)
