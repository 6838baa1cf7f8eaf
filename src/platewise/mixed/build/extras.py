"""A family's extras as parameters: one number each, or the coefficients of a formula."""

import math
from typing import Any, NamedTuple

import numpy as np

from platewise.mixed.build import distributions, priors
from platewise.mixed.build.basis import Basis
from platewise.mixed.build.blocks import Block
from platewise.mixed.build.distributions import HalfStudent
from platewise.mixed.build.priors import Term
from platewise.mixed.build.standard import Standard
from platewise.mixed.families import Extra


class Part(NamedTuple):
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
    left_out: list[str]
    basis: Basis | None = None
    mean_offset: float = 0.0
    log_unit: float = 0.0
    is_one_number: bool = True

    @staticmethod
    def of(extra: Extra, standard: Standard, y: np.ndarray, unit: float) -> Part:
        """`y` is some of the response, in units of `unit`."""
        role, log_unit = str(extra.role), math.log(unit)
        start = np.array([extra.start(y)], float)
        if (basis := standard.sides.get(role)) is None:
            return Part(extra, [extra.name], np.array([log_unit]), np.eye(1), start, [])

        def sums(block: Block) -> np.ndarray:
            side = block.design.sides[role]
            return np.r_[side.offsets.sum(), (start + log_unit - side.offsets) @ side.values]

        (columns, _, is_implied), means = (
            standard.plain.first.design.sides[role],
            standard.mean(sums),
        )
        names = [extra.name + f"_{name}" * (not is_implied) for name in columns.names]
        names = np.array(names, object)
        kept, left_out = list(names[basis.kept]), list(names[~basis.kept])
        matrix, start = np.linalg.inv(basis.triangle), means[1:]
        rest = basis, means[0], log_unit, bool(is_implied)
        return Part(extra, kept, 0 * start, matrix, start, left_out, *rest)

    def side(self, block: Block) -> Any:
        """Return the orthonormal columns of its formula, and their offset, if it has one."""
        side = block.design.sides.get(str(self.extra.role))
        return side and (side.values, side.offsets - self.log_unit)

    @property
    def links(self) -> list[str]:
        """Return the link of each parameter that is reported."""
        return [self.extra.link] if self.is_one_number else ["identity"] * len(self.names)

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
            where = " (at the weights' geometric mean)" if self.is_one_number else priors.AT_MEANS
            changes = {"label": name + where, "link": link, "distribution": own}
            terms[at] = terms[at]._replace(
                **changes, offset=self.mean_offset, own_link=self.links[at]
            )
        return terms
