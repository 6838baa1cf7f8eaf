"""The options by which several processes run one command together."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from platewise.errors import ClusterError, ModelError
lazy from platewise.runtime.cluster import ALONE, Cluster

Coordinator = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="For several processes: where 0 listens.")
]
Processes = Annotated[int | None, typer.Option(help="Their number.")]
ProcessId = Annotated[int | None, typer.Option(help="This one's, from 0.")]
Detect = Annotated[
    bool, typer.Option("--detect-cluster", help="Take those two from Slurm or Open MPI.")
]


@contextlib.contextmanager
def joined(
    coordinator: str | None, processes: int | None, process_id: int | None, detect: bool
) -> Iterator[Cluster]:
    """Yield this process's place. If the block fails in one process, it fails in all."""
    if coordinator is None and (detect or (processes, process_id) != (None, None)):
        raise ModelError("Several processes need a --coordinator, such as node1:8476.")
    cluster = ALONE
    if coordinator is not None:
        _keep_standard_output()
        cluster = Cluster.join(coordinator, processes, process_id, detect=detect)
    try:
        with cluster.together():
            yield cluster
    except ClusterError as error:
        if not cluster.is_lost:
            raise
        # At an ordinary exit, JAX would wait for the missing process and then abort.
        print(f"Error: {error}", file=sys.stderr, flush=True)
        os._exit(2)


def _keep_standard_output() -> None:
    """Gloo announces its connections there, where only the result belongs."""
    own = os.dup(1)
    os.dup2(2, 1)
    sys.stdout = os.fdopen(own, "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
