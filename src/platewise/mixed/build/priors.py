"""The priors, default or given, as one density of the unconstrained vector."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from platewise.errors import ModelError, nearest
from platewise.mixed.build import distributions
from platewise.mixed.build.basis import Basis
from platewise.mixed.build.distributions import (
    RANGES,
    Distribution,
    HalfStudent,
    Lkj,
    Normal,
    OfNumPyro,
    Truncated,
)
from platewise.mixed.build.named import Named, log_logistic
from platewise.mixed.build.parameters import Parameterisation, Vector, log_cosh, pairs
from platewise.mixed.build.standard import Standard
from platewise.mixed.families.links import LINKS
from platewise.mixed.formula.design import spans

WIDTH = 2.5
AT_MEANS = " (at the columns' means)"
_AT_FAR_MEANS = " (at the means of the columns far from zero)"
_LKJ = 2
# Data that are within this many of a Student-t's scales cannot make a second mode.
_SCALES_APART = 5
# On a link's scale or in residual sd. A start any further off could overflow.
_MAX_MOVE = 10
# In residual sd. Wider scales gain little from a shorter move, and a longer one loses all digits.
_ABSORBED_MOVES = 1, 1e4
_MAX_STARTS = 8
_COMPLEX_STEP = 1e-100


class Term(NamedTuple):
    """The prior of one quantity, whose `link` is a `combination` of the linear parameters.

    Attributes:
        name: The parameter that a prior of the user's would be for, in this one's place.
        quantity: What the quantity is called, if it is not that parameter.
        kind: `slopes`, `sd`, `cor`, or None. A prior given for a kind is for all of its terms.
        block: The terms of one matrix of correlations share this.
        offset: What is added to the combination.
        parameter_link: The link of the parameter itself, if it is not the quantity's.
    """

    name: str
    combination: dict[int, float]
    distribution: Distribution
    link: str = "identity"
    quantity: str | None = None
    kind: str | None = None
    block: int | None = None
    offset: float = 0.0
    parameter_link: str | None = None

    @property
    def label(self) -> str:
        return self.quantity or self.name


def described(terms: list[Term]) -> dict[str, str]:
    return {term.label: str(term.distribution) for term in terms}


def of_regression(
    basis: Basis, names: list[str], first: int, *, centre: float, spread: float
) -> list[Term]:
    """Scale normal priors to the columns of a design, whose first parameter has that number.

    Args:
        basis: The design's basis.
        names: Its coefficients.
        first: The number of the first among all parameters.
        centre: The link of the mean response, less the mean offset.
        spread: The response's standard deviation if the link is the identity, and otherwise 1.
    """
    terms, sizes = [], np.hypot(basis.sd, basis.mean)
    # With nothing to carry the mean, the slopes have to be able to reach it.
    for j, (name, size) in enumerate(zip(names, sizes, strict=True)):
        wide = Normal(0, WIDTH * math.hypot(spread, centre) / size)
        terms.append(Term(name=name, combination={first + j: 1}, distribution=wide, kind="slopes"))
    if basis.constant is None:
        return terms
    # Columns that add up to 1 get the prior they would have with an intercept for the first.
    carrier = intercept_column(basis)
    for j, (term, weight) in enumerate(zip(terms, basis.constant, strict=True)):
        weight /= basis.constant[carrier]
        if j == carrier:
            label = (term.name if term.name.endswith("Intercept") else "Intercept") + AT_MEANS
            at_means, prior = dict(enumerate(basis.mean, first)), Normal(centre, WIDTH * spread)
            terms[j] = Term(term.name, quantity=label, combination=at_means, distribution=prior)
            continue
        terms[j] = term._replace(distribution=Normal(0, WIDTH * spread / basis.sd[j]))
        if abs(weight) * sizes[j] > 1e-6:
            factor = "" if math.isclose(weight, 1) else f"{weight:.4g} * "
            terms[j] = terms[j]._replace(quantity=f"{term.name} - {factor}{names[carrier]}")
            term.combination[first + carrier] = -weight
    return terms


def intercept_column(basis: Basis) -> int:
    """Return the first of the columns that add up to 1."""
    assert basis.constant is not None
    return int(np.argmax(np.abs(basis.constant) * np.hypot(basis.sd, basis.mean) > 1e-6))


def of_groups(
    blocks: tuple[int, ...], scales: np.ndarray, names: list[str], first: int
) -> list[Term]:
    """Return the terms of the standard deviations, with these scales, and of the correlations."""
    terms, ends = [], [span.stop for span in spans(blocks) for _ in range(span.start, span.stop)]
    for j, scale in enumerate(scales, first):
        terms.append(Term(names[j], {j: 1}, HalfStudent(scale), link="log", kind="sd"))
    for j, column in enumerate(pairs(blocks)[1], first + len(scales)):
        lkj = Lkj(_LKJ, later=(ends[column] - column - 2) / 2)
        terms.append(
            Term(names[j], {j: 1}, lkj, link="correlation", kind="cor", block=ends[column])
        )
    return terms


def replaced(terms: list[Term], given: Mapping[str, object]) -> list[Term]:
    """Put the user's priors in. One for a name overrides one for its kind."""
    if not isinstance(given, Mapping):
        raise ModelError("priors must be a dictionary, such as {'x': 'Normal(0, 1)'}.")
    names, terms = [term.name for term in terms], list(terms)
    for key in sorted(given, key=names.__contains__):
        if key in names:
            block = terms[names.index(key)].block
            chosen = [x.name == key or (block is not None and x.block == block) for x in terms]
        elif not any(chosen := [term.kind == key and key is not None for term in terms]):
            kinds = dict.fromkeys(term.kind for term in terms if term.kind)
            hint = nearest(str(key), [*names, *kinds])
            raise ModelError(f"A prior is given for {key!r}, which is no parameter here. {hint}")
        for j in np.flatnonzero(chosen):
            old = terms[j]
            new = distributions.read(given[key], key, link := old.parameter_link or old.link)
            if isinstance(old.distribution, Lkj) and isinstance(new, Lkj):
                new = new._replace(later=old.distribution.later)
            terms[j] = Term(old.name, {int(j): 1}, new, link=link, kind=old.kind, block=old.block)
    return terms


