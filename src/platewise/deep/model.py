"""A deep model as the core's local steps see it: the joint density of a batch of examples."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from platewise.deep import networks
from platewise.deep.likelihoods import LIKELIHOODS, Likelihood
from platewise.deep.networks import MLP, Module, Network
from platewise.deep.scaling import ColumnSummary, Data, Scaling
from platewise.deep.spec import DeepLatent
from platewise.inference.stochastic.batch_density import BatchDensity, Points
from platewise.inference.stochastic.proposals.gaussian import Gaussian
from platewise.montecarlo.hmc import AnyArray
from platewise.montecarlo.logistic import log_standard_normal
from platewise.runtime.placement import Placement

# A dispersion must travel much further than a weight, at the same learning rate.
_DISPERSION_GAIN = 5.0
# A product is a third slower if its columns do not fill whole vectors.
_VECTOR = 16

ByCell = Float[Array, "cells particles slots"]


class DeepBatch[A: AnyArray](NamedTuple):
    """Examples on the last axis, or batches of them stacked. An empty slot repeats an example."""

    x: A
    covariates: A
    filled: A

    @staticmethod
    def of(data: Data, rows: np.ndarray, slots: int) -> DeepBatch:
        chosen = data.take(np.resize(rows, slots))
        return DeepBatch(chosen.x.T, chosen.covariates.T, np.arange(slots) < len(rows))


def deal(data: Data, rows: np.ndarray, batch_size: int, placement: Placement) -> DeepBatch:
    """Cut the rows into batches of even sizes, none above `batch_size`, and stack our slots."""
    parts = np.array_split(rows, -(-len(rows) // batch_size))
    slots = len(parts[0])
    slots = placement.padded(slots + (-slots % _VECTOR if slots > _VECTOR else 0))
    filled = placement.local_slots(
        np.arange(slots) < np.array([len(part) for part in parts])[:, None]
    )
    x, covariates = (placement.empty((len(parts), each.shape[1], len(filled.T))) for each in data)
    for index, part in enumerate(parts):
        local = data.take(placement.local_slots(np.resize(part, slots)))
        x[index], covariates[index] = local.x.T, local.covariates.T
    return DeepBatch(x, covariates, filled)


class DeepTheta[A: AnyArray](NamedTuple):
    """The decoder, and the change in each log dispersion from that of the column alone."""

    network: Network
    dispersion: A

    def two_way(self, dtype: str) -> DeepTheta:
        return self._replace(network=self.network.two_way(dtype))

    def after(self, shift: np.ndarray, matrix: np.ndarray) -> DeepTheta:
        """Return the decoder that takes z where this one, an MLP, takes `shift + matrix @ z`."""
        assert isinstance(self.network, MLP)
        return self._replace(network=self.network.after(shift, matrix))


class Marginals[A: AnyArray](NamedTuple):
    """Constants for each column, from the training data.

    Attributes:
        eta: With `log_dispersion`, the fit of the column alone. The decoder's output adds to it.
        log_dispersion: The log sd of a Gaussian, or the log shape of a negative binomial.
        gain: Multiplies the output. It is 0 for a constant Gaussian column, and otherwise 1.
        centre: What an encoder subtracts.
        unit: What it divides by.
    """

    eta: A
    log_dispersion: A
    gain: A
    centre: A
    unit: A

    @staticmethod
    def of(scaling: Scaling, data: Data) -> Marginals:
        likelihood, moments = LIKELIHOODS[scaling.likelihood], ColumnSummary.of(data.x)
        seen = ColumnSummary.of(data.x, np.log1p) if likelihood.is_count else moments
        eta, log_dispersion = likelihood.marginal(
            *(moments.pooled() if scaling.shared_noise else moments)
        )
        marginals = Marginals(
            eta=eta,
            log_dispersion=log_dispersion,
            gain=(moments.variance > 0) | (scaling.likelihood != "gaussian"),
            centre=seen.mean,
            unit=np.full_like(seen.mean, np.sqrt(seen.variance.mean()) or 1),
        )
        return jax.tree.map(lambda part: part.astype(np.float32), marginals)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeepModel:
    """All but theta. `force_type` is the type of the products in HMC's force."""

    marginals: Marginals
    likelihood_name: str = dataclasses.field(metadata={"static": True})
    force_type: str = dataclasses.field(metadata={"static": True})

    @property
    def likelihood(self) -> Likelihood:
        return LIKELIHOODS[self.likelihood_name]

    def eta(self, theta: DeepTheta, covariates: Array, z: Points) -> ByCell:
        size, particles, slots = z.shape
        output = theta.network(z.reshape(size, -1), jnp.tile(covariates, (1, particles)))
        eta = self.marginals.eta[:, None] + self.marginals.gain[:, None] * output
        return eta.reshape(-1, particles, slots)

    def log_dispersion(self, theta: DeepTheta) -> Any:
        return self.marginals.log_dispersion + _DISPERSION_GAIN * theta.dispersion

    def log_likelihood(self, theta: DeepTheta, batch: DeepBatch, eta: ByCell) -> Array:
        """Sum over the observed cells. The others are made harmless first, for the gradient."""
        observed = ~jnp.isnan(batch.x[:, None])
        x, eta = jnp.where(observed, batch.x[:, None], 0), jnp.where(observed, eta, 0)
        terms = self.likelihood.log_density(x, eta, self.log_dispersion(theta)[:, None, None])
        return jnp.where(observed, terms, 0).sum(axis=0)

    def log_joint(
        self, batch: DeepBatch, theta: DeepTheta, z: Points
    ) -> Float[Array, "particles slots"]:
        eta = self.eta(theta, batch.covariates, z)
        return log_standard_normal(z) + self.log_likelihood(theta, batch, eta)

    def log_conditional(self, batch: DeepBatch, theta: DeepTheta, z: Points) -> Array:
        eta = self.eta(theta.two_way("float32"), batch.covariates, z)
        return self.log_likelihood(theta, batch, eta)

    def target(self, theta: DeepTheta, batch: DeepBatch) -> BatchDensity:
        rough = None if self.force_type == "float32" else theta.two_way(self.force_type)
        log_joint = functools.partial(self.log_joint, batch)
        return BatchDensity(
            log_joint=log_joint, theta=theta.two_way("float32"), filled=batch.filled, rough=rough
        )

    def log_prior(self, theta: DeepTheta) -> float:
        return 0.0

    def proposal(self, encoder: Network, batch: DeepBatch) -> Gaussian:
        """Encode a batch. A missing cell counts as its column's mean, and an MLP may see a flag."""
        missing, marginals = jnp.isnan(batch.x), self.marginals
        seen = jnp.log1p(batch.x) if self.likelihood.is_count else batch.x
        inputs = jnp.where(missing, 0, (seen - marginals.centre[:, None]) / marginals.unit[:, None])
        width = len(inputs) + len(batch.covariates)
        if isinstance(encoder, MLP) and encoder.layers[0].weights.shape[1] > width:
            inputs = jnp.concatenate([inputs, missing.astype(inputs.dtype)])
        mean, log_sd = jnp.split(encoder(inputs, batch.covariates), 2)
        return Gaussian(mean, jnp.exp(log_sd))


def model_of(scaling: Scaling, marginals: Marginals, theta: DeepTheta) -> DeepModel:
    return DeepModel(marginals, scaling.likelihood, networks.force_type(theta.network))


def first_theta(rng: np.random.Generator, spec: DeepLatent, scaling: Scaling) -> DeepTheta:
    (_, cells), (_, covariates) = scaling.units.shape, scaling.covariate_units.shape
    if spec.decoder is None:
        network = MLP.first(rng, [spec.latent + covariates, *spec.hidden, cells])
    else:
        network = Module.of(spec.decoder, "decoder", (spec.latent,), covariates, scaling.form.shape)
    return DeepTheta(network, np.zeros(1 if scaling.shared_noise else cells, np.float32))


def first_encoder(
    rng: np.random.Generator, spec: DeepLatent, scaling: Scaling, data: Data
) -> Network:
    covariates = data.covariates.shape[1]
    if spec.encoder is not None:
        return Module.of(spec.encoder, "encoder", scaling.form.shape, covariates, (2, spec.latent))
    inputs = data.x.shape[1] * (2 if data.observed().min() < data.x.shape[1] else 1) + covariates
    return MLP.first(rng, [inputs, *spec.hidden[::-1], 2 * spec.latent], last_gain=0.1)
