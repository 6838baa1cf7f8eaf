"""What a `Hierarchy` and a NumPyro model each give to the fit that they share."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from platewise.io.archive.container import Arrays
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities
from platewise.report.fit import Rebuild
from platewise.runtime.pytrees import PyTree


class Reader(Protocol):
    """Turns the engine's flat, unconstrained draws into the model's variables."""

    def global_values(self, theta: np.ndarray) -> PyTree:
        """Read theta, given as (draw, coordinate)."""
        ...

    def local_values(self, theta: np.ndarray, z: np.ndarray) -> PyTree:
        """Read z, given as (draw, coordinate, group)."""
        ...

    def log_likelihoods(self, theta: np.ndarray, z: Callable[[], np.ndarray]) -> Arrays:
        """Return each observation's, by site, if there are sites and they are not too large."""
        ...

    def dims(self, name: str, *, local: bool) -> dict[int, str]:
        """Name those axes of one draw of a variable that have a meaning."""
        ...

    def record(self, theta: np.ndarray, z: np.ndarray) -> tuple[dict[str, Any], Arrays]:
        """Return its part of a file, with probes at these points, given as (point, coordinate)."""
        ...


class FrontEnd(NamedTuple):
    """What a fit, whether fresh or loaded, does with the user's code.

    Attributes:
        prepare: Checks the data of new groups. It returns their reader, model and data.
        load: Reads a file of the fit, as a pickle does.
    """

    prepare: Callable[[Any], tuple[Reader, Densities, Groups]]
    load: Rebuild


@contextlib.contextmanager
def numpy_promotion() -> Iterator[None]:
    """Let a model broadcast and mix dtypes as NumPy would, however strict JAX has been made."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def named_leaves(draws: PyTree, root: str) -> list[tuple[str, np.ndarray]]:
    """Name the leaves by their paths. A dictionary keeps its order, which JAX would sort."""
    paths = jax.tree.leaves_with_path(draws)
    if isinstance(draws, dict):
        paths.sort(key=lambda each: list(draws).index(each[0][0].key))
    return [(jax.tree_util.keystr(at, simple=True, separator=".") or root, x) for at, x in paths]


def first(draws: PyTree, count: int) -> PyTree:
    """Copy the first draws. A dictionary keeps its order."""
    some = jax.tree.map(lambda leaf: leaf[:count].copy(), draws)
    return {key: some[key] for key in draws} if type(draws) is dict else some
