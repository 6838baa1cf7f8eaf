"""The first part of training: a variational autoencoder that pays only a part of its KL term.

Chains that start cold settle wherever a random decoder leaves them. An encoder orders the latent
space far sooner, and at a discount it has no reason to switch directions off.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from platewise.inference.stochastic.ascent import Carried, Step, Tally
from platewise.inference.stochastic.local_steps import Encoded
from platewise.inference.stochastic.proposals import Gaussian
from platewise.runtime.compilation import jit
from platewise.runtime.placement import Placement
from platewise.runtime.pytrees import PyTree

# A chain that an encoder put further out than this might never come back.
_FURTHEST = 10.0


class Autoencoder(Encoded, Protocol):
    """A model whose prior is standard normal, and whose encoder gives a diagonal Gaussian."""

    def log_conditional(self, batch: Any, theta: PyTree, z: Array) -> Array:
        """Return log p(y | z, theta) for each particle and slot."""
        ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Opening:
    """A rule for `Ascent`. It carries what `ByEncoder` does, and its dial weights the KL term."""

    model: Autoencoder

    def __call__(self, key: Array, carried: Carried, batch: Any, kl_weight: Array) -> Step:
        model = self.model

        def objective(theta: PyTree, learned: PyTree) -> Array:
            q = model.proposal(learned[0], batch)
            z = q.place(jax.random.normal(key, q.mean.shape, q.mean.dtype)[:, None])
            [fit] = model.log_conditional(batch, theta, z)
            kl = jnp.sum(q.mean**2 + q.root**2 - 1, axis=0) / 2 - q.log_volume
            return jnp.where(batch.filled, fit - kl_weight * kl, 0).mean()

        gradient, visits = jax.grad(objective, (0, 1))(*carried[:2]), batch.filled.sum()
        return Step(gradient, carried.shared, None, Tally(visits, visits))

    def draw(self, encoder: PyTree, batch: Any, noise: np.ndarray) -> np.ndarray:
        """Turn standard normal noise into a draw of each example's z from the encoder."""
        mean, sd = map(np.asarray, jit(_proposal, large=True)(self.model, encoder, batch))
        with np.errstate(all="ignore"):
            return np.clip(np.nan_to_num(mean + sd * noise), -_FURTHEST, _FURTHEST)


def _proposal(model: Encoded, encoder: PyTree, batch: Any) -> Gaussian:
    return model.proposal(encoder, batch)


def starts(
    rng: np.random.Generator,
    batches: Any,
    latent: int,
    placement: Placement,
    draw: Callable[[Any, np.ndarray], np.ndarray] = lambda _, noise: noise,
) -> np.ndarray:
    """Return where the chains start, as (batch, coordinate, slot). By default, at the prior."""
    epoch, slots = batches.filled.shape
    z = placement.empty((epoch, latent, slots))
    for index in range(epoch):
        batch = jax.tree.map(operator.itemgetter(index), batches)
        noise = rng.standard_normal((latent, slots * placement.cluster.processes), np.float32)
        z[index] = draw(batch, placement.own(noise))
    return z
