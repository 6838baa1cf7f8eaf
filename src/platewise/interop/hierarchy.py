"""Fit or load a `Hierarchy`, and give the answer in the shapes and supports that it declared."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from platewise.errors import DataError, ModelError
from platewise.inference import driver
from platewise.interop import pytree_json
from platewise.interop.front_end import FrontEnd, named_leaves
from platewise.interop.result import HierarchyFit
from platewise.interop.storage import Live, Saved
from platewise.io.archive import container, probes
from platewise.io.archive.container import Arrays, Contents
from platewise.io.archive.schema import conformed
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities, Hierarchy, densities
from platewise.model.space import Space
from platewise.runtime.pytrees import PyTree

Layout = dict[str, tuple[int, ...]]
"""The shape of one entry of each array of the data."""

_DOCUMENT = {"layout": Layout, "structure": list[Any] | None}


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
    live = Live(result, _Leaves.of(result.model, data))
    front_end = _front_end(model, result.model, _layout(data), unchecked={})
    return HierarchyFit.of(live, front_end, len(data.group), {"group": len(data.sizes)})


@jax.enable_x64()
def load(contents: Contents, model: Any) -> HierarchyFit:
    """Rebuild a saved fit around the model, once that is known to be the same."""
    if not isinstance(model, Hierarchy):
        raise ModelError("A file holds no code, so pass the Hierarchy that was fitted as model=.")
    saved, document = Saved.read(contents), conformed(contents.document, _DOCUMENT)
    density = densities(model, ml=saved.ml)._replace(local_start=saved.local_start)
    theta = _like(model.global_start, saved.theta, "theta", leading=1)
    saved = dataclasses.replace(saved, z=_like(model.local_start, saved.z, "z", leading=2))
    unchecked = contents.arrays
    # Rows of the user's own classes cannot be made up until there are some to copy.
    if (structure := document["structure"]) is not None:
        code = _code(density, functools.partial(pytree_json.decode, structure))
        probes.check("model", code, contents.arrays, "The model")
        unchecked = {}
    front_end = _front_end(model, density, document["layout"], unchecked)
    return HierarchyFit(saved.summary, theta, saved, front_end)


def _like(start: PyTree, draws: Arrays, level: str, *, leading: int) -> PyTree:
    """Put draws, which have some `leading` axes, in a pytree like the model's start."""
    start = jax.tree.map(np.asarray, start)
    found = {name: leaf.shape for name, leaf in named_leaves(start, level)}
    wanted = {name: leaf.shape[leading:] for name, leaf in draws.items()}
    if list(found.items()) != list(wanted.items()):
        raise ModelError(f"The model's {level} is {found}, but the fit's is {wanted}.")
    return jax.tree.unflatten(jax.tree.structure(start), draws.values())


def _front_end(model: Hierarchy, density: Densities, layout: Layout, unchecked: Arrays) -> FrontEnd:
    """`unchecked` has a file's probes, if they had to wait for data."""

    def prepare(data: Any) -> tuple[_Leaves, Densities, Groups]:
        _require_layout(data, layout)
        reader = _Leaves.of(density, data)
        probes.check("model", reader.code(), unchecked, "The model")
        return reader, density, data

    return FrontEnd(prepare=prepare, load=functools.partial(load, model=model))


def _code(model: Densities, unflatten: Callable[[list], PyTree]) -> probes.Code:
    """Return the three log densities, and theta and z on their supports.

    `unflatten` makes the rows and the covariates of their arrays.
    """
    local = model.local_density

    def code(inputs: Arrays) -> Any:
        def of_point(point: dict[str, Any]) -> dict[str, Any]:
            row, covariates = unflatten(container.in_order("data", point))
            if "mask" in point:
                rows, _ = unflatten(container.in_order("data", inputs))
                row = jax.tree.map(lambda x: jnp.asarray(x)[point["members"]], rows), point["mask"]
            theta, log_prior = model.global_density(point["theta"])
            z = local.space.packing.unravel(point["z"])
            return {
                "global_prior": log_prior,
                "local_prior": local.log_prior(covariates, theta, z),
                "likelihood": local.log_likelihood(row, theta, z),
                "global_support": model.global_density.space.flat_values(point["theta"]),
                "local_support": local.space.flat_values(point["z"]),
            }

        return probes.at_each(of_point)(inputs)

    return code


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Leaves:
    """Reads the engine's draws as the pytrees of a `Hierarchy`.

    The probes use the `synthetic` rows and covariates, and the size of the `longest` group.
    """

    model: Densities
    layout: Layout
    synthetic: PyTree
    longest: int

    @staticmethod
    def of(model: Densities, data: Groups) -> _Leaves:
        leaves, structure = jax.tree.flatten((data.rows, data.covariates))
        made = structure.unflatten(probes.synthetic_rows(x, seed) for seed, x in enumerate(leaves))
        return _Leaves(model=model, layout=_layout(data), synthetic=made, longest=data.sizes.max())

    def global_values(self, theta: np.ndarray) -> PyTree:
        return jax.tree.map(np.array, _constrain(self.model.global_density.space, theta))

    def local_values(self, theta: np.ndarray, z: np.ndarray) -> PyTree:
        points = z.transpose(0, 2, 1).reshape(-1, z.shape[1])
        draws = _constrain(self.model.local_density.space, points)
        return jax.tree.map(lambda x: np.array(x).reshape(len(z), -1, *x.shape[1:]), draws)

    def log_likelihoods(self, theta: np.ndarray, z: Callable[[], np.ndarray]) -> Arrays:
        return {}

    def dims(self, name: str, *, local: bool) -> dict[int, str]:
        return {0: "group"} if local else {}

    def code(self) -> probes.Code:
        return _code(self.model, jax.tree.structure(self.synthetic).unflatten)

    def record(self, theta: np.ndarray, z: np.ndarray) -> tuple[dict[str, Any], Arrays]:
        document = {"kind": "hierarchy", "layout": self.layout, "structure": None}
        with contextlib.suppress(pytree_json.EncodingError):
            document["structure"] = pytree_json.encode(self.synthetic, [])
        inputs = container.numbered("data", jax.tree.leaves(self.synthetic))
        inputs |= {"theta": theta, "z": z.astype(np.float64)}
        if self.model.local_density.whole_groups:
            # Each point has a group of another size, padded with copies of its last row.
            point, place = np.ogrid[: probes.COUNT, : self.longest]
            last = (self.longest - 1 - point) % self.longest
            members = (point + np.minimum(place, last)) % probes.COUNT
            inputs |= {"members": members.astype(np.uint8), "mask": place <= last}
        return document, probes.record("model", self.code(), inputs)


def _require_layout(data: Any, layout: Layout) -> None:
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


def _layout(data: Groups) -> Layout:
    return {
        name + jax.tree_util.keystr(path): leaf.shape[1:]
        for name, tree in (("rows", data.rows), ("covariates", data.covariates))
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


@jax.jit
def _constrain(space: Space, points: np.ndarray) -> PyTree:
    return jax.vmap(space.values)(points)
