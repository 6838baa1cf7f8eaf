"""Draws as the `xarray.DataTree` that ArviZ reads."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy import xarray

from platewise.errors import ModelError, nearest
from platewise.report.summary import Summary

OBSERVED = "observed_data"
MAX_ROWS_UNASKED = 20_000
"""Up to this many, a tree has every observation's log-likelihood."""
_SAMPLE_DIMS = ("chain", "draw")


class Variable(NamedTuple):
    """Draws on the first axis, and names for some axes of one draw."""

    draws: np.ndarray
    dims: dict[int, str]


def tree(
    summary: Summary,
    groups: dict[str, dict[str, Variable]],
    labels: Mapping[str, Any],
    coords: Mapping[str, Any] | None,
    dims: Mapping[str, Sequence[str]] | None,
) -> xarray.DataTree:
    """Build the tree. The user's `coords` and `dims` override `labels` and the variables' own.

    The draws are one chain. Cut into several, they would give an R-hat that means nothing. The
    `OBSERVED` group's variables have one draw.
    """
    coords, dims = coords or {}, dims or {}
    every = [(group, *each) for group, x in groups.items() for each in x.items()]
    variables = dict.fromkeys(name for _, name, _ in every)
    for name in dims.keys() - variables.keys():
        raise ModelError(f"dims names {name!r}, which is no variable. {nearest(name, variables)}")
    axes = {(group, name): _axes(name, x, dims.get(name)) for group, name, x in every}
    sizes: dict[str, int] = {}
    for group, name, variable in every:
        for dim, size in zip(axes[group, name], variable.draws.shape[1:], strict=True):
            if sizes.setdefault(dim, size) != size:
                raise ModelError(
                    f"The dimension {dim!r} has {size} entries in {name!r}, but {sizes[dim]} in "
                    "another variable."
                )
    for dim, values in coords.items():
        if dim not in sizes:
            raise ModelError(f"coords names {dim!r}, which is no dimension. {nearest(dim, sizes)}")
        if np.shape(values) != (sizes[dim],):
            raise ModelError(
                f"coords must give {sizes[dim]} labels for {dim!r}, not shape {np.shape(values)}."
            )

    def as_variable(name: str) -> str:
        return _without_slash(name) + "_" * (name in _SAMPLE_DIMS)

    def as_dim(name: str) -> str:
        return _without_slash(name) + "_dim" * (name in variables or name in _SAMPLE_DIMS)

    def dataset(group: str) -> xarray.Dataset:
        members, known = groups[group], {**labels, **coords}
        draws = np.arange(len(next(iter(members.values())).draws))
        used = {dim: known.get(dim, range(sizes[dim])) for x in members for dim in axes[group, x]}
        found = xarray.Dataset(
            {
                as_variable(name): ((*_SAMPLE_DIMS, *map(as_dim, axes[group, name])), x.draws[None])
                for name, x in members.items()
            },
            {"chain": [0], "draw": draws} | {as_dim(dim): np.asarray(x) for dim, x in used.items()},
            {"inference_library": "platewise", "inference": summary.inference},
        ).assign_attrs(verdict=summary.verdict)
        if group == OBSERVED:
            return found.squeeze(_SAMPLE_DIMS, drop=True).assign_attrs(sample_dims=[])
        return found.assign_attrs(sample_dims=list(_SAMPLE_DIMS))

    return xarray.DataTree.from_dict({group: dataset(group) for group in groups})


def _axes(name: str, variable: Variable, given: Sequence[str] | None) -> list[str]:
    rank = variable.draws.ndim - 1
    if given is None:
        return [variable.dims.get(axis, f"{name}_dim_{axis}") for axis in range(rank)]
    names = [given] if isinstance(given, str) else list(given)
    if len(names) != rank or len(set(names)) != rank:
        raise ModelError(f"dims must give {name!r} {rank} different names, not {names}.")
    return names


def _without_slash(name: str) -> str:
    """A tree reads a slash as a path."""
    return name.replace("/", "|")
