"""Groups that are too many for one memory: one process's share, a shard at a time."""

from collections.abc import Iterable
from typing import NamedTuple

from platewise.model.groups import Groups
from platewise.model.layout import Keep
from platewise.runtime.cluster import ALONE, Cluster


class Shards(NamedTuple):
    """Each shard is a random sample of the groups. They are numbered through all processes' shards.

    Attributes:
        own: This process's, to be read once.
        first: The number of its first group.
        num_groups: That of all processes' groups.
        cluster: Those processes.
        keep: Where the rows wait between sweeps, if not on the devices.
    """

    own: Iterable[Groups]
    first: int
    num_groups: int
    cluster: Cluster = ALONE
    keep: Keep | None = None

    @staticmethod
    def of(data: Groups | Shards) -> Shards:
        return data if isinstance(data, Shards) else Shards([data], 0, len(data.sizes))
