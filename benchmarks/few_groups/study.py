"""How often a maximum's 95% intervals cover, with five groups of 20 whose sd equals sigma.

The model is `y ~ treated + x + (1 | g)`, with the treatment given by group and x varying within
groups. The group sd is 1, on the link's scale for a Bernoulli or a Poisson response.
"""

import argparse
import math

import pandas as pd
from reference.few_groups import CASES, study


def percent(hits: pd.Series) -> str:
    share = float(hits.mean())
    return f"{100 * share:.1f} ± {100 * math.sqrt(share * (1 - share) / len(hits)):.1f}"


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", nargs="*", choices=CASES)
    for name, default in {"sets": 400, "groups": 5, "rows": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    for case in given.cases or CASES:
        found = study(case, given.sets, given.groups, given.rows)
        covers = found.drop(columns="ok")
        table = {"among ok": covers[found.ok].apply(percent), "overall": covers.apply(percent)}
        print(f"{case}: {percent(found.ok)}% of {len(found)} say ok. Coverage, in percent:")
        print(pd.DataFrame(table), end="\n\n", flush=True)
