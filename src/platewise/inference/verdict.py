"""One verdict on a fit, from the checks that it failed."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

Verdict = Literal["ok", "caution", "unreliable"]


class Problem(NamedTuple):
    """A failed check: how bad it is, what was found, and what the user can do."""

    severity: Literal["caution", "unreliable"]
    cause: str
    next_step: str


def graded(size: float, caution: float, unreliable: float, cause: str, step: str) -> list[Problem]:
    """Grade a quantity that should be small. One that could not be computed is unreliable."""
    if size <= caution:
        return []
    return [Problem("caution" if size <= unreliable else "unreliable", cause, step)]


def verdict(problems: Iterable[Problem]) -> Verdict:
    """Return the worst severity, or `ok` if there is no problem."""
    severities = {problem.severity for problem in problems}
    return "unreliable" if "unreliable" in severities else "caution" if severities else "ok"
