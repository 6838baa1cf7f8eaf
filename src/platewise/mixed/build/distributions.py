"""A prior for one number, from text or from a NumPyro distribution. Text is matched, never run."""

import math
import re
from typing import Any, NamedTuple

import numpy as np
lazy import jax
lazy from numpyro import distributions

from platewise.errors import ModelError, excerpt, nearest
from platewise.mixed.build.named import KINDS, Named
from platewise.mixed.formula.limits import LARGEST_IN_A_PRIOR, MAX_PRIOR_CHARACTERS
from platewise.runtime.pytrees import PyTree

# The parameters that the text gives, in order.
_WRITTEN = {name: kind.fields for name, kind in KINDS.items()} | {
    "HalfStudentT": KINDS["StudentT"].fields,
    "LKJ": ("concentration",),
}
RANGES = {"identity": (-math.inf, math.inf), "log": (0.0, math.inf), "logit": (0.0, 1.0)}
_MIN_MASS = 0.01


class Normal(NamedTuple):
    location: float
    scale: float

    def __str__(self) -> str:
        return f"Normal({self.location:.6g}, {self.scale:.4g})"

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.normal(self.location, self.scale, count)


class HalfStudent(NamedTuple):
    scale: float

    def __str__(self) -> str:
        return f"half Student-t(3, 0, {self.scale:.4g})"

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.scale * np.abs(rng.standard_t(3, count))


class Lkj(NamedTuple):
    """Under LKJ, a partial correlation is a symmetric beta variable, whose shape adds `later`."""

    concentration: float
    later: float = 0.0

    def __str__(self) -> str:
        return f"LKJ({self.concentration:g})"

    @property
    def shape(self) -> float:
        return self.concentration + self.later

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        inside = np.nextafter(1, 0)
        return np.clip(2 * rng.beta(self.shape, self.shape, count) - 1, -inside, inside)


class OfNumPyro(NamedTuple):
    """A user's NumPyro distribution, with the methods of a `Named` one. Only JAX can run it."""

    distribution: PyTree

    @property
    def name(self) -> str:
        return type(self.distribution).__name__

    @property
    def parameters(self) -> dict[str, float]:
        fields = _WRITTEN.get(self.name, self.distribution.arg_constraints)
        return {field: float(getattr(self.distribution, field)) for field in fields}

    @property
    def support(self) -> tuple[float, ...]:
        ends = {"lower_bound": -math.inf, "upper_bound": math.inf}
        return tuple(float(getattr(self.distribution.support, *end)) for end in ends.items())

    @property
    def base(self) -> OfNumPyro:
        """The distribution before any folding or truncation."""
        return OfNumPyro(getattr(self.distribution, "base_dist", self.distribution))

    def log_density(self, x: Any) -> Any:
        return jax.vmap(self.distribution.log_prob)(x)

    def cdf(self, x: float) -> float:
        with jax.enable_x64():
            return float(self.distribution.cdf(x))

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        with jax.enable_x64(), jax.threefry_partitionable(True):
            key = jax.random.key(int(rng.integers(2**31)), impl="threefry2x32")
            return np.asarray(self.distribution.sample(key, (count,)), float)


class Truncated(NamedTuple):
    """A distribution, truncated to a parameter's `limits`, which hold `mass` of it."""

    distribution: Named | OfNumPyro
    limits: tuple[float, float]
    mass: float

    def __str__(self) -> str:
        values = ", ".join(f"{each:.6g}" for each in self.distribution.parameters.values())
        return f"{self.distribution.name}({values})" + ", truncated" * (self.mass < 1 - 1e-9)

    def core(self, *kinds: str) -> tuple[float, float] | None:
        """Return the location and scale of one of these kinds, whole, folded or truncated."""
        if (base := self.distribution.base).name not in kinds:
            return None
        return base.parameters.get("loc", 0.0), base.parameters["scale"]

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        drawn = self.distribution.draw(rng, int(2 * count / self.mass))
        low, high = self.limits
        kept = drawn[(low <= drawn) & (drawn <= high)][:count]
        if len(kept) < count:
            raise ModelError(f"The prior {self} is too extreme to draw from.")
        # A vague prior's draws round to the ends of the range, where the link is infinite.
        largest, least = LARGEST_IN_A_PRIOR, 1 / LARGEST_IN_A_PRIOR
        return np.clip(kept, max(low + least, -largest), min(np.nextafter(high, 0), largest))


Distribution = Normal | HalfStudent | Lkj | Truncated


