"""A NumPyro model's arguments, and the ways to cut them down to a few groups and rows."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.primitives import Messenger

from platewise.errors import DataError, ModelError, listed, nearest
from platewise.interop.numpyro.graph import Values
from platewise.model.alignment import require_same_order

_MAX_CUTS = 300


class Axis(NamedTuple):
    """An axis that runs over each `group` or each `row`."""

    kind: str
    position: int


class Cut(NamedTuple):
    """What shrinks with the data.

    Attributes:
        arrays: The axis of each array that does.
        counts: The integer arguments that do, and whether they count a `group` or a `row`.
        plates: The same for plates.
    """

    arrays: dict[str, Axis]
    counts: dict[str, str]
    plates: dict[str, str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """The leaves of a model's keyword arguments, by name. Floating-point arrays are float64.

    `given` names the arguments that were not left to their defaults.
    """

    leaves: dict[str, Any]
    structure: jax.tree_util.PyTreeDef  # type: ignore[valid-type]
    index: str | None
    rows: tuple[str, ...]
    given: tuple[str, ...]

    @staticmethod
    def of(
        model: Callable[..., Any], data: Any, index: str | None, rows: tuple[str, ...]
    ) -> Arguments:
        """Match the data to the model's signature, and check the arguments that are per row."""
        defaults, given = _keywords(model, data)
        keywords = defaults | given
        for name in (*rows, *([] if index is None else [index])):
            if name not in keywords:
                raise DataError(f"The data have no argument {name!r}. {nearest(name, keywords)}")
        paths, structure = jax.tree.flatten_with_path(keywords, is_leaf=_is_list_of_numbers)
        names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]
        given_leaves = {name: leaf for name, (_, leaf) in zip(names, paths, strict=True)}
        require_same_order(given_leaves)
        leaves = {name: _leaf(leaf) for name, leaf in given_leaves.items()}
        per_row = [name for name in names if name.split(".")[0] in rows and name != index]
        if index is not None:
            _check_rows(leaves, index, per_row)
        rows, names = tuple(per_row), tuple(given)
        return Arguments(leaves=leaves, structure=structure, index=index, rows=rows, given=names)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The numeric arrays, apart from the index."""
        return {name: x for name, x in self.leaves.items() if _is_array(x) and name != self.index}

    @property
    def group(self) -> np.ndarray | None:
        return None if self.index is None else self.leaves[self.index]

    def like(self, dtypes: Mapping[str, str]) -> Arguments:
        """Give each array the dtype that it had in the fit, where that changes no value."""
        leaves = dict(self.leaves)
        for name in self.arrays.keys() & dtypes.keys():
            with np.errstate(invalid="ignore"):
                cast = leaves[name].astype(dtypes[name], copy=False)
            if not np.array_equal(cast, leaves[name], equal_nan=True):
                raise DataError(
                    f"In the fit {name!r} held {cast.dtype}, which cannot hold the new values. To "
                    "allow fractions or NaN, fit it as floats."
                )
            leaves[name] = cast
        return dataclasses.replace(self, leaves=leaves)

    def sizes(self, num_groups: int) -> dict[str, int]:
        """Return the number of groups and, for a flat table, of rows."""
        if self.group is None:
            return {"group": num_groups}
        if not 0 <= self.group.min() <= self.group.max() < num_groups:
            raise DataError(
                f"The index {self.index!r} runs from {self.group.min()} to {self.group.max()}, "
                f"but the plate's groups are numbered from 0 to {num_groups - 1}. "
                "Number them with numpy.unique(labels, return_inverse=True)."
            )
        return {"group": num_groups, "row": len(self.group)}

    def keywords(self, replaced: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments to call the model with. The index stays a NumPy array."""
        with jax.ensure_compile_time_eval():
            # A NumPy array cannot be indexed by a traced one.
            kept = {k: jax.device_put(x) for k, x in self.arrays.items() if k not in replaced}
        return jax.tree.unflatten(self.structure, (self.leaves | kept | dict(replaced)).values())

    def shrunk(self, cut: Cut, sizes: dict[str, int]) -> tuple[Values, dict[str, Any]]:
        """Return the types of the arrays at other sizes, and the counts and index to match."""
        types: Values = {}
        for name, (kind, position) in cut.arrays.items():
            shape = list(self.leaves[name].shape)
            shape[position] = sizes[kind]
            types[kind, name] = jax.ShapeDtypeStruct(tuple(shape), self.leaves[name].dtype)
        concrete: dict[str, Any] = {name: sizes[kind] for name, kind in cut.counts.items()}
        if self.index is not None:
            concrete[self.index] = np.arange(sizes["row"]) % sizes["group"]
        return types, concrete

    def split(self, cut: Cut) -> Values:
        """Return the arrays that are cut, with the group or the row as their first axis."""
        return {
            (kind, name): np.moveaxis(self.leaves[name], position, 0)
            for name, (kind, position) in cut.arrays.items()
        }

    def cuts(self, sizes: dict[str, int], plate: str, others: dict[str, int]) -> Iterator[Cut]:
        """Yield the cuts that the sizes allow, the likeliest first.

        A size can equal the number of groups by chance, so only a trial tells which is right.
        `others` has the size of each plate that holds no latent site.
        """

        def kinds(size: int) -> list[str]:
            return [kind for kind in reversed(sizes) if sizes[kind] == size]

        choices: dict[tuple[str, str], list[Any]] = {("plates", plate): ["group"]}
        for name, array in self.arrays.items():
            axes = [Axis("group", at) for at, n in enumerate(array.shape) if n == sizes["group"]]
            choices["arrays", name] = [Axis("row", 0)] if name in self.rows else [*axes, None]
        for name, leaf in self.leaves.items():
            if type(leaf) is int:
                choices["counts", name] = [None, *kinds(leaf)]
        for name, size in others.items():
            found = kinds(size)
            choices["plates", name] = [*found, None] if "row" in sizes else [None, *found]
        likeliest = {key: options[0] for key, options in choices.items()}
        doubtful = [key for key, options in choices.items() if len(options) > 1]
        trials = (
            likeliest | dict(zip(keys, picks, strict=True))
            for count in range(len(doubtful) + 1)
            for keys in itertools.combinations(doubtful, count)
            for picks in itertools.product(*(choices[key][1:] for key in keys))
        )
        for trial in itertools.islice(trials, _MAX_CUTS):
            cut = Cut(arrays={}, counts={}, plates={})
            for (field, name), choice in trial.items():
                if choice is not None:
                    getattr(cut, field)[name] = choice
            yield cut


