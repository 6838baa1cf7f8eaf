"""Run the programs of `rows` at a rounded number of rows, so that similar data share them."""

from collections.abc import Callable

import jax
import numpy as np
from jax.tree_util import Partial

from platewise.integrate.ep import rows
from platewise.model.latent_gaussian import LatentGaussian
from platewise.model.layout import round_up
from platewise.runtime.compilation import jit
from platewise.runtime.pytrees import PyTree

# On fewer rows single precision would save little, and the search would end less exactly.
_MAX_DOUBLE_ROWS = 20_000


class Runner:
    """The rows of a model, on the device. The padding repeats the last of them.

    Attributes:
        is_real: Which rows are not padding.
    """

    def __init__(self, model: LatentGaussian) -> None:
        self._count = len(model.fixed)
        is_single = model.allows_single and self._count > _MAX_DOUBLE_ROWS
        self.dtype = np.float32 if is_single else np.float64
        self.is_real = np.arange(round_up(self._count)) < self._count
        with jax.enable_x64():
            data = jax.device_put(self.padded(model.rows))
        self._likelihood = Partial(rows.of_every_row, Partial(model.row_likelihood), data)

    def padded(self, tree: PyTree, length: int | None = None) -> PyTree:
        """Lengthen the first axis of each array, and put real numbers in the rows' precision."""

        def lengthened(leaf: np.ndarray) -> np.ndarray:
            dtype = self.dtype if leaf.dtype == np.float64 else leaf.dtype
            found = np.empty((length or len(self.is_real), *leaf.shape[1:]), dtype)
            found[: len(leaf)], found[len(leaf) :] = leaf, leaf[-1]
            return found

        return jax.tree.map(lengthened, tree)

    def __call__(
        self, program: Callable[..., PyTree], extras: np.ndarray, *arguments: PyTree
    ) -> PyTree:
        """Run a program on arguments that are already padded."""
        with jax.enable_x64():
            found = jit(program)(self._likelihood, extras.astype(self.dtype), *arguments)
        return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), found)

    def by_row(
        self, program: Callable[..., PyTree], extras: np.ndarray, by_row: tuple, *shared: PyTree
    ) -> PyTree:
        """Run one whose results, like its arguments `by_row`, have an entry for each row."""
        found = self(program, extras, *self.padded(by_row), *shared)
        return jax.tree.map(lambda leaf: leaf[: self._count], found)
