"""Groups that are too many for one memory: one process's share, a shard at a time."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from platewise.model import layout
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities
from platewise.model.layout import Keep, Part


class Shards(NamedTuple):
    """Each shard is a random sample of the groups. They are numbered through all processes' shards.

    Attributes:
        shards: This process's, to be read once.
        first: The number of its first group.
        num_groups: That of all processes' groups.
        keep: Where the rows wait between sweeps, if not on the devices.
    """

    shards: Iterable[Groups]
    first: int
    num_groups: int
    keep: Keep | None = None

    @staticmethod
    def of(data: Groups | Shards) -> Shards:
        if isinstance(data, Shards):
            return data
        return Shards(shards=[data], first=0, num_groups=len(data.sizes))

    def pack(
        self, model: Densities, rng: np.random.Generator | None, pilot_size: int
    ) -> tuple[list[Part], list[Part], type]:
        """Return all the chunks, those of a random sample of `pilot_size` groups, and the dtype."""
        parts, pilot, first, dtype = [], [], self.first, np.float64
        for shard in self.shards:
            every = np.arange(len(shard.sizes))
            batches = np.split(
                rng.permutation(every) if rng and pilot_size else every, [pilot_size]
            )
            sample, rest = layout.pack(
                shard.whole() if model.local_density.whole_groups else shard,
                batches,
                local_size=len(model.local_start),
                num_lanes=len(parts[0].chunk.group) if parts else None,
                first_group=first,
                first_number=len(parts),
                keep=self.keep,
            )
            first, pilot_size = first + len(every), pilot_size - len(batches[0])
            parts, pilot, dtype = parts + sample + rest, pilot + sample, shard.dtype
        return parts, pilot, dtype
