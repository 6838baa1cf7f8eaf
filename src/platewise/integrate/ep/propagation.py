"""Expectation propagation (Minka, 2001): a Gaussian for all the effects, given theta.

Each row's site is moved until swapping it for the true likelihood would leave the mean and the
variance of that row's eta as they are. Then

    log p(y | theta) = sum_i log E[ratio_i] - |u|^2 / 2 - log det H / 2 + remainder

where u is the Gaussian's mean. The remainder is zero for a Gaussian response.
"""

import contextlib
import functools
import math
from typing import NamedTuple

import numpy as np

from platewise.integrate.ep import rows
from platewise.integrate.ep.elimination import Gaussian, Pattern
from platewise.integrate.ep.rows import Nodes, Sites
from platewise.integrate.ep.runner import Runner
from platewise.model.crossed import Crossed, Theta

_MAX_ITERATIONS, _PATIENCE = 80, 25
_MAX_NODES = 120
_VARIANCE_RATIOS = 0.2, 5.0


class Tolerance(NamedTuple):
    """An iteration ends once the sites' move is below `move`, or below a `share` of their first.

    A move is a bound, and a loose one, on the error of theta's gradient in standard deviations.
    """

    move: float = 0.05
    share: float = 0.0


class Start(NamedTuple):
    """Where an iteration carries on from."""

    sites: Sites
    num_nodes: int


class Approximation(NamedTuple):
    """The Gaussian at one theta.

    Attributes:
        sites: Its sites, described from each row's mean eta.
        sd: Each eta's standard deviation.
        with_eta: The covariance of each row's effects with its eta.
        log_means: The log of each row's mean ratio.
        moments: The first four of the standardised eta, weighted by that ratio.
        following: The sites that would have been tried next.
    """

    theta: Theta
    gaussian: Gaussian
    u: np.ndarray
    sites: Sites
    sd: np.ndarray
    with_eta: np.ndarray
    log_means: np.ndarray
    moments: list[np.ndarray]
    following: Start
    converged: bool

    @property
    def by_effect(self) -> np.ndarray:
        """Return each effect's term of the log-likelihood."""
        return self.gaussian.log_pivots - self.u**2 / 2

    @property
    def value(self) -> float:
        return float(self.log_means.sum() + self.by_effect.sum())


@functools.cache
def _nodes(count: int, dtype: type) -> Nodes:
    points, weights = np.polynomial.hermite_e.hermegauss(count)
    near = np.abs(points) < 10
    padding, log_weights = (0, _MAX_NODES - int(near.sum())), np.log(weights[near] / weights.sum())
    log_weights = np.pad(log_weights, padding, constant_values=-np.inf)
    return Nodes(near.sum(), np.pad(points[near], padding).astype(dtype), log_weights.astype(dtype))


