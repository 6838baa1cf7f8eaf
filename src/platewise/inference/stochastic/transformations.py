"""The gradient transformations that Optax lacks, and the schedule of every learning rate."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike
lazy import optax

from platewise.runtime.pytrees import PyTree

MOMENTUM = 0.9

_ROW_MEMORY, _GRAM_MEMORY = 0.95, 0.9
_GRAM_PERIOD, _GRAM_WARM_UP = 4, 20
# The size of Adam's steps under a noisy gradient, so that one learning rate suits both.
_ADAM_STEP = 0.2
_DAMPING = 0.01
_OVERFLOW = 1e15


def cosine_decay(done: np.ndarray | float) -> np.ndarray:
    """Fall from 1 to 0 as the share of the run that is done goes from 0 to 1."""
    return (1 + np.cos(np.pi * done)) / 2


def warm_up_cosine(warmed: np.ndarray, done: np.ndarray) -> np.ndarray:
    """Also rise until `warmed` is 1, as Adam's first steps are long whatever the gradient."""
    return np.minimum(warmed, 1) * cosine_decay(done)


class RunningNorm(NamedTuple):
    """The running mean of the gradient's norm, and whether the last gradient was left out."""

    norm: Array
    skipped: Array


def clip_by_running_norm(multiple: float) -> optax.GradientTransformation:
    """Limit a gradient to a `multiple` of the usual norm, and zero one that is not finite.

    The square of one outlier would stall Adam for a thousand steps.
    """

    def init(_: PyTree) -> RunningNorm:
        return RunningNorm(norm=jnp.zeros(()), skipped=jnp.zeros((), bool))

    def update(gradient: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        norm, usual = jnp.sqrt(optax.tree.vdot(gradient, gradient)), state.norm
        finite, limit = jnp.isfinite(norm), jnp.where(usual > 0, multiple * usual, jnp.inf)
        shrink = jnp.where(norm > limit, limit / norm, 1)
        norm = jnp.where(finite, norm * shrink, usual)
        usual = jnp.where(usual > 0, 0.9 * usual + 0.1 * norm, norm)
        clipped = jax.tree.map(lambda leaf: jnp.where(finite, leaf * shrink, 0), gradient)
        return clipped, RunningNorm(norm=usual, skipped=~finite)

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]


def scale_by_clipped_adam(multiple: float, **options: ArrayLike) -> optax.GradientTransformation:
    """Limit each entry to a `multiple` of Adam's root mean square, and zero one that overflowed.

    Where the groups have parameters of their own, one group's outlier then leaves the rest alone.
    """
    adam = optax.scale_by_adam(**options)  # type: ignore[arg-type]

    def clipped(gradient: Array, mean_square: Array) -> Array:
        limit = jnp.where(mean_square > 0, multiple * jnp.sqrt(mean_square), _OVERFLOW)
        return jnp.where(jnp.abs(gradient) < _OVERFLOW, jnp.clip(gradient, -limit, limit), 0)

    def update(gradient: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        return adam.update(jax.tree.map(clipped, gradient, state.nu), state)

    return optax.GradientTransformation(adam.init, update)  # type: ignore[arg-type]


class Whitening(NamedTuple):
    """For each matrix, the means of G, of its rows' squares and of G'G, and that's inverse root."""

    steps: Array
    mean: PyTree
    row_square: PyTree
    gram: PyTree
    root: PyTree


def scale_by_whitening() -> optax.GradientTransformation:
    """Whiten the inputs of matrices of weights. The state must first go through `refresh_roots`.

    A layer's inputs are strongly correlated, so Adam learns a few directions and starves the rest.
    With G the gradient, multiplying by the inverse root of the mean G'G serves them all (Shampoo's
    right factor: Gupta, Koren and Singer, 2018). Each row is then scaled as Adam scales a number.
    """

    def init(weights: PyTree) -> Whitening:
        mean = optax.tree.zeros_like(weights)
        rows, gram = jax.tree.map(lambda x: x[:, :1], mean), _grams(mean)
        return Whitening(steps=jnp.int32(0), mean=mean, row_square=rows, gram=gram, root=gram)

    def update(gradient: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        steps, blend = state.steps + 1, optax.tree.update_moment
        mean = blend(gradient, state.mean, MOMENTUM, 1)
        gram = lax.cond(
            (steps % _GRAM_PERIOD == 0) | (steps < _GRAM_WARM_UP),
            lambda: blend(_grams(gradient), state.gram, _GRAM_MEMORY, 1),
            lambda: state.gram,
        )
        momentum = optax.tree.bias_correction(mean, MOMENTUM, steps)
        direction = jax.tree.map(jnp.matmul, momentum, state.root)
        by_row = jax.tree.map(lambda x: jnp.mean((x / _ADAM_STEP) ** 2, 1)[:, None], direction)
        row_square = blend(by_row, state.row_square, _ROW_MEMORY, 1)
        unbiased = optax.tree.bias_correction(row_square, _ROW_MEMORY, steps)
        scaled = jax.tree.map(lambda x, square: x / (jnp.sqrt(square) + 1e-8), direction, unbiased)
        return scaled, state._replace(steps=steps, mean=mean, row_square=row_square, gram=gram)

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]


def _grams(matrices: PyTree) -> PyTree:
    return jax.tree.map(lambda matrix: matrix.T @ matrix, matrices)


def refresh_roots(state: PyTree) -> PyTree:
    """Work out the inverse roots in a chain's state again, on the host."""

    def inverse_root(gram: np.ndarray) -> np.ndarray:
        if not 0 < np.trace(gram := np.asarray(gram)) < np.inf:
            return np.eye(len(gram), dtype=gram.dtype)
        values, axes = np.linalg.eigh(gram / gram.diagonal().mean())
        return axes / np.sqrt(np.maximum(values, 0) + _DAMPING) @ axes.T

    def refreshed(part: Whitening) -> Whitening:
        return part._replace(root=jax.tree.map(inverse_root, part.gram))

    return map_parts(Whitening, refreshed, state)


def map_parts[Part](kind: type[Part], function: Callable[[Part], Part], state: PyTree) -> PyTree:
    """Apply a function to every part of a chain's state that is of one type."""

    def is_part(node: PyTree) -> bool:
        return isinstance(node, kind)

    return jax.tree.map(lambda x: function(x) if is_part(x) else x, state, is_leaf=is_part)
