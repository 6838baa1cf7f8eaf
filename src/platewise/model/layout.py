"""Ragged groups packed into chunks of one shape.

A chunk is a fixed number of *lanes*, side by side in memory. A lane holds the rows of one
group, and a loop steps through all lanes' rows together, so that the arithmetic is dense
and elementwise. Groups of like size share a chunk, and the loop's length is not part of
the shape, so there is little padding and one compilation however ragged the groups are.

A long group is spread over neighbouring lanes. They hold the same z and the same draws,
and `pool` adds up their partial sums. The chunks are dealt to the devices in turn.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from platewise.model.groups import Groups
from platewise.model.hierarchy import LocalDensity
from platewise.runtime.pytrees import PyTree

# The work on a lane that does not depend on its rows costs about as much as this many.
_LANE_COST = 8
# Longer sums lose digits in single precision.
_MAX_DEPTH = 256
_SPARE_STEPS = 96
# Every device needs a program of its own, which fewer chunks than this each would not repay.
_CHUNKS_FOR_A_DEVICE = 2

Keep = Callable[[PyTree], Callable[[], PyTree]]
"""Puts arrays away, and returns what fetches them."""
type Device = jax.Device  # pyright: ignore[reportInvalidTypeForm]
DeviceRows = dict[Device, PyTree]


class Chunk(NamedTuple):
    """One chunk, on the device. The lane is the last axis of every array.

    Attributes:
        rows: The rows of all its device's chunks, with the step of the loop as the first axis.
        covariates: The covariates of each lane's group.
        first_step: Where this chunk's rows start in `rows`.
        num_steps: The length of its longest lane, or None for all of `rows`. A loop of fixed
            length can be differentiated in reverse.
        length: Each lane's number of rows. An empty lane repeats a real group, with none.
        group: Each lane's group.
        leads: Whether the lane is its group's first.
        leader: That first lane, or None if no group of the whole layout is spread.
    """

    rows: PyTree
    covariates: PyTree
    first_step: Array | np.int32
    num_steps: Array | np.int32 | None
    length: Array
    group: Array
    leads: Array
    leader: Array | None


class Part(NamedTuple):
    """A chunk, with what the host needs to read its results.

    Attributes:
        number: Its place in the layout.
        chunk: It has no rows if those are kept away from the device.
        device: Where it is.
        groups: The groups that it holds.
        leaders: The first lane of each.
        sizes: Their numbers of rows.
        fetch: Brings the rows of its shard to their devices, if they are kept away.
    """

    number: int
    chunk: Chunk
    device: Device
    groups: np.ndarray
    leaders: np.ndarray
    sizes: np.ndarray
    fetch: Callable[[], DeviceRows] | None = None

    def loaded(self, rows: DeviceRows | None) -> Part:
        """Complete the chunk, given what `fetch` returned."""
        return self._replace(chunk=self.chunk._replace(rows=rows[self.device])) if rows else self


class _ChunkPlan(NamedTuple):
    groups: np.ndarray
    widths: np.ndarray
    depth: int


def pack(
    data: Groups,
    batches: list[np.ndarray] | None = None,
    *,
    local_size: int = 1,
    num_lanes: int | None = None,
    first_group: int = 0,
    first_number: int = 0,
    keep: Keep | None = None,
) -> list[list[Part]]:
    """Pack each batch of groups (by default, one of all groups) into chunks of its own.

    For a shard, the groups and the chunks are numbered on from `first_group` and `first_number`.
    """
    batches = batches or [np.arange(len(data.sizes))]
    lanes = num_lanes or _num_lanes(data, sum(len(batch) > 0 for batch in batches), local_size)
    plans = [_plan(batch, data.sizes[batch], lanes) if len(batch) else [] for batch in batches]
    flat = [plan for batch in plans for plan in batch]
    devices = jax.local_devices()[: max(len(flat) // _CHUNKS_FOR_A_DEVICE, 1)]
    places, ends = [], np.zeros(len(devices), int)
    for number, plan in enumerate(flat):
        places.append((number % len(devices), ends[number % len(devices)]))
        ends[places[-1][0]] += plan.depth
    order, starts = data.order()
    index, tables = np.zeros((len(devices), round_up(int(ends.max())), lanes), np.intp), []
    for plan, (at, first) in zip(flat, places, strict=True):
        table, offset = _lane_table(plan, data.sizes, lanes)
        # Padding repeats a real row, so that the model never sees an impossible one.
        step = np.minimum(np.arange(plan.depth)[:, None], np.maximum(table[0], 1) - 1)
        index[at, first : first + plan.depth] = order[starts[table[1]] + offset + step]
        tables.append(table)

    rows = [lanes_last(data.rows, each, data.dtype) for each in index]
    fetch = keep and functools.partial(_fetch, keep(rows), devices)
    placed = {} if keep else _fetch(lambda: rows, devices)
    spread, parts = any(plan.widths.max() > 1 for plan in flat), []
    for plan, (at, first), (length, group, leader) in zip(flat, places, tables, strict=True):
        chunk = Chunk(
            rows=None,
            covariates=lanes_last(data.covariates, group, data.dtype),
            first_step=np.int32(first),
            num_steps=np.int32(plan.depth),
            length=length,
            group=group + first_group,
            leads=(leader == np.arange(lanes)) & (length > 0),
            leader=leader if spread else None,
        )
        part = Part(
            number=first_number + len(parts),
            chunk=jax.device_put(chunk, devices[at]),
            device=devices[at],
            groups=(plan.groups + first_group).astype(np.int32),
            leaders=(np.cumsum(plan.widths) - plan.widths).astype(np.int32),
            sizes=data.sizes[plan.groups].astype(np.int32),
            fetch=fetch,
        )
        parts.append(part.loaded(placed))
    remaining = iter(parts)
    return [[next(remaining) for _ in batch] for batch in plans]


def _fetch(read: Callable[[], list[PyTree]], devices: list[Device]) -> DeviceRows:
    return {each: jax.device_put(rows, each) for each, rows in zip(devices, read(), strict=True)}


def copies(shared: PyTree, lanes: int) -> PyTree:
    """Give each lane a copy, so that `vmap` keeps the lanes last, where they vectorise."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x[..., None], (*x.shape, lanes)), shared)


