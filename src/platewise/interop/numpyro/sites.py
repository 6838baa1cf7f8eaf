"""One run of a NumPyro model on unconstrained values, recording what each site computes."""

import contextlib
import copy
import functools
import math
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from jaxtyping import Array
from numpyro.infer.util import potential_energy
from numpyro.primitives import Messenger

from platewise.errors import ModelError, PlatewiseError, brief
from platewise.interop.front_end import numpy_promotion
from platewise.interop.numpyro.graph import Values
from platewise.montecarlo.special import softplus

_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)
_UNSUPPORTED = {
    "param": "The site {name!r} is a numpyro.param, which has no prior. Make it a sample site or "
    "a constant. For a LocScaleReparam, give centered=0.",
    "mutable": "The site {name!r} is mutable state, which a posterior does not have.",
    "control_flow": "The model has sites inside NumPyro's scan or cond, which cannot be split by "
    "group. Compute with jax.lax.scan or jax.numpy.where, and put the sites outside.",
}

Choose = Callable[[str, tuple[int, ...], Array], Array]
"""Gives a latent site's unconstrained value, from its name, shape and prior location."""


class Site(NamedTuple):
    """`plates` has the axis of the value that each enclosing plate runs over, if that is known."""

    role: Literal["latent", "observed", "deterministic"]
    plates: dict[str, int | None]
    distribution: type | None = None


class _WholePlates(Messenger):
    """Keeps plates from subsampling, and gives some other `sizes`. `given` has the model's own."""

    def __init__(self, sizes: dict[str, int]) -> None:
        super().__init__()
        self._sizes = sizes
        self.given: dict[str, int] = {}

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "plate":
            self.given[msg["name"]] = int(msg["args"][0])
            size = self._sizes.get(msg["name"], self.given[msg["name"]])
            msg["args"], msg["value"] = (size, None), jnp.arange(size)
        elif msg["type"] == "subsample":
            # All the data are used, and without this the plate would check their old size.
            msg["kwargs"]["event_dim"] = None


@contextlib.contextmanager
def _running(plates: _WholePlates) -> Iterator[None]:
    with numpyro.validation_enabled(False), numpy_promotion(), plates:
        yield


def nuts_log_density(
    model: Callable[..., Any], keywords: dict[str, Any], free: dict[str, Array]
) -> Array:
    """Return the density that NumPyro's NUTS samples, by NumPyro's code alone."""
    with _running(_WholePlates({})):
        return -jnp.asarray(potential_energy(model, (), keywords, free))


