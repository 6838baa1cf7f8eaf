"""What a family is."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.special import gammaln

from platewise.errors import ModelError, require_choice
from platewise.mixed.families.links import LINKS

SUPPORTS = "real", "positive", "unit", "binary", "trials", "count", "ordered"
ROLES = "dispersion", "zero_inflation"


class Response(NamedTuple):
    """The response of every row: a value, or successes out of `trials`, and any weight."""

    values: np.ndarray
    trials: np.ndarray | None = None
    weights: np.ndarray | None = None

    def total(self, values: np.ndarray | None = None) -> float:
        """Add up a number for each row, or else 1, with the rows' weights."""
        values = np.ones(len(self.values)) if values is None else values
        return float(values.sum() if self.weights is None else values @ self.weights)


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
        require_choice("support", self.support, SUPPORTS)
        require_choice("link", self.link, LINKS)
        object.__setattr__(self, "extras", tuple(self.extras))

    @property
    def is_discrete(self) -> bool:
        return self.support not in ("real", "positive", "unit")

    def expected(self, eta: Any, *extras: Any) -> Any:
        """Return the mean response, or with `trials` the chance of a success."""
        return LINKS[self.link].inverse(eta) if self.mean is None else self.mean(eta, *extras)

    def level(self, response: Response) -> np.ndarray:
        """Return a total and a count. Their ratio is the mean, or the lowest level's share."""
        values = response.values == 0 if self.support == "ordered" else response.values
        return np.array([response.total(values), response.total(response.trials)])

    def centre(self, level: np.ndarray) -> float:
        """Return the eta that suits a response of that `level` as a whole."""
        eta = float(LINKS[self.link].forward(level[0] / level[1]))
        return -eta if self.support == "ordered" else eta


def log_factorial(counts: np.ndarray) -> np.ndarray:
    return gammaln(counts + 1)