def lanes_last(tree: PyTree, index: np.ndarray, dtype: type) -> PyTree:
    """Gather along each leaf's first axis, and put the last axis of `index` last."""

    def gathered(leaf: np.ndarray) -> np.ndarray:
        leaf = leaf.astype(dtype, copy=False) if leaf.dtype.kind == "f" else leaf
        return np.ascontiguousarray(np.moveaxis(leaf.take(index, axis=0), index.ndim - 1, -1))

    return jax.tree.map(gathered, tree)


def _num_lanes(data: Groups, num_batches: int, local_size: int) -> int:
    """Choose among a few widths, so that data of a similar size share a program."""
    work = (len(data.group) + _LANE_COST * len(data.sizes)) / num_batches
    row_size = sum(leaf[0].size for leaf in jax.tree.leaves(data.rows))
    # A core wants a chunk that stays in its cache, and a GPU one that keeps all its threads busy.
    room = 1 if jax.default_backend() == "cpu" else 64
    most = min(work / 8, room * min(2048, 2**18 / row_size, 2**16 / local_size**2))
    for lanes in (131_072, 32_768, 8192, 2048, 512, 128):
        if lanes <= most and (
            len(data.sizes) >= lanes
            or sum(plan.widths.sum() for plan in _plan(data.sizes, data.sizes, lanes)) > lanes / 2
        ):
            return lanes
    return 32