def centred(
    terms: list[Term], defaults: list[Term], standard: Standard, is_far: np.ndarray
) -> tuple[list[Term], np.ndarray]:
    """Move the default priors of group intercepts to the means of columns that are far from zero.

    At year 0, slopes that vary need huge intercepts with a correlation near -1, which those priors
    all but forbid. A user's prior is on the parameter as it is reported, so its term stays at zero.

    Args:
        terms: The priors, with the user's.
        defaults: The same, without them.
        standard: Has the bases of the blocks of correlated effects.
        is_far: Whether each effect's column is far from zero.

    Returns:
        The terms, and the matrix that maps the group design to the columns that they are for.
    """
    terms, centring, first = list(terms), np.eye(len(is_far)), len(standard.fixed.names)
    for basis, span in zip(standard.effects, spans(standard.blocks), strict=True):
        if basis.constant is None:
            continue
        is_intercept = np.abs(basis.constant * basis.mean) > 1e-6
        shift = basis.mean * (is_far[span] & ~is_intercept)
        moved = [*(first + span.start + np.flatnonzero(is_intercept))]
        moved += [j for j, term in enumerate(terms) if term.block == span.stop]
        if shift.any() and all(terms[j] is defaults[j] for j in moved):
            centring[span, span] -= np.outer(basis.constant * is_intercept, shift)
            for j in moved:
                terms[j] = terms[j]._replace(quantity=terms[j].label + _AT_FAR_MEANS)
    return terms, centring


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prior:
    """The terms as arrays. A term's linked quantity, less its location, is x = `matrix v + shift`.

    Its log density is `-precision x^2 / 2 - tilt x - 2 shape log cosh x`, unless it is one of the
    `others`. A partial correlation has the shape of its beta distribution. The log of a half
    Student-t with 3 degrees of freedom has a tilt and a shape of 1.

    Attributes:
        others: The other distributions, whose terms' numbers and link are in `places`.
        constant: The log of all normalising constants and of the linear map's determinant.
    """

    matrix: np.ndarray
    shift: np.ndarray
    precision: np.ndarray
    tilt: np.ndarray
    shape: np.ndarray
    others: list[Named | OfNumPyro]
    constant: float
    places: tuple[tuple[tuple[int, ...], str], ...] = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(terms: list[Term], parameters: Parameterisation) -> Prior:
        matrix, shift = _linear_map(terms, parameters)
        (precision, tilt, shape), others = np.zeros((3, len(terms))), {}
        constant = np.linalg.slogdet(matrix)[1]
        for j, term in enumerate(terms):
            match term.distribution:
                case Normal(location, scale):
                    # Subtracting here keeps the digits when the response is far from zero.
                    shift[j], precision[j] = shift[j] - location, scale**-2
                    constant -= math.log(scale * math.sqrt(2 * math.pi))
                case HalfStudent(scale):
                    shift[j], tilt[j], shape[j] = shift[j] - math.log(scale * math.sqrt(3)), 1, 1
                    constant -= math.log(math.pi)
                case Lkj() as lkj:
                    shape[j] = b = lkj.shape
                    constant += math.lgamma(b + 0.5) - math.lgamma(b) - math.lgamma(0.5)
                case Truncated(distribution, _, mass):
                    others.setdefault((distribution, term.link), []).append(j)
                    constant -= math.log(mass)
        return Prior(
            matrix=matrix,
            shift=shift,
            precision=precision,
            tilt=tilt,
            shape=shape,
            others=[distribution for distribution, _ in others],
            constant=constant,
            places=tuple((tuple(numbers), link) for (_, link), numbers in others.items()),
        )

    @property
    def needs_jax(self) -> bool:
        return any(isinstance(each, OfNumPyro) for each in self.others)

    def log_density(self, vector: Vector) -> Vector:
        """Take one vector in JAX, or any number in NumPy."""
        x = vector @ self.matrix.T + self.shift
        terms = (self.precision / 2 * x + self.tilt) * x + 2 * self.shape * log_cosh(x)
        total = self.constant - terms.sum(-1)
        for distribution, (numbers, link) in zip(self.others, self.places, strict=True):
            total += _linked_log_density(distribution, link, x[..., numbers]).sum(-1)
        return total

    def gradient(self, vectors: np.ndarray) -> np.ndarray:
        """The `others` are differentiated by a complex step, which is exact to rounding."""
        x = vectors @ self.matrix.T + self.shift
        slopes = -self.precision * x - self.tilt - 2 * self.shape * np.tanh(x)
        for distribution, (numbers, link) in zip(self.others, self.places, strict=True):
            stepped = _linked_log_density(distribution, link, x[..., numbers] + 1j * _COMPLEX_STEP)
            slopes[..., numbers] = stepped.imag / _COMPLEX_STEP
        return slopes @ self.matrix


