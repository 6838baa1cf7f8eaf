"""What the engine hands to a front end."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from platewise.inference.optimise.bfgs import Curvature
from platewise.inference.verdict import Problem
from platewise.integrate.grouped.marginal import Particles, Positions, Vector
from platewise.integrate.marginal_density import MarginalDensity
from platewise.model.hierarchy import Densities

LocalDraws = Callable[[int, int], Float[np.ndarray, "draws size groups"]]


class Sweeps[Target: MarginalDensity](NamedTuple):
    """The marginal density, and particles that are enough for questions about the groups."""

    target: Target
    particles: Particles


class Result(NamedTuple):
    """What a fit found, in unconstrained coordinates.

    Attributes:
        model: The model, if it is a `Hierarchy`.
        centre: The maximum, or the posterior mean.
        shape: The Gaussian around it.
        draws: Draws of the posterior, or of the estimate's sampling distribution.
        draw_locals: What `local_draws` calls, if the model is a `Hierarchy`.
        measure: `log_likelihood`, `log_evidence` or `bound`.
        value: The value of that measure.
        error: Its Monte Carlo error.
        tier: `maximum`, `variational`, `mode`, `joint`, or the tier of the correction.
        diagnostics: The numbers behind the verdict.
        problems: The checks that failed.
        factor_effects: For several factors: takes a seed and a count, and draws each factor's
            effects as (level, effect, draw), paired with the first `draws`.
        sweeps: A log-concave model always has these.
        settled: Whether the searches for the peak and the groups' modes converged. If not,
            double precision may help.
    """

    model: Densities | None
    centre: Vector
    shape: Curvature
    draws: Positions
    draw_locals: LocalDraws | None
    measure: str
    value: float
    error: float
    tier: str
    diagnostics: dict[str, float]
    problems: list[Problem]
    sweeps: Sweeps | None = None
    settled: bool = True
    factor_effects: Callable[[int, int], list[np.ndarray]] | None = None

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
