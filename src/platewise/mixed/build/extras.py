"""A family's extras as parameters: one number each, or the coefficients of a formula."""

import math
from typing import NamedTuple

import numpy as np

from platewise.mixed.build import distributions, priors
from platewise.mixed.build.basis import Basis
from platewise.mixed.build.distributions import HalfStudent
from platewise.mixed.build.pieces import Piece
from platewise.mixed.build.priors import Term
from platewise.mixed.build.standard import Standard
from platewise.mixed.families import Extra
from platewise.model.latent_gaussian import SideColumns


class ExtraPredictor(NamedTuple):
    """One extra's part of the vector v. On its link's scale, it is `origin + matrix v`.

    Attributes:
        basis: That of its formula's columns, if it has a formula.
        mean_offset: Then also the mean of its offset.
        log_unit: And the log of what the response, and so this extra, has been divided by.
        is_one_number: Whether it is reported as itself, and not by a formula's coefficients.
    """

    extra: Extra
    names: list[str]
    origin: np.ndarray
    matrix: np.ndarray
    start: np.ndarray
    basis: Basis | None = None
    mean_offset: float = 0.0
    log_unit: float = 0.0
    is_one_number: bool = True

    @staticmethod
    def of(extra: Extra, standard: Standard, y: np.ndarray, unit: float) -> ExtraPredictor:
        """`y` is some of the response, in units of `unit`."""
        role, log_unit = str(extra.role), math.log(unit)
        start = np.array([extra.start(y)], float)
        if (basis := standard.sides.get(role)) is None:
            origin = np.array([log_unit])
            return ExtraPredictor(extra, [extra.name], origin=origin, matrix=np.eye(1), start=start)

        def sums(piece: Piece) -> np.ndarray:
            side = piece.design.sides[role]
            return np.r_[side.offsets.sum(), (start + log_unit - side.offsets) @ side.values]

        means, is_implied = standard.mean(sums), standard.plain.first.design.sides[role].is_implied
        return ExtraPredictor(
            extra=extra,
            names=[extra.name + f"_{name}" * (not is_implied) for name in basis.names],
            origin=np.zeros(len(basis.names)),
            matrix=np.linalg.inv(basis.triangle),
            start=means[1:],
            basis=basis,
            mean_offset=means[0],
            log_unit=log_unit,
            is_one_number=bool(is_implied),
        )

    def side(self, piece: Piece) -> SideColumns | None:
        """Return the orthonormal columns of its formula, and their offset, if it has one."""
        side = piece.design.sides.get(str(self.extra.role))
        return side and (side.values, side.offsets - self.log_unit)

    @property
    def links(self) -> list[str]:
        """Return the link of each parameter that is reported."""
        return [self.extra.link] if self.is_one_number else ["identity"] * len(self.names)

    def terms(self, first: int, spread: float) -> list[Term]:
        """At the means of its columns and offsets, a formula keeps the prior of the one number."""
        name, link, text = self.extra.name, self.extra.link, self.extra.prior
        scale = HalfStudent(priors.WIDTH * spread)
        prior = scale if text is None else distributions.read(text, name, link)
        if self.basis is None:
            return [Term(name=name, combination={first: 1}, link=link, distribution=prior)]
        terms = priors.of_regression(self.basis, self.names, first, centre=0, spread=1)
        terms = [term._replace(kind=None) for term in terms]
        if self.basis.constant is not None:
            at = priors.intercept_column(self.basis)
            where = " (at the weights' geometric mean)" if self.is_one_number else priors.AT_MEANS
            terms[at] = terms[at]._replace(
                quantity=name + where,
                link=link,
                distribution=prior,
                offset=self.mean_offset,
                parameter_link=self.links[at],
            )
        return terms
