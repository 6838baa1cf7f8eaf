"""What a reference says of each parameter, from weighted draws or from a grid."""

from typing import Any, NamedTuple

import numpy as np

LIMITS = np.array([0.025, 0.975])
BATCHES, MIN_EFFECTIVE_DRAWS = 16, 1000


class Marginals(NamedTuple):
    """A posterior, with its parameters in the order of platewise's summary.

    `lower` and `upper` are the 95% limits. The errors are Monte Carlo standard errors, and are zero
    for a grid.
    """

    mean: np.ndarray
    sd: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    mean_error: np.ndarray
    sd_error: np.ndarray
    lower_error: np.ndarray
    upper_error: np.ndarray
    width_error: np.ndarray

    @staticmethod
    def exact(columns: list[np.ndarray]) -> Marginals:
        """Each column has one parameter's mean, sd and limits."""
        return Marginals(*np.transpose(columns), *np.zeros((5, len(columns))))

    @property
    def effective_draws(self) -> float:
        """How many independent draws would know the worst known mean as well."""
        return float(np.min(self.sd / self.mean_error) ** 2)

    @property
    def is_precise(self) -> bool:
        return bool(np.all(self.mean_error**2 * MIN_EFFECTIVE_DRAWS <= self.sd**2))

    def rounded(self) -> dict[str, Any]:
        digits = (7, 4, 7, 7, 2, 2, 2, 2, 2)
        return {
            name: [float(f"{x:.{count}g}") for x in values]
            for name, values, count in zip(self._fields, self, digits, strict=True)
        }


def _moments(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    mean = np.average(values, weights=weights)
    return np.array([mean, np.sqrt(np.average((values - mean) ** 2, weights=weights))])


def _quantiles(increasing: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.interp(LIMITS, (weights.cumsum() - weights / 2) / weights.sum(), increasing)


def of_draws(draws: np.ndarray, weights: np.ndarray | None = None) -> Marginals:
    """Summarise rows that fall into `BATCHES` independent runs, with errors by the jackknife."""
    weights = np.ones(len(draws)) if weights is None else weights
    batch, found = np.arange(len(draws)) * BATCHES // len(draws), []
    for column in draws.T:
        order = np.argsort(column)
        ordered = column[order], weights[order]
        kept = [[each[batch[order] != j] for each in ordered] for j in range(-1, BATCHES)]
        whole, *parts = (np.r_[_moments(*each), _quantiles(*each)] for each in kept)
        parts = np.c_[parts, np.diff(parts)[:, -1]]
        found.append(np.r_[whole, parts.std(axis=0) * np.sqrt(BATCHES - 1)])
    return Marginals(*np.transpose(found))


def of_nodes(values: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """Return the mean, sd and limits from an axis of a grid that reaches far into both tails.

    The masses are smooth in the node's number, so sinc interpolation fills in between nodes.
    """
    nodes, fine = np.arange(len(values)), np.linspace(0, len(values) - 1, 40 * len(values))
    places = _quantiles(fine, np.sinc(fine[:, None] - nodes) @ masses)
    limits = []
    for place in places:
        near = np.argsort(np.abs(nodes - place))[:4]
        limits.append(np.polyfit(near - place, values[near], 3)[-1])
    return np.r_[_moments(values, masses), limits]
