"""Time one minibatch step as the number of groups grows, on the regression of `common`."""

import argparse
import time

import jax
import numpy as np
from platewise.inference.stochastic.learner import Learner, Plan

import platewise as pw
from benchmarks.common import regression
from benchmarks.harness import header, print_row
from platewise.model.hierarchy import densities
from platewise.runtime.stacks import SEGMENT

GROUPS = (1000, 10_000, 100_000, 1_000_000)
METHODS = {
    "`ELBO()`": pw.ELBO(),
    "`LocalIW(16)`": pw.LocalIW(16),
    '`LocalIW(16, proposal="amortised")`': pw.LocalIW(16, proposal="amortised"),
    "`LocalAIS(8)`": pw.LocalAIS(8),
}
BATCH, REPEATS = 125, 9


def milliseconds(model: pw.Hierarchy, data: pw.Groups, method: pw.ELBO) -> float:
    rng, times = np.random.default_rng(0), []
    learner = Learner.of(rng, densities(model, ml=False), data, method, BATCH)
    for _ in range(REPEATS):
        batches, seeds = rng.integers([[learner.num_batches], [2**62]], size=(2, SEGMENT))
        noise = rng.standard_normal((SEGMENT, 1, len(learner.q.mean)))
        start = time.perf_counter()
        learner.run(Plan(batches, noise, seeds, np.full(SEGMENT, 0.01), np.zeros(SEGMENT)))
        times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times)) / SEGMENT


def main(parser: argparse.ArgumentParser) -> None:
    parser.parse_args()
    print(header("Groups", *METHODS))
    for count in GROUPS:
        problem = regression.hierarchy(regression.simulate(5, count, regression.UNBALANCED))
        with jax.enable_x64():
            cells = [f"{milliseconds(*problem, method):.2f}" for method in METHODS.values()]
        print_row(f"{count:,}", *cells)
