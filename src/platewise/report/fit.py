"""What the result of every fit offers."""

import io
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

lazy import cloudpickle

from platewise.inference.verdict import Verdict
from platewise.io import files
from platewise.io.archive import container
from platewise.io.files import PathLike
from platewise.report.summary import Summary
from platewise.runtime.settings import usual_arithmetic

Rebuild = Callable[[container.Contents], "Fit[Any]"]
"""Makes a fit of a file's contents. It holds what a file does not, such as the user's code."""


class Fit[Described = Summary]:
    """The base of every front end's result. `input_files` are those that it was fitted to."""

    _summary: Any
    input_files: tuple[Path, ...] = ()

    def summary(self) -> Described:
        """Return what the fit found, and the verdict."""
        return self._summary

    @property
    def verdict(self) -> Verdict:
        """`ok`, `caution` or `unreliable`. The summary gives the cause and a next step."""
        return self._summary.verdict

    def __repr__(self) -> str:
        return repr(self._summary)

    def _repr_html_(self) -> str | None:
        return self._summary._repr_html_() if isinstance(self._summary, Summary) else None

    def save(self, path: PathLike) -> None:
        """Write the fit to one file, whole or not at all. It holds no training rows."""
        files.check_output(path, *self.input_files)
        self._write(path)

    @usual_arithmetic()
    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the saved format's bytes, since compiled programs cannot leave their process."""
        self._write(saved := io.BytesIO())
        # Users' models are full of lambdas and jitted functions, which `pickle` itself refuses.
        rebuild = cloudpickle.dumps(self._rebuild())
        return _unpickled, (rebuild, saved.getvalue()), {"input_files": self.input_files}

    def __copy__(self, _memo: object = None) -> Self:
        """No method changes a fit, so a copy shares its parts, even those that a pickle lacks."""
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    __deepcopy__ = __copy__

    def _write(self, path: container.Destination) -> None:
        raise NotImplementedError

    def _rebuild(self) -> Rebuild:
        raise NotImplementedError


@usual_arithmetic()
def _unpickled(rebuild: bytes, saved: bytes) -> Fit[Any]:
    return pickle.loads(rebuild)(container.from_bytes(saved))
