"""Minibatches of groups, all of one shape, for loops that are compiled whole.

A batch has a *slot* for each group, and cuts the group's rows into *lanes* of a fixed depth.
Where a chunk loops over its rows, a batch takes them all at once. That costs memory, but can
be differentiated any number of times, as annealing needs.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from platewise.model import layout
from platewise.model.groups import Groups
from platewise.model.hierarchy import LocalDensity
from platewise.model.layout import Chunk
from platewise.runtime.pytrees import PyTree

# Sending z to a lane, and its sums back, costs about as much as this many rows.
_LANE_COST = 3


class Batch(NamedTuple):
    """One batch, or all of them stacked on a first axis. Slots and lanes are the last axis.

    Attributes:
        rows: The rows, with their place in the lane as the first axis.
        length: Each lane's number of rows.
        slot: Each lane's slot, or None if every group has one lane.
        first_lane: Each slot's first lane.
        covariates: Each slot's covariates.
        group: Each slot's group. An empty slot repeats a real group, with no rows.
        filled: Whether the slot holds a group.
    """

    rows: PyTree
    length: Int[Array, "*batches lanes"]
    slot: Int[Array, "*batches lanes"] | None
    first_lane: Int[Array, "*batches slots"]
    covariates: PyTree
    group: Int[Array, "*batches slots"]
    filled: Bool[Array, "*batches slots"]

    @property
    def present(self) -> Array:
        """Tell which of `rows` are not padding."""
        return jnp.arange(len(jax.tree.leaves(self.rows)[0]))[:, None] < self.length[None]

    def to_lanes(self, by_slot: Array) -> Array:
        return by_slot if self.slot is None else jnp.take(by_slot, self.slot, -1, mode="clip")

    def to_slots(self, by_lane: Array) -> Array:
        """Add up each group's lanes."""
        if self.slot is None:
            return by_lane
        sums = jax.ops.segment_sum(jnp.moveaxis(by_lane, -1, 0), self.slot, len(self.group))
        return jnp.moveaxis(sums, 0, -1)

    def as_chunk(self) -> Chunk:
        leader = self.to_lanes(self.first_lane)
        leads = (leader == jnp.arange(len(leader))) & (self.length > 0)
        covariates, group = jax.tree.map(self.to_lanes, (self.covariates, self.group))
        leader = None if self.slot is None else leader
        return Chunk(self.rows, covariates, jnp.int32(0), None, self.length, group, leads, leader)


def deal(rng: np.random.Generator, data: Groups, batch_size: int, density: LocalDensity) -> Batch:
    """Deal the groups at random into stacked batches, evenly in groups and in rows."""
    data = data.whole() if density.whole_groups else data
    depth = _depth(data.sizes)
    widths = -(-data.sizes // depth)
    # Every batch is padded to the longest group, so more batches than this would save nothing.
    count = min(-(-len(widths) // batch_size), -(-2 * int(widths.sum()) // int(widths.max())))
    shuffled = rng.permutation(len(widths))
    longest_first = shuffled[np.argsort(-widths[shuffled], kind="stable")]
    table = np.pad(longest_first, (0, -len(widths) % count), constant_values=-1).reshape(-1, count)
    table[1::2] = table[1::2, ::-1].copy()
    filled = table.T >= 0
    group = np.where(filled, table.T, table[0][:, None])

    width = widths[group] * filled
    first_lane, lanes = np.cumsum(width, axis=1) - width, int(width.sum(axis=1).max())
    batch, slot = (np.repeat(each.ravel(), width.ravel()) for each in np.indices(group.shape))
    rank = np.arange(len(slot)) - np.repeat(np.cumsum(width) - width.ravel(), width.ravel())
    lane_slot, offset, length = np.zeros((3, count, lanes), np.int32)
    at = batch, first_lane[batch, slot] + rank
    lane_slot[at], offset[at] = slot, rank * depth
    length[at] = np.minimum(data.sizes[group[batch, slot]] - rank * depth, depth)

    order, starts = data.order()
    first_row = starts[np.take_along_axis(group, lane_slot, axis=1)] + offset
    step = np.minimum(np.arange(depth)[:, None], np.maximum(length, 1)[:, None] - 1)
    return Batch(
        rows=jax.device_put(
            layout.lanes_last(data.rows, order[first_row[:, None] + step], data.dtype)
        ),
        length=jax.device_put(length),
        slot=jax.device_put(lane_slot) if widths.max() > 1 else None,
        first_lane=jax.device_put(np.where(filled, first_lane, 0).astype(np.int32)),
        covariates=jax.device_put(layout.lanes_last(data.covariates, group, data.dtype)),
        group=jax.device_put(group),
        filled=jax.device_put(filled),
    )


def _depth(sizes: np.ndarray) -> int:
    distinct, counts = np.unique(sizes, return_counts=True)
    depths = np.unique(np.geomspace(1, distinct[-1], 64).round().astype(int))
    costs = -(-distinct // depths[:, None]) @ counts * (depths + _LANE_COST * (depths < depths[-1]))
    return int(depths[np.argmin(costs)])


def log_joint(
    density: LocalDensity, batch: Batch, theta: PyTree, z: Float[Array, "size particles slots"]
) -> Float[Array, "particles slots"]:
    """Return log p(z, y | theta) for each particle of each group."""
    unravel = density.space.packing.unravel
    prior = jax.vmap(density.log_prior, -1)
    likelihood = jax.vmap(jax.vmap(density.log_likelihood, -1), (0, None, None))

    def one_particle(by_slot: PyTree, by_lane: PyTree) -> Array:
        terms = likelihood(batch.rows, layout.copies(theta, len(batch.length)), by_lane)
        totals = batch.to_slots(jnp.where(batch.present, terms, 0).sum(axis=0))
        return prior(batch.covariates, layout.copies(theta, len(batch.group)), by_slot) + totals

    # The first slot is always filled. A branch makes XLA store z and its gradient, which it would
    # otherwise work out again for every row, even across an optimisation barrier.
    z = lax.cond(batch.filled[0], lambda z: z, jnp.zeros_like, z)
    return jax.vmap(one_particle, -2)(unravel(z), unravel(batch.to_lanes(z)))
