"""Elementwise stand-ins for operations that are slow on thousands of tiny arrays.

A model cut down to one row still gathers from a table of one group, and multiplies matrices of
one row. Over lanes and particles each would be a library call, which nothing fuses with.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from platewise.interop.numpyro.graph import Graph
from platewise.model import products

_MAX_PRODUCTS = 2**14


def simplified(graph: Graph) -> Graph:
    """Return a graph of the same function, with the stand-ins."""
    rules = {"gather": _gather, "dot_general": _dot, "triangular_solve": _solve, "reduce_sum": _sum}
    inputs = {name: graph.types[slot] for name, slot in graph.inputs.items()}
    return Graph.of(lambda values: graph(values, rules | _logarithms()), inputs).only(graph.outputs)


def _logarithms() -> dict[str, Any]:
    """Return rules that take the logarithm of exp(x) to be x, as in a Poisson regression."""
    # Holding each result keeps its id from being reused.
    exponents: dict[int, tuple[Array, Array]] = {}

    def exp(x: Array, **_: Any) -> Array:
        result = lax.exp(x)
        exponents[id(result)] = x, result
        return result

    def log(x: Array, **_: Any) -> Array | None:
        return exponents.get(id(x), [None])[0]

    def convert(x: Array, *, new_dtype: Any, **_: Any) -> Array | None:
        return x if x.dtype == new_dtype and id(x) in exponents else None

    def call(*operands: Array, call_jaxpr: Any, **_: Any) -> list[Array] | None:
        is_xlogy = call_jaxpr.debug_info.func_name == "xlogy" and len(operands) == 2
        exponent = log(operands[1]) if is_xlogy else None
        return None if exponent is None else [operands[0] * exponent]

    return {"exp": exp, "log": log, "convert_element_type": convert, "custom_jvp_call": call}


def _gather(operand: Array, indices: Array, **params: Any) -> Array | None:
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


def _sum(operand: Array, *, axes: tuple[int, ...], **_: Any) -> Array | None:
    return lax.squeeze(operand, axes) if all(operand.shape[axis] == 1 for axis in axes) else None


def _dot(left: Array, right: Array, **params: Any) -> Array | None:
    return products.elementwise(left, right, _MAX_PRODUCTS, **params)


def _solve(matrix: Array, sides: Array, *, left_side: bool, **options: Any) -> Array | None:
    """Multiply by the inverse, which is usually a function of theta alone."""
    if sides.size * matrix.shape[-1] > _MAX_PRODUCTS:
        return None
    identity = np.broadcast_to(np.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    inverse = lax.linalg.triangular_solve(matrix, identity, left_side=True, **options)
    left, right = (inverse, sides) if left_side else (sides, inverse)
    return jnp.sum(jnp.expand_dims(left, -1) * jnp.expand_dims(right, -3), axis=-2)
