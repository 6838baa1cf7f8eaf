"""What a family is."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
lazy import jax.numpy as jnp

from platewise.errors import ModelError, require_choice
from platewise.io.tables.table import Table, quoted
from platewise.mixed.families.links import LINKS
from platewise.mixed.families.responses import BY_SUPPORT, Response, ResponseReader, ResponseType
from platewise.mixed.formula.expressions import State
from platewise.mixed.formula.parser import Formula
from platewise.model.latent_gaussian import Expansion

ROLES = "dispersion", "zero_inflation"
_AS_FREQUENCIES = (
    "The weights are read as frequencies. Standard errors do not allow for sampling weights."
)


@dataclasses.dataclass(frozen=True)
class Extra:
    """A parameter of a family, apart from the linear predictor.

    Attributes:
        name: What the summary calls it.
        link: `log`, `logit` or `identity`. The family's functions get it on that scale.
        prior: Its default prior, as text. None is the half Student-t of a standard deviation.
        start: Gives a first value from the response's values, on the link's scale.
        role: `dispersion` or `zero_inflation`, if that option may give it a formula.
    """

    name: str
    link: str = "log"
    prior: str | None = None
    start: Callable[[np.ndarray], float] = lambda _: 0.0
    role: str | None = None

    def __post_init__(self) -> None:
        require_choice("link of an extra", self.link, ("log", "logit", "identity"))
        if self.role is not None:
            require_choice("role", self.role, ROLES)
        if self.prior is None and self.link != "log":
            raise ModelError(f"The extra {self.name!r} needs a prior, as it is not a scale.")


@dataclasses.dataclass(frozen=True)
class Expanded:
    """Makes a `log_likelihood` of a function that gives an `Expansion` for either kind of array.

    That function may work in place on what it derives from eta, which has the full shape.
    """

    expansion: Callable[..., Expansion]

    def __call__(self, y: Any, eta: Any, *extras: Any) -> Any:
        return self.expansion(y, jnp.asarray(eta), *extras).value


def _as_given(response: Response) -> tuple[Any, Any]:
    values, trials, _ = response
    return values if trials is None else (values, trials), 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """A distribution of the response, given the linear predictor eta and the family's extras.

    Attributes:
        name: What the summary calls it.
        support: `real`, `positive`, `unit` (between 0 and 1), `binary`, `trials` or `count`.
        link: `identity`, `log`, `logit`, `probit` or `cloglog`.
        log_likelihood: `log_likelihood(y, eta, *extras)` for one row, in JAX. With `trials`, y is
            the pair of successes and trials.
        draw: `draw(rng, eta, *extras)` for arrays, in NumPy. With `trials`, they come last.
        mean: `mean(eta, *extras)` in NumPy, if the mean is not the inverse of the link.
        extras: Its other parameters.
        log_concave: Promises that the log-likelihood is concave in eta, which saves a search.
        residual_variance: For `icc`: the variance of a row on the link's scale, from the mean
            response and the extras.
        columns: Turns the response into what `log_likelihood` takes as y, and each row's terms
            that it leaves out because no parameter enters them.
        is_gaussian: Whether the log-likelihood is quadratic in eta.
        rescales: Whether eta is the response's location and the first extra its scale.
        is_exponential: Whether the mean is proportional to exp(eta).
        levels: An ordered response's labels.
    """

    name: str
    support: str
    link: str
    log_likelihood: Callable[..., Any]
    draw: Callable[..., Any]
    mean: Callable[..., Any] | None = None
    extras: tuple[Extra, ...] = ()
    log_concave: bool = False
    residual_variance: Callable[..., Any] | None = None
    columns: Callable[[Response], tuple[Any, Any]] = _as_given
    is_gaussian: bool = False
    rescales: bool = False
    is_exponential: bool = False
    levels: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_choice("support", self.support, BY_SUPPORT)
        require_choice("link", self.link, LINKS)
        object.__setattr__(self, "extras", tuple(self.extras))

    @property
    def expansion(self) -> Callable[..., Expansion] | None:
        """The log-likelihood with its derivatives, unless only JAX can find those."""
        return self.log_likelihood.expansion if isinstance(self.log_likelihood, Expanded) else None

    @property
    def response_type(self) -> ResponseType:
        return BY_SUPPORT[self.support]

    @property
    def is_discrete(self) -> bool:
        return self.response_type.is_discrete

    def expected(self, eta: Any, *extras: Any) -> Any:
        """Return the mean response, or with `trials` the chance of a success."""
        return LINKS[self.link].inverse(eta) if self.mean is None else self.mean(eta, *extras)

    def read(self, formula: Formula, table: Table, state: State) -> tuple[Response, list[str]]:
        """Return the response, and notes on how it was coded. What `state` lacks is learned."""
        if formula.precisions and not self.rescales:
            raise _no_precision(formula.precisions[0], self.name)
        reader = ResponseReader(formula=formula, table=table, family=self.name, state=state)
        response = self.response_type.read(reader)
        if response.weights is not None and "weight_type" not in formula.texts:
            reader.notes.append(_AS_FREQUENCIES)
        return response, reader.notes

    def draw_arguments(self, formula: Formula, table: Table) -> list[np.ndarray]:
        """Return what `draw` takes after the extras."""
        reader = ResponseReader(formula=formula, table=table, family=self.name)
        return self.response_type.draw_arguments(reader)


def _no_precision(column: str, family: str) -> ModelError:
    offsets = {"lognormal": "-log({}) / 2", "gamma": "log({})"}
    instead = "If the weights count rows, set it to 'frequency'."
    if family in offsets:
        offset = offsets[family].format(quoted(column))
        instead = f"Write dispersion='~ offset({offset})' in place of the weights."
    return ModelError(
        f"The weight_type 'precision' is for the gaussian and student_t families, not {family}. "
        + instead
    )
