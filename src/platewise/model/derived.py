"""The global part of a model, at a batch of positions."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
lazy from jaxtyping import Float


class Derived(NamedTuple):
    """At each position, the log prior and the flat theta that the groups see.

    Attributes:
        prior_gradient: Returns the log prior's.
        pull_back: Multiplies by theta's Jacobian, from (point, any, derived) to (point, any, free).
    """

    positions: Float[np.ndarray, "points free"]
    log_prior: Float[np.ndarray, " points"]
    theta: Float[np.ndarray, "points derived"]
    prior_gradient: Callable[[], np.ndarray]
    pull_back: Callable[[np.ndarray], np.ndarray]

    @np.errstate(all="ignore")
    def log_density(
        self, log_likelihood: np.ndarray, score: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add the prior, and carry any score back to the position by the chain rule.

        Where anything is not finite, the value is minus infinity and the gradient zero.
        """
        value, gradient = self.log_prior + log_likelihood, np.zeros(self.positions.shape)
        if score is not None:
            gradient = self.prior_gradient() + self.pull_back(score[:, None])[:, 0]
        finite = np.isfinite(value) & np.isfinite(gradient).all(axis=1)
        return np.where(finite, value, -np.inf), np.where(finite[:, None], gradient, 0)


Derive = Callable[[np.ndarray], Derived]
