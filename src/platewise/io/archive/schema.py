"""Checks that a saved document and its arrays have the types and shapes that a reader expects."""

import dataclasses
import json
import math
import re
import typing
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

MAX_DEPTH = 100

# Possessive, and with an optional end, so that no text makes it backtrack.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class MalformedError(ValueError):
    """A part of a file is not as the format says. `container` adds the file's name."""


def require(condition: Any, complaint: str) -> None:
    if not condition:
        raise MalformedError(complaint)


def parsed(text: bytes, longest_string: float = math.inf) -> Any:
    """Parse JSON, once it is known to be within the limits."""

    def nothing(string: re.Match[bytes]) -> bytes:
        if string.end() - string.start() > longest_string + len('""'):
            raise MalformedError(f"a text in it is over the limit of {longest_string:,} bytes")
        return b""

    bare = _STRING.sub(nothing if len(text) > longest_string else b"", text)
    brackets = np.frombuffer(bare.translate(None, _ALL_BUT_BRACKETS), np.uint8)
    steps = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
    depth = steps.cumsum(dtype=np.int32).max(initial=0)
    require(depth <= MAX_DEPTH, f"its JSON is nested past the limit of {MAX_DEPTH} levels")
    return json.loads(text)


def conformed(value: Any, kind: Any, name: str = "the document") -> Any:
    """Return a JSON value as a value of the given type, or refuse it.

    A `kind` is an annotation, a dataclass or named tuple of annotations, or a dictionary of
    kinds by key. As JSON has no NaN, None stands for it in a float.
    """
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any or (value is None and type(None) in arguments):
        return value
    if origin is typing.Union:
        return conformed(value, arguments[0], name)
    if kind is float and (value is None or isinstance(value, float)):
        return math.nan if value is None else value
    if kind in (int, float) and isinstance(value, int) and abs(value) < 2**63:
        return value
    if kind in (str, bool) and isinstance(value, kind):
        return value
    if origin is Literal and isinstance(value, str) and value in arguments:
        return value
    if origin in (list, tuple) and isinstance(value, list | tuple):
        return origin(conformed(each, arguments[0], name) for each in value)
    if origin is dict and isinstance(value, dict):
        return {key: conformed(each, arguments[1], name) for key, each in value.items()}
    if isinstance(kind, dict) and isinstance(value, dict):
        for key in kind.keys() - value.keys():
            raise MalformedError(f"{name} lacks {key!r}")
        return value | {key: conformed(value[key], each, repr(key)) for key, each in kind.items()}
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        record: Any = kind
        fields = record.__annotations__
        if isinstance(value, list | tuple) and len(value) == len(fields):
            value = dict(zip(fields, value, strict=True))
        found = conformed(value, fields, name)
        return record(**{key: found[key] for key in fields})
    raise MalformedError(f"{name} holds a value of the wrong type")


class Shapes:
    """Hands out a file's arrays, and requires all axes of one name to have one size."""

    def __init__(self, arrays: Mapping[str, np.ndarray], **sizes: int) -> None:
        self._arrays, self.sizes = arrays, sizes

    def __call__(self, name: str, axes: str, kinds: str = "f") -> np.ndarray:
        """Return an array whose dtype is of one of NumPy's `kinds`. `...` allows more axes."""
        require(name in self._arrays, f"it lacks the array {name!r}")
        array, names = self._arrays[name], axes.removesuffix("...").split()
        shape = array.shape[: len(names)] if axes.endswith("...") else array.shape
        pairs = zip(names, shape, strict=False)
        wanted = [int(x) if x.isdigit() else self.sizes.setdefault(x, size) for x, size in pairs]
        fits = array.dtype.kind in kinds and len(shape) == len(names) and list(shape) == wanted
        require(
            fits, f"the array {name!r}, {array.dtype}{list(array.shape)}, does not suit the rest"
        )
        return array
