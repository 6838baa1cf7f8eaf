"""Time one minibatch step as the number of groups grows, on the regression of `common`."""

import argparse
import time

import jax
import numpy as np

import platewise as pw
from benchmarks.common import regression
from benchmarks.harness import header, print_row
from platewise.inference.stochastic.bounds.training import initial_trainer
from platewise.inference.stochastic.trainer import Plan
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
    trainer = initial_trainer(rng, densities(model, ml=False), data, method, BATCH)
    size, zero = len(trainer.state.parameters.q.mean), np.zeros(SEGMENT, np.float32)
    for _ in range(REPEATS):
        plan = Plan(
            batch=rng.integers(trainer.num_batches, size=SEGMENT),
            key_data=rng.integers(2**32, size=(SEGMENT, 2), dtype=np.uint32),
            rate=np.full(SEGMENT, 0.01, np.float32),
            held=zero,
            setting=zero,
            noise=rng.standard_normal((SEGMENT, 1, size)),
        )
        start = time.perf_counter()
        trainer.run(plan)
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
