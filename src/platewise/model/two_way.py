"""A matrix stored both ways, for products whose gradient is taken many times.

The gradient multiplies by the transpose, and XLA is far slower when it transposes on the way.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


class TwoWay(NamedTuple):
    """Its products round the other factor to the matrix's type, and add up in that factor's."""

    matrix: Array
    transposed: Array

    @staticmethod
    def of(matrix: Any, dtype: Any) -> TwoWay:
        transposed = lax.optimization_barrier(lax.stop_gradient(matrix).T.astype(dtype))
        return TwoWay(matrix.astype(dtype), transposed)

    def __matmul__(self, columns: Any) -> Array:
        return _times(self.matrix, self.transposed, columns)


def product(matrix: Any, columns: Any) -> Array:
    return jnp.dot(matrix, columns.astype(matrix.dtype), preferred_element_type=columns.dtype)


@jax.custom_vjp
def _times(matrix: Any, transposed: Any, columns: Any) -> Array:
    return product(matrix, columns)


def _backward(kept: tuple[Any, Any], change: Array) -> tuple[Array, None, Array]:
    transposed, columns = kept
    return (change @ columns.T).astype(transposed.dtype), None, product(transposed, change)


_times.defvjp(
    lambda matrix, transposed, columns: (product(matrix, columns), (transposed, columns)), _backward
)
