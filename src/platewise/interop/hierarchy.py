"""Fit a `Hierarchy`, and give the answer in the shapes and supports that it declared."""

import dataclasses
import inspect
from typing import Any

import jax
import numpy as np

from platewise.errors import DataError, ModelError
from platewise.fitting import engine
from platewise.interop.result import HierarchyFit
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities, Hierarchy
from platewise.model.space import PyTree, Space


def fit(model: Hierarchy, data: Groups, **options: Any) -> HierarchyFit:
    """Run the engine on a model of the user's own."""
    _require_groups(data)
    arguments = ["z", "theta"] + ["covariates"] * (data.covariates is not None)
    try:
        inspect.signature(model.local_prior).bind(*arguments)
    except TypeError as error:
        raise ModelError(
            f"For these data, local_prior must take ({', '.join(arguments)})."
        ) from error
    result = engine.run(model, data, **options)
    assert result.model is not None
    reader = _Leaves(result.model, _layout(data))
    return HierarchyFit(result, reader, len(data.group), {"group": len(data.sizes)})


@dataclasses.dataclass(frozen=True)
class _Leaves:
    """Reads the engine's draws as the pytrees of a `Hierarchy`."""

    model: Densities
    layout: dict[str, tuple[int, ...]]

    def global_values(self, theta: np.ndarray) -> PyTree:
        return jax.tree.map(np.array, _constrain(self.model.global_density.space, theta))

    def local_values(self, theta: np.ndarray, z: np.ndarray) -> PyTree:
        points = z.transpose(0, 2, 1).reshape(-1, z.shape[1])
        draws = _constrain(self.model.local_density.space, points)
        return jax.tree.map(lambda x: np.array(x).reshape(len(z), -1, *x.shape[1:]), draws)

    def for_new(self, data: Any) -> tuple["_Leaves", Groups]:
        _require_groups(data)
        found = _layout(data)
        for name in self.layout | found:
            if name not in found:
                raise DataError(f"The new groups have no {name}, which the fitted ones had.")
            if name not in self.layout:
                raise DataError(f"The new groups have {name}, which the fitted ones had not.")
            if found[name] != self.layout[name]:
                raise DataError(
                    f"Each entry of the new {name} has shape {found[name]}, but in the fit it "
                    f"had shape {self.layout[name]}."
                )
        return self, data

    def dims(self, name: str, *, local: bool) -> dict[int, str]:
        return {0: "group"} if local else {}


def _require_groups(data: Any) -> None:
    if not isinstance(data, Groups):
        raise DataError(
            f"A Hierarchy is fitted to platewise.Groups(rows, group), not {type(data).__name__}."
        )


def _layout(data: Groups) -> dict[str, tuple[int, ...]]:
    return {
        name + jax.tree_util.keystr(path): leaf.shape[1:]
        for name, tree in (("rows", data.rows), ("covariates", data.covariates))
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


@jax.jit
def _constrain(space: Space, points: np.ndarray) -> PyTree:
    return jax.vmap(lambda point: space.constrain(space.packing.unravel(point))[0])(points)
