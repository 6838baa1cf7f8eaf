"""Weights in a fit's file or a checkpoint, and the check that a module is the one they trained."""

import functools
import math
from typing import Any

import jax
import numpy as np

from platewise.deep.networks import Module
from platewise.io.archive import container, probes
from platewise.io.archive.container import Arrays
from platewise.runtime.pytrees import PyTree


def by_number(prefix: str, tree: PyTree) -> dict[str, np.ndarray]:
    return container.numbered(prefix, jax.tree.leaves(tree))


def like(template: PyTree, prefix: str, arrays: Arrays, refusal: Exception | None = None) -> PyTree:
    """Invert `by_number`, if the shapes match. A file keeps a scalar as a vector of one."""
    leaves, structure = jax.tree.flatten(template)
    stored = container.in_order(prefix, arrays)
    found, wanted = (
        [(np.shape(x) or (1,), np.result_type(x).kind) for x in each] for each in (stored, leaves)
    )
    if found != wanted:
        raise refusal or ValueError(prefix)
    shaped = (new.reshape(np.shape(old)) for new, old in zip(stored, leaves, strict=True))
    return jax.tree.unflatten(structure, shaped)


def probed(network: Any, name: str, num_covariates: int) -> Arrays:
    """Run a network at a few points, if it is the user's own module."""
    if not isinstance(network, Module):
        return {}
    rng, sizes = np.random.default_rng(0), {"x": math.prod(network.shape), "c": num_covariates}
    inputs = {key: rng.standard_normal((probes.COUNT, n), np.float32) for key, n in sizes.items()}
    return probes.record(name, functools.partial(_outputs, network), inputs)


def check(network: Any, name: str, arrays: Arrays) -> None:
    """Refuse a module that, with the stored weights, does not give what `probed` found."""
    probes.check(name, functools.partial(_outputs, network), arrays, f"The {name}")


def _outputs(network: Module, inputs: Arrays) -> Any:
    def of_point(point: dict[str, Any]) -> dict[str, Any]:
        return {"output": network(point["x"][:, None], point["c"][:, None])[:, 0]}

    return probes.at_each(of_point, double=False)(inputs)
