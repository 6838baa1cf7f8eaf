"""Fit models of real tables with their formulas as they were published.

`tests/reference/published.py` has the models and their source. The fits share one process, and a
unit is the time of a process that only imports pandas.
"""

import argparse
import sys
import time
from collections import Counter
from statistics import median
from typing import NamedTuple

from reference.published import MODELS, SUPPORTED, TOLERANCE, Model

import platewise as pw
from benchmarks.harness import UNIT, header, in_turns, print_row


class Outcome(NamedTuple):
    """A model `passes` if it fitted and, where lme4 can say, reached the maximum."""

    passes: bool
    verdict: str
    seconds: float


def report(model: Model, *, ml: bool) -> Outcome:
    """Fit a model, and print its row."""
    table, started = model.table(), time.perf_counter()
    try:
        summary = pw.fit(model.formula, table, family=model.family, ml=ml).summary()
    except pw.PlatewiseError as error:
        print_row(model.name, model.family, "refused", "", "", "", error)
        return Outcome(passes=False, verdict="refused", seconds=time.perf_counter() - started)
    seconds = time.perf_counter() - started
    gap = summary.value - model.log_likelihood if ml and model.log_likelihood else None
    cells = [model.name, model.family, summary.verdict, f"{summary.value:.3f}"]
    cells += ["" if gap is None else f"{gap:+.4f}", f"{seconds:.3f}"]
    cells.append(" ".join(problem.cause for problem in summary.problems))
    print_row(*cells)
    passes = gap is None or abs(gap) < TOLERANCE
    return Outcome(passes=passes, verdict=summary.verdict, seconds=seconds)


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", choices=MODELS, metavar="NAME", help="such as Oats-1")
    parser.add_argument("--posterior", action="store_true", help="in place of the maximum")
    arguments = parser.parse_args()
    names, ml = arguments.names or SUPPORTED, not arguments.posterior
    measure = "Log-likelihood" if ml else "Log evidence"
    columns = "Less lme4's", "Seconds", "Problems"
    unit = in_turns({"unit": UNIT}, 5)["unit"].checked().seconds
    print(header("Model", "Family", "Verdict", measure, *columns))
    found = {name: report(MODELS[name], ml=ml) for name in names}
    failed = [name for name in names if not found[name].passes]
    print(
        f"\n{len(names) - len(failed)} of {len(names)} fit. Others: {', '.join(failed) or 'none'}"
    )
    middle = median(each.seconds for each in found.values())
    worst, slowest = max((each.seconds, name) for name, each in found.items())
    print(f"A unit is {unit:.2f} s. The median fit takes {middle / unit:.2f} units.")
    print(f"The slowest, {slowest}, takes {worst / unit:.1f}.")
    verdicts = Counter(each.verdict for each in found.values())
    print(f"Verdicts: {', '.join(f'{count} {name}' for name, count in verdicts.items())}.")
    sys.exit(bool(failed))
