"""The log normaliser of a logit, in a form that is smooth and quick."""

import functools
from collections.abc import Callable
from typing import Any


@functools.cache
def fast_softplus() -> Callable[[Any], Any]:
    """Return log(1 + exp(x)), from one exp and one log. `jax.nn.softplus` is slower.

    It is made on demand, since predicting from a saved fit does not import JAX.
    """
    import jax
    import jax.numpy as jnp

    @jax.custom_jvp
    def softplus(x: Any) -> Any:
        return jnp.maximum(x, 0) + jnp.log(1 + jnp.exp(-jnp.abs(x)))

    softplus.defjvps(lambda tangent, _, x: tangent * jax.lax.logistic(x))
    return softplus
