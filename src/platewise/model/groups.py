"""Grouped data, checked once on the host."""

import dataclasses

import jax
import numpy as np
from numpy.typing import ArrayLike

from platewise.errors import DataError
from platewise.model.alignment import require_same_order
from platewise.runtime.pytrees import PyTree


@dataclasses.dataclass(frozen=True, init=False)
class Groups:
    """Rows of data, and the group that each belongs to.

    Args:
        rows: A data frame, or a pytree of arrays whose first axis is the row. The fit computes
            in single precision if every floating-point array is float32, and otherwise in double.
        group: Each row's group, numbered from 0, in any order. Every number up to the
            largest must have a row.
        covariates: An optional pytree of arrays whose first axis is the group, for the
            local prior.
    """

    rows: PyTree
    group: np.ndarray
    covariates: PyTree
    sizes: np.ndarray

    def __init__(self, rows: PyTree, group: ArrayLike, covariates: PyTree = None) -> None:
        by_path = jax.tree.leaves_with_path(rows)
        named = {"rows" + jax.tree_util.keystr(path): leaf for path, leaf in by_path}
        require_same_order(named | {"group": group})
        codes = np.asarray(group)
        sizes = _sizes(codes)
        object.__setattr__(self, "rows", _arrays(rows, len(codes), "rows"))
        object.__setattr__(self, "group", codes)
        object.__setattr__(self, "covariates", _arrays(covariates, len(sizes), "covariates"))
        object.__setattr__(self, "sizes", sizes)
        if not jax.tree.leaves(self.rows):
            raise DataError("rows holds no arrays.")

    @property
    def dtype(self) -> type:
        leaves = jax.tree.leaves((self.rows, self.covariates))
        floats = {leaf.dtype for leaf in leaves if leaf.dtype.kind == "f"}
        return np.float32 if floats == {np.dtype(np.float32)} else np.float64

    def order(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows' indices sorted stably by group, and where each group starts."""
        count = len(self.group)
        # Distinct keys need no stable sort, which is many times slower.
        keys = self.group.astype(np.int64) * count + np.arange(count)
        keys.sort()
        return keys % count, np.cumsum(self.sizes) - self.sizes

    def whole(self) -> Groups:
        """Make each group a single row that holds all its rows and their mask."""
        order, starts = self.order()
        position = np.arange(self.sizes.max())
        index = order[starts[:, None] + np.minimum(position, self.sizes[:, None] - 1)]
        rows = jax.tree.map(lambda leaf: leaf[index], self.rows)
        mask = position < self.sizes[:, None]
        return Groups((rows, mask), np.arange(len(self.sizes)), self.covariates)


def _sizes(codes: np.ndarray) -> np.ndarray:
    hint = "Number the groups with numpy.unique(labels, return_inverse=True)."
    if codes.size == 0:
        raise DataError("The data have no rows.")
    if codes.ndim != 1 or codes.dtype.kind not in "iu":
        raise DataError(
            f"group must be a vector of integers, not {codes.dtype}{codes.shape}. {hint}"
        )
    if codes.min() < 0 or codes.max() >= len(codes):
        raise DataError(f"group runs from {codes.min()} to {codes.max()}, leaving gaps. {hint}")
    sizes = np.bincount(codes.astype(np.intp))
    if not sizes.all():
        raise DataError(f"Group {np.argmin(sizes)} has no rows. {hint}")
    return sizes


def _arrays(tree: PyTree, length: int, name: str) -> PyTree:
    def checked(path: tuple, leaf: ArrayLike) -> np.ndarray:
        array, label = np.asarray(leaf), name + jax.tree_util.keystr(path)
        if array.dtype.kind not in "biuf":
            raise DataError(f"{label} must hold numbers, not {array.dtype}.")
        if array.shape[:1] != (length,):
            raise DataError(f"{label} has shape {array.shape}, but its length must be {length}.")
        return array

    is_frame = hasattr(tree, "columns")
    return jax.tree.map_with_path(checked, {c: tree[c] for c in tree.columns} if is_frame else tree)
