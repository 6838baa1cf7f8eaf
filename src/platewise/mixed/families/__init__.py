"""The registry of built-in families. The command's help reads it, so it imports none of them."""

import pkgutil
from typing import NamedTuple

from platewise.errors import ModelError, listed, nearest
lazy from platewise.mixed.families.contract import Extra, Family
lazy from platewise.mixed.families.links import OF_PROBABILITY
lazy from platewise.mixed.families.responses import Response

__all__ = ["NAMES", "Extra", "Family", "Response", "named", "suits_float32"]


class _Entry(NamedTuple):
    """Where a family is in this package, and any link under which float32 is accurate for it.

    That `place` holds a `Family`, or a cached function from a probability's link to one.
    """

    place: str
    float32_link: str | None = None


_REGISTRY = {
    "gaussian": _Entry("continuous:GAUSSIAN"),
    "student_t": _Entry("continuous:STUDENT"),
    "lognormal": _Entry("continuous:LOGNORMAL"),
    "gamma": _Entry("continuous:GAMMA"),
    "poisson": _Entry("counts:POISSON", float32_link="log"),
    "negative_binomial": _Entry("counts:NEGATIVE_BINOMIAL"),
    "zero_inflated_poisson": _Entry("counts:ZERO_INFLATED_POISSON"),
    "zero_inflated_negative_binomial": _Entry("counts:ZERO_INFLATED_NEGATIVE_BINOMIAL"),
    "hurdle_poisson": _Entry("counts:HURDLE_POISSON"),
    "hurdle_negative_binomial": _Entry("counts:HURDLE_NEGATIVE_BINOMIAL"),
    "bernoulli": _Entry("outcomes:bernoulli", float32_link="logit"),
    "binomial": _Entry("outcomes:binomial", float32_link="logit"),
    "ordinal": _Entry("outcomes:ordinal"),
    "beta": _Entry("continuous:beta"),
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
        entry = _REGISTRY.get("zero_inflated_" * inflated + family, _REGISTRY[family])
        found = pkgutil.resolve_name(f"{__name__}.{entry.place}")
    if not isinstance(found, Family):
        if link not in (None, *OF_PROBABILITY):
            raise ModelError(f"The {family} links are {listed(OF_PROBABILITY)}, not {link!r}.")
        found = found(link or "logit")
    if link not in (None, found.link):
        raise ModelError(f"The {found.name} family has the link {found.link!r}, not {link!r}.")
    return found


def suits_float32(family: Family) -> bool:
    return family.name in NAMES and _REGISTRY[family.name].float32_link == family.link
