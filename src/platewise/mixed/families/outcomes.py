"""Families of successes, and of ordered labels."""

import contextlib
import dataclasses
import functools
import itertools
import math
from typing import Any

import numpy as np
lazy import jax.numpy as jnp

from platewise.mixed.families.contract import Extra, Family, log_factorial
from platewise.mixed.families.links import LINKS, log_complement, log_tail
from platewise.mixed.families.responses import Response
lazy from platewise.montecarlo.special import with_stored_slopes


def _signed(sign: Any, eta: Any) -> Any:
    return LINKS["logit"].log_above(sign * eta)


def _log_choices(response: Response) -> np.ndarray:
    successes, trials = response.values, np.asarray(response.trials)
    return log_factorial(trials) - log_factorial(successes) - log_factorial(trials - successes)


def _by_rarer_outcome(response: Response) -> tuple[Any, Any]:
    """Counting the rarer outcome avoids a difference of two large terms."""
    successes, trials = response.values, np.asarray(response.trials)
    sign = np.where(2 * successes > trials, -1.0, 1.0)
    return (sign, np.minimum(successes, trials - successes), trials), _log_choices(response)


def _logit_binomial(columns: tuple, eta: Any) -> Any:
    sign, rarer, trials = columns
    return rarer * (sign * eta) + trials * _signed(sign, eta)


@functools.cache
def binomial(link: str) -> Family:
    chosen = LINKS[link]

    def log_likelihood(y: tuple, eta: Any) -> Any:
        return y[0] * chosen.log_below(eta) + (y[1] - y[0]) * chosen.log_above(eta)

    def columns(response: Response) -> tuple[Any, Any]:
        return response[:2], _log_choices(response)

    return Family(
        name="binomial",
        support="trials",
        link=link,
        log_likelihood=_logit_binomial if link == "logit" else log_likelihood,
        draw=lambda rng, eta, trials: rng.binomial(np.asarray(trials, int), chosen.inverse(eta)),
        log_concave=True,
        residual_variance=lambda _: chosen.variance,
        columns=_by_rarer_outcome if link == "logit" else columns,
    )


@functools.cache
def bernoulli(link: str) -> Family:
    counted = binomial(link)

    def log_likelihood(sign: Any, eta: Any) -> Any:
        return log_tail(link, eta, sign > 0)

    return dataclasses.replace(
        counted,
        name="bernoulli",
        support="binary",
        log_likelihood=_signed if link == "logit" else log_likelihood,
        draw=lambda rng, eta: counted.draw(rng, eta, 1),
        columns=lambda response: (1 - 2 * response.values, 0.0),
    )


def chances_up_to(link: str, eta: Any, *log_gaps: Any) -> list[Any]:
    """Return the chance of each label but the last, or a lower one. The first threshold is 0."""
    thresholds = itertools.accumulate(map(np.exp, log_gaps), initial=0.0)
    return [LINKS[link].inverse(threshold - eta) for threshold in thresholds]


def scores(levels: tuple[str, ...]) -> np.ndarray:
    """Return the levels' own values if they are numbers, and otherwise their places, from 1."""
    with contextlib.suppress(ValueError):
        if np.isfinite(values := np.array(levels, float)).all():
            return values
    return np.arange(1.0, len(levels) + 1)


@functools.cache
def ordinal(link: str, levels: tuple[str, ...] = ()) -> Family:
    """The response counts the levels from 0. The extras are the gaps between thresholds."""
    chosen = LINKS[link]

    def between(y: Any, lower: Any, width: Any) -> Any:
        """For the first label and the last, `lower` is the one threshold that they have."""
        is_last = y == len(levels) - 1
        is_inner = (y > 0) & ~is_last
        if link == "logit":
            above = jnp.where(y > 0, chosen.log_above(lower), 0)
            below = jnp.where(is_last, 0, chosen.log_below(lower + jnp.where(is_inner, width, 0)))
            return above + below + jnp.where(is_inner, log_complement(-width), 0)
        # A difference of two chances keeps its digits if both are of the nearer tail.
        is_above = jnp.where(is_inner, lower + width / 2 > 0, y > 0)
        at_lower, at_upper = (log_tail(link, each, is_above) for each in (lower, lower + width))
        larger = jnp.where(is_above, at_lower, at_upper)
        return jnp.where(is_inner, larger + log_complement(-jnp.abs(at_upper - at_lower)), at_lower)

    def log_likelihood(y: Any, eta: Any, *log_gaps: Any) -> Any:
        gaps = list(enumerate(map(jnp.exp, log_gaps), 1))
        lower = sum(jnp.where(y > level, gap, 0) for level, gap in gaps) - eta
        width = sum(jnp.where(y == level, gap - 1, 0) for level, gap in gaps) + 1.0
        return with_stored_slopes(between)(y, lower, width)

    def draw(rng: np.random.Generator, eta: Any, *log_gaps: Any) -> Any:
        uniform = rng.random(eta.shape)
        return sum(uniform > chance for chance in chances_up_to(link, eta, *log_gaps))

    def mean(eta: Any, *log_gaps: Any) -> Any:
        values = scores(levels)
        steps = zip(np.diff(values), chances_up_to(link, eta, *log_gaps), strict=True)
        return values[-1] - sum(step * chance for step, chance in steps)

    def start(level: int, y: np.ndarray) -> float:
        # A sample of a large table may lack a rare level.
        y = np.r_[y, : len(levels)]
        return math.log(chosen.forward(np.mean(y <= level)) - chosen.forward(np.mean(y < level)))

    inner = list(enumerate(levels))[1:-1]
    return Family(
        name="ordinal",
        support="ordered",
        link=link,
        log_likelihood=log_likelihood,
        draw=draw,
        mean=mean,
        extras=tuple(Extra(f"width({x})", start=functools.partial(start, j)) for j, x in inner),
        log_concave=True,
        residual_variance=lambda *_: chosen.variance,
        levels=levels,
    )
