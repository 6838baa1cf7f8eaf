"""The direction of a step: Adam's, or for a matrix of weights, one with its inputs whitened.

A layer's inputs are strongly correlated, so Adam learns a few directions and starves the rest. With
G the gradient, multiplying by the inverse root of the mean G'G serves them all (Shampoo's right
factor: Gupta, Koren and Singer, 2018). Each row is then scaled as Adam scales a number.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
lazy import optax

from platewise.runtime.pytrees import PyTree
from platewise.runtime.stacks import SEGMENT

_MOMENTUM = 0.9
_MEMORY, _ROW_MEMORY, _GRAM_MEMORY = 0.99, 0.95, 0.9
_GRAM_PERIOD, _YOUNG = 4, 20
# The size of Adam's steps under a noisy gradient, so that one learning rate suits both.
_STEP = 0.2
_DAMPING = 0.01
# Beyond this many inputs, whitening costs more than the gradient.
_MAX_INPUTS = 1024


class RunningMeans(NamedTuple):
    """The running means for one array. Without `gram` and its inverse `root`, they are Adam's."""

    count: Any
    mean: Any
    square: Any
    gram: Any = None
    root: Any = None

    @staticmethod
    def first(values: np.ndarray, whiten: bool) -> RunningMeans:
        count, mean, square = np.zeros((), np.int32), np.zeros_like(values), np.zeros_like(values)
        if not (whiten and values.ndim == 2 and values.shape[1] <= _MAX_INPUTS):
            return RunningMeans(count, mean, square)
        identity = np.eye(values.shape[1], dtype=values.dtype)
        return RunningMeans(count, mean, square[:, :1], 0 * identity, identity)

    def updated(self, gradient: Array) -> tuple[Array, RunningMeans]:
        """Return the direction, whose entries are of order one, and the new means."""
        if self.gram is None:
            adam, means = optax.scale_by_adam(_MOMENTUM, _MEMORY), optax.ScaleByAdamState(*self[:3])
            direction, means = adam.update(gradient, means)
            return direction, RunningMeans(*means)  # type: ignore[return-value]
        count, mean = self.count + 1, _blend(self.mean, gradient, _MOMENTUM)
        gram = lax.cond(
            (count % _GRAM_PERIOD == 0) | (count < _YOUNG),
            lambda: _blend(self.gram, gradient.T @ gradient, _GRAM_MEMORY),
            lambda: self.gram,
        )
        age = count.astype(gradient.dtype)
        direction = mean / (1 - _MOMENTUM**age) @ self.root
        by_row = jnp.mean((direction / _STEP) ** 2, 1, keepdims=True)
        square = _blend(self.square, by_row, _ROW_MEMORY)
        size = jnp.sqrt(square / (1 - _ROW_MEMORY**age)) + 1e-8
        return direction / size, RunningMeans(count, mean, square, gram, self.root)

    def refreshed(self) -> RunningMeans:
        """Work out the root again, on the host."""
        if self.gram is None or not 0 < np.trace(gram := np.asarray(self.gram)) < np.inf:
            return self
        values, axes = np.linalg.eigh(gram / gram.diagonal().mean())
        return self._replace(root=axes / np.sqrt(np.maximum(values, 0) + _DAMPING) @ axes.T)


def _blend(old: Array, new: Array, memory: float) -> Array:
    return memory * old + (1 - memory) * new


def renewed(moments: PyTree, step: int) -> tuple[PyTree, int]:
    """Refresh the roots at steps 1, 2, 4 and so on, and then regularly. Say when to come again."""
    each, structure = jax.tree.flatten(moments, lambda node: isinstance(node, RunningMeans))
    if all(own.gram is None for own in each):
        return moments, SEGMENT
    gap = min(1 << max(step, 1).bit_length() - 1, SEGMENT)
    if step % gap == 0:
        moments = structure.unflatten([own.refreshed() for own in each])
    return moments, gap - step % gap


def directions(gradient: PyTree, moments: PyTree) -> tuple[PyTree, PyTree]:
    """Update the `RunningMeans` of every array in a tree."""
    both = jax.tree.map(lambda leaf, own: own.updated(leaf), gradient, moments)
    direction, moments = (jax.tree.map(lambda _, x, i=i: x[i], gradient, both) for i in (0, 1))
    return direction, moments
