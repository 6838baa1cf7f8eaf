"""The exact posterior of a Gaussian mixed model under the default priors, with no code of ours.

Given the scales, the coefficients and the effects are normal. Two or three scales are summed over
a grid. More than that, or any correlation, are integrated by importance sampling.
"""

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr, softmax

from . import hard_marginals
from .hard_marginals import Marginals

_NODES = {2: 61, 3: 35}
_DRAWS, _MAX_ROUNDS, _TAILS = 32_000, 4, 5


class _Model:
    """A point has the log sds, the inverse tanh of the partial correlations, and log sigma."""

    def __init__(
        self, y: np.ndarray, x: np.ndarray, groups: tuple, effects: int, lognormal: bool
    ) -> None:
        unit = 1 if lognormal else y.std(ddof=1)
        self.centre, y = (np.log(y.mean()), np.log(y)) if lognormal else (y.mean(), y)
        widths = 2.5 * unit / np.r_[1, x[:, 1:].std(axis=0, ddof=1)]
        # This takes standard normal variables to the coefficients, less the prior's centre.
        self.to_coefficients = np.diag(widths)
        self.to_coefficients[0, 1:] = -x[:, 1:].mean(axis=0) * widths[1:]
        self.sizes = [effects, *[1] * len(groups)][: len(groups)]
        indicators = [group[:, None] == np.unique(group) for group in groups]
        columns = [
            (each[:, :, None] * x[:, None, :size]).reshape(len(y), -1)
            for each, size in zip(indicators, self.sizes, strict=True)
        ]
        table = np.c_[*columns, x @ self.to_coefficients, y - self.centre]
        self.rows, self.table = len(y), np.linalg.qr(table, mode="r")
        self.ends = np.cumsum([0, *(each.shape[1] for each in columns)])
        self.pairs = np.transpose(np.triu_indices(effects, 1))
        self.widths = np.concatenate([*(widths[:size] for size in self.sizes), widths[:1]])
        self.is_scale = np.r_[[True] * sum(self.sizes), [False] * len(self.pairs), True] > 0

    def _correlation_root(self, points: np.ndarray) -> np.ndarray:
        root = np.tile(np.eye(self.sizes[0]), (len(points), 1, 1))
        for (j, i), value in zip(self.pairs, points[:, ~self.is_scale].T, strict=True):
            root[:, i, j] = root[:, i, i] * np.tanh(value)
            root[:, i, i] /= np.cosh(value)
        return root

    def reported(self, points: np.ndarray) -> np.ndarray:
        root, values = self._correlation_root(points), np.exp(points)
        values[:, ~self.is_scale] = (root @ root.mT)[:, *self.pairs.T]
        return values

    def _log_prior(self, points: np.ndarray) -> np.ndarray:
        logs = points[:, self.is_scale] - np.log(self.widths)
        # Under LKJ(2) partial correlations are independent betas (Lewandowski et al., 2009).
        shapes = 2 + (self.sizes[0] - 2 - self.pairs[:, 0]) / 2
        correlations = -2 * np.log(np.cosh(points[:, ~self.is_scale])) @ shapes
        return np.sum(logs - 2 * np.log1p(np.exp(2 * logs) / 3), axis=1) + correlations

    def _given(self, points: np.ndarray) -> tuple[np.ndarray, ...]:
        count, (height, width), first = len(points), self.table.shape, self.sizes[0]
        scales = np.exp(points[:, self.is_scale])
        stack = np.tile(np.r_[self.table, np.eye(width - 1, width)], (count, 1, 1))
        roots = [scales[:, :first, None] * self._correlation_root(points)]
        roots += [each[:, None, None] for each in scales.T[first:-1]]
        for root, start, end in zip(roots, self.ends, self.ends[1:], strict=False):
            block = self.table[:, start:end].reshape(-1, root.shape[1])
            stack[:, :height, start:end] = (block @ root).reshape(count, height, -1)
        stack[:, :height] /= scales[:, -1, None, None]
        triangle, fixed = np.linalg.qr(stack, mode="r"), slice(self.ends[-1], -1)
        diagonal = np.abs(triangle.diagonal(axis1=1, axis2=2))
        log_density = -np.log(diagonal[:, :-1]).sum(axis=1) - diagonal[:, -1] ** 2 / 2
        log_density += self._log_prior(points) - self.rows * points[:, -1]
        root = self.to_coefficients @ np.linalg.inv(triangle[:, fixed, fixed])
        mean = np.matvec(root, triangle[:, fixed, -1])
        mean[:, 0] += self.centre
        return log_density, mean, np.linalg.norm(root, axis=2)

    def given(self, points: np.ndarray) -> list[np.ndarray]:
        """Return each point's log density, and there the coefficients' means and sds."""
        parts = map(self._given, np.array_split(points, len(points) // 100 + 1))
        return [np.concatenate(each) for each in zip(*parts, strict=True)]


def _student(rng: np.random.Generator, count: int, mean: np.ndarray, cov: np.ndarray) -> tuple:
    z = rng.normal(size=(count, len(mean))) / np.sqrt(rng.chisquare(_TAILS, (count, 1)) / _TAILS)
    log_density = -(_TAILS + len(mean)) / 2 * np.log1p(np.sum(z**2, axis=1) / _TAILS)
    return np.clip(mean + z @ np.linalg.cholesky(cov).T, -40, 40), log_density


def _locate(rng: np.random.Generator, model: _Model) -> tuple[np.ndarray, np.ndarray]:
    """Move a Student-t to the points' mean and covariance, tempering weights that are uneven."""
    mean, cov, settled = np.zeros(len(model.is_scale)), np.eye(len(model.is_scale)), 0
    mean[model.is_scale] = np.log(model.widths / 5)
    for _ in range(100):
        points, log_proposal = _student(rng, 200 * len(mean), mean, cov)
        log_weights, power = model.given(points)[0] - log_proposal, 1.0
        while np.sum((weights := softmax(power * log_weights)) ** 2) > 20 / len(points):
            power *= 0.7
        mean, cov = weights @ points, np.cov(points.T, aweights=weights)
        if (settled := settled + (power == 1)) == 3:
            return mean, cov
    raise RuntimeError("The posterior of the scales was not found.")


def _of_mixture(weights: np.ndarray, means: np.ndarray, sds: np.ndarray) -> np.ndarray:
    mean = weights @ means
    sd = np.sqrt(weights @ (sds**2 + (means - mean) ** 2))

    def excess(z: float, level: float) -> float:
        return weights @ ndtr((mean + sd * z - means) / sds) - level

    limits = [brentq(excess, -7, 7, (level,), xtol=1e-6) for level in hard_marginals.LIMITS]
    return np.r_[mean, sd, mean + sd * np.array(limits)]


def _by_grid(model: _Model, mean: np.ndarray, sd: np.ndarray) -> Marginals:
    """Nodes thin out towards the ends, since the log of a scale near zero has a long tail."""
    steps = np.linspace(-3.7, 3.7, _NODES[len(mean)])
    places = np.stack(np.meshgrid(*[steps] * len(mean), indexing="ij"), axis=-1)
    shape, places = places.shape[:-1], places.reshape(-1, len(mean))
    log_density, means, sds = model.given(mean + sd * np.sinh(places))
    weights = softmax(log_density + np.log(np.cosh(places)).sum(axis=1))
    kept = weights > 1e-12
    columns = [
        _of_mixture(weights[kept], *each) for each in zip(means[kept].T, sds[kept].T, strict=True)
    ]
    for j in range(len(mean)):
        masses = np.moveaxis(weights.reshape(shape), j, 0).reshape(len(steps), -1).sum(axis=1)
        columns.append(hard_marginals.of_nodes(np.exp(mean[j] + sd[j] * np.sinh(steps)), masses))
    return Marginals.exact(columns)


def _by_importance(
    rng: np.random.Generator, model: _Model, mean: np.ndarray, cov: np.ndarray
) -> Marginals:
    draws, log_weights = [], []
    for _ in range(_MAX_ROUNDS):
        points, log_proposal = _student(rng, _DRAWS, mean, cov)
        log_density, means, sds = model.given(points)
        draws.append(np.c_[rng.normal(means, sds), model.reported(points)])
        log_weights.append(log_density - log_proposal)
        found = hard_marginals.of_draws(np.vstack(draws), softmax(np.hstack(log_weights)))
        if found.is_precise:
            break
    return found


def posterior(
    y: np.ndarray, x: np.ndarray, *groups: np.ndarray, effects: int = 1, lognormal: bool = False
) -> Marginals:
    """Return the marginals of the coefficients, the group sds, any correlations, and sigma.

    Args:
        y: The response.
        x: The fixed columns, of which the first is the intercept.
        groups: Each row's label, for each of one or more factors with random intercepts.
        effects: How many of the first columns have effects in the first factor.
        lognormal: Whether it is the logarithm of y that is Gaussian.
    """
    model, rng = _Model(y, x, groups, effects, lognormal), np.random.default_rng(0)
    mean, cov = _locate(rng, model)
    if len(mean) in _NODES:
        return _by_grid(model, mean, np.sqrt(cov.diagonal()))
    return _by_importance(rng, model, mean, cov)
