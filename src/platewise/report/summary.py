"""The summary of a fit, as text, as HTML and as JSON."""

import dataclasses
import math
import textwrap
from typing import Any, NamedTuple
lazy import html

import numpy as np
lazy import pandas as pd

from platewise.inference.verdict import Problem, Verdict, verdict
from platewise.montecarlo.quantiles import stdtr, stdtrit
from platewise.report.text import one_line, without_mathematics
lazy from platewise.report.frames import Frame

INTERVAL = (0.025, 0.975)

_TIERS = {
    "maximum": "maximum likelihood",
    "prior": "the prior alone",
    "variational": "posterior from the bound, uncorrected",
    "mode": "posterior: the Gaussian at its mode, uncorrected",
    "gaussian": "posterior: Gaussian, confirmed by probes",
    "surrogate": "posterior: corrected by way of a surrogate",
    "importance": "posterior: corrected by importance sampling",
    "mcmc": "posterior: corrected by MCMC",
    "joint": "posterior: MCMC on the global and the local parameters",
}
MEASURES = {
    "log_likelihood": "Log-likelihood",
    "restricted_log_likelihood": "Restricted log-likelihood",
    "log_evidence": "Log evidence",
    "bound": "Bound",
}


class Parameter(NamedTuple):
    """An estimate, its posterior sd or standard error, and its 95% interval."""

    estimate: float
    sd: float
    lower: float
    upper: float


@np.errstate(over="ignore", invalid="ignore")
def describe(draws: np.ndarray) -> Parameter:
    """Summarise one parameter's draws, of which the most extreme may have overflowed."""
    lower, upper = np.quantile(draws, INTERVAL).tolist()
    return Parameter(estimate=float(draws.mean()), sd=float(draws.std()), lower=lower, upper=upper)


def t_quantile(df: float | np.ndarray) -> np.ndarray:
    """Return how many standard errors an interval reaches."""
    return stdtrit(df, INTERVAL[1])


def t_coverage(assumed_df: float, df: float, size: float) -> float:
    """Return the coverage of t limits, where a sum of squares of `df` was divided by `size`."""
    return 2 * stdtr(df, t_quantile(assumed_df) * math.sqrt(df / size)) - 1


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """The estimates of a fit, with its verdict. Print it, or show it in a notebook."""

    model: dict[str, str]
    rows: int
    groups: dict[str, int]
    parameters: dict[str, Parameter]
    measure: str
    value: float
    monte_carlo_error: float
    inference: str
    diagnostics: dict[str, float]
    problems: list[Problem]
    dropped: dict[str, int] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    priors: dict[str, str] = dataclasses.field(default_factory=dict)
    intervals: str = ""

    @property
    def verdict(self) -> Verdict:
        return verdict(self.problems)

    @property
    def aic(self) -> float | None:
        """Akaike's information criterion, for a maximum."""
        is_maximum = self.measure.endswith("log_likelihood")
        return 2 * (len(self.parameters) - self.value) if is_maximum else None

    def to_frame(self) -> pd.DataFrame:
        """Return `estimate`, `sd`, `lower` and `upper`, with a row for each parameter."""
        return Frame(list(self.parameters.values()), index=list(self.parameters))

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints. A number that is not finite becomes None."""
        plain = "monte_carlo_error", "inference", "diagnostics", "dropped", "notes", "priors"
        return json_ready(
            {
                **self.model,
                "rows": self.rows,
                "groups": self.groups,
                "verdict": self.verdict,
                "problems": self.problems,
                self.measure: self.value,
                **({} if self.aic is None else {"aic": self.aic}),
                **{name: getattr(self, name) for name in plain},
                **({"intervals": self.intervals} if self.intervals else {}),
                "parameters": self.parameters,
            }
        )

    def __repr__(self) -> str:
        cells = self._cells()
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        table = [
            name.ljust(first) + "".join(x.rjust(w + 2) for x, w in zip(rest, widths, strict=True))
            for name, *rest in cells
        ]
        closing = [textwrap.fill(line, 100, subsequent_indent="  ") for line in self._closing()]
        return "\n".join([*self._opening(), "", *table, "", *closing])

    def _repr_html_(self) -> str:
        def block(lines: list[str]) -> str:
            body = html.escape("\n".join(lines))
            return f'<pre style="white-space: pre-wrap">{body}</pre>'

        def row(cells: list[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(x)}</{tag}>" for x in cells) + "</tr>"

        header, *body = self._cells()
        table = f"<thead>{row(header, 'th')}</thead><tbody>{''.join(row(x, 'td') for x in body)}"
        inner = f"{block(self._opening())}<table>{table}</tbody></table>{block(self._closing())}"
        return without_mathematics(inner)

    def _opening(self) -> list[str]:
        counts = (f"{count:,} levels of {name}" for name, count in self.groups.items())
        lines = self.model | {"data": ", ".join([f"{self.rows:,} rows", *counts])}
        restricted = "restricted " * self.measure.startswith("restricted")
        lines["fit"] = restricted + _TIERS[self.inference]
        titles = [key.capitalize().replace("_", " ") + ":" for key in lines]
        width = max(8, *map(len, titles))
        values = map(one_line, lines.values())
        return [f"{title:<{width}} {x}" for title, x in zip(titles, values, strict=True)]

    def _cells(self) -> list[list[str]]:
        spread = "std. error" if self.inference == "maximum" else "sd"
        rows = [[one_line(name), *_formatted(values)] for name, values in self.parameters.items()]
        return [["", "estimate", spread, "2.5%", "97.5%"], *rows]

    def _closing(self) -> list[str]:
        lines = [f"  {name} ~ {prior}" for name, prior in self.priors.items()]
        lines = ["Priors:", *lines] if lines else []
        lines += [f"Intervals: {self.intervals}"] * bool(self.intervals)
        lines += [f"Note: {note}" for note in self.notes]
        error = f"Monte Carlo error {self.monte_carlo_error:.3f}"
        if not math.isnan(self.value):
            lines += [f"{MEASURES[self.measure]}: {self.value:.3f} ({error})"]
        lines += [] if self.aic is None else [f"AIC: {self.aic:.2f}"]
        lines += [f"Verdict: {self.verdict}"]
        lines += [f"  {problem.cause} {problem.next_step}" for problem in self.problems]
        return list(map(one_line, lines))


def _formatted(values: Parameter) -> list[str]:
    """Show each number to the third digit of the sd, but no finer than means anything."""
    if not (math.isfinite(values.sd) and 1e-6 < values.sd < 1e9):
        return [f"{value:.4g}" for value in values]
    decimals = max(2 - math.floor(math.log10(values.sd)), 0)
    return [f"{value:z.{decimals}f}" for value in values]


def json_ready(value: Any) -> Any:
    """Turn records into dictionaries, and a number that is not finite into None."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: json_ready(each) for key, each in value.items()}
    if isinstance(value, list):
        return [json_ready(each) for each in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value
