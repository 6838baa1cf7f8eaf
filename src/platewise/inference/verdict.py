"""One verdict on a fit, from the checks that it failed."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

Verdict = Literal["ok", "caution", "unreliable"]

LIMITS = {
    "probe_residual": 0.15,
    # An interval is to be right within 12%, which is then over two standard errors.
    "interval_error": 0.055,
    "pareto_k": 0.7,
    "failed_share": 0.02,
    "r_hat": 0.03,
    "divergent": 0.01,
    "series_move": 0.5,
    "worst_group_effective_size": 4.0,
}
"""Where each diagnostic's check starts to fail. That of `r_hat` is for its excess over 1."""
LIMITS["effective_draws"] = 10 / LIMITS["r_hat"]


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
