"""What the engine hands to a front end."""

import enum
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from platewise.inference.optimise.hessian import Curvature
from platewise.inference.verdict import Problem
from platewise.integrate.grouped import latents
from platewise.integrate.grouped.marginal import Marginal
from platewise.integrate.marginal_density import MarginalDensity, Positions, Vector
from platewise.model.hierarchy import Densities

NUM_DRAWS = 4096
Tier = Literal[
    "maximum", "gaussian", "surrogate", "importance", "mcmc", "joint", "variational", "mode"
]
CORRECTED = "surrogate", "importance", "mcmc"
"""The tiers whose draws the true density has weighted or accepted."""

LocalDraws = Callable[[int, int], Float[np.ndarray, "draws size groups"]]
FactorEffects = Callable[[int, int], list[np.ndarray]]


class FitStatus(enum.Enum):
    """How a stage of the default fit ended, which tells the driver what to try next."""

    SUCCESSFUL = enum.auto()
    NOT_CONVERGED = enum.auto()
    """A search for theta's mode or a group's failed. Double precision may help."""
    NOT_INTEGRABLE = enum.auto()
    """The latents cannot be integrated out accurately. Joint chains may still sample them."""


class Posterior(NamedTuple):
    """What a method found of the unconstrained theta.

    Attributes:
        draws: Equally weighted draws of the posterior, or of a maximum's sampling distribution.
        value: The log evidence or, for a maximum, the log-likelihood.
        error: Its Monte Carlo error.
        tier: How the draws were made.
        diagnostics: The numbers behind the verdict.
        problems: The checks that failed.
        centre: The estimate, if it is not the mean of the draws.
        is_bound: Whether `value` is only a lower bound.
        density: The marginal density, with particles that are enough for questions about the
            groups. A log-concave model always has it.
    """

    draws: Positions
    value: float
    error: float
    tier: Tier
    diagnostics: dict[str, float]
    problems: list[Problem]
    centre: Vector | None = None
    is_bound: bool = False
    density: MarginalDensity | None = None

    def after(self, diagnostics: dict[str, float], problems: list[Problem]) -> Posterior:
        """Put the checks of an earlier stage before its own."""
        return self._replace(
            diagnostics=diagnostics | self.diagnostics, problems=problems + self.problems
        )


class Result(NamedTuple):
    """The fields of a `Posterior`, and the way to the latents.

    Attributes:
        model: The model, if it is a `Hierarchy`.
        curvature: The Gaussian around `centre`.
        measure: What `value` is: `log_likelihood`, `log_evidence` or `bound`.
        draw_locals: What `local_draws` calls, if the model is a `Hierarchy`.
        factor_effects: For several factors: takes a seed and a count, and draws each factor's
            effects as (level, effect, draw), paired with the first `draws`.
    """

    model: Densities | None
    centre: Vector
    curvature: Curvature
    draws: Positions
    draw_locals: LocalDraws | None
    measure: str
    value: float
    error: float
    tier: Tier
    diagnostics: dict[str, float]
    problems: list[Problem]
    density: MarginalDensity | None
    factor_effects: FactorEffects | None
    status: FitStatus

    @staticmethod
    def of(
        posterior: Posterior,
        curvature: Curvature | None = None,
        *,
        ml: bool,
        model: Densities | None = None,
        draw_locals: LocalDraws | None = None,
        factor_effects: FactorEffects | None = None,
        status: FitStatus = FitStatus.SUCCESSFUL,
    ) -> Result:
        """Join theta to the latents. By default, z is resampled from the density's particles."""
        draws, density = posterior.draws, posterior.density
        if draw_locals is None and isinstance(density, Marginal):
            draw_locals = functools.partial(
                latents.resampled, density, draws, density.num_particles
            )
        measure = "log_likelihood" if ml else "log_evidence"
        return Result(
            model=model,
            centre=draws.mean(axis=0) if posterior.centre is None else posterior.centre,
            curvature=curvature or Curvature(np.diag(draws.std(axis=0))),
            draws=draws,
            draw_locals=draw_locals,
            measure="bound" if posterior.is_bound else measure,
            value=posterior.value,
            error=posterior.error,
            tier=posterior.tier,
            diagnostics=posterior.diagnostics,
            problems=posterior.problems,
            density=density,
            factor_effects=factor_effects,
            status=status,
        )

    def local_draws(self, seed: int, num_draws: int) -> Float[np.ndarray, "draws size groups"]:
        """Draw the z of the fitted groups, paired with the first `draws`."""
        assert self.draw_locals is not None
        return self.draw_locals(seed, num_draws)

    def outcome(self) -> dict[str, Any]:
        """Return the fields that every summary takes as they are."""
        return {
            "measure": self.measure,
            "value": self.value,
            "monte_carlo_error": self.error,
            "inference": self.tier,
            "diagnostics": self.diagnostics,
            "problems": self.problems,
        }
