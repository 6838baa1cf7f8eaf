"""How a command ends when it is told to stop, or when its fit cannot be saved."""

import contextlib
import os
import signal
import tempfile
from pathlib import Path
from typing import Any

from platewise.cli import outputs
from platewise.errors import FileError
from platewise.io import files

_SIGNALS = "SIGINT", "SIGTERM", "SIGHUP"
_SHOW_CURSOR = b"\x1b[?25h\n"


def end_quietly_on_signals() -> None:
    """Have a request to stop delete any half-written file, and then end the process."""
    for number in (getattr(signal, name) for name in _SIGNALS if hasattr(signal, name)):
        # Under nohup, or in the background, the caller has chosen to ignore some.
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _end)


def keep(fit: Any, out: Path | None, as_json: bool, checkpoint: Path | None) -> None:
    """Save a fit, print its summary and delete its checkpoint.

    If its place fails, print the summary all the same, and put the fit in the temporary folder.
    """
    try:
        if out is not None:
            fit.save(out)
    except FileError as error:
        if (elsewhere := _rescued(fit)) is None:
            raise
        raise FileError(f"{error} The fit is saved as {str(elsewhere)!r} instead.") from error
    finally:
        outputs.show(fit.summary(), as_json)
    if checkpoint is not None:
        files.real(checkpoint).unlink(missing_ok=True)


def _rescued(fit: Any) -> Path | None:
    with contextlib.suppress(OSError):
        folder = Path(tempfile.mkdtemp(prefix="platewise-"))
        try:
            fit.save(folder / "fit.pw")
            return folder / "fit.pw"
        except FileError:
            folder.rmdir()
    return None


def _end(number: int, _frame: object) -> None:
    # An exception would wait for worker threads, and one raised inside an import, or inside JAX's
    # callback for the garbage collector, is printed or lost.
    files.discard_unfinished()
    with contextlib.suppress(OSError):
        if os.isatty(2):
            os.write(2, _SHOW_CURSOR)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    # The first process of a container is not ended by a signal that it does not handle.
    os._exit(128 + number)
