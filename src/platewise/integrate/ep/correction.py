"""What expectation propagation leaves out: the dependence between rows' ratios.

    correction = log E[prod_i ratio_i] - sum_i log E[ratio_i]

Within a local group the rows are closely tied, and importance sampling gives their part. Between
groups they are only weakly correlated, and the leading terms of a series in the correlation r do
(Opper, Paquet and Winther, 2013): each pair of rows adds k3 k3 r^3 / 3! + k4 k4 r^4 / 4!, for the
cumulants k of their weighted, standardised eta.
"""

import itertools
import math

import jax
import numpy as np

from platewise.integrate.ep import rows
from platewise.integrate.ep.elimination import inverse_root
from platewise.integrate.ep.propagation import Approximation, Propagation
from platewise.integrate.marginal_density import BLOCK, Particles
from platewise.model.layout import round_up
from platewise.montecarlo import lattice, logistic


def within_groups(propagation: Propagation, at: Approximation, particles: Particles) -> np.ndarray:
    """Return each local group's part of the correction."""
    pattern, gaussian, rng = propagation.pattern, at.gaussian, np.random.default_rng(particles.seed)
    size, count = len(pattern.local), particles.num_blocks * BLOCK
    run, groups = propagation.run, pattern.groups
    whitened = np.einsum(
        "nij,jn->ni", gaussian.local_root[pattern.group], gaussian.a[pattern.local]
    )
    *by_row, group = run.padded((gaussian.a.T, pattern.index.T, whitened, pattern.group))
    # The rows of padding make a group of their own.
    group, identity = np.where(run.is_real, group, groups), np.arange(round_up(groups + 1))
    design = *by_row, group, identity.astype(np.uint32)
    with jax.enable_x64():
        constant = jax.device_put((*run.padded((at.sites, at.log_means)), design))
    step, width = lattice.lattice_step(count, size), logistic.logistic_width(count, size)
    standard, sums = np.zeros((pattern.size, BLOCK)), []
    for numbers in np.arange(count, dtype=np.uint32).reshape(-1, BLOCK):
        half = rng.standard_normal((pattern.num_shared, BLOCK // 2, 1))
        standard[pattern.num_local :] = (half * [1, -1]).reshape(-1, BLOCK)
        block = rows.ParticleBlock(
            numbers=numbers,
            step=step,
            width=np.float32(width),
            seed=np.uint32(particles.seed),
            deviations=run.padded(gaussian.place(standard), round_up(pattern.size)).T,
        )
        found = run(rows.weigh, at.theta.extras, *constant, block)
        sums = list(map(np.add, sums, found, strict=False)) if sums else found
    weight, together, apart = sums[0][:groups], sums[1][:groups], sums[2][run.is_real]
    # Each row's own mean is known to be 1, so dividing by its estimate removes most of the noise.
    with np.errstate(all="ignore"):
        alone = np.bincount(pattern.group, np.log(apart / weight[pattern.group]))
        return np.log(together / weight) - alone


def between_groups(propagation: Propagation, at: Approximation) -> np.ndarray:
    """Return each shared effect's part of the correction, from the pairs of rows that it ties."""
    pattern, factors = propagation.pattern, propagation.model.factors
    cumulants, parts = {3: at.moments[2], 4: at.moments[3] - 3}, np.zeros(pattern.size)
    for rank, number in enumerate(pattern.order[1:], 1):
        span, level, count = pattern.spans[number], factors[number].level, pattern.counts[number]
        covariance = [[at.gaussian.covariance(i, j) for j in span] for i in span]
        one_row = np.zeros(count, np.intp)
        one_row[level] = np.arange(len(level))
        roots = inverse_root(np.array(covariance)[..., one_row].T)
        # Two rows' correlation through this level is the product of their `ties`.
        ties = np.einsum("nij,jn->in", roots[level], at.with_eta[span]) / at.sd
        # Pairs that also share a level of a larger factor have been counted there.
        keys = (factors[other].level * np.int64(count) + level for other in pattern.order[:rank])
        cells, cell = min(
            (np.unique(x, return_inverse=True) for x in keys), key=lambda x: len(x[0])
        )
        for order, cumulant in cumulants.items():
            for powers in itertools.combinations_with_replacement(range(len(span)), order):
                by_cell = np.bincount(cell, math.prod((ties[j] for j in powers), start=cumulant))
                pairs = np.bincount(cells % count, by_cell) ** 2
                pairs -= np.bincount(cells % count, by_cell**2)
                repeats = math.prod(map(math.factorial, np.bincount(powers)))
                parts[pattern.places[number]][:count] += pairs / (2 * repeats)
    return parts
