"""The registry of built-in families. The command's help reads it, so it imports none of them."""

import pkgutil

from platewise.errors import ModelError, listed, nearest
lazy from platewise.mixed.families.contract import Extra, Family
lazy from platewise.mixed.families.links import OF_PROBABILITY
lazy from platewise.mixed.families.responses import Response

__all__ = ["NAMES", "Extra", "Family", "Response", "named"]


# Each place holds a `Family`, or a cached function from a probability's link to one.
_REGISTRY = {
    "gaussian": "continuous:GAUSSIAN",
    "student_t": "continuous:STUDENT",
    "lognormal": "continuous:LOGNORMAL",
    "gamma": "continuous:GAMMA",
    "poisson": "counts:POISSON",
    "negative_binomial": "counts:NEGATIVE_BINOMIAL",
    "zero_inflated_poisson": "counts:ZERO_INFLATED_POISSON",
    "zero_inflated_negative_binomial": "counts:ZERO_INFLATED_NEGATIVE_BINOMIAL",
    "hurdle_poisson": "counts:HURDLE_POISSON",
    "hurdle_negative_binomial": "counts:HURDLE_NEGATIVE_BINOMIAL",
    "bernoulli": "outcomes:bernoulli",
    "binomial": "outcomes:binomial",
    "ordinal": "outcomes:ordinal",
    "beta": "continuous:beta",
}
NAMES = tuple(_REGISTRY)


def named(family: str | Family, link: str | None = None, *, inflated: bool = False) -> Family:
    """Look a family up. With `inflated`, plain counts become zero-inflated ones."""
    if isinstance(family, Family):
        if family.name in NAMES or family.response_type.is_ordered:
            raise ModelError("Your own family cannot be ordered, or take a built-in one's name.")
        found = family
    elif family not in NAMES:
        raise ModelError(f"There is no family {family!r}. {nearest(str(family), NAMES)}")
    else:
        place = _REGISTRY.get("zero_inflated_" * inflated + family, _REGISTRY[family])
        found = pkgutil.resolve_name(f"{__name__}.{place}")
    if not isinstance(found, Family):
        if link not in (None, *OF_PROBABILITY):
            raise ModelError(f"The {family} links are {listed(OF_PROBABILITY)}, not {link!r}.")
        found = found(link or "logit")
    if link not in (None, found.link):
        raise ModelError(f"The {found.name} family has the link {found.link!r}, not {link!r}.")
    return found
