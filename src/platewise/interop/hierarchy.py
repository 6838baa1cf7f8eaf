"""Fit a `Hierarchy`, and give the answer in the shapes and supports that it declared."""

import inspect
from typing import Any

import jax
import numpy as np

from platewise.errors import DataError, ModelError, require_whole_number
from platewise.fitting import engine
from platewise.model.groups import Groups
from platewise.model.hierarchy import Hierarchy
from platewise.model.space import PyTree, Space
from platewise.report.fit import Fit
from platewise.report.summary import Summary, describe


class HierarchyFit(Fit):
    """What `platewise.fit` returns for a `Hierarchy`."""

    def __init__(self, result: engine.Result, data: Groups) -> None:
        self._result, space = result, result.model.global_density.space
        self._draws = _constrain(space, result.draws)
        parameters = {name: describe(column) for name, column in _by_name(self._draws).items()}
        if result.tier == "maximum":
            at_maximum = _by_name(_constrain(space, result.centre[None]))
            for name, [value] in at_maximum.items():
                parameters[name] = parameters[name]._replace(estimate=float(value))
        self._summary = Summary(
            model={},
            rows=len(data.group),
            groups={"group": len(data.sizes)},
            parameters=parameters,
            **result.outcome(),
        )

    def draws(self) -> PyTree:
        """Return equally weighted draws of theta, on a new first axis of each leaf.

        They are of the posterior or, with `ml`, of the estimate's Gaussian approximation.
        """
        return jax.tree.map(np.copy, self._draws)

    def local_draws(self, num_draws: int = 1000, *, seed: int = 0) -> PyTree:
        """Return draws of every group's z, with leaves of shape (draw, group, ...).

        Draw s belongs with draw s of `draws`.
        """
        result = self._result
        require_whole_number("num_draws", num_draws, least=1, most=len(result.draws))
        flat = result.local_draws(seed, num_draws)
        points = flat.transpose(0, 2, 1).reshape(-1, flat.shape[1])
        draws = _constrain(result.model.local_density.space, points)
        return jax.tree.map(lambda leaf: leaf.reshape(num_draws, -1, *leaf.shape[1:]), draws)


def fit(model: Hierarchy, data: Groups, **options: Any) -> HierarchyFit:
    """Run the engine on a model of the user's own."""
    if not isinstance(data, Groups):
        raise DataError(
            f"A Hierarchy is fitted to platewise.Groups(rows, group), not {type(data).__name__}."
        )
    arguments = ["z", "theta"] + ["covariates"] * (data.covariates is not None)
    try:
        inspect.signature(model.local_prior).bind(*arguments)
    except TypeError as error:
        raise ModelError(
            f"For these data, local_prior must take ({', '.join(arguments)})."
        ) from error
    return HierarchyFit(engine.run(model, data, **options), data)


def _constrain(space: Space, points: np.ndarray) -> PyTree:
    with jax.enable_x64():
        convert = jax.vmap(lambda point: space.constrain(space.packing.unravel(point))[0])
        return jax.tree.map(np.asarray, jax.jit(convert)(points))


def _by_name(draws: PyTree) -> dict[str, np.ndarray]:
    columns = {}
    for path, leaf in jax.tree.leaves_with_path(draws):
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "theta"
        for index in np.ndindex(leaf.shape[1:]):
            suffix = f"[{','.join(map(str, index))}]" if index else ""
            columns[name + suffix] = leaf[(slice(None), *index)]
    return columns
