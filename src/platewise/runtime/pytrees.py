"""The type of JAX's nested containers of arrays."""

from typing import Any

PyTree = Any
