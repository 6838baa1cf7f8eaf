"""A maximum's coefficients, with the error and degrees of freedom of any linear combination."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
lazy from jaxtyping import Float

from platewise.report.summary import Parameter, t_quantile

# Below this a t limit would soon overflow. Only a model that is not identified comes near it.
_MIN_DF = 0.1
# Beyond this, what keeps them finite is rounding.
_MAX_DF = 1e12

type Combinations = Float[np.ndarray, "combinations columns"]


class Coefficients(NamedTuple):
    """The estimates of eta's kept columns, and how far their covariance is itself uncertain.

    Attributes:
        root: A matrix R whose R R' is their covariance.
        slopes: For each independent standard normal error in the variance parameters, the matrix
            S by which it changes that covariance to R (I + S) R'.
    """

    estimate: Float[np.ndarray, " columns"]
    root: Float[np.ndarray, "columns columns"]
    slopes: Float[np.ndarray, "errors columns columns"]

    @property
    def covariance(self) -> Float[np.ndarray, "columns columns"]:
        return self.root @ self.root.T

    def errors(self, combinations: Combinations) -> Float[np.ndarray, " combinations"]:
        return np.linalg.norm(combinations @ self.root, axis=1)

    def degrees_of_freedom(self, combinations: Combinations) -> Float[np.ndarray, " combinations"]:
        """Return Satterthwaite's 2 v^2 / var(v), where v is a combination's estimated variance."""
        errors = self.errors(combinations)
        unit = combinations @ self.root / np.where(errors > 0, errors, 1)[:, None]
        changes = (np.sum(unit @ each * unit, axis=1) for each in self.slopes)
        with np.errstate(divide="ignore", over="ignore"):
            df = 2 / sum((x**2 for x in changes), np.zeros(len(unit)))
        return np.where(df > _MAX_DF, np.inf, np.maximum(df, _MIN_DF))

    def describe(
        self, combinations: Combinations, offset: float | np.ndarray = 0.0
    ) -> list[Parameter]:
        """Return each combination's estimate plus `offset`, its error, and Student's limits."""
        values, errors = combinations @ self.estimate + offset, self.errors(combinations)
        reach = errors * t_quantile(self.degrees_of_freedom(combinations))
        table = np.column_stack([values, errors, reach]).tolist()
        return [Parameter(estimate=x, sd=sd, lower=x - r, upper=x + r) for x, sd, r in table]
