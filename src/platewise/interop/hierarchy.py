"""Fit or load a `Hierarchy`, and give the answer in the shapes and supports that it declared."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from platewise.errors import DataError, ModelError
from platewise.inference import driver
from platewise.interop import plain
from platewise.interop.readers import named_leaves
from platewise.interop.result import HierarchyFit
from platewise.interop.storage import Loaded, Saved
from platewise.io.archive import container, probes
from platewise.io.archive.container import Arrays, Contents
from platewise.io.archive.probes import Probe
from platewise.io.archive.schema import conformed
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities, Hierarchy, densities
from platewise.model.space import Space
from platewise.runtime.pytrees import PyTree

_DOCUMENT = {"layout": dict[str, tuple[int, ...]], "structure": list[Any] | None}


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
    result = driver.run(model, data, **options)
    assert result.model is not None
    reader = _Leaves(result.model, _layout(data), _MadeUp.of(data, result.model))
    counts = len(data.group), {"group": len(data.sizes)}
    return HierarchyFit.of(result, reader, *counts, functools.partial(load, model=model))


@jax.enable_x64()
def load(contents: Contents, model: Any) -> HierarchyFit:
    """Rebuild a saved fit around the model, once that is known to be the same."""
    if not isinstance(model, Hierarchy):
        raise ModelError("A file holds no code, so pass the Hierarchy that was fitted as model=.")
    saved, document = Saved.read(contents), conformed(contents.document, _DOCUMENT)
    own, probe = densities(model, ml=saved.ml), Probe.read("model", contents.arrays)
    trees = {}
    for level, density in (("theta", own.global_density), ("z", own.local_density)):
        names, leaves = zip(*saved.leaves[level], strict=True)
        start = model.global_start if level == "theta" else model.local_start
        start = jax.tree.map(np.asarray, start)
        shapes = [leaf.shape[1 + (level == "z") :] for leaf in leaves]
        wanted = list(zip(names, shapes, strict=True))
        if (found := [(name, x.shape) for name, x in named_leaves(start, level)]) != wanted:
            raise ModelError(
                f"The model's {level} is {dict(found)}, but the fit's is {dict(wanted)}."
            )
        trees[level] = jax.tree.unflatten(density.space.packing.structure, leaves)

    def check(tree: PyTree) -> None:
        probe.check(_code(own, jax.tree.structure(tree)), "The model")

    if (structure := document["structure"]) is not None:
        check(plain.rebuilt(structure, container.in_order("data", probe.inputs)))

    def for_new(data: Any) -> tuple[_Leaves, Groups, Densities]:
        _require_layout(data, document["layout"])
        # Rows of the user's own classes cannot be made up until there are some to copy.
        if structure is None:
            check((data.rows, data.covariates))
        return _Leaves(own, document["layout"], _MadeUp.of(data, own)), data, own

    groups = Loaded(saved, trees["z"], for_new)
    return HierarchyFit(saved.summary, trees["theta"], groups, functools.partial(load, model=model))


@dataclasses.dataclass(frozen=True)
class _MadeUp:
    """Rows and covariates for the probes, and the size of the longest group if that matters."""

    data: PyTree
    longest: int | None

    @staticmethod
    def of(data: Groups, model: Densities) -> _MadeUp:
        leaves, structure = jax.tree.flatten((data.rows, data.covariates))
        made = (probes.stand_ins(leaf, seed) for seed, leaf in enumerate(leaves))
        longest = int(data.sizes.max()) if model.local_density.whole_groups else None
        return _MadeUp(jax.tree.unflatten(structure, made), longest)

    def inputs(self) -> Arrays:
        inputs = container.numbered("data", jax.tree.leaves(self.data))
        if self.longest is not None:
            point, place = np.ogrid[: probes.COUNT, : self.longest]
            last = (self.longest - 1 - point) % self.longest
            members = (point + np.minimum(place, last)) % probes.COUNT
            inputs |= {"members": members.astype(np.uint8), "mask": place <= last}
        return inputs


def _code(model: Densities, structure: Any) -> probes.Code:
    """Return the three log densities, and theta and z on their supports."""
    local = model.local_density

    def code(inputs: Arrays) -> Any:
        def of_point(point: dict[str, Any]) -> dict[str, Any]:
            row, covariates = jax.tree.unflatten(structure, container.in_order("data", point))
            if "mask" in point:
                rows = jax.tree.unflatten(structure, container.in_order("data", inputs))[0]
                members = jax.tree.map(lambda x: jax.numpy.asarray(x)[point["members"]], rows)
                row = members, point["mask"]
            theta, log_prior = model.global_density(point["theta"])
            z = local.space.packing.unravel(point["z"])
            return {
                "global_prior": log_prior,
                "local_prior": local.log_prior(covariates, theta, z),
                "likelihood": local.log_likelihood(row, theta, z),
                "global_support": _flat(model.global_density.space, point["theta"]),
                "local_support": _flat(local.space, point["z"]),
            }

        return probes.at_each(of_point)(inputs)

    return code


def _flat(space: Space, point: Any) -> Any:
    leaves = jax.tree.leaves(space.constrain(space.packing.unravel(point))[0])
    return jax.numpy.concatenate([leaf.ravel() for leaf in leaves])


@dataclasses.dataclass(frozen=True)
class _Leaves:
    """Reads the engine's draws as the pytrees of a `Hierarchy`."""

    model: Densities
    layout: dict[str, tuple[int, ...]]
    made_up: _MadeUp

    def global_values(self, theta: np.ndarray) -> PyTree:
        return jax.tree.map(np.array, _constrain(self.model.global_density.space, theta))

    def local_values(self, theta: np.ndarray, z: np.ndarray) -> PyTree:
        points = z.transpose(0, 2, 1).reshape(-1, z.shape[1])
        draws = _constrain(self.model.local_density.space, points)
        return jax.tree.map(lambda x: np.array(x).reshape(len(z), -1, *x.shape[1:]), draws)

    def log_likelihoods(self, theta: np.ndarray, z: Callable[[], np.ndarray]) -> Arrays:
        return {}

    def for_new(self, data: Any) -> tuple[_Leaves, Groups]:
        _require_layout(data, self.layout)
        return self, data

    def dims(self, name: str, *, local: bool) -> dict[int, str]:
        return {0: "group"} if local else {}

    def record(self, theta: np.ndarray, z: np.ndarray) -> tuple[dict[str, Any], Arrays]:
        document = {"kind": "hierarchy", "layout": self.layout, "structure": None}
        with contextlib.suppress(plain.NotPlainError):
            document["structure"] = plain.described(self.made_up.data, [])
        inputs = self.made_up.inputs() | {"theta": theta, "z": z.astype(np.float64)}
        probe = Probe.of(_code(self.model, jax.tree.structure(self.made_up.data)), inputs)
        return document, probe.arrays("model")


def _require_layout(data: Any, layout: dict[str, tuple[int, ...]]) -> None:
    _require_groups(data)
    found = _layout(data)
    for name in layout | found:
        if name not in found:
            raise DataError(f"The new groups have no {name}, which the fitted ones had.")
        if name not in layout:
            raise DataError(f"The new groups have {name}, which the fitted ones had not.")
        if found[name] != layout[name]:
            raise DataError(
                f"Each entry of the new {name} has shape {found[name]}, but in the fit it "
                f"had shape {layout[name]}."
            )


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