class SiteRecorder(Messenger):
    """The outermost handler of one run's sites.

    Attributes:
        sites: The sites, in the model's order.
        plates: Each plate's size, as the model gave it.
        values: For each site its `value` and its `term` of the log density, by batch entry. A
            latent one has its `free` value, and the Jacobian in its term. An observed one has
            how many entries are `outside` its support, and a sum of that support's `bounds`.
    """

    def __init__(self, choose: Choose, sizes: dict[str, int], *, is_probe: bool = False) -> None:
        """The probes of the file format have each Jacobian whole, whatever scales its site."""
        super().__init__()
        self._choose, self._whole_plates = choose, _WholePlates(sizes)
        self._is_probe, self._jacobian_of = is_probe, ""
        self.sites: dict[str, Site] = {}
        self.plates = self._whole_plates.given
        self.values: Values = {}

    def through(
        self, model: Callable[..., Any], keywords: dict[str, Any], expected: Iterable[str] = ()
    ) -> SiteRecorder:
        """Run the model. Its own errors become a `ModelError` that says where they arose.

        `expected` has the sites of an earlier run, in order, to name the one not reached.
        """
        try:
            with _running(self._whole_plates), self:
                model(**keywords)
        except PlatewiseError:
            raise
        except Exception as error:
            place = self._place(error, expected)
            raise ModelError(f"The model fails {place} with {brief(error)}.") from error
        return self

    def process_message(self, msg: dict[str, Any]) -> None:
        kind, name = msg["type"], msg.get("name", "")
        if kind in _UNSUPPORTED:
            raise ModelError(_UNSUPPORTED[kind].format(name=name))
        if kind == "sample" and msg["value"] is None:
            msg["value"] = self._latent(name, msg["fn"], msg["kwargs"]["sample_shape"])

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] not in ("sample", "deterministic"):
            return
        name, value = msg["name"], msg["value"]
        if name in self.sites:
            raise ModelError(f"The model has two sites called {name!r}.")
        frames = {self._plate(frame.name): frame for frame in msg["cond_indep_stack"]}
        if msg["type"] == "deterministic":
            self.sites[name] = Site(role="deterministic", plates=_axes(frames, jnp.shape(value)))
            self.values["value", name] = jnp.asarray(value)
            return
        fn, value = msg["fn"], jnp.asarray(value)
        term = _with_density(fn, _log_probability).log_prob(value)
        # A plate that is cut short scales its sites up, as if it were a subsample.
        shares = math.prod(frame.size / self.plates[plate] for plate, frame in frames.items())
        scale = 1.0 if msg["scale"] is None else msg["scale"] * shares
        if not (isinstance(scale, float) and math.isclose(scale, 1, rel_tol=1e-12)):
            term = term * (float(f"{scale:.14g}") if isinstance(scale, float) else scale)
        if self._jacobian_of:
            self.values["jacobian", self._jacobian_of] = term
            return
        is_latent = ("free", name) in self.values
        if is_latent:
            term += self.values.pop(("jacobian", name), 0)
            self.values["value", name] = value
        elif not isinstance(_innermost(fn), dist.Unit):
            self.values["outside", name] = jnp.sum(_with_density(fn, _outside).log_prob(value))
            self.values["bounds", name] = sum(map(jnp.sum, jax.tree.leaves(fn.support)), 0.0)
        self.values["term", name] = term
        axes = _axes(frames, value.shape[: value.ndim - fn.event_dim])
        role = "latent" if is_latent else "observed"
        self.sites[name] = Site(role=role, plates=axes, distribution=type(_innermost(fn)))

    def _latent(self, name: str, fn: Any, sample_shape: tuple[int, ...]) -> Array:
        if name.endswith("_unobserved") and name[:-10] + "observed" in self.sites:
            raise ModelError(
                f"The site {name[:-11]!r} has an obs_mask, which makes every entry a latent. "
                "Leave out the missing entries with numpyro.handlers.mask instead."
            )
        if fn.support.is_discrete:
            raise ModelError(
                f"The site {name!r} is a discrete latent. If it is data, pass its observations. "
                "Otherwise sum it out, as MixtureSameFamily does."
            )
        transform = dist.biject_to(fn.support)
        shape = tuple(transform.inverse_shape(fn.shape(sample_shape)))
        free = self._choose(name, shape, _location(_innermost(fn)))
        value = transform(free)
        self.values["free", name] = free
        jacobian = jnp.asarray(transform.log_abs_det_jacobian(free, value))
        event = tuple(range(value.ndim - fn.event_dim, jacobian.ndim))
        self.values["jacobian", name] = jacobian = jnp.sum(jacobian, event)
        if not self._is_probe:
            # For NUTS it is a factor, which the site's scale and mask handlers also reach.
            self._jacobian_of = name
            numpyro.factor(f"_{name}_log_det", jacobian)
            self._jacobian_of = ""
        return value

    def _plate(self, frame: str) -> str:
        """A `scope` inside a plate adds its prefix to the plate's name."""
        return max((name for name in self.plates if frame.endswith(name)), key=len)

    def _place(self, error: Exception, expected: Iterable[str]) -> str:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code is numpyro.sample.__code__:
                return f"at the site {frame.f_locals['name']!r}"
        for name in expected:
            if name not in self.sites:
                return f"on its way to the site {name!r}"
        return f"after the site {list(self.sites)[-1]!r}" if self.sites else "before any site"


def _axes(frames: dict[str, Any], batch: tuple[int, ...]) -> dict[str, int | None]:
    fits = all(-x.dim <= len(batch) and batch[x.dim] == x.size for x in frames.values())
    return {name: len(batch) + frame.dim if fits else None for name, frame in frames.items()}


def _innermost(fn: Any) -> Any:
    return _innermost(fn.base_dist) if isinstance(fn, _WRAPPERS) else fn


def _with_density(fn: Any, density: Callable[[Any, Array], Array]) -> Any:
    """Replace the innermost `log_prob`, keeping the masks and sums around it."""
    changed = copy.copy(fn)
    if isinstance(fn, _WRAPPERS):
        changed.base_dist = _with_density(fn.base_dist, density)
    else:
        changed.log_prob = functools.partial(density, fn)
    return changed


def _log_probability(fn: Any, value: Array) -> Array:
    """Return `fn.log_prob(value)`, up to rounding, in a form that is smooth and quick.

    NumPyro writes log(1 + exp(x)) with a maximum and an absolute value. The derivative of that is
    wrong at exactly zero, and its higher derivatives are long.
    """
    kind: Any = type(fn)
    if kind is dist.BernoulliLogits:
        return value * fn.logits - softplus(fn.logits * 1.0)
    if kind is dist.BinomialLogits:
        total = fn.total_count
        ways = gammaln(total + 1.0) - gammaln(value + 1.0) - gammaln(total - value + 1.0)
        return value * fn.logits - total * softplus(fn.logits * 1.0) + ways
    return fn.log_prob(value)


def _outside(fn: Any, value: Array) -> Array:
    outside = jnp.where(fn.support(value), 0.0, 1.0)
    return jnp.broadcast_to(outside, jnp.broadcast_shapes(outside.shape, fn.batch_shape))


def _location(fn: Any) -> Array:
    """Return the middle of a prior in unconstrained coordinates if it is plain, or else zero."""
    is_real = fn.support in (dist.constraints.real, dist.constraints.real_vector)
    return jnp.asarray(getattr(fn, "loc", 0.0) if is_real or type(fn) is dist.LogNormal else 0.0)
