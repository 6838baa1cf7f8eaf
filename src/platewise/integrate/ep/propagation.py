"""Expectation propagation (Minka, 2001): a Gaussian for all the effects, given theta.

Each row's site is moved until swapping it for the true likelihood would leave the mean and the
variance of that row's eta as they are. Then

    log p(y | theta) = sum_i log E[ratio_i] - |u|^2 / 2 - log det H / 2 + correction

where u is the Gaussian's mean. The correction is zero for a Gaussian response.
"""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from platewise.integrate.ep.elimination import Factorisation
from platewise.integrate.ep.pattern import Pattern
from platewise.integrate.ep.rows import Likelihood, Sites
from platewise.model.latent_gaussian import LatentGaussian, Theta

_MAX_ITERATIONS, _PATIENCE = 80, 25
_MAX_NODES = 120
# On few rows, a tolerance this tight is worth double precision: a search then ends more exactly.
_MAX_DOUBLE_ROWS, _TIGHT_MOVE = 20_000, 0.02
_VARIANCE_RATIOS = 0.2, 5.0
# A batch does not wait for its last few members, which are better done alone.
_ENOUGH_CONVERGED = 0.9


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
    """The Gaussian at one theta or, along a leading axis, at each of a batch.

    Attributes:
        sites: Its sites, described from each row's mean eta.
        log_means: The log of each row's mean ratio.
        following: The sites that would have been tried next. A Gaussian response needs neither
            this nor the rest.
        sd: Each eta's standard deviation.
        with_eta: The covariance of each row's effects with its eta.
        moments: The first four of the standardised eta, weighted by the ratio.
    """

    theta: Theta
    gaussian: Factorisation
    u: np.ndarray
    sites: Sites
    log_means: np.ndarray
    converged: np.ndarray | np.bool
    following: SiteStart | None = None
    sd: np.ndarray = np.empty(0)
    with_eta: np.ndarray = np.empty(0)
    moments: np.ndarray = np.empty(0)

    @property
    def by_effect(self) -> np.ndarray:
        """Return each effect's term of the log-likelihood."""
        return self.gaussian.log_pivots - self.u**2 / 2

    @property
    def value(self) -> np.ndarray | float:
        return self.log_means.sum(-1) + self.by_effect.sum(-1)


