"""Expectation propagation (Minka, 2001): a Gaussian for all the effects, given theta.

Each row's site is moved until swapping it for the true likelihood would leave the mean and the
variance of that row's eta as they are. Then

    log p(y | theta) = sum_i log E[ratio_i] - |u|^2 / 2 - log det H / 2 + correction

where u is the Gaussian's mean. The correction is zero for a Gaussian response.
"""

import contextlib
import functools
import math
from typing import NamedTuple

import numpy as np

from platewise.integrate.ep import rows
from platewise.integrate.ep.elimination import Factorisation, Pattern
from platewise.integrate.ep.rows import Nodes, Sites
from platewise.integrate.ep.runner import Runner
from platewise.model.latent_gaussian import LatentGaussian, Theta

_MAX_ITERATIONS, _PATIENCE = 80, 25
_MAX_NODES = 120
_VARIANCE_RATIOS = 0.2, 5.0


class Tolerance(NamedTuple):
    """An iteration ends once the sites' move is below `move`, or below a `share` of their first.

    A move is a bound, and a loose one, on the error of theta's gradient in standard deviations.
    """

    move: float = 0.05
    share: float = 0.0


class SiteStart(NamedTuple):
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
    gaussian: Factorisation
    u: np.ndarray
    sites: Sites
    sd: np.ndarray
    with_eta: np.ndarray
    log_means: np.ndarray
    moments: list[np.ndarray]
    following: SiteStart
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
    points = np.pad(points[near], padding).astype(dtype)
    return Nodes(number=near.sum(), points=points, log_weights=log_weights.astype(dtype))


class Propagation:
    """A model, laid out for approximations at many values of theta."""

    def __init__(self, model: LatentGaussian) -> None:
        self.model, self.pattern = model, Pattern(model.factors)
        self.columns = np.concatenate([factor.columns for factor in model.factors])
        self.run = Runner(model)

    def approximate(
        self,
        theta: Theta,
        start: SiteStart | None,
        tolerance: Tolerance,
        added: np.ndarray | float = 0.0,
    ) -> Approximation | None:
        """Iterate from `start` or, failing that, from the mode. None means an overflow.

        `added` goes on top of the model's offset.
        """
        a, found = theta.loadings.T @ self.columns, None
        offset = self.model.fixed @ theta.fixed + self.model.offset + added
        for each in [None] if start is None or self.model.is_gaussian else [start, None]:
            with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
                first = each or SiteStart(self._at_mode(theta, a, offset), 3)
                found = self._iterate(theta, a, offset, first, tolerance)
            if found is not None and found.converged:
                break
        return found

    def gradient(self, at: Approximation) -> Theta:
        """Differentiate the log-likelihood. At their fixed point, the sites can be held still."""
        _, shift, precision = at.sites
        by_a = shift * at.u[self.pattern.index] - precision * at.with_eta
        extras = at.theta.extras
        if len(extras):
            nodes = _nodes(at.following.num_nodes, self.run.dtype)
            by_row = self.run.padded((at.sites, at.sd, at.log_means))
            extras = self.run(rows.score, extras, *by_row, self.run.is_real, nodes)
        return Theta(fixed=shift @ self.model.fixed, loadings=self.columns @ by_a.T, extras=extras)

    def _at_mode(self, theta: Theta, a: np.ndarray, offset: np.ndarray) -> Sites:
        """Return the Laplace approximation's sites, from damped Newton steps."""
        u, eta = np.zeros(self.pattern.size), offset
        values, shift, precision = self.run.by_row(rows.expand, theta.extras, (eta,))
        for _ in range(0 if self.model.is_gaussian else _MAX_ITERATIONS):
            gaussian = Factorisation(self.pattern, a, np.maximum(precision, 0))
            slope, objective = gaussian.gather(shift) - u, values.sum() - u @ u / 2
            step = gaussian.solve(slope)
            for length in 0.4 ** np.arange(40):
                eta = offset + gaussian.spread(tried := u + length * step)
                values, shift, precision = self.run.by_row(rows.expand, theta.extras, (eta,))
                if values.sum() - tried @ tried / 2 >= objective:
                    u = tried
                    break
            if not slope @ step > 0.02 * len(u):
                break
        return Sites(eta, shift, np.maximum(precision, 0))

    def _iterate(
        self,
        theta: Theta,
        a: np.ndarray,
        offset: np.ndarray,
        start: SiteStart,
        tolerance: Tolerance,
    ) -> Approximation | None:
        (sites, count), moves, damping, found = start, [], 1.0, None
        # Rounding would hide the likelihood's curvature over a narrower variance.
        narrowest = 1e-4 if self.run.dtype == np.float32 else 1e-8
        for _ in range(_MAX_ITERATIONS):
            try:
                gaussian = Factorisation(self.pattern, a, sites.precision)
            except np.linalg.LinAlgError:
                # A likelihood that is not log-concave has sites of negative precision.
                sites, damping = (
                    sites._replace(precision=np.maximum(sites.precision, 0)),
                    damping / 2,
                )
                gaussian = Factorisation(self.pattern, a, sites.precision)
            u = gaussian.solve(gaussian.gather(sites.moved(offset).shift))
            sites, with_eta = sites.moved(offset + gaussian.spread(u)), gaussian.with_eta()
            size = np.abs(sites.precision)
            variance = np.maximum(np.einsum("en,en->n", a, with_eta), narrowest / (1 + size))
            sd, count = np.sqrt(variance), self._enough_nodes(count, variance, size)
            nodes = _nodes(count, self.run.dtype)
            log_means, *moments = self.run.by_row(rows.tilt, theta.extras, (sites, sd), nodes)
            ratio = np.clip(moments[1] - moments[0] ** 2, *_VARIANCE_RATIOS)
            in_shift, in_precision = moments[0] / (ratio * sd), (1 / ratio - 1) / variance
            per_shift = 1 / (size + 0.1 * size.mean() + 1e-9)
            moves.append(math.sqrt((in_shift**2 + in_precision**2 * variance) @ per_shift))
            rounding = 3 * np.finfo(self.run.dtype).eps * (1 + size + np.abs(sites.shift))
            # A first move is taken even if it is lost in that, as its sum over rows may not be.
            noise = math.sqrt(rounding**2 / variance @ per_shift) if len(moves) > 1 else 0
            least = max(tolerance.move, noise)
            if not math.isfinite(moves[-1] + log_means.sum()):
                return found
            if len(moves) > 1 and moves[-1] > (1 - damping / 4) * moves[-2]:
                damping = max(0.6 * damping, 0.15)
            following = sites._replace(
                shift=sites.shift + damping * in_shift,
                precision=sites.precision + damping * in_precision,
            )
            enough = max(least, min(tolerance.share * moves[0], 1))
            done = self.model.is_gaussian or moves[-1] < enough
            found = Approximation(
                theta=theta,
                gaussian=gaussian,
                u=u,
                sites=sites,
                sd=sd,
                with_eta=with_eta,
                log_means=log_means,
                moments=moments,
                following=SiteStart(following, count),
                converged=done,
            )
            sites = following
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
