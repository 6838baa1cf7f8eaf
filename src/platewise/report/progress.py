"""A progress bar on standard error, for work that takes long enough to want one."""

import contextlib
import sys
import time
from collections.abc import Iterator

lazy import numpy as np
lazy from rich import progress as bars
lazy from rich.console import Console

from platewise.errors import ModelError
from platewise.runtime.progress import Progress

ProgressOption = Progress | bool | None
_QUIET_SECONDS = 5.0


def reporting(progress: object) -> contextlib.AbstractContextManager[Progress | None]:
    """Give the callback that a user's `progress` stands for: their own, a bar's, or none."""
    if callable(progress):
        return contextlib.nullcontext(progress)  # pyright: ignore[reportReturnType]
    if not isinstance(progress, bool | np.bool | None):
        raise ModelError(f"progress must be True, False or a function, not {progress!r:.80}.")
    return progress_bar(quiet=not progress)


@contextlib.contextmanager
def progress_bar(*, quiet: bool = False) -> Iterator[Progress | None]:
    """Yield the fit's callback. Without a terminal, a long fit prints a line for each stage."""
    if quiet or not sys.stderr.isatty():
        yield None if quiet else _stage_printer()
        return

    columns = bars.TextColumn("{task.description}"), bars.BarColumn(), bars.TimeElapsedColumn()
    console = Console(stderr=True)
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Reading", total=None)
        # A bar that reaches its total stops its clock, and a fit has many passes.
        yield lambda stage, done, total: bar.update(
            task, description=stage, completed=done, total=total * 1.001
        )


def _stage_printer() -> Progress:
    start, shown = time.monotonic(), ""

    def report(stage: str, _done: int, _total: int) -> None:
        nonlocal shown
        if stage not in (shown, "") and (elapsed := time.monotonic() - start) > _QUIET_SECONDS:
            print(f"{stage} ({elapsed:.0f} s)", file=sys.stderr)
            shown = stage

    return report
