"""What the samplers of theta share: the density that they see, and when their draws are enough."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from platewise.inference.optimise.mode_search import Effort
from platewise.inference.posterior.proposal.conditional import Conditional
from platewise.inference.verdict import Problem, graded
from platewise.integrate.grouped.marginal import Particles, Positions
from platewise.integrate.marginal_density import MarginalDensity
from platewise.montecarlo import spread, weights

NUM_DRAWS = 4096
NEXT_STEP = "Simplify the model, or give it more informative priors."
# An interval is to be right within 12%, which is then over two standard errors.
_MAX_WIDTH_ERROR = 0.055
_MANY_DEAR_DRAWS = 1500
# A proposal that wastes most of its draws seldom reaches some tails, and no error shows that.
_EFFICIENT, _WANTED_IF_INEFFICIENT = 0.5, 4000


class Roles(NamedTuple):
    """What a front end knows of theta.

    Attributes:
        num_coefficients: How many leading entries are nearly Gaussian given the others. If this
            is not known, probes of the density pick such entries out.
        reported: Maps draws to the parameters whose intervals the user will read.
        is_identified: If not, the fit cannot be `ok`, and minutes of chains are not spent on it.
    """

    num_coefficients: int | None = None
    reported: Callable[[Positions], np.ndarray] = np.asarray
    is_identified: bool = True


class Posterior(NamedTuple):
    """Equally weighted draws of the unconstrained theta, and how they were made.

    `value` is the log evidence or, for a maximum, the log-likelihood.
    """

    draws: Positions
    value: float
    error: float
    tier: Literal["maximum", "gaussian", "surrogate", "importance", "mcmc"]
    particles: Particles
    diagnostics: dict[str, float]
    problems: list[Problem]


class Standardised(NamedTuple):
    """The posterior, in coordinates that standardise its coefficients given its scales."""

    surface: MarginalDensity
    conditional: Conditional
    roles: Roles
    effort: Effort

    def during(self, stage: str) -> Standardised:
        return self._replace(surface=self.surface.during(stage))

    def evaluate(
        self, points: Positions, particles: Particles | list[Particles], *, gradient: bool
    ) -> tuple[np.ndarray, Positions]:
        theta, log_volume = self.conditional.forward(points)
        values, slopes = self.surface.evaluate(theta, particles, gradient=gradient)
        slopes = self.conditional.pull_back(points, slopes) if gradient else slopes
        return values + log_volume, slopes

    def theta(self, points: Positions) -> Positions:
        return self.conditional.forward(points)[0]

    def reported(self, points: Positions) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.roles.reported(self.theta(points))

    def draws(self, rng: np.random.Generator, points: Positions, shares: np.ndarray) -> Positions:
        """Turn weighted points into equally weighted draws of theta."""
        return self.theta(points[spread.resample(rng, self.reported(points), shares, NUM_DRAWS)])

    @property
    def wanted_draws(self) -> int:
        """The fewest effective draws that will do, however well they seem to know the spreads."""
        return (1000 if self.effort.dear_sweeps else 2000) if self.surface.is_cheap else 400

    def is_precise(self, errors: spread.Errors, num_draws: float) -> bool:
        """Tell whether more draws would not be worth their sweeps.

        A very heavy tail leaves an sd uncertain for good, so the aim is lowered once many draws
        have been spent on it.
        """
        if not self.surface.is_cheap:
            return errors.width <= (0.04 if num_draws >= _MANY_DEAR_DRAWS else 0.035)
        return errors.width <= 0.035 if num_draws >= NUM_DRAWS else max(errors) <= 0.03


class Weighted(NamedTuple):
    """Points with Pareto-smoothed weights from the true density, and the checks on those."""

    points: Positions
    log_weights: np.ndarray
    shares: np.ndarray
    pareto_k: float
    size: float
    errors: spread.Errors

    @staticmethod
    def of(target: Standardised, points: Positions, log_weights: np.ndarray) -> Weighted:
        shares, shape = weights.pareto_smooth(log_weights)
        errors = spread.errors(target.reported(points), shares)
        return Weighted(points, log_weights, shares, shape, weights.effective_size(shares), errors)

    def wanted(self, target: Standardised) -> int:
        is_efficient = self.size >= _EFFICIENT * len(self.points)
        return target.wanted_draws if is_efficient else _WANTED_IF_INEFFICIENT

    def is_reliable(self, target: Standardised) -> bool:
        # Pareto k ignores scale, and can be high for weights that are all but equal.
        wanted = self.wanted(target)
        tame = self.size >= 2 * wanted and weights.normalise(self.log_weights).max() <= 0.002
        passes = tame or (self.size >= wanted and self.pareto_k <= 0.7)
        return passes and bool(self.log_weights.max() > -np.inf)

    def is_finished(self, target: Standardised) -> bool:
        """Tell whether the draws are enough, or the budget could not make them so."""
        spent = len(self.points) / target.effort.importance_draws
        hopeless = spent >= 1 / 4 and self.size < self.wanted(target) * spent / 2
        enough = self.is_reliable(target) and target.is_precise(self.errors, len(self.points))
        return enough or hopeless or spent >= 1

    def posterior(
        self,
        rng: np.random.Generator,
        target: Standardised,
        tier: Literal["surrogate", "importance"],
        particles: Particles,
    ) -> Posterior:
        problems = width_problems(self.errors.width)
        if not self.is_reliable(target):
            found = f"Pareto k {self.pareto_k:.2f}, {self.size:.0f} effective draws"
            problems = [Problem("unreliable", f"Importance sampling failed: {found}.", NEXT_STEP)]
        diagnostics = {"pareto_k": max(self.pareto_k, -1.0), "effective_draws": self.size}
        diagnostics["interval_error"] = self.errors.width
        diagnostics["failed_share"] = float(np.mean(self.log_weights == -np.inf))
        return Posterior(
            draws=target.draws(rng, self.points, self.shares),
            value=weights.log_mean_exp(self.log_weights),
            error=max(1 / self.size - 1 / len(self.points), 0) ** 0.5,
            tier=tier,
            particles=particles,
            diagnostics=diagnostics,
            problems=problems,
        )


def width_problems(error: float) -> list[Problem]:
    """Grade the Monte Carlo error of the worst interval."""
    cause = f"The width of an interval has a Monte Carlo error of {error:.0%}."
    return graded(error, _MAX_WIDTH_ERROR, 4 * _MAX_WIDTH_ERROR, cause, NEXT_STEP)
