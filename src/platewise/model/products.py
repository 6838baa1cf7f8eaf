"""Small matrix products, rewritten as elementwise arithmetic.

Mapped over lanes, a model's `x @ z` becomes a library call for each lane, which is several times
slower than multiplying and adding across all of them.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

_MAX_TERMS = 4096


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, computed without small matrix products."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    outputs = _evaluate(*jax.tree.leaves(arguments), jaxpr=traced)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


class _Substitute(core.Primitive):
    """Stands in an equation, and runs a Python function when that is evaluated."""

    def __init__(self, function: Callable[..., list]) -> None:
        super().__init__(function.__name__)
        self.multiple_results, self.function = True, function

    def bind(self, *arguments: Any, **parameters: Any) -> list:
        return self.function(*arguments, **parameters)


def _evaluate(*arguments: Any, jaxpr: Any, **_: Any) -> list:
    def rewritten(equation: Any) -> Any:
        function = {"jit": _evaluate, "dot_general": _product}.get(equation.primitive.name)
        return equation if function is None else equation.replace(primitive=_Substitute(function))

    changed = jaxpr.replace(eqns=[rewritten(equation) for equation in jaxpr.eqns])
    return core.jaxpr_as_fun(changed)(*arguments)


def _product(left: Any, right: Any, **parameters: Any) -> list:
    found = elementwise(left, right, _MAX_TERMS, **parameters)
    return [lax.dot_general_p.bind(left, right, **parameters) if found is None else found]


def elementwise(left: Any, right: Any, max_terms: int, **parameters: Any) -> Any:
    """Return a `dot_general` as a sum of products, or None if they would be too many."""
    (left_summed, right_summed), (left_shared, right_shared) = parameters["dimension_numbers"]

    def arranged(array: Any, summed: tuple, shared: tuple) -> Any:
        own = [axis for axis in range(array.ndim) if axis not in (*summed, *shared)]
        dtype = parameters["preferred_element_type"] or jnp.result_type(left, right)
        return jnp.transpose(array, (*summed, *shared, *own)).astype(dtype)

    first, second = (
        arranged(left, left_summed, left_shared),
        arranged(right, right_summed, right_shared),
    )
    common = len(left_summed) + len(left_shared)
    if math.prod(first.shape + second.shape[common:]) > max_terms:
        return None
    rank = first.ndim + second.ndim - common
    terms = _widened(first, range(first.ndim, rank)) * _widened(second, range(common, first.ndim))
    return jnp.sum(terms, axis=tuple(range(len(left_summed))), dtype=terms.dtype)


def _widened(array: Any, new_axes: range) -> Any:
    # Under `vmap`, even adding no axes would move the lanes away from the last one.
    return jnp.expand_dims(array, new_axes) if new_axes else array