class Propagation:
    """A model, laid out for approximations at many values of theta."""

    def __init__(self, model: LatentGaussian) -> None:
        self.model, self.pattern = model, Pattern(model.factors)
        self.columns = np.concatenate([factor.columns for factor in model.factors])
        is_single = model.allows_single and not model.is_gaussian
        self.likelihood = self._precise = Likelihood(model, np.float32 if is_single else np.float64)
        if len(model.fixed) <= _MAX_DOUBLE_ROWS:
            self._precise = Likelihood(model, np.float64)

    def approximate(
        self,
        theta: Theta,
        start: SiteStart | None,
        tolerance: Tolerance,
        added: np.ndarray | float = 0.0,
    ) -> Approximation | None:
        """Iterate from `start` or, failing that, from the mode. None means an overflow.

        `added` goes on top of the model's offset. A batch needs a start.
        """
        a, found = theta.loadings.mT @ self.columns, None
        offset = theta.fixed @ self.model.fixed.T + self.model.offset + added
        for each in [start] if start is None or offset.ndim > 1 else [start, None]:
            with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
                if self.model.is_gaussian:
                    return self._exact(theta, a, offset)
                first = each or SiteStart(self._at_mode(theta, a, offset), 3)
                found = self._iterate(theta, a, offset, first, tolerance)
            if found is not None and found.converged.all():
                break
        return found

    def gradient(self, at: Approximation) -> Theta:
        """Differentiate the log-likelihood. At their fixed point, the sites can be held still."""
        _, shift, precision = at.sites
        by_a = shift[..., None, :] * at.u.take(self.pattern.index, -1)
        by_a -= precision[..., None, :] * at.with_eta
        extras = at.theta.extras
        if extras.size and at.following:
            extras = self._precise.score(extras, at.sites, at.sd, at.following.num_nodes)
        return Theta(fixed=shift @ self.model.fixed, loadings=self.columns @ by_a.mT, extras=extras)

    def _exact(self, theta: Theta, a: np.ndarray, offset: np.ndarray) -> Approximation | None:
        """A Gaussian likelihood is its own site."""
        _, shift, precision = self._precise.expand(theta.extras, offset)
        gaussian = Factorisation(self.pattern, a, precision)
        u = gaussian.solve(gaussian.gather(shift))
        sites = Sites(offset, shift, precision).moved(offset + gaussian.spread(u))
        values = self._precise.expand(theta.extras, sites.centre)[0]
        found = Approximation(
            theta=theta, gaussian=gaussian, u=u, sites=sites, log_means=values, converged=np.True_
        )
        return found if np.isfinite(found.value).all() else None

    def _at_mode(self, theta: Theta, a: np.ndarray, offset: np.ndarray) -> Sites:
        """Return the Laplace approximation's sites, from damped Newton steps."""
        u, eta = np.zeros(self.pattern.size), offset
        values, shift, precision = self._precise.expand(theta.extras, eta)
        for _ in range(_MAX_ITERATIONS):
            gaussian = Factorisation(self.pattern, a, np.maximum(precision, 0))
            slope, objective = gaussian.gather(shift) - u, values.sum() - u @ u / 2
            step = gaussian.solve(slope)
            for length in 0.4 ** np.arange(40):
                eta = offset + gaussian.spread(tried := u + length * step)
                values, shift, precision = self._precise.expand(theta.extras, eta)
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
        (sites, count), moves, found = start, [], None
        likelihood = self._precise if tolerance.move < _TIGHT_MOVE else self.likelihood
        damping, dtype = np.ones((*offset.shape[:-1], 1)), likelihood.dtype
        # Rounding would hide the likelihood's curvature over a narrower variance.
        narrowest = 1e-4 if dtype == np.float32 else 1e-8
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
            variance = np.einsum("...en,...en->...n", a, with_eta)
            variance = np.maximum(variance, narrowest / (1 + size))
            sd, count = np.sqrt(variance), _enough_nodes(count, variance, size)
            tilted = likelihood.tilt(theta.extras, sites, sd, count)
            log_means, moments = tilted[0], tilted[1:]
            ratio = np.clip(moments[1] - moments[0] ** 2, *_VARIANCE_RATIOS)
            in_shift, in_precision = moments[0] / (ratio * sd), (1 / ratio - 1) / variance
            per_shift = 1 / (size + (0.1 * size.mean(-1, keepdims=True) + 1e-9))
            moves.append(np.sqrt(np.vecdot(in_shift**2 + in_precision**2 * variance, per_shift)))
            if not math.isfinite(moves[-1].sum() + log_means.sum()):
                return found
            enough = np.maximum(tolerance.move, np.minimum(tolerance.share * moves[0], 1))
            done = moves[-1] < enough
            # A first move is taken even if it is lost in rounding, as its sum over rows may not be.
            if len(moves) > 1:
                rounding = 3 * np.finfo(dtype).eps * (1 + size + np.abs(sites.shift))
                done |= moves[-1] < np.sqrt(np.vecdot(rounding**2 / variance, per_shift))
                is_slow = moves[-1][..., None] > (1 - damping / 4) * moves[-2][..., None]
                damping = np.where(is_slow, np.maximum(0.6 * damping, 0.15), damping)
            following = sites._replace(
                shift=sites.shift + damping * in_shift,
                precision=sites.precision + damping * in_precision,
            )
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
            has_stalled = len(moves) > _PATIENCE and moves[-1] > moves[-_PATIENCE] / 2
            if np.mean(done | has_stalled) >= _ENOUGH_CONVERGED:
                break
        return found


def _enough_nodes(count: int, variance: np.ndarray, precision: np.ndarray) -> int:
    """A wide eta needs more, and so does one that its own row decides.

    The count is kept while it will do, since a change would spoil differences of the gradient.
    """
    needed = 4 + np.max(variance * (8 + 24 * precision))
    if not math.isfinite(needed) or count / 2 <= needed <= count:
        return count
    return min(math.ceil(1.15 * needed), _MAX_NODES)
