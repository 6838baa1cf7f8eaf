"""Where the arrays of a minibatch loop are: which devices, which process, and memory or disk.

The slots of every batch, on the last axis, are cut evenly among the devices, and all else is copied
to each. XLA then turns a sum over slots into a sum over devices, so the loop does not change.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from platewise.runtime.cluster import ALONE, Cluster
from platewise.runtime.pytrees import PyTree

# A device with fewer slots than this would mostly wait for the others.
_MIN_SLOTS = 16


@dataclasses.dataclass(frozen=True)
class Placement:
    """On the host, a process holds only the slots of its own devices.

    Attributes:
        devices: Those of all processes, in their order. With one or none, JAX's default is used.
        cluster: The processes.
        empty: Makes an array of float32 of a shape, on disk if it is large.
    """

    devices: tuple[jax.Device, ...] = ()  # type: ignore[valid-type]
    cluster: Cluster = dataclasses.field(default_factory=lambda: ALONE)
    empty: Callable[[tuple[int, ...]], np.ndarray] = functools.partial(np.empty, dtype=np.float32)  # noqa: RUF009

    def for_batches_of(self, size: int) -> Placement:
        """Take every device of a cluster, or as many of a lone process's as have enough to do."""
        devices = jax.local_devices()[: size // _MIN_SLOTS]
        if self.cluster.processes > 1:
            devices = sorted(jax.devices(), key=lambda device: device.process_index)
        return dataclasses.replace(self, devices=tuple(devices))

    def padded(self, slots: int) -> int:
        return slots + -slots % max(len(self.devices), 1)

    def local_slots(self, whole: np.ndarray) -> np.ndarray:
        """Return this process's slots of an array that has them all."""
        return np.split(whole, self.cluster.processes, axis=-1)[self.cluster.process_id]

    def all_slots(self, local: ArrayLike) -> np.ndarray:
        """Invert `local_slots`."""
        parts = self.cluster.gather(np.asarray(local))
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)

    def stored(self, whole: np.ndarray) -> np.ndarray:
        """Copy this process's slots, to disk if they are large."""
        room = self.empty((local := self.local_slots(whole)).shape)
        room[...] = local
        return room

    def replicated(self, tree: PyTree) -> PyTree:
        """Put the same arrays on every device."""
        return self._placed(tree, lambda _: PartitionSpec())

    def sharded(self, tree: PyTree) -> PyTree:
        """Put this process's slots on its devices."""
        return self._placed(tree, lambda x: PartitionSpec(*[None] * (x.ndim - 1), "slots"))

    def addressable(self, tree: PyTree) -> PyTree:
        """Invert `sharded`, as far as NumPy needs."""

        def slots(array: jax.Array) -> np.ndarray:
            shards = sorted(array.addressable_shards, key=lambda shard: shard.index[-1].start)
            return np.concatenate([np.asarray(shard.data) for shard in shards], axis=-1)

        return tree if self.cluster.processes == 1 else jax.tree.map(slots, self.sharded(tree))

    def _placed(self, tree: PyTree, layout: Callable[[Any], PartitionSpec]) -> PyTree:
        if len(self.devices) <= 1:
            return jax.device_put(tree)
        mesh = Mesh(np.array(self.devices), ("slots",))

        def placed(array: Any) -> jax.Array:
            sharding = NamedSharding(mesh, layout(array))
            if isinstance(array, jax.Array) and array.sharding.device_set == sharding.device_set:
                return jax.device_put(array, sharding)
            return jax.make_array_from_process_local_data(sharding, np.asarray(array))

        return jax.tree.map(placed, tree)
