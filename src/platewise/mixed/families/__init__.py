"""The response distributions, by name."""

from collections.abc import Callable

from platewise.errors import ModelError, listed, nearest
from platewise.mixed.families import continuous, counts, outcomes
from platewise.mixed.families.contract import Extra, Family, Response
from platewise.mixed.families.links import OF_PROBABILITY

__all__ = ["NAMES", "Extra", "Family", "Response", "named"]

_COUNTS = counts.POISSON, counts.NEGATIVE_BINOMIAL
_WITH_ONE_LINK = {
    family.name: family
    for family in (
        *(continuous.GAUSSIAN, continuous.STUDENT, continuous.LOGNORMAL, continuous.GAMMA),
        *_COUNTS,
        *map(counts.zero_inflated, _COUNTS),
        *map(counts.hurdle, _COUNTS),
    )
}
_BY_LINK: dict[str, Callable[[str], Family]] = {
    "bernoulli": outcomes.bernoulli,
    "binomial": outcomes.binomial,
    "ordinal": outcomes.ordinal,
    "beta": continuous.beta,
}
NAMES = (*_WITH_ONE_LINK, *_BY_LINK)


def named(family: str | Family, link: str | None = None, *, inflated: bool = False) -> Family:
    """Look a family up. With `inflated`, plain counts become zero-inflated ones."""
    if isinstance(family, Family):
        if family.name in NAMES or family.support == "ordered":
            raise ModelError("Your own family cannot be ordered, or take a built-in one's name.")
        found = family
    elif not isinstance(family, str) or family not in NAMES:
        raise ModelError(f"There is no family {family!r}. {nearest(str(family), NAMES)}")
    elif family in _BY_LINK:
        if link not in (None, *OF_PROBABILITY):
            raise ModelError(f"The {family} links are {listed(OF_PROBABILITY)}, not {link!r}.")
        found = _BY_LINK[family](link or "logit")
    else:
        found = _WITH_ONE_LINK.get("zero_inflated_" * inflated + family, _WITH_ONE_LINK[family])
    if link not in (None, found.link):
        raise ModelError(f"The {found.name} family has the link {found.link!r}, not {link!r}.")
    return found