class Propagation:
    """A model, laid out for approximations at many values of theta."""

    def __init__(self, model: Crossed) -> None:
        self.model, self.pattern = model, Pattern(model.factors)
        self.columns = np.concatenate([factor.columns for factor in model.factors])
        self.run = Runner(model)

    def approximate(
        self,
        theta: Theta,
        start: Start | None,
        tolerance: Tolerance,
        shift: np.ndarray | float = 0.0,
    ) -> Approximation | None:
        """Iterate from `start` or, failing that, from the mode. None means an overflow.

        `shift` is added to the model's offset.
        """
        a, found = theta.loadings.T @ self.columns, None
        offset = self.model.fixed @ theta.fixed + self.model.offset + shift
        for each in [None] if start is None or self.model.is_gaussian else [start, None]:
            with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
                first = each or Start(self._at_mode(theta, a, offset), 3)
                found = self._iterate(theta, a, offset, first, tolerance)
            if found is not None and found.converged:
                break
        return found

    def gradient(self, at: Approximation) -> Theta:
        """Differentiate the log-likelihood. At their fixed point, the sites can be held still."""
        _, force, precision = at.sites
        by_a = force * at.u[self.pattern.index] - precision * at.with_eta
        extras = at.theta.extras
        if len(extras):
            nodes = _nodes(at.following.num_nodes, self.run.dtype)
            own = self.run.padded((at.sites, at.sd, at.log_means))
            extras = self.run(rows.score, extras, *own, self.run.is_real, nodes)
        return Theta(force @ self.model.fixed, self.columns @ by_a.T, extras)

    def _at_mode(self, theta: Theta, a: np.ndarray, offset: np.ndarray) -> Sites:
        """Return the Laplace approximation's sites, from damped Newton steps."""
        u, eta = np.zeros(self.pattern.size), offset
        values, force, precision = self.run.by_row(rows.expand, theta.extras, (eta,))
        for _ in range(0 if self.model.is_gaussian else _MAX_ITERATIONS):
            gaussian = Gaussian(self.pattern, a, np.maximum(precision, 0))
            slope, height = gaussian.gather(force) - u, values.sum() - u @ u / 2
            step = gaussian.solve(slope)
            for length in 0.4 ** np.arange(40):
                eta = offset + gaussian.spread(tried := u + length * step)
                values, force, precision = self.run.by_row(rows.expand, theta.extras, (eta,))
                if values.sum() - tried @ tried / 2 >= height:
                    u = tried
                    break
            if not slope @ step > 0.02 * len(u):
                break
        return Sites(eta, force, np.maximum(precision, 0))

    def _iterate(
        self, theta: Theta, a: np.ndarray, offset: np.ndarray, start: Start, tolerance: Tolerance
    ) -> Approximation | None:
        (sites, count), moves, share, found = start, [], 1.0, None
        # Rounding would hide the likelihood's curvature over a narrower variance.
        narrowest = 1e-4 if self.run.dtype == np.float32 else 1e-8
        for _ in range(_MAX_ITERATIONS):
            try:
                gaussian = Gaussian(self.pattern, a, sites.precision)
            except np.linalg.LinAlgError:
                # A likelihood that is not log-concave has sites of negative precision.
                sites, share = sites._replace(precision=np.maximum(sites.precision, 0)), share / 2
                gaussian = Gaussian(self.pattern, a, sites.precision)
            u = gaussian.solve(gaussian.gather(sites.moved(offset).force))
            sites, with_eta = sites.moved(offset + gaussian.spread(u)), gaussian.with_eta()
            size = np.abs(sites.precision)
            variance = np.maximum(np.einsum("en,en->n", a, with_eta), narrowest / (1 + size))
            sd, count = np.sqrt(variance), self._enough_nodes(count, variance, size)
            nodes = _nodes(count, self.run.dtype)
            log_means, *moments = self.run.by_row(rows.tilt, theta.extras, (sites, sd), nodes)
            ratio = np.clip(moments[1] - moments[0] ** 2, *_VARIANCE_RATIOS)
            push, stiffening = moments[0] / (ratio * sd), (1 / ratio - 1) / variance
            per_force = 1 / (size + 0.1 * size.mean() + 1e-9)
            moves.append(math.sqrt((push**2 + stiffening**2 * variance) @ per_force))
            rounding = 3 * np.finfo(self.run.dtype).eps * (1 + size + np.abs(sites.force))
            # A first move is taken even if it is lost in that, as its sum over rows may not be.
            noise = math.sqrt(rounding**2 / variance @ per_force) if len(moves) > 1 else 0
            least = max(tolerance.move, noise)
            if not math.isfinite(moves[-1] + log_means.sum()):
                return found
            if len(moves) > 1 and moves[-1] > (1 - share / 4) * moves[-2]:
                share = max(0.6 * share, 0.15)
            following = Sites(
                sites.at, sites.force + share * push, sites.precision + share * stiffening
            )
            enough = max(least, min(tolerance.share * moves[0], 1))
            done = self.model.is_gaussian or moves[-1] < enough
            state = gaussian, u, sites, sd, with_eta, log_means, moments
            found, sites = Approximation(theta, *state, Start(following, count), done), following
            if done or (len(moves) > _PATIENCE and moves[-1] > moves[-_PATIENCE] / 2):
                break
        return found

    def _enough_nodes(self, count: int, variance: np.ndarray, precision: np.ndarray) -> int:
        """A wide eta needs more, and so does one that its own row decides.

        The count is kept while it will do, since a change would spoil differences of the gradient.
        """
        needed = 4 + np.max(variance * (8 + 24 * precision))
        if self.model.is_gaussian or not math.isfinite(needed) or count / 2 <= needed <= count:
            return count
        return min(math.ceil(1.15 * needed), _MAX_NODES)
