"""What the samplers of theta share: the density that they see, and when their draws are enough."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from platewise.inference.job import Roles
from platewise.inference.policy import Effort, Policy
from platewise.inference.posterior.proposal.conditional import Conditional
from platewise.inference.result import NUM_DRAWS, Result, Tier
from platewise.inference.verdict import LIMITS, Problem, graded
from platewise.integrate.marginal_density import MarginalDensity, Positions, Status
from platewise.montecarlo import spread, weights
from platewise.montecarlo.diagnostics import r_hat_and_ess

NEXT_STEP = "Simplify the model, or give it more informative priors."
# A proposal that wastes most of its draws seldom reaches some tails, and no error shows that.
_EFFICIENT, _WANTED_IF_INEFFICIENT = 0.5, 4000


class Standardised(NamedTuple):
    """The posterior, in coordinates that standardise its coefficients given its scales."""

    marginal: MarginalDensity
    conditional: Conditional
    roles: Roles
    effort: Effort

    def during(self, stage: str) -> Standardised:
        return self._replace(marginal=self.marginal.during(stage))

    def evaluate(
        self, points: Positions, *, gradient: bool, seeds: Sequence[int] | None = None
    ) -> tuple[np.ndarray, Positions]:
        theta, log_volume = self.conditional.forward(points)
        values, slopes = self.marginal.evaluate(theta, gradient=gradient, seeds=seeds)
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
    def is_alive(self) -> bool:
        """Whether the density can still be computed anywhere."""
        return self.marginal.status is Status.OK

    @property
    def policy(self) -> Policy:
        return Policy(self.marginal)

    @property
    def wanted_draws(self) -> int:
        return self.policy.min_effective_draws(self.effort)


class Weighted:
    """Points with Pareto-smoothed weights from the true density, and the checks on those."""

    def __init__(self, target: Standardised, points: Positions, log_weights: np.ndarray) -> None:
        self.target, self.points, self.log_weights = target, points, log_weights
        self.shares, self.pareto_k = weights.pareto_smooth(log_weights)
        self.size = weights.effective_size(self.shares)
        self.errors = spread.errors(target.reported(points), self.shares)

    @property
    def wanted(self) -> int:
        is_efficient = self.size >= _EFFICIENT * len(self.points)
        return self.target.wanted_draws if is_efficient else _WANTED_IF_INEFFICIENT

    @property
    def is_reliable(self) -> bool:
        # Pareto k ignores scale, and can be high for weights that are all but equal.
        wanted = self.wanted
        tame = self.size >= 2 * wanted and weights.normalise(self.log_weights).max() <= 0.002
        passes = tame or (self.size >= wanted and self.pareto_k <= LIMITS["pareto_k"])
        return passes and bool(self.log_weights.max() > -np.inf)

    @property
    def is_finished(self) -> bool:
        """Whether the draws are enough, or the budget could not make them so."""
        target, count = self.target, len(self.points)
        spent = count / target.effort.importance_draws
        hopeless = spent >= 1 / 4 and self.size < self.wanted * spent / 2
        enough = self.is_reliable and target.policy.is_precise(self.errors, count)
        return enough or hopeless or spent >= 1 or not target.is_alive

    def posterior(self, rng: np.random.Generator, tier: Tier) -> Result:
        problems = _width_problems(self.errors.width)
        if not self.is_reliable:
            found = f"Pareto k {self.pareto_k:.2f}, {self.size:.0f} effective draws"
            problems = [Problem("unreliable", f"Importance sampling failed: {found}.", NEXT_STEP)]
        diagnostics = {"pareto_k": max(self.pareto_k, -1.0), "effective_draws": self.size}
        diagnostics["interval_error"] = self.errors.width
        diagnostics["failed_share"] = float(np.mean(self.log_weights == -np.inf))
        return Result(
            draws=self.target.draws(rng, self.points, self.shares),
            value=weights.log_mean_exp(self.log_weights),
            error=max(1 / self.size - 1 / len(self.points), 0) ** 0.5,
            tier=tier,
            diagnostics=diagnostics,
            problems=problems,
        )


class Chains:
    """The positions of a set of chains, as (iteration, chain, coordinate), and the checks on those.

    `draws` has one chain's positions after another's.
    """

    def __init__(self, positions: np.ndarray, divergent_share: float) -> None:
        self.length, self.divergent_share = len(positions), divergent_share
        self.draws = np.concatenate(positions.swapaxes(0, 1))
        self.shares = np.full(len(self.draws), 1 / len(self.draws))
        self.r_hat, self.effective_size = r_hat_and_ess(positions)

    @property
    def have_mixed(self) -> bool:
        return self.r_hat <= 1.02

    @np.errstate(all="ignore")
    def errors(self, reported: Callable[[Positions], np.ndarray], batches: int) -> spread.Errors:
        """Cut each chain into batches: it may visit a long tail only in rare, long excursions."""
        return spread.errors(reported(self.draws), self.shares, max(self.length // batches, 1))

    def posterior(self, draws: Positions, tier: Tier, width_error: float) -> Result:
        """Grade the chains, which give no evidence themselves."""
        r_hat, size, share = self.r_hat, self.effective_size, self.divergent_share
        cause = f"The chains mixed poorly: R-hat {r_hat:.2f}, {size:.0f} effective draws."
        problems = graded(max(r_hat - 1, 10 / max(size, 1)), LIMITS["r_hat"], 0.1, cause, NEXT_STEP)
        cause = f"{share:.1%} of the chains' trajectories diverged."
        problems += graded(share, LIMITS["divergent"], 0.1, cause, NEXT_STEP)
        diagnostics = {"r_hat": r_hat, "effective_draws": size, "divergent": share}
        return Result(
            draws=draws,
            value=math.nan,
            error=math.nan,
            tier=tier,
            diagnostics=diagnostics | {"interval_error": width_error},
            problems=problems or _width_problems(width_error),
        )


def _width_problems(error: float) -> list[Problem]:
    """Grade the Monte Carlo error of the worst interval."""
    cause = f"The width of an interval has a Monte Carlo error of {error:.0%}."
    return graded(error, LIMITS["interval_error"], 4 * LIMITS["interval_error"], cause, NEXT_STEP)
