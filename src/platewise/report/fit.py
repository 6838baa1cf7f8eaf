"""What the result of every fit offers."""

from pathlib import Path

from platewise.fitting.verdict import Verdict
from platewise.io import files
from platewise.io.files import PathLike
from platewise.report.summary import Summary


class Savable:
    """A fit that can be written to a file. `input_files` are those that it was fitted to."""

    input_files: tuple[Path, ...] = ()

    def save(self, path: PathLike) -> None:
        """Write the fit to one file, whole or not at all. It holds no training rows."""
        files.check_output(path, *self.input_files)
        self._write(path)

    def _write(self, path: PathLike) -> None:
        raise NotImplementedError


class Fit(Savable):
    """The base of every front end's result. It is not made directly."""

    _summary: Summary

    def summary(self) -> Summary:
        """Return the estimates, their uncertainty and the verdict."""
        return self._summary

    @property
    def verdict(self) -> Verdict:
        """`ok`, `caution` or `unreliable`. The summary gives the cause and a next step."""
        return self._summary.verdict

    def __repr__(self) -> str:
        return repr(self._summary)

    def _repr_html_(self) -> str:
        return self._summary._repr_html_()