def _linked_log_density(distribution: Named | OfNumPyro, link: str, x: Vector) -> Vector:
    """Return the log density of the link of a variable with this distribution."""
    xp = x.__array_namespace__()
    if link == "log":
        return distribution.log_density(xp.exp(x)) + x
    if link == "logit":
        # Beyond these ends, the probability would round to 0 or 1.
        low, high = math.log(xp.finfo(x.dtype).tiny) / 2, -math.log(xp.finfo(x.dtype).eps)
        inside = xp.where(x.real < low, low, xp.where(x.real > high, high, x))
        return distribution.log_density(1 / (1 + xp.exp(-inside))) + log_logistic(x)
    return distribution.log_density(x)


def _linear_map(terms: list[Term], parameters: Parameterisation) -> tuple[np.ndarray, np.ndarray]:
    matrix, origin = parameters.linear_map()
    combinations = np.zeros((len(terms), len(origin)))
    for row, term in zip(combinations, terms, strict=True):
        row[list(term.combination)] = list(term.combination.values())
    return combinations @ matrix, combinations @ origin + [term.offset for term in terms]


def starts(
    terms: list[Term],
    parameters: Parameterisation,
    first: np.ndarray,
    num_rows: int,
    *,
    has_noise: bool,
) -> list[np.ndarray]:
    """Move the first start to the centre of each prior that is far from it.

    The posterior can have one mode there and another at the data, if either has heavy tails. The
    likelihood of a response that `has_noise` does, since its scales can widen to take up a misfit.
    Of many such starts, keep those where the log density that the prior gains is most like what the
    likelihood roughly loses.
    """
    found, (rows, shifts) = [], _linear_map(terms, parameters)
    for term, row, shift in zip(terms, rows, shifts, strict=True):
        prior, can_widen = term.distribution, has_noise and term.link == "identity"
        heavy, light = None, prior if isinstance(prior, Normal) else None
        if isinstance(prior, Truncated):
            heavy = prior.core("StudentT", "Cauchy", "HalfCauchy")
            light = prior.core("Normal", "Logistic")
        if (core := heavy or (light if can_widen else None)) is None:
            continue
        (location, scale), (low, high), link = core, RANGES[term.link], LINKS[term.link]
        now, centre = row @ first + shift, np.clip(location, low + scale, high - scale)
        if (apart := abs(link.inverse(now) - centre) / scale) < _SCALES_APART:
            continue
        # In the orthonormal design, the shortest move is the one that changes the fit least.
        move = row * (link.forward(centre) - now) / (row @ row)
        if (length := np.linalg.norm(move)) < _ABSORBED_MOVES[0] and not heavy:
            continue
        # The likelihood levels off as a group sd goes to zero.
        if term.kind == "sd" or length < (_ABSORBED_MOVES[1] if can_widen else _MAX_MOVE):
            mismatch = abs(math.log(num_rows * (move @ move) / (8 * math.log(apart))))
            if can_widen:
                scales = rows[[each.link == "log" for each in terms]]
                move += np.linalg.pinv(scales).sum(axis=1) * math.log(math.hypot(1, length))
            found.append((0 if term.kind == "sd" else mismatch, first + move))
    return [start for _, start in sorted(found, key=lambda each: each[0])[:_MAX_STARTS]]


def draws(
    rng: np.random.Generator, terms: list[Term], parameters: Parameterisation, count: int
) -> np.ndarray:
    """Draw the unconstrained vector from the prior."""
    forward = {name: link.forward for name, link in LINKS.items()} | {"correlation": np.arctanh}
    linked = [forward[term.link](term.distribution.draw(rng, count)) for term in terms]
    matrix, shift = _linear_map(terms, parameters)
    return np.linalg.solve(matrix, np.array(linked) - shift[:, None]).T
