"""What the engine hands to a front end."""

import enum
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
lazy from jaxtyping import Float

from platewise.inference.optimise.hessian import Curvature
from platewise.inference.verdict import Problem
from platewise.integrate.grouped import latents
from platewise.integrate.grouped.marginal import Marginal
from platewise.integrate.marginal_density import MarginalDensity, Positions, Vector
lazy from platewise.model.hierarchy import Densities

NUM_DRAWS = 4096
Tier = Literal[
    "maximum", "gaussian", "surrogate", "importance", "mcmc", "joint", "variational", "mode"
]
CORRECTED = "surrogate", "importance", "mcmc"
"""The tiers whose draws the true density has weighted or accepted."""

type LocalDraws = Callable[[int, int], Float[np.ndarray, "draws size groups"]]
FactorEffects = Callable[[int, int], list[np.ndarray]]


class FitStatus(enum.Enum):
    """How a stage of the default fit ended, which tells the driver what to try next."""

    SUCCESSFUL = enum.auto()
    NOT_CONVERGED = enum.auto()
    """A search for theta's mode or a group's failed. Double precision may help."""
    NOT_INTEGRABLE = enum.auto()
    """The latents cannot be integrated out accurately. Joint chains may still sample them."""


class Result(NamedTuple):
    """What a method found of the unconstrained theta, and the way to the latents.

    Attributes:
        draws: Equally weighted draws of the posterior, or of a maximum's sampling distribution.
        value: The `log_evidence`, the `log_likelihood` or a `bound`, as `measure` says.
        error: Its Monte Carlo error.
        tier: How the draws were made.
        diagnostics: The numbers behind the verdict.
        problems: The checks that failed.
        estimate: The `centre`, if that is not the mean of the draws.
        measured_curvature: The `curvature`, which every tier but `joint` has measured.
        model: The model, if it is a `Hierarchy`.
        density: The marginal density, with particles that are enough for questions about the
            groups. A log-concave model always has it.
        draw_locals: What `local_draws` calls, if the model is a `Hierarchy`.
        factor_effects: For several factors: takes a seed and a count, and draws each factor's
            effects as (level, effect, draw), paired with the first `draws`.
    """

    draws: Positions
    value: float
    error: float
    tier: Tier
    diagnostics: dict[str, float]
    problems: list[Problem]
    measure: str = "log_evidence"
    estimate: Vector | None = None
    measured_curvature: Curvature | None = None
    model: "Densities | None" = None
    density: MarginalDensity | None = None
    draw_locals: LocalDraws | None = None
    factor_effects: FactorEffects | None = None
    status: FitStatus = FitStatus.SUCCESSFUL

    @property
    def centre(self) -> Vector:
        return self.draws.mean(axis=0) if self.estimate is None else self.estimate

    @property
    def curvature(self) -> Curvature:
        return self.measured_curvature or Curvature(np.diag(self.draws.std(axis=0)))

    def after(self, diagnostics: dict[str, float], problems: list[Problem]) -> Result:
        """Put the checks of an earlier stage before its own."""
        return self._replace(
            diagnostics=diagnostics | self.diagnostics, problems=problems + self.problems
        )

    def resampling(self) -> Result:
        """Let z be resampled from the density's particles."""
        density = self.density
        assert isinstance(density, Marginal)
        draw = functools.partial(latents.resampled, density, self.draws, density.num_particles)
        return self._replace(draw_locals=draw)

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
