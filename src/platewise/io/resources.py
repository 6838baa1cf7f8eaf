"""What a fit may use, apart from this process's devices."""

from typing import NamedTuple

from platewise.errors import ModelError
from platewise.io.files import PathLike
from platewise.runtime import spill
from platewise.runtime.cluster import ALONE, Cluster
lazy from platewise.io.archive.checkpoints import Checkpoint


class Resources(NamedTuple):
    """The options of `platewise.fit` by these names. `memory` is None if it was not given."""

    memory: float | None = None
    cluster: Cluster = ALONE
    checkpoint: Checkpoint | None = None

    @staticmethod
    def of(
        memory: float | None, cluster: Cluster, checkpoint: PathLike | None, *inputs: PathLike
    ) -> Resources:
        spill.budget(memory)
        file = None if checkpoint is None else Checkpoint.open(checkpoint, cluster, *inputs)
        return Resources(memory=memory, cluster=cluster, checkpoint=file)

    def refuse(self) -> None:
        """Refuse any that were asked for, for a fit that needs all its data in one process."""
        given = self.memory is not None, self.cluster.processes > 1, self.checkpoint is not None
        if any(given):
            raise ModelError(
                f"{self._fields[given.index(True)]} is for a DeepLatent model, or a formula with "
                "at most one grouping factor and no method, batch_size or reml."
            )