def read(given: Any, name: str, link: str) -> Distribution:
    """Return the prior of the parameter `name`. The link `correlation` takes LKJ alone."""
    kind, numbers = _parsed(given, name) if isinstance(given, str) else (type(given).__name__, [])
    if kind.startswith("LKJ") != (link == "correlation"):
        raise ModelError(f"LKJ is the prior of correlations, and of nothing else. See {name!r}.")
    if link == "correlation":
        if np.ndim(concentration := numbers[0] if isinstance(given, str) else given.concentration):
            raise ModelError(f"The prior of {name!r} needs one concentration.")
        concentration = float(concentration)
        if not 0 < concentration <= LARGEST_IN_A_PRIOR:
            raise ModelError(f"The prior of {name!r} needs a finite concentration above 0.")
        return Lkj(concentration)
    if (kind, link) == ("Normal", "identity") and numbers and numbers[1] > 0:
        return Normal(*numbers)
    if kind == "HalfStudentT" and link == "identity":
        raise ModelError(f"The prior of {name!r} must allow negative values.")
    distribution = _named(kind, numbers, name) if numbers else _of_numpyro(given, name)
    return _truncated(distribution, name, RANGES[link])


def _named(kind: str, numbers: list[float], name: str) -> Named:
    named = Named(kind.replace("HalfStudentT", "StudentT"), tuple(numbers))
    for field, number in named.parameters.items():
        if number <= 0 and field not in ("loc", "low", "high"):
            raise ModelError(f"The prior of {name!r} is not valid: its {field} must be above 0.")
    return named


def _of_numpyro(given: Any, name: str) -> OfNumPyro:
    try:
        is_scalar = isinstance(given, distributions.Distribution) and not given.shape()
        if is_scalar and not given.is_discrete:
            with jax.enable_x64(), np.errstate(all="ignore"):
                given.validate_args()
            return OfNumPyro(given)
    except ValueError as error:
        raise ModelError(f"The prior of {name!r} is not valid: {error}") from error
    raise ModelError(
        f"The prior of {name!r} must be text such as 'Normal(0, 1)', or a NumPyro distribution "
        "of one continuous number."
    )


def _parsed(text: str, name: str) -> tuple[str, list[float]]:
    if len(text) > MAX_PRIOR_CHARACTERS:
        raise ModelError(
            f"The prior of {name!r}, {excerpt(text)}, is longer than the limit of "
            f"{MAX_PRIOR_CHARACTERS:,} characters."
        )
    found = re.fullmatch(r"\s*([A-Za-z][A-Za-z _-]*)\(([^()]*)\)\s*", text)
    if found is None:
        raise ModelError(f"Cannot read the prior {text!r} of {name!r}. Write it like Normal(0, 1).")
    letters = re.sub("[ _-]", "", found[1])
    kind = {each.lower(): each for each in _WRITTEN}.get(letters.lower())
    if kind is None:
        raise ModelError(f"There is no prior called {found[1]!r}. {nearest(letters, _WRITTEN)}")
    try:
        numbers = [float(each) for each in found[2].split(",")]
    except ValueError:
        numbers = []
    if len(numbers) != len(_WRITTEN[kind]) or not np.isfinite(numbers).all():
        usage = f"{kind}({', '.join(_WRITTEN[kind])})"
        raise ModelError(f"The prior of {name!r} must be {usage} with plain numbers, not {text!r}.")
    largest = LARGEST_IN_A_PRIOR
    if not all(each == 0 or 1 / largest <= abs(each) <= largest for each in numbers):
        raise ModelError(
            f"The numbers in the prior {text!r} of {name!r} must be 0, or from {1 / largest:g} to "
            f"{largest:g} in size."
        )
    return kind, numbers


@np.errstate(all="ignore")
def _truncated(
    distribution: Named | OfNumPyro, name: str, limits: tuple[float, float]
) -> Truncated:
    low, high = distribution.support
    if low > limits[0] or high < limits[1]:
        raise ModelError(
            f"The prior of {name!r} must allow every value from {limits[0]:g} to {limits[1]:g}, "
            f"but it runs from {low:g} to {high:g}."
        )
    try:
        mass = distribution.cdf(limits[1]) if high > limits[1] else 1.0
        mass -= distribution.cdf(limits[0]) if low < limits[0] else 0.0
    except NotImplementedError as error:
        raise ModelError(f"The prior of {name!r} allows values that it cannot take.") from error
    if not mass >= _MIN_MASS:
        raise ModelError(f"The prior of {name!r} lies almost wholly on values that it cannot take.")
    return Truncated(distribution, limits=limits, mass=mass)
