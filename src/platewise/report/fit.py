"""What the result of every fit offers."""

from platewise.fitting.verdict import Verdict
from platewise.report.summary import Summary


class Fit:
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
