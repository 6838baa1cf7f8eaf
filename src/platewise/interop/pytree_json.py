"""Dictionaries, lists and tuples of arrays and constants, as JSON beside numbered arrays."""

from typing import Any

import numpy as np

from platewise.runtime.pytrees import PyTree


class EncodingError(TypeError):
    """A pytree holds something that a file cannot, such as an object of the user's own class."""


def encode(tree: PyTree, arrays: list[np.ndarray]) -> list[Any]:
    """Return a pytree as JSON, and add its arrays to the list."""
    if isinstance(tree, np.ndarray) and tree.dtype.kind in "biuf":
        arrays.append(tree)
        return ["array", len(arrays) - 1]
    if type(tree) is dict:
        return ["dict", [[encode(x, arrays) for x in pair] for pair in tree.items()]]
    if type(tree) in (list, tuple):
        return [type(tree).__name__, [encode(each, arrays) for each in tree]]
    if type(tree) is float:
        return ["float", repr(tree)]
    if tree is None or type(tree) in (bool, int, str):
        return ["constant", tree]
    raise EncodingError(type(tree).__name__)


def decode(description: list[Any], arrays: list[Any]) -> PyTree:
    """Invert `encode`."""
    kind, content = description
    if kind == "array":
        return arrays[content]
    if kind == "dict":
        return {decode(key, arrays): decode(value, arrays) for key, value in content}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(decode(each, arrays) for each in content)
    return float(content) if kind == "float" else content