def _keywords(model: Callable[..., Any], data: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the model's defaults, and the data by name."""
    while isinstance(model, Messenger) and model.fn is not None:
        model = model.fn
    signature = inspect.signature(model)
    named = {
        name: each
        for name, each in signature.parameters.items()
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }
    data = (data,) if isinstance(data, np.ndarray | jax.Array) else data
    if isinstance(data, tuple):
        if len(data) > len(named):
            raise DataError(f"The data hold {len(data)} arguments, but the model has {len(named)}.")
        data = dict(zip(named, data, strict=False))
    elif hasattr(data, "columns"):
        columns = getattr(data, "column_names", data.columns)
        data = {name: data[name] for name in named if name in columns}
    elif not isinstance(data, Mapping):
        raise DataError(
            "A NumPyro model is fitted to a dictionary or a tuple of its arguments, or a data "
            f"frame, not {type(data).__name__}."
        )
    try:
        signature.bind(**data)
    except TypeError as error:
        raise DataError(f"The model takes {listed(named, most=20)}: {error}.") from error
    defaults = {name: x.default for name, x in named.items() if x.default is not x.empty}
    return defaults, dict(data)


def _is_list_of_numbers(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
        if isinstance(value, int | float | np.number):
            return True
    return False


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"


def _leaf(value: Any) -> Any:
    if isinstance(value, type) or not (hasattr(value, "__array__") or isinstance(value, list)):
        return value
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise DataError(f"An argument cannot be made into an array: {error}") from error
    if array.ndim == 0:
        return array.item()
    return array.astype(np.float64, copy=False) if array.dtype.kind == "f" else array


def _check_rows(leaves: dict[str, Any], index: str, rows: list[str]) -> None:
    group = leaves.get(index)
    if not (isinstance(group, np.ndarray) and group.ndim == 1 and group.dtype.kind in "iu"):
        raise DataError(
            f"The index {index!r} must be a vector of integers. "
            "Number the groups with numpy.unique(labels, return_inverse=True)."
        )
    if not len(group):
        raise DataError("The data have no rows. At least one of the groups must have one.")
    for name in rows:
        if not _is_array(leaves[name]):
            raise DataError(f"{name!r} is named in rows, so it must be an array of numbers.")
        if len(leaves[name]) != len(group):
            raise DataError(
                f"{name!r} is named in rows and has shape {leaves[name].shape}, but its length "
                f"must be that of the index {index!r}, {len(group)}."
            )


def row_names(index: Any, rows: Any) -> tuple[str, ...]:
    """Check the options that describe a flat table."""
    names = (rows,) if isinstance(rows, str) else rows
    if not isinstance(names, tuple | list | set) or not all(isinstance(x, str) for x in names):
        raise ModelError(f"rows must list the names of arguments, not {type(rows).__name__}.")
    if index is not None and not isinstance(index, str):
        raise ModelError(f"index must be the name of an argument, not {type(index).__name__}.")
    if names and index is None:
        raise ModelError("With rows, give index too: the argument that holds each row's group.")
    return tuple(names)