def round_up(length: int) -> int:
    """Choose among a few lengths, so that data of a similar size share a program."""
    unit = max(256, 1 << max(length.bit_length() - 3, 0))
    return -(-length // unit) * unit


def _plan(groups: np.ndarray, sizes: np.ndarray, lanes: int) -> list[_ChunkPlan]:
    """Split long groups over lanes, then fill chunks from the longest lanes down."""
    distinct, counts = np.unique(sizes, return_counts=True)
    limits = np.unique(np.geomspace(1, _MAX_DEPTH, 40).astype(int))
    lanes_needed = np.minimum(-(-distinct // limits[:, None]), lanes) @ counts
    # Sorted lanes waste about half the longest of them, over all chunks together.
    costs = limits / 2 + _LANE_COST * np.ceil(lanes_needed / lanes)
    limit, longest = limits[np.argmin(costs)], int(distinct[-1])
    # A layout that spreads no group compiles faster, which is worth a little padding.
    if longest <= min(limit + _SPARE_STEPS + sizes.sum() / lanes / 2, _MAX_DEPTH):
        limit = longest
    widths = np.minimum(-(-sizes // limit), lanes)
    depths = -(-sizes // widths)
    order = np.argsort(-depths, kind="stable")
    ends = np.cumsum(widths[order])
    plans, start = [], 0
    while start < len(order):
        stop = int(np.searchsorted(ends, ends[start] - widths[order[start]] + lanes, "right"))
        members = order[start:stop]
        plans.append(_ChunkPlan(groups[members], widths[members], int(depths[members[0]])))
        start = stop
    return plans


def _lane_table(plan: _ChunkPlan, sizes: np.ndarray, lanes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each lane's length, group and leader, and where it starts among its group's rows."""
    group, width = np.repeat(plan.groups, plan.widths), np.repeat(plan.widths, plan.widths)
    leader = np.repeat(np.cumsum(plan.widths) - plan.widths, plan.widths)
    rank = np.arange(len(group)) - leader
    offset = rank * sizes[group] // width
    length = (rank + 1) * sizes[group] // width - offset
    table = np.array([np.zeros(lanes), np.full(lanes, group[0]), np.arange(lanes)], np.int32)
    table[:, : len(group)] = length, group, leader
    return table, np.pad(offset, (0, lanes - len(group)))


def lane_sum(
    density: LocalDensity, chunk: Chunk, operator: Callable[..., PyTree], *args: PyTree
) -> PyTree:
    """Apply a linear operator to each lane's share of log p(z, y | theta).

    `operator(f, *args)` is given one term f(theta, z) of that sum, the local prior or one
    row's likelihood, for all lanes. It may evaluate or differentiate it. Derivatives are
    thus taken inside the loop, which stores nothing for a backward pass.
    """

    def masked(term: Callable[..., Array], data: PyTree, mask: Array) -> PyTree:
        over_lanes = jax.vmap(term, in_axes=-1, out_axes=-1)
        result = operator(lambda theta, z: over_lanes(data, theta, z), *args)
        return jax.tree.map(lambda x: jnp.where(jnp.broadcast_to(mask, x.shape), x, 0), result)

    def add_row(step: Array, total: PyTree) -> PyTree:
        def current(leaf: Array) -> Array:
            at = chunk.first_step + step
            return lax.dynamic_index_in_dim(leaf, at, keepdims=False, allow_negative_indices=False)

        row = jax.tree.map(current, chunk.rows)
        return jax.tree.map(
            lax.add, total, masked(density.log_likelihood, row, step < chunk.length)
        )

    prior = masked(density.log_prior, chunk.covariates, chunk.leads)
    depth = np.int32(len(jax.tree.leaves(chunk.rows)[0]))
    end = depth if chunk.num_steps is None else chunk.num_steps
    return lax.fori_loop(np.int32(0), end, add_row, prior)


def pool(chunk: Chunk, partial: Float[Array, "n lanes"]) -> Float[Array, "n lanes"]:
    """Give every lane the total over its group's lanes, added up in the precision given."""
    if chunk.leader is None:
        return partial
    options: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    sums = jnp.zeros_like(partial.T).at[chunk.leader].add(partial.T, **options)
    return sums.at[chunk.leader].get(**options).T
