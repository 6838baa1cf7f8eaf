"""Can `ok` be trusted? Fit hard problems, and score their means and intervals against references.

An `ok` is wrong if a mean is more than 0.2 sd off, or a 95% interval more than 12% too wide or
narrow, beyond two of the reference's standard errors. On an unidentified problem it always is.
With --ml, the estimates of maxima that say `ok` are compared with quadrature, where that applies.
"""

import argparse
import json
from pathlib import Path

import pandas as pd
from reference import hard_densities, hard_problems, hard_scores
from reference.verdicts import REFERENCES, is_identified, judge, kind_of, names, suits_quadrature

from benchmarks.harness import Outcomes, Record
lazy from benchmarks.verdicts.posterior import posterior


def _reference(name: str) -> Record:
    if kind_of(name) == hard_densities.KIND:
        return hard_densities.posterior(*hard_densities.build(name))
    return posterior(hard_problems.build(name))


def _is_few_gaussian(name: str) -> bool:
    is_few = kind_of(name) == hard_problems.FEW_GROUPS
    return is_few and hard_problems.build(name).recipe.family == "gaussian"


def report(table: pd.DataFrame) -> str:
    is_ok, identified = table.verdict == "ok", table.name.map(is_identified)
    is_few = table.name.map(_is_few_gaussian) & ~table.ml
    parts = dict(list(table.groupby(table.name.map(kind_of), sort=False)))
    parts |= {"all": table, "few groups, Gaussian": table[is_few]}
    tallies = pd.DataFrame({kind: hard_scores.tally(each) for kind, each in parts.items()}).T
    is_matched = is_few & is_ok & table.is_exact
    lines = [
        tallies.to_string(float_format="{:.3g}".format, na_rep=""),
        f"Identifiable problems that are ok: {is_ok[identified].sum()} of {identified.sum()}"
        f" ({is_ok[identified].mean():.1%})",
        f"Few Gaussian groups, ok and with sds, widths and limits within 10%: {is_matched.sum()}"
        f" of {is_few.sum()}",
    ]
    lists = {"Wrong ok": table.is_wrong, "Not ok": identified & ~is_ok}
    lists["Few Gaussian groups, unmatched"] = is_few & ~is_matched
    lines += [f"{title}: {', '.join(table.name[rows]) or 'none'}" for title, rows in lists.items()]
    return "\n".join(lines)


def _chosen(options: argparse.Namespace) -> list[str]:
    """The problems of one recipe go to one share, since they use one compiled program."""
    chosen = [x for x in names(range(*options.seeds)) if any(part in x for part in options.only)]
    if options.ml:
        chosen = [x for x in chosen if not is_identified(x) or suits_quadrature(x)]
    index, count = options.share
    recipes = list(dict.fromkeys(name.rpartition("/")[0] for name in chosen))[index::count]
    return [name for name in chosen if name.rpartition("/")[0] in recipes]


def main(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seeds", type=int, nargs=2, default=(0, 5), help="the range of the problems' seeds")
    add("--only", nargs="+", default=[""], help="parts of the problems' names")
    add("--seed", type=int, default=0, help="the fits' seed")
    add("--out", type=Path, help="keep the outcomes here, and fit none that it has already")
    add("--share", type=int, nargs=2, default=(0, 1), help="do share I of N, counting from 0")
    add("--references", action="store_true", help=f"only add those that {REFERENCES.name} lacks")
    add("--ml", action="store_true")
    options = parser.parse_args()
    if not 0 <= options.share[0] < options.share[1]:
        parser.error("--share I N needs an I from 0 to N - 1.")
    chosen, known = _chosen(options), Outcomes(REFERENCES, "name")
    lacking = [x for x in chosen if is_identified(x) and (x,) not in known.found]
    lacking = [] if options.ml else lacking
    if options.references:
        for name in lacking:
            known.add({"name": name} | _reference(name))
        return
    outcomes = Outcomes(options.out, "name", "seed", "ml")
    keys = {name: (name, options.seed, options.ml) for name in chosen if name not in lacking}
    for name, key in keys.items():
        if key not in outcomes.found:
            outcomes.add(judge(name, ml=options.ml, seed=options.seed).flat())
            print(json.dumps(outcomes.found[key]), flush=True)
    if keys:
        print(report(pd.DataFrame([outcomes.found[key] for key in keys.values()])))
    if lacking:
        print(f"Left out, until --references adds theirs: {len(lacking)} problems.")
