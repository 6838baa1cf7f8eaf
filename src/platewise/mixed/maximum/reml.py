"""The restricted likelihood of a Gaussian response, and Satterthwaite's approximation from it.

The coefficients' covariance is (X' V^-1 X)^-1, where V is that of the rows.
"""

import dataclasses
import functools

import numpy as np

from platewise.integrate.ep.linear import LinearModel, ScaledRows, Solution
from platewise.integrate.marginal_density import DeterministicDensity, Sweep, Vector
from platewise.mixed.build.likelihood import ModelRows
from platewise.mixed.build.model import MixedModel
from platewise.mixed.build.parameters import entries
from platewise.model.latent_gaussian import Theta


def _read(model: MixedModel, start: Vector, holds: bool, rows: ModelRows) -> ScaledRows:
    fixed, *_, extras = model.parameters.split(start)
    eta = rows.x @ fixed + (0 if rows.offset is None else rows.offset)
    # Without a factor, an effect whose column is zero stands in for one.
    z = rows.z.T if rows.groups else np.zeros((1, len(eta)))
    levels = rows.groups or [np.zeros(len(eta), int)]
    return ScaledRows.of(levels, z, rows.x, rows.observed, eta, extras if holds else None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RestrictedLikelihood(DeterministicDensity):
    """A `MarginalDensity` over the entries of L, and then the free coefficients of log sigma.

    Attributes:
        entries: The row and the column of each of those entries.
    """

    linear: LinearModel
    entries: tuple[np.ndarray, np.ndarray]
    dtype = np.dtype(float)

    @staticmethod
    def of(model: MixedModel, start: Vector, holds_dispersion: bool) -> RestrictedLikelihood:
        """`start` is the fit's whole vector. If the dispersion is held there, rows can merge."""
        pieces = model.rows.over(functools.partial(_read, model, start, holds_dispersion))
        # Another process's rows come as a plain list, and each piece numbers its groups from 0.
        levels, z, values, side, log_sigma = zip(*pieces, strict=True)
        firsts = np.cumsum([0, *(each.max() + 1 for each in levels[:-1])])
        rows = ScaledRows(
            levels=np.hstack(list(map(np.add, levels, firsts, strict=True))),
            z=np.hstack(z),
            values=np.hstack(values),
            side=np.hstack(side),
            log_sigma=np.array(log_sigma).sum(axis=0),
        )
        return RestrictedLikelihood(
            linear=LinearModel(rows, model.widths or [1], restricted=True),
            entries=entries(model.parameters.blocks),
        )

    @property
    def num_rows(self) -> int:
        return self.linear.rows.z.shape[1]

    @property
    def cost(self) -> float:
        return self.linear.pattern.cost(self.num_rows)

    def sweep(self, position: Vector, *, gradient: bool = True) -> Sweep:
        try:
            solution = self._solve(position)
        except np.linalg.LinAlgError:
            return Sweep.failed(position)
        _, loadings, extras = self.linear.gradient(solution)
        slope = np.concatenate([loadings[self.entries], extras])
        return Sweep.checked(position, float(solution.value), slope)

    @np.errstate(all="ignore")
    def covariance(self, position: Vector) -> tuple[np.ndarray, np.ndarray]:
        """Return the root R of the coefficients' covariance, and its slope in each parameter.

        For a change D of V, and Q = V^-1 X R, the covariance R R' changes by R Q' D Q R'.
        """
        at, rows = self._solve(position), self.linear.rows
        u, rest = at.u[:-1], at.rest[:-1]
        weighted = at.precision * rest
        scores, u = map(self._by_effect, (self.linear.pattern.gather(rows.z, weighted), u))
        # Each Q' D Q is one of these, plus its transpose.
        halves = [scores[i] @ u[j].T for i, j in zip(*self.entries, strict=True)]
        halves = np.array([*halves, *(weighted * column @ rest.T for column in rows.side)])
        return at.root, halves + halves.mT

    def _solve(self, position: Vector) -> Solution:
        loadings, count = np.zeros((len(self.linear.rows.z),) * 2), len(self.entries[0])
        loadings[self.entries] = position[:count]
        return self.linear.solve(Theta(fixed=None, loadings=loadings, extras=position[count:]))

    def _by_effect(self, stacked: np.ndarray) -> list[np.ndarray]:
        parts = zip(self.linear.pattern.places, self.linear.pattern.spans, strict=True)
        return [x for place, span in parts for x in np.split(stacked[:, place], len(span), axis=1)]
