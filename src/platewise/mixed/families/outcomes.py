"""Families of successes, and of ordered labels."""

import contextlib
import dataclasses
import functools
import itertools
import math
from typing import Any

import numpy as np

from platewise.mixed.families.contract import Expanded, Extra, Family
from platewise.mixed.families.links import LINKS, both_tails, log_complement, logistic_above, tail
from platewise.mixed.families.responses import Response
from platewise.model.latent_gaussian import Expansion
from platewise.montecarlo.special import log_factorial, namespace
lazy from platewise.montecarlo.traced_special import with_stored_slopes


def _log_choices(response: Response) -> np.ndarray:
    successes, trials = response.values, np.asarray(response.trials)
    return log_factorial(trials) - log_factorial(successes) - log_factorial(trials - successes)


def _by_rarer_outcome(response: Response) -> tuple[Any, Any]:
    """Counting the rarer outcome avoids a difference of two large terms."""
    successes, trials = response.values, np.asarray(response.trials)
    sign = np.where(2 * successes > trials, -1.0, 1.0)
    return (sign, np.minimum(successes, trials - successes), trials), _log_choices(response)


@Expanded
def _logit_binomial(columns: tuple, eta: Any) -> Expansion:
    sign, rarer, trials = (namespace(eta).asarray(each, eta.dtype) for each in columns)
    commoner, value = logistic_above(eta, sign), sign * eta
    value *= rarer
    value += commoner.value * trials

    def slope() -> Any:
        total = commoner.slope()
        total *= trials
        total += rarer * sign
        return total

    return Expansion(value, slope, lambda: commoner.curvature() * trials)


@functools.cache
def binomial(link: str) -> Family:
    chosen = LINKS[link]

    @Expanded
    def log_likelihood(y: tuple, eta: Any) -> Expansion:
        return both_tails(link, eta, y[0], y[1] - y[0])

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

    @Expanded
    def log_likelihood(sign: Any, eta: Any) -> Expansion:
        return tail(link, eta, namespace(eta).asarray(sign, eta.dtype))

    return dataclasses.replace(
        counted,
        name="bernoulli",
        support="binary",
        log_likelihood=log_likelihood,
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


def _kept(finite: Any, mask: Any) -> Any:
    """Zero what the mask leaves out. NumPy is quicker to multiply, and XLA to select."""
    xp = namespace(mask)
    return finite * mask if xp is np else xp.where(mask, finite, 0)


def _logistic_interval(place: tuple, lower: Any, width: Any) -> Expansion:
    """Expand the log chance of an interval in its lower end, with its width as the extra.

    `place` says whether a label has one before it and one after it. For the first label and the
    last, `lower` is the one threshold that they have.
    """
    has_before, has_after = place
    is_inner = has_before & has_after
    above, below = logistic_above(lower), logistic_above(lower + is_inner * width, -1)
    narrowing, odds = log_complement(-width)
    upper_slope = functools.cache(below.slope)
    return Expansion(
        value=_kept(above.value, has_before)
        + _kept(below.value, has_after)
        + _kept(narrowing, is_inner),
        slope=lambda: above.slope() * has_before + upper_slope() * has_after,
        curvature=lambda: above.curvature() * has_before + below.curvature() * has_after,
        extra_slopes=lambda: [upper_slope() + odds()],
    )


def _interval(link: str, place: tuple, lower: Any, width: Any) -> Expansion:
    """The same for any link. A difference keeps its digits if both are of the nearer tail."""
    xp, (has_before, has_after) = namespace(lower), place
    is_inner = has_before & has_after
    is_above = lower > xp.where(is_inner, -width / 2, xp.where(has_before, -np.inf, np.inf))
    sign = is_above * 2.0 - 1
    start, end = tail(link, lower, sign), tail(link, lower + width, sign)
    from_start = is_above | ~is_inner
    narrowing, odds = log_complement(-xp.abs(end.value - start.value))
    value = xp.where(from_start, start.value, end.value) + _kept(narrowing, is_inner)
    # The upper end's tail, as a signed share of the interval's chance.
    share = functools.cache(lambda: ~from_start - odds() * sign * is_inner)
    slopes = functools.cache(lambda: (start.slope(), end.slope()))

    def curvature() -> Any:
        first, step = start.curvature(), slopes()[1] - slopes()[0]
        return (end.curvature() - first) * share() + first + share() * step * (1 - share()) * step

    return Expansion(
        value=value,
        slope=lambda: (slopes()[1] - slopes()[0]) * share() + slopes()[0],
        curvature=curvature,
        extra_slopes=lambda: [slopes()[1] * share()],
    )


@functools.cache
def ordinal(link: str, levels: tuple[str, ...] = ()) -> Family:
    """The response counts the levels from 0. The extras are the gaps between thresholds."""
    chosen = LINKS[link]
    interval = _logistic_interval if link == "logit" else functools.partial(_interval, link)

    @Expanded
    def log_likelihood(y: Any, eta: Any, *log_gaps: Any) -> Expansion:
        xp = namespace(eta)
        gaps = list(enumerate(map(xp.exp, log_gaps), 1))
        lower = sum(xp.where(y > level, gap, 0) for level, gap in gaps) - eta
        width = sum(xp.where(y == level, gap - 1, 0) for level, gap in gaps) + 1.0
        place = y > 0, y < len(levels) - 1
        between = functools.cache(lambda: interval(place, lower, width))
        by_lower = functools.cache(lambda: between().slope())
        if xp is np:
            value = between().value
        else:
            value = with_stored_slopes(lambda *given: interval(*given).value)(place, lower, width)

        def extra_slopes() -> list[Any]:
            [by_width] = between().extra_slopes()
            return [by_lower() * (gap * (y > j)) + by_width * (gap * (y == j)) for j, gap in gaps]

        return Expansion(value, lambda: -by_lower(), lambda: between().curvature(), extra_slopes)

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
