"""What expectation propagation leaves out: the dependence between rows' ratios.

    correction = log E[prod_i ratio_i] - sum_i log E[ratio_i]

Within a local group the rows are closely tied, and importance sampling gives their part. Between
groups they are only weakly correlated, and the leading terms of a series in the correlation r do
(Opper, Paquet and Winther, 2013): each pair of rows adds k3 k3 r^3 / 3! + k4 k4 r^4 / 4!, for the
cumulants k of their weighted, standardised eta.
"""

import itertools
import math

import numpy as np

from platewise.integrate.ep.elimination import inverse_root
from platewise.integrate.ep.indexing import totals
from platewise.integrate.ep.propagation import Approximation, Propagation
from platewise.integrate.ep.rows import NUMBERS_AT_ONCE, bounded_exp
from platewise.integrate.marginal_density import BLOCK, Particles
from platewise.montecarlo import lattice, logistic


@np.errstate(all="ignore")
def within_groups(propagation: Propagation, at: Approximation, particles: Particles) -> np.ndarray:
    """Return each local group's part of the correction."""
    pattern, rng = propagation.pattern, np.random.default_rng(particles.seed)
    size, count, groups = len(pattern.local), particles.num_blocks * BLOCK, pattern.groups
    step, width = lattice.lattice_step(count, size), logistic.logistic_width(count, size)
    identity = np.arange(groups, dtype=np.uint32)
    shifts = logistic.random_shifts(np.uint32(particles.seed), identity, size)
    stride = max(NUMBERS_AT_ONCE // len(pattern.group), 1)
    # For each group, these sum the weights, and those times all its ratios. Then each row's.
    (weight, together), apart = np.zeros((2, groups)), np.zeros(len(pattern.group))
    for numbers in np.array_split(
        np.arange(count, dtype=np.uint32), -(-count // max(stride, BLOCK))
    ):
        points, log_q = logistic.logistic_points(
            numbers, step, shifts, np.float32(width), np.float32(0)
        )
        weights = np.exp(logistic.log_standard_normal(points) - log_q, dtype=float)
        shared = antithetic(rng, len(numbers), pattern.num_shared)
        deviations = at.gaussian.place(np.hstack([*points, shared]))
        weight += weights.sum(axis=0)
        for first in range(0, len(numbers), stride):
            some = slice(first, first + stride)
            distances = at.gaussian.spread(deviations[some])
            log_ratios = propagation.likelihood.log_ratios(at.theta.extras, at.sites, distances)
            log_ratios -= at.log_means
            by_group = bounded_exp(totals(pattern.group, log_ratios, groups))
            together += np.einsum("pg,pg->g", weights[some], by_group)
            by_row = weights[some].take(pattern.group, -1)
            apart += np.einsum("pn,pn->n", by_row, bounded_exp(log_ratios))
    # Each row's own mean is known to be 1, so dividing by its estimate removes most of the noise.
    alone = np.bincount(pattern.group, np.log(apart / weight[pattern.group]))
    return np.log(together / weight) - alone


def antithetic(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    """Draw `count` standard normal vectors, in pairs of opposite signs."""
    half = rng.standard_normal((-(-count // 2), 1, size))
    return (half * [[1], [-1]]).reshape(-1, size)[:count]


def between_groups(propagation: Propagation, at: Approximation) -> np.ndarray:
    """Return each shared effect's part of the correction, from the pairs of rows that it ties."""
    pattern, factors = propagation.pattern, propagation.model.factors
    cumulants, parts = {3: at.moments[2], 4: at.moments[3] - 3}, np.zeros(pattern.size)
    for rank, number in enumerate(pattern.order[1:], 1):
        span, level, count = pattern.spans[number], factors[number].level, pattern.counts[number]
        one_row = np.zeros(count, np.intp)
        one_row[level] = np.arange(len(level))
        roots = inverse_root(at.gaussian.covariance(span)[..., one_row].T)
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
