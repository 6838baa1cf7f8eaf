"""Decoders and encoders as functions of a whole batch, with the example as the last axis.

In that layout a product reads its weights as they are stored, and a processor is at its fastest.
"""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
lazy import equinox

from platewise.errors import ModelError
from platewise.model.two_way import TwoWay, product
from platewise.montecarlo.hmc import AnyArray
from platewise.runtime.compilation import jit

Features = Float[Array, "features examples"]


class _Dense[Weights: AnyArray | TwoWay](NamedTuple):
    weights: Weights
    bias: AnyArray

    def __call__(self, inputs: Features) -> Features:
        return self.weights @ inputs + self.bias[:, None]


class MLP(NamedTuple):
    """Dense layers with SiLU between them, which is smooth, as HMC needs."""

    layers: tuple[_Dense, ...]

    @staticmethod
    def first(rng: np.random.Generator, sizes: Sequence[int], last_gain: float = 1.0) -> MLP:
        gains, layers = [1.0] * (len(sizes) - 2) + [last_gain], []
        for (columns, rows), gain in zip(itertools.pairwise(sizes), gains, strict=True):
            weights = rng.standard_normal((rows, columns), np.float32) * (gain / math.sqrt(columns))
            layers.append(_Dense(weights, np.zeros(rows, np.float32)))
        return MLP(tuple(layers))

    def __call__(self, inputs: Features, covariates: Features) -> Features:
        values = jnp.concatenate([inputs, covariates])
        for layer in self.layers[:-1]:
            values = jax.nn.silu(layer(values))
        return self.layers[-1](values)

    def after(self, shift: np.ndarray, matrix: np.ndarray) -> MLP:
        """Return the network that takes z where this one takes `shift + matrix @ z`."""
        weights, bias = map(np.asarray, self.layers[0])
        of_z, of_covariates = np.split(weights, [len(shift)], axis=1)
        first = _Dense(np.hstack([of_z @ matrix, of_covariates]), bias + of_z @ shift)
        return MLP((first, *self.layers[1:]))

    def two_way(self, dtype: str) -> MLP:
        """Return a form with fast gradients, whose products take `dtype`."""
        return MLP(tuple(_Dense(TwoWay.of(x.weights, dtype), x.bias) for x in self.layers))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Module:
    """A user's module, which takes one example of the given shape."""

    weights: list[AnyArray]
    rebuild: Callable[[list[Any]], Any] = dataclasses.field(metadata={"static": True})
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(
        module: Any, name: str, shape: tuple[int, ...], num_covariates: int, wanted: tuple[int, ...]
    ) -> Module:
        """Check that the module returns the `wanted` shape, or as many numbers in a row."""
        arrays, rest = equinox.partition(module, equinox.is_inexact_array)
        leaves, structure = jax.tree.flatten(arrays)
        wrapped = Module(
            weights=[np.asarray(leaf, np.float32) for leaf in leaves],
            rebuild=lambda weights: equinox.combine(jax.tree.unflatten(structure, weights), rest),
            shape=shape,
        )
        inputs = np.zeros(math.prod(shape), np.float32), np.zeros(num_covariates, np.float32)
        try:
            found = jax.eval_shape(Module._one, wrapped, *inputs).shape
        except Exception as error:
            takes = f"an array of shape {shape}"
            takes += f" and {num_covariates} covariates" if num_covariates else ""
            raise ModelError(f"The {name} must take {takes}. It failed: {error}") from error
        if np.squeeze(np.empty(found, bool)).shape not in (
            np.squeeze(np.empty(each, bool)).shape for each in (wanted, math.prod(wanted))
        ):
            raise ModelError(f"The {name} must return shape {wanted}, but returned {found}.")
        return wrapped

    def _one(self, inputs: Array, covariates: Array) -> Array:
        arguments = inputs.reshape(self.shape), *([covariates] if len(covariates) else [])
        return jnp.asarray(self.rebuild(self.weights)(*arguments), inputs.dtype)

    def __call__(self, inputs: Features, covariates: Features) -> Features:
        return jax.vmap(self._one, 1)(inputs, covariates).reshape(inputs.shape[1], -1).T

    def two_way(self, dtype: str) -> Module:
        return self


Network = MLP | Module


def num_weights(network: Network) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(network))


def force_type(network: Network) -> str:
    """Return the type for the products of HMC's force: bfloat16 only where it is clearly faster."""
    worthwhile = isinstance(network, MLP) and num_weights(network) > 200_000
    return "bfloat16" if worthwhile and bfloat16_speed() > 1.3 else "float32"


@functools.cache
def bfloat16_speed() -> float:
    """Time products of both types in turn, and return how many times faster bfloat16 is."""
    program, inputs = jit(product, large=True), jnp.ones((1024, 256), np.float32)
    weights = [jax.device_put(np.ones((1024, 1024), each)) for each in (np.float32, jnp.bfloat16)]
    seconds = np.empty((12, 2))
    for trial, kind in np.ndindex(seconds.shape):
        start = time.perf_counter()
        program(weights[kind], inputs).block_until_ready()
        seconds[trial, kind] = time.perf_counter() - start
    return float(np.divide(*seconds.min(axis=0)))
