"""Put the pieces of a NumPyro model together as a `Hierarchy` and its `Groups`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from platewise.interop.numpyro.factorisation import Factorisation, one_row
from platewise.interop.numpyro.graph import Graph, Values, type_of
from platewise.model.groups import Groups
from platewise.model.hierarchy import Hierarchy

# False for the row that stands in for a group with none.
_REAL = ("layout", "real")
# `Groups` needs an array, and takes its precision from the floating-point ones.
_FILLER = ("layout", "filler")


@dataclasses.dataclass(frozen=True)
class _Total:
    """The sum of a graph's terms, as a function of dictionaries of its inputs."""

    graph: Graph

    def __call__(self, *parts: Values) -> Array:
        values = {key: value for part in parts for key, value in part.items()}
        total = jnp.asarray(sum(self.graph(_typed(self.graph, values)).values()))
        return jnp.where(values[_REAL], total, 0) if _REAL in values else total


@dataclasses.dataclass(frozen=True)
class _Derive:
    graph: Graph

    def __call__(self, theta: Values) -> Values:
        derived = self.graph(_typed(self.graph, theta))
        # The engine needs something to differentiate, even if the groups ignore theta.
        return {key: x.astype(np.float64) for key, x in derived.items()} or theta


class Assembly(NamedTuple):
    """The densities of a split model. Two are equal if they compute the same things."""

    global_prior: _Total
    derive: _Derive
    local_prior: _Total
    likelihood: _Total
    dtype: type

    @staticmethod
    def of(pieces: Factorisation, dtype: type) -> Assembly:
        """Sort the terms, and hoist the groups' work on theta alone into `derive`."""
        graph, whole, levels = pieces.graph, pieces.whole, pieces.levels
        if dtype == np.float32:
            with jax.enable_x64(False):
                graph = one_row(whole, pieces.cut, pieces.axes)
        local = [("term", name) for name, level in levels.items() if level != "theta"]
        derive, rest = graph.only(local).hoisted("theta")
        if "row" in whole.sizes:
            observed = [key for key in local if levels[key[1]] == "row"]
        else:
            observed = [key for key in local if key[1] in whole.observed]
        return Assembly(
            global_prior=_Total(pieces.graph.only(x for x in graph.outputs if x not in local)),
            derive=_Derive(derive),
            local_prior=_Total(rest.only(key for key in local if key not in observed)),
            likelihood=_Total(rest.only(observed)),
            dtype=dtype,
        )

    def has_same_groups(self, other: Assembly) -> bool:
        """Tell whether a group has the same density in both, given theta."""
        return other._replace(global_prior=self.global_prior) == self

    def hierarchy(self, pieces: Factorisation, start: Values) -> Hierarchy:
        """Return the model. `start` has the whole model's unconstrained values."""
        return Hierarchy(
            global_start={key: value for key, value in start.items() if key[0] == "theta"},
            local_start={
                key: value.mean(axis=pieces.position(key[1]))
                for key, value in start.items()
                if key[0] == "z"
            },
            global_prior=Partial(self.global_prior),
            derive=Partial(self.derive),
            local_prior=Partial(self.local_prior),
            row_likelihood=Partial(self.likelihood),
        )

    def groups(self, pieces: Factorisation) -> Groups:
        """Return the data. Without an index, each group is one row."""
        arguments, count = pieces.whole.arguments, pieces.whole.sizes["group"]
        data = {
            key: x.astype(self.dtype, copy=False) if x.dtype.kind == "f" else x
            for key, x in arguments.split(pieces.cut).items()
        }
        group = np.arange(count) if arguments.group is None else arguments.group.astype(np.intp)
        empty = np.flatnonzero(np.bincount(group, minlength=count) == 0)
        row = np.r_[np.arange(len(group)), np.zeros_like(empty)]
        rows: dict[Any, np.ndarray] = {
            key: data[key][row if key[0] == "row" else group[row]]
            for key in self.likelihood.graph.inputs
            if key in data
        }
        if not any(each.dtype.kind == "f" for each in rows.values()):
            rows[_FILLER] = np.zeros(len(row), self.dtype)
        if len(empty):
            rows[_REAL] = np.arange(len(row)) < len(group)
        covariates = {key: data[key] for key in self.local_prior.graph.inputs if key in data}
        return Groups(rows, np.r_[group, empty], covariates or None)


def _typed(graph: Graph, values: Values) -> Values:
    return {key: jnp.asarray(values[key], type_of(x).dtype) for key, x in graph.inputs.items()}
