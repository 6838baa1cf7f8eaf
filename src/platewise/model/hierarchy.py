"""The contract between a model and everything that fits it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from platewise.errors import ModelError
from platewise.model import rewrites
from platewise.model.space import Packing, Space, unconstrain
from platewise.runtime.pytrees import PyTree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hierarchy:
    """A model p(theta) prod_i p(z_i | theta) p(y_i | z_i, theta), as JAX functions.

    Each function returns one log density, for one group or one row, and takes parameters
    on their constrained scale. Keep the normalising constants if you want the evidence.

    Attributes:
        global_start: A pytree of starting values, which fixes the shapes of theta.
        local_start: The same for one group's z.
        global_prior: `global_prior(theta)`. Only a maximum-likelihood fit can do without.
        local_prior: `local_prior(z, theta)`, with the group's covariates as a third
            argument if the data have any.
        row_likelihood: `row_likelihood(row, z, theta)`, for rows that are independent
            given z.
        group_likelihood: `group_likelihood(rows, mask, z, theta)`, for rows that are not.
            They come in their original order, padded to the longest group with copies of
            the last, and `mask` is true for the real ones.
        global_support: A NumPyro constraint, or None, for each leaf of theta. A dictionary
            may leave out the unconstrained ones.
        local_support: The same for z.
        derive: `derive(theta)` runs once for each theta, in double precision. The local
            prior and the likelihood get its result in place of theta.
    """

    global_start: PyTree
    local_start: PyTree
    local_prior: Callable[..., Any]
    global_prior: Callable[..., Any] | None = None
    row_likelihood: Callable[..., Any] | None = None
    group_likelihood: Callable[..., Any] | None = None
    global_support: PyTree = None
    local_support: PyTree = None
    derive: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if (self.row_likelihood is None) == (self.group_likelihood is None):
            raise ModelError("Give exactly one of row_likelihood and group_likelihood.")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GlobalDensity:
    """The global part of a model, in unconstrained coordinates."""

    space: Space
    prior: Partial | None
    derive: Partial | None

    def __call__(self, position: Array) -> tuple[PyTree, Array]:
        """Return what the groups see of theta, and its log prior (zero if there is none)."""
        theta, log_determinant = self.space.constrain(self.space.packing.unravel(position))
        derived = theta if self.derive is None else self.derive(theta)
        if self.prior is None:
            return derived, jnp.zeros((), position.dtype)
        return derived, _scalar(self.prior(theta), "global_prior", position.dtype) + log_determinant


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LocalDensity:
    """One group's part of a model, as functions of an unconstrained z."""

    space: Space
    prior: Partial
    likelihood: Partial
    theta_packing: Packing = dataclasses.field(metadata={"static": True})
    whole_groups: bool = dataclasses.field(metadata={"static": True})

    def log_prior(self, covariates: PyTree, theta: PyTree, free: PyTree) -> Array:
        z, log_determinant = self.space.constrain(free)
        given = [] if covariates is None else [covariates]
        value = rewrites.without_small_products(self.prior, z, theta, *given)
        return _scalar(value + log_determinant, "local_prior", jax.tree.leaves(free)[0].dtype)

    def log_likelihood(self, row: PyTree, theta: PyTree, free: PyTree) -> Array:
        data = row if self.whole_groups else (row,)
        z, _ = self.space.constrain(free)
        value = rewrites.without_small_products(self.likelihood, *data, z, theta)
        return _scalar(value, "The likelihood", jax.tree.leaves(free)[0].dtype)


class Densities(NamedTuple):
    """A model made ready for compilation, with its starting point."""

    global_density: GlobalDensity
    local_density: LocalDensity
    global_start: np.ndarray
    local_start: np.ndarray


def densities(model: Hierarchy, *, ml: bool) -> Densities:
    """Turn a model into pytrees, so that models which differ only in arrays share programs."""
    if not ml and model.global_prior is None:
        raise ModelError("A posterior needs a global_prior. Give one, or fit with ml=True.")
    global_space, global_start = unconstrain(model.global_start, model.global_support, "global")
    local_space, local_start = unconstrain(model.local_start, model.local_support, "local")
    global_density = GlobalDensity(
        space=global_space,
        prior=None if ml or model.global_prior is None else _as_pytree(model.global_prior),
        derive=None if model.derive is None else _as_pytree(model.derive),
    )
    theta = jax.eval_shape(_derived, dataclasses.replace(global_density, prior=None), global_start)
    local_density = LocalDensity(
        space=local_space,
        prior=_as_pytree(model.local_prior),
        likelihood=_as_pytree(model.row_likelihood or model.group_likelihood),
        theta_packing=Packing.of(theta),
        whole_groups=model.group_likelihood is not None,
    )
    return Densities(
        global_density=global_density,
        local_density=local_density,
        global_start=global_start,
        local_start=local_start,
    )


def _derived(density: GlobalDensity, position: Array) -> PyTree:
    return density(position)[0]


def _as_pytree(function: Any) -> Partial:
    return function if isinstance(function, Partial) else Partial(function)


def _scalar(value: Any, name: str, dtype: Any) -> Array:
    if jnp.shape(value) != ():
        raise ModelError(
            f"{name} must return one number, but returned shape {jnp.shape(value)}. Sum its terms."
        )
    return jnp.asarray(value, dtype)
