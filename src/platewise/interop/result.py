"""A fitted `Hierarchy` or NumPyro model."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import jax
import numpy as np

from platewise.errors import require_whole_number
from platewise.fitting import engine
from platewise.model.groups import Groups
from platewise.model.space import PyTree
from platewise.report import arviz
from platewise.report.fit import Fit
from platewise.report.summary import Summary, describe

if TYPE_CHECKING:
    import xarray


class Reader(Protocol):
    """Turns the engine's flat, unconstrained draws into a model's own terms."""

    def global_values(self, theta: np.ndarray) -> PyTree:
        """Read theta, given as (draw, coordinate)."""
        ...

    def local_values(self, theta: np.ndarray, z: np.ndarray) -> PyTree:
        """Read z, given as (draw, coordinate, group)."""
        ...

    def for_new(self, data: Any) -> tuple["Reader", Groups]:
        """Check the data of new groups. Return their reader, and the data for the engine."""
        ...

    def dims(self, name: str, *, local: bool) -> dict[int, str]:
        """Name those axes of one draw of a variable that have a meaning."""
        ...


class HierarchyFit(Fit):
    """What `platewise.fit` returns for a `Hierarchy` or a NumPyro model."""

    def __init__(
        self, result: engine.Result, reader: Reader, num_rows: int, groups: dict[str, int]
    ) -> None:
        self._result, self._reader = result, reader
        with jax.enable_x64():
            values = reader.global_values(np.vstack([result.centre, result.draws]))
        self._draws, parameters = _select(values, slice(1, None)), {}
        for name, column in _columns(values).items():
            parameters[name] = describe(column[1:])
            if result.tier == "maximum":
                parameters[name] = parameters[name]._replace(estimate=float(column[0]))
        self._summary = Summary(
            model={}, rows=num_rows, groups=groups, parameters=parameters, **result.outcome()
        )

    def draws(self) -> PyTree:
        """Return equally weighted draws of theta, on a new first axis of each leaf.

        They are of the posterior or, with `ml`, of the estimate's Gaussian approximation. For a
        NumPyro model they are a dictionary of its global sites, deterministic ones included.
        """
        return jax.tree.map(np.copy, self._draws)

    def local_draws(self, num_draws: int = 1000, data: Any = None, *, seed: int = 0) -> PyTree:
        """Return draws of every group's z. Draw s belongs with draw s of `draws`.

        For a `Hierarchy` the leaves have shape (draw, group, ...). For a NumPyro model the result
        is a dictionary of the groups' sites, deterministic ones included, in the model's shapes.

        Args:
            num_draws: How many, at most as many as `draws` gives.
            data: New groups, in the form that the fit took. Their z is drawn given their own
                rows and the fitted theta, which they do not update.
            seed: Seeds the draws.
        """
        result, reader, new = self._result, self._reader, None
        require_whole_number("num_draws", num_draws, least=1, most=len(result.draws))
        require_whole_number("seed", seed, least=0)
        with jax.enable_x64(), jax.numpy_rank_promotion("allow"):
            if data is not None:
                reader, new = reader.for_new(data)
            z = result.local_draws(seed, num_draws, new)
            return reader.local_values(result.draws[:num_draws], z)

    def to_arviz(
        self,
        num_draws: int = 1000,
        *,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        seed: int = 0,
    ) -> "xarray.DataTree":
        """Return joint draws of theta and every z, as one chain in a `posterior` group.

        Args:
            num_draws: How many, at most as many as `draws` gives.
            coords: Labels for some dimensions. The groups' is their plate's name, or `group`.
            dims: For some variables, a name for each axis of one draw.
            seed: Seeds the draws of z.
        """
        z = _leaves(self.local_draws(num_draws, seed=seed), "z")
        theta = _leaves(_select(self._draws, slice(num_draws)), "theta")
        variables = {
            name: arviz.Variable(draws, self._reader.dims(name, local=False))
            for name, draws in theta.items()
        }
        for name, draws in z.items():
            unique = f"z.{name}" if name in theta else name
            variables[unique] = arviz.Variable(draws, self._reader.dims(name, local=True))
        return arviz.tree(self._summary, {"posterior": variables}, {}, coords, dims)


def _select(draws: PyTree, which: slice) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[which].copy(), draws)


def _leaves(draws: PyTree, root: str) -> dict[str, np.ndarray]:
    """Name the leaves by their paths. A dictionary keeps its order, which JAX would sort."""
    paths = jax.tree.leaves_with_path(draws)
    if isinstance(draws, dict):
        paths.sort(key=lambda each: list(draws).index(each[0][0].key))
    return {jax.tree_util.keystr(path, simple=True, separator=".") or root: x for path, x in paths}


def _columns(draws: PyTree) -> dict[str, np.ndarray]:
    columns = {}
    for name, leaf in _leaves(draws, "theta").items():
        for index in np.ndindex(leaf.shape[1:]):
            suffix = f"[{','.join(map(str, index))}]" if index else ""
            columns[name + suffix] = leaf[(slice(None), *index)].astype(np.float64)
    return columns
