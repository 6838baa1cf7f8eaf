"""The interpreter's rules: elementwise forms of operations that are slow on many tiny arrays.

Mapped over lanes, a model's `x @ z` becomes a library call for each lane, which nothing fuses with
and which is several times slower than multiplying and adding across all of them. A model cut down
to one row also gathers from a table of one group, and sums over axes of one entry.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from platewise.model import interpreter
from platewise.model.interpreter import Rules
from platewise.runtime.pytrees import PyTree

_MAX_TERMS, _MAX_TERMS_IN_ONE_ROW = 2**12, 2**14


def without_small_products(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Return `function(*arguments)`, with its small matrix products as sums of products."""
    rules = {"dot_general": functools.partial(_product, _MAX_TERMS)}
    return interpreter.call(function, rules, *arguments)


def for_one_row() -> Rules:
    """Return the rules for one evaluation of a whole model that has been cut down to one row."""
    product = functools.partial(_product, _MAX_TERMS_IN_ONE_ROW)
    rules = {"dot_general": product, "gather": _gather, "reduce_sum": _sum}
    return rules | {"triangular_solve": _solve} | _logarithms()


def _product(max_terms: int, left: Any, right: Any, **params: Any) -> Array | None:
    (left_summed, right_summed), (left_batch, right_batch) = params["dimension_numbers"]
    dtype = params["preferred_element_type"] or jnp.result_type(left, right)

    def arranged(array: Any, leading: tuple[int, ...]) -> Array:
        return jnp.moveaxis(array, leading, range(len(leading))).astype(dtype)

    first = arranged(left, (*left_summed, *left_batch))
    second = arranged(right, (*right_summed, *right_batch))
    common = len(left_summed) + len(left_batch)
    if math.prod(first.shape + second.shape[common:]) > max_terms:
        return None
    rank = first.ndim + second.ndim - common
    terms = _widened(first, range(first.ndim, rank)) * _widened(second, range(common, first.ndim))
    return jnp.sum(terms, axis=tuple(range(len(left_summed))), dtype=terms.dtype)


def _widened(array: Array, new_axes: range) -> Array:
    # Under `vmap`, even adding no axes would move the lanes away from the last one.
    return jnp.expand_dims(array, new_axes) if new_axes else array


def _logarithms() -> dict[str, Callable[..., Any]]:
    """Return rules that take the logarithm of exp(x) to be x, as in a Poisson regression."""
    # Holding each result keeps its id from being reused.
    exponents: dict[int, tuple[Any, Array]] = {}

    def exp(x: Any, **_: Any) -> Array:
        result = lax.exp(x)
        exponents[id(result)] = x, result
        return result

    def log(x: Any, **_: Any) -> Any:
        return exponents.get(id(x), [None])[0]

    def convert(x: Any, *, new_dtype: Any, **_: Any) -> Array | None:
        return x if x.dtype == new_dtype and id(x) in exponents else None

    def call(*operands: Any, call_jaxpr: Any, **_: Any) -> list[Array] | None:
        is_xlogy = call_jaxpr.debug_info.func_name == "xlogy" and len(operands) == 2
        exponent = log(operands[1]) if is_xlogy else None
        return None if exponent is None else [operands[0] * exponent]

    return {"exp": exp, "log": log, "convert_element_type": convert, "custom_jvp_call": call}


def _gather(operand: Any, indices: Any, **params: Any) -> Array | None:
    """Taking the only entry of an axis moves nothing."""
    numbers = params["dimension_numbers"]
    if math.prod(indices.shape[:-1]) != 1 or tuple(params["slice_sizes"]) != operand.shape:
        return None
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [size for axis, size in enumerate(operand.shape) if axis not in dropped]
    shape = [1] * (len(kept) + indices.ndim - 1)
    for axis, size in zip(numbers.offset_dims, kept, strict=True):
        shape[axis] = size
    return lax.reshape(operand, shape)


def _sum(operand: Any, *, axes: tuple[int, ...], **_: Any) -> Array | None:
    return lax.squeeze(operand, axes) if all(operand.shape[axis] == 1 for axis in axes) else None


def _solve(matrix: Any, sides: Any, *, left_side: bool, **options: Any) -> Array | None:
    """Multiply by the inverse, which is usually a function of theta alone."""
    if sides.size * matrix.shape[-1] > _MAX_TERMS_IN_ONE_ROW:
        return None
    identity = np.broadcast_to(np.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    inverse = lax.linalg.triangular_solve(matrix, identity, left_side=True, **options)
    left, right = (inverse, sides) if left_side else (sides, inverse)
    return jnp.sum(jnp.expand_dims(left, -1) * jnp.expand_dims(right, -3), axis=-2)
