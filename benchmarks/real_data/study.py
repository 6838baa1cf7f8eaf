"""Compare default fits of six public tables with long NUTS, over many seeds.

A cell is the worst parameter's error in sd: for seed 0, and in brackets over all the seeds.
"""

import argparse

import numpy as np
from reference.real_data import REFERENCES, errors

from benchmarks.harness import header, print_row

SEEDS = 20


def main(parser: argparse.ArgumentParser) -> None:
    parser.parse_args()
    print(header("Table", f"`ok` of {SEEDS}", "Mean", "sd", "Limit"))
    for name in REFERENCES:
        summaries, found = zip(*(errors(name, seed) for seed in range(SEEDS)), strict=True)
        cells = [f"{column[0]:.3f} ({column.max():.3f})" for column in np.transpose(found)]
        print_row(name, sum(each.verdict == "ok" for each in summaries), *cells)
