"""Fit models of real tables with their formulas as they were published.

`tests/reference/published.py` has the models and their source.
"""

import argparse
import sys
import time

from reference.published import MODELS, SUPPORTED, TOLERANCE, Model

import platewise as pw
from benchmarks.harness import header, print_row


def report(model: Model, *, ml: bool) -> bool:
    """Print a model's row, and tell whether it fitted and, if lme4 can say, reached the maximum."""
    table, started = model.table(), time.perf_counter()
    try:
        summary = pw.fit(model.formula, table, family=model.family, ml=ml).summary()
    except pw.PlatewiseError as error:
        print_row(model.name, model.family, "refused", "", "", "", error)
        return False
    gap = summary.value - model.log_likelihood if ml and model.log_likelihood else None
    cells = [model.name, model.family, summary.verdict, f"{summary.value:.3f}"]
    cells += ["" if gap is None else f"{gap:+.4f}", f"{time.perf_counter() - started:.1f}"]
    cells.append(" ".join(problem.cause for problem in summary.problems))
    print_row(*cells)
    return gap is None or abs(gap) < TOLERANCE


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", choices=MODELS, metavar="NAME", help="such as Oats-1")
    parser.add_argument("--posterior", action="store_true", help="in place of the maximum")
    arguments = parser.parse_args()
    names, ml = arguments.names or SUPPORTED, not arguments.posterior
    measure = "Log-likelihood" if ml else "Log evidence"
    columns = "Less lme4's", "Seconds", "Problems"
    print(header("Model", "Family", "Verdict", measure, *columns))
    failed = [name for name in names if not report(MODELS[name], ml=ml)]
    print(
        f"\n{len(names) - len(failed)} of {len(names)} fit. Others: {', '.join(failed) or 'none'}"
    )
    sys.exit(bool(failed))
