"""What the commands that fit have in common, in one process or in several."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

from platewise.cli import cache, endings
from platewise.cli.commands import Option
from platewise.cli.options import Json, Out, Seed, given
from platewise.errors import ClusterError, ModelError
from platewise.io import files
from platewise.report.progress import progress_bar
lazy from platewise.runtime.cluster import ALONE, Cluster


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The options of both `fit` and `deep fit`."""

    leapfrog_steps: Annotated[
        int | None, Option(help="For mcmc-em: the length of an HMC update (default: 10).")
    ] = None
    step_size: Annotated[
        float | None,
        Option(help="For mcmc-em: a fixed step and unit mass, with no adaptation."),
    ] = None
    epochs: Annotated[int | None, Option(help="Passes over the data.")] = None
    learning_rate: Annotated[float | None, Option(help="The peak of the cosine schedule.")] = None
    memory: Annotated[
        float | None,
        Option(metavar="GB", help="Beyond this, the data wait on disk (default: 2)."),
    ] = None
    coordinator: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="For several processes: where 0 listens."),
    ] = None
    processes: Annotated[int | None, Option(help="Their number.")] = None
    process_id: Annotated[int | None, Option(help="This one's, from 0.")] = None
    detect: Annotated[
        bool, Option("--detect-cluster", help="Take those two from Slurm or Open MPI.")
    ] = False
    seed: Seed = 0
    out: Out = None
    as_json: Json = False

    def tuning(self, **others: Any) -> dict[str, Any]:
        """Return those of a method's options that were given."""
        return given(**others, leapfrog_steps=self.leapfrog_steps, step_size=self.step_size)


def run(
    fit: Callable[..., Any], shared: FitOptions, checkpoint: Path | None, *inputs: Path | None
) -> None:
    """Call `fit` with more options of `platewise.fit`, and keep and show its result."""
    cache.enable()
    with _joined(shared) as cluster:
        if shared.out is not None and cluster.leads:
            files.check_output(shared.out, *inputs)
        if cluster.processes > 1:
            cluster.wants_groups = cluster.agreed(shared.out is not None)
        with progress_bar(quiet=not cluster.leads) as progress:
            result = fit(
                epochs=shared.epochs,
                learning_rate=shared.learning_rate,
                memory=shared.memory,
                seed=shared.seed,
                checkpoint=checkpoint,
                cluster=cluster,
                progress=progress,
            )
        if cluster.leads:
            endings.keep(result, shared.out, shared.as_json, checkpoint)


@contextlib.contextmanager
def _joined(shared: FitOptions) -> Iterator[Cluster]:
    """Yield this process's place. If the block fails in one process, it fails in all."""
    cluster, place = ALONE, (shared.processes, shared.process_id)
    if shared.coordinator is not None:
        _keep_standard_output()
        cluster = Cluster.join(shared.coordinator, *place, detect=shared.detect)
    elif shared.detect or place != (None, None):
        raise ModelError("Several processes need a --coordinator, such as node1:8476.")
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
    duplicate = os.dup(1)
    os.dup2(2, 1)
    sys.stdout = os.fdopen(duplicate, "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
