"""The amortised proposal: one network that reads any group's rows.

Each row is embedded on its own and the embeddings are averaged, so neither the number of rows
nor their order matters. With the group's size and covariates, that gives a diagonal Gaussian.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from platewise.inference.stochastic.proposals.gaussian import (
    INITIAL_SCALE,
    Context,
    Gaussian,
    step_unit,
)
from platewise.model.groups import Groups
from platewise.montecarlo.hmc import AnyArray
from platewise.runtime.pytrees import PyTree

_WIDTH = 32


class _Layer(NamedTuple):
    weights: Float[AnyArray, "outputs inputs"]
    bias: Float[AnyArray, " outputs"]

    def __call__(self, inputs: Array) -> Array:
        """Act on the first axis. The weights are of order one, whatever the width."""
        outputs = jnp.tensordot(self.weights, inputs, 1) / math.sqrt(len(inputs))
        return outputs + self.bias.reshape(-1, *[1] * (inputs.ndim - 1))


class Encoder(NamedTuple):
    """The network, with the units of its inputs and outputs.

    Attributes:
        layers: Two for a row, then two for the group.
        row_units: The mean and the sd of each number in a row.
        group_units: The same for the group's log size and its covariates.
        centre: Where the groups' z lie.
        log_scale: Their unit.
    """

    per_group = False

    layers: tuple[_Layer, ...]
    row_units: Float[AnyArray, "2 row_inputs"]
    group_units: Float[AnyArray, "2 group_inputs"]
    centre: Float[AnyArray, " size"]
    log_scale: Float[AnyArray, " size"]

    def given(self, context: Context) -> Gaussian:
        batch, (first, second, third, last) = context.batch, self.layers
        rows, present = batch.rows, batch.present
        if context.density.whole_groups:
            rows, present = jax.tree.map(lambda leaf: leaf[0], rows)
        columns = [jnp.moveaxis(leaf, 0, -2) for leaf in jax.tree.leaves(rows)]
        embedded = jax.nn.silu(
            second(jax.nn.silu(first(_standardised(columns, self.row_units, 2))))
        )
        size = jnp.maximum(batch.to_slots(present.sum(axis=0, dtype=embedded.dtype)), 1)
        mean = batch.to_slots(jnp.sum(embedded * present[None], axis=1)) / size[None]
        of_group = jax.tree.leaves((jnp.log(size), batch.covariates))
        inputs = jnp.concatenate([mean, _standardised(of_group, self.group_units, 1)])
        shift, log_scale = jnp.split(last(jax.nn.silu(third(inputs))), 2)
        unit = jnp.exp(self.log_scale)[:, None]
        return Gaussian(3 * unit * shift + self.centre[:, None], unit * jnp.exp(log_scale))

    def moved(self, change: Encoder, burn_in_weight: Array) -> Encoder:
        return self._replace(
            layers=jax.tree.map(lambda old, step: old + 0.2 * step, self.layers, change.layers),
            centre=self.centre
            + change.centre * step_unit(self.centre, jnp.exp(self.log_scale), burn_in_weight),
            log_scale=self.log_scale + 0.3 * change.log_scale,
        )


def initial(rng: np.random.Generator, data: Groups, start: np.ndarray, num_globals: int) -> Encoder:
    row_units, group_units = _units(data.rows), _units((np.log(data.sizes), data.covariates))
    sizes = [row_units.shape[1], _WIDTH, _WIDTH + group_units.shape[1]]
    hidden = [_Layer(rng.normal(0, 1.5, (_WIDTH, size)), np.zeros(_WIDTH)) for size in sizes]
    return Encoder(
        layers=(*hidden, _Layer(np.zeros((2 * len(start), _WIDTH)), np.zeros(2 * len(start)))),
        row_units=row_units,
        group_units=group_units,
        centre=start,
        log_scale=np.full(len(start), math.log(INITIAL_SCALE)),
    )


def _units(tree: PyTree) -> np.ndarray:
    columns = [leaf.reshape(len(leaf), -1).astype(float) for leaf in jax.tree.leaves(tree)]
    table = np.ma.masked_invalid(np.hstack(columns))
    mean, sd = table.mean(axis=0).filled(0), table.std(axis=0).filled(0)
    return np.stack([mean, np.where(sd > 1e-9 * np.abs(mean), sd, 1)])


def _standardised(leaves: list[Array], units: AnyArray, batch_axes: int) -> Array:
    """Stack the leaves' numbers on a first axis. A missing one counts as the mean."""
    flat = [leaf.reshape(-1, *leaf.shape[-batch_axes:]).astype(units.dtype) for leaf in leaves]
    mean, sd = lax.stop_gradient(units).reshape(2, -1, *[1] * batch_axes)
    return jnp.nan_to_num((jnp.concatenate(flat) - mean) / sd, posinf=0, neginf=0)
