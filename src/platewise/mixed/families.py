"""The response distributions: each one's link, support and log-likelihood of a row.

JAX is imported only when a likelihood is traced, so a saved fit predicts without it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from platewise.errors import ModelError, nearest


class Response(NamedTuple):
    """The response of every row: a value, or successes out of `trials`."""

    values: np.ndarray
    trials: np.ndarray | None = None

    @property
    def mean(self) -> float:
        total = len(self.values) if self.trials is None else self.trials.sum()
        return float(self.values.sum() / total)


@dataclasses.dataclass(frozen=True)
class Family:
    """A distribution of the response, given the linear predictor eta.

    Attributes:
        name: What the user calls it.
        support: `real`, `binary`, `trials` or `count`.
        link: Maps a mean to eta.
        mean: Maps eta to the mean. It increases.
        columns: Turns the response into the columns that `log_likelihood` reads, and the sum
            of the terms that it leaves out because no parameter enters them.
        log_likelihood: Takes a row's columns, eta and log sigma (None without a `sigma`).
        log_normal: Whether the link is the log, so that a normal eta has a closed-form mean.
    """

    name: str
    support: str
    link: Callable[[Any], Any]
    mean: Callable[[Any], Any]
    columns: Callable[[Response], tuple[tuple[np.ndarray, ...], float]]
    log_likelihood: Callable[..., Any]
    log_normal: bool = False

    @property
    def has_sigma(self) -> bool:
        return self.support == "real"


def _logit(p: Any) -> Any:
    return np.log(p) - np.log1p(-p)


def _logistic(eta: Any) -> Any:
    return 1 / (1 + np.exp(-eta))


def _sum_log_factorials(counts: np.ndarray) -> float:
    distinct, repeats = np.unique(counts, return_counts=True)
    return float(np.array([math.lgamma(count + 1) for count in distinct]) @ repeats)


@functools.cache
def _softplus() -> Callable[[Any], Any]:
    """Return log(1 + exp(x)), from one exp and one log. `jax.nn.softplus` is slower."""
    import jax
    import jax.numpy as jnp

    @jax.custom_jvp
    def softplus(x: Any) -> Any:
        return jnp.maximum(x, 0) + jnp.log(1 + jnp.exp(-jnp.abs(x)))

    softplus.defjvps(lambda tangent, _, x: tangent * jax.lax.logistic(x))
    return softplus


def _gaussian_columns(response: Response) -> tuple[tuple[np.ndarray, ...], float]:
    return (response.values,), -len(response.values) / 2 * math.log(2 * math.pi)


def _gaussian(columns: tuple, eta: Any, log_sigma: Any) -> Any:
    import jax.numpy as jnp

    return -0.5 * (columns[0] - eta) ** 2 * jnp.exp(-2 * log_sigma) - log_sigma


def _bernoulli_columns(response: Response) -> tuple[tuple[np.ndarray, ...], float]:
    return (1 - 2 * response.values,), 0.0


def _bernoulli(columns: tuple, eta: Any, _: None) -> Any:
    return -_softplus()(columns[0] * eta)


def _binomial_columns(response: Response) -> tuple[tuple[np.ndarray, ...], float]:
    successes = response.values
    trials = np.ones(len(successes)) if response.trials is None else response.trials
    failures = trials - successes
    logs = [_sum_log_factorials(each) for each in (trials, successes, failures)]
    # Counting the rarer outcome avoids a difference of two large terms.
    sign = np.where(successes > failures, -1.0, 1.0)
    return (sign, np.minimum(successes, failures), trials), logs[0] - logs[1] - logs[2]


def _binomial(columns: tuple, eta: Any, _: None) -> Any:
    sign, rarer, trials = columns
    return rarer * (sign * eta) - trials * _softplus()(sign * eta)


def _poisson_columns(response: Response) -> tuple[tuple[np.ndarray, ...], float]:
    counts = response.values
    log_counts = np.log(np.maximum(counts, 1))
    constant = float(counts @ (log_counts - 1)) - _sum_log_factorials(counts)
    return (counts, log_counts), constant


def _poisson(columns: tuple, eta: Any, _: None) -> Any:
    import jax.numpy as jnp

    # Measured from a perfect fit, the terms stay small however large the counts are.
    counts, log_counts = columns
    return counts * (eta - log_counts) + (counts - jnp.exp(eta))


FAMILIES = {
    family.name: family
    for family in (
        Family("gaussian", "real", np.asarray, np.asarray, _gaussian_columns, _gaussian),
        Family("bernoulli", "binary", _logit, _logistic, _bernoulli_columns, _bernoulli),
        Family("binomial", "trials", _logit, _logistic, _binomial_columns, _binomial),
        Family("poisson", "count", np.log, np.exp, _poisson_columns, _poisson, True),
    )
}


def named(name: str) -> Family:
    """Look a family up by name."""
    if not isinstance(name, str) or name not in FAMILIES:
        raise ModelError(f"There is no family {name!r}. {nearest(str(name), FAMILIES)}")
    return FAMILIES[name]
