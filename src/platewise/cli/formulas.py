"""The options of the commands that fit a formula."""

import re
from typing import Annotated

from platewise.cli.commands import Option
from platewise.errors import ModelError
from platewise.mixed import families

Family = Annotated[str, Option(help=f"One of {', '.join(families.NAMES)}.")]
Link = Annotated[str | None, Option(help="probit or cloglog, in place of logit.")]
Dispersion = Annotated[
    str | None, Option(help="A formula for the log of sigma or the like: '~ x'.")
]
ZeroInflation = Annotated[
    str | None, Option(help="A formula for the log odds of an extra zero: '~ x'.")
]
Weights = Annotated[str | None, Option(help="The column of row weights.")]
WeightType = Annotated[
    str | None,
    Option(help="frequency if the weights count rows, or precision if they are lmer's."),
]
Priors = Annotated[
    list[str] | None, Option(help="For example 'x = Normal(0, 1)'. May be repeated.")
]
Reml = Annotated[bool, Option("--reml", help="Restricted maximum likelihood.")]
Ml = Annotated[bool, Option("--ml", help="Maximum likelihood, with no priors.")]


def priors(texts: list[str] | None) -> dict[str, str] | None:
    found = {}
    for text in texts or []:
        # A parameter's name may hold either mark, and a distribution holds neither.
        if (parts := re.fullmatch(r"(.+)[=~]([^=~]+)", text)) is None:
            raise ModelError(f"Write --prior like 'x = Normal(0, 1)', not {text!r}.")
        found[parts[1].strip()] = parts[2].strip()
    return found or None
