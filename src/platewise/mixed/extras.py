"""A family's extras as parameters: one number each, or the coefficients of a formula."""

import math
from typing import Any, NamedTuple

import numpy as np

from platewise.mixed import distributions, priors
from platewise.mixed.basis import Basis, orthonormalise
from platewise.mixed.design import Regression
from platewise.mixed.distributions import HalfStudent
from platewise.mixed.families import Extra
from platewise.mixed.priors import Term


class Part(NamedTuple):
    """One extra's part of the vector v. On its link's scale, it is `origin + matrix v`.

    Attributes:
        basis: That of its formula's columns, if it has a formula.
        side: Then also those columns, orthonormal, and their offset.
    """

    extra: Extra
    names: list[str]
    origin: np.ndarray
    matrix: np.ndarray
    start: np.ndarray
    left_out: list[str]
    basis: Basis | None = None
    side: Any = None
    mean_offset: float = 0.0

    @staticmethod
    def of(extra: Extra, design: Regression | None, y: np.ndarray, unit: float) -> "Part":
        """`unit` is what the response, and so this extra, has been divided by."""
        start, log_unit = np.array([extra.start(y)], float), math.log(unit)
        if design is None:
            return Part(extra, [extra.name], np.array([log_unit]), np.eye(1), start, [])
        basis, x = orthonormalise(design.columns)
        offset = np.zeros(len(x)) if design.offset is None else design.offset
        names = np.array([f"{extra.name}_{name}" for name in design.columns.names], object)
        start, matrix = (start + log_unit - offset) @ x / len(x), np.linalg.inv(basis.triangle)
        kept, left_out, side = list(names[basis.kept]), list(names[~basis.kept]), offset - log_unit
        return Part(
            extra, kept, 0 * start, matrix, start, left_out, basis, (x, side), offset.mean()
        )

    @property
    def links(self) -> list[str]:
        """Return the link of each parameter that is reported."""
        return [self.extra.link] if self.basis is None else ["identity"] * len(self.names)

    def terms(self, first: int, spread: float) -> list[Term]:
        """At the means of its columns and offsets, a formula keeps the prior of the one number."""
        name, link, text = self.extra.name, self.extra.link, self.extra.prior
        scale = HalfStudent(priors.WIDTH * spread)
        own = scale if text is None else distributions.read(text, name, link)
        if self.basis is None:
            return [Term(name, name, {first: 1}, link, own)]
        terms = priors.of_regression(self.basis, self.names, first, centre=0, spread=1)
        terms = [term._replace(kind=None) for term in terms]
        if self.basis.constant is not None:
            at = priors.intercept_column(self.basis)
            changes = {"label": name + priors.AT_MEANS, "link": link, "distribution": own}
            terms[at] = terms[at]._replace(**changes, offset=self.mean_offset, own_link="identity")
        return terms
