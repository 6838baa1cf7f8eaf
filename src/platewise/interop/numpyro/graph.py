"""A traced function as a flat list of operations, which can be pruned and cut in two.

Graphs that compute the same thing are equal, so JAX reuses the programs that hold them.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

Name = tuple[str, str]
"""A kind of value, such as `theta` or `term`, and the site or argument that it belongs to."""

Values = dict[Name, Any]
Rules = Mapping[str, Callable[..., Any]]

_REARRANGEMENTS = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"}
# Every lane holds its own copy of a hoisted value, and of the gradient with respect to it.
_LARGEST_HOISTED = 400


@functools.cache
def quickly_compiled(function: Callable[..., Values]) -> Callable[..., Values]:
    """Jit a function that runs too little to repay optimising. Its first argument is static."""
    options = {"xla_backend_optimization_level": 0}
    return jax.jit(function, static_argnums=0, compiler_options=options)


class Step(NamedTuple):
    """One operation, which reads and writes numbered slots."""

    primitive: Any
    params: dict[str, Any]
    reads: tuple[int, ...]
    writes: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A function from named arrays to named arrays. `types` has each slot's shape and dtype."""

    inputs: dict[Name, int]
    outputs: dict[Name, int]
    constants: dict[int, Any]
    steps: list[Step]
    types: list[jax.ShapeDtypeStruct]

    @staticmethod
    def of(function: Callable[[Values], Values], inputs: Values) -> Graph:
        """Trace a function on arrays, or their types, and inline the jitted calls in it."""
        # A new function object, as JAX would otherwise answer from its cache of traces.
        jaxpr, outputs = jax.make_jaxpr(lambda x: function(x), return_shape=True)(inputs)
        graph = Graph({}, {}, {}, [], [])
        slots = [graph._slot(each.aval) for each in jaxpr.invars]
        graph.inputs.update(zip(sorted(inputs), slots, strict=True))
        graph.outputs.update(zip(sorted(outputs), graph._inline(jaxpr, slots), strict=True))
        return graph

    def __call__(self, values: Values, rules: Rules | None = None) -> Values:
        """Evaluate. A rule stands in for the primitive of its name, unless it returns None."""
        slots = self.constants | {slot: values[name] for name, slot in self.inputs.items()}
        for step in self.steps:
            operands, rule = (
                [slots[at] for at in step.reads],
                (rules or {}).get(str(step.primitive)),
            )
            result = None if rule is None else rule(*operands, **step.params)
            result = _bind(step, operands) if result is None else result
            several = step.primitive.multiple_results
            slots.update(zip(step.writes, result if several else [result], strict=True))
        return {name: slots[slot] for name, slot in self.outputs.items()}

    def only(self, names: Iterable[Name]) -> Graph:
        """Keep some outputs, and what they need."""
        return self._between(self.inputs, {name: self.outputs[name] for name in names})

    def kinds_behind(self, name: Name) -> set[str]:
        """Return the kinds of input that an output is computed from."""
        return {kind for kind, _ in self.only([name]).inputs}

    def lifted(self) -> tuple[Graph, Values]:
        """Turn constant arrays into inputs, so that they are not baked into a program."""
        slots = [slot for slot in self.constants if self.types[slot].shape]
        names = {("constant", str(number)): slot for number, slot in enumerate(slots)}
        values = {name: self.constants[slot] for name, slot in names.items()}
        return self._between(self.inputs | names, self.outputs), values

    def hoisted(self, kind: str) -> tuple[Graph, Graph]:
        """Cut into the work on inputs of one kind alone, and the rest.

        The first graph's outputs, of the kind `derived`, are inputs of the second.
        """
        own = {slot for name, slot in self.inputs.items() if name[0] == kind}
        other, handed = set(self.inputs.values()) - own, set(own)
        for step in self.steps:
            if other.intersection(step.reads):
                other.update(step.writes)
            elif own.intersection(step.reads):
                own.update(step.writes)
                if str(step.primitive) not in _REARRANGEMENTS:
                    handed.update(at for at in step.writes if _can_be_hoisted(self.types[at]))
        offered = {("derived", str(slot)): slot for slot in sorted(handed)}
        used = set(self._between(self.inputs | offered, self.outputs).inputs.values()) & handed
        derived = {("derived", str(number)): slot for number, slot in enumerate(sorted(used))}
        rest = {name: slot for name, slot in self.inputs.items() if name[0] != kind}
        return self._between(self.inputs, derived), self._between(rest | derived, self.outputs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    @functools.cached_property
    def _digest(self) -> bytes:
        numbers: dict[int, int] = {}

        def renumbered(slots: Iterable[int]) -> list[tuple[int, str]]:
            return [(numbers.setdefault(at, len(numbers)), str(self.types[at])) for at in slots]

        digest = hashlib.sha256()
        for step in self.steps:
            digest.update(f"{step.primitive}{renumbered(step.reads + step.writes)}".encode())
            for key, value in sorted(step.params.items()):
                digest.update(b"".join([key.encode(), *_contents(value)]))
        for ends in (self.inputs, self.outputs):
            digest.update(f"{list(ends)}{renumbered(ends.values())}".encode())
        for slot, value in self.constants.items():
            digest.update(str(renumbered([slot])).encode() + np.asarray(value).tobytes())
        return digest.digest()

    def _between(self, inputs: dict[Name, int], outputs: dict[Name, int]) -> Graph:
        given, needed, steps = set(inputs.values()), set(outputs.values()), []
        for step in reversed(self.steps):
            if needed.intersection(step.writes) - given:
                steps.append(step)
                needed.update(step.reads)
        inputs = {name: slot for name, slot in inputs.items() if slot in needed}
        constants = {at: x for at, x in self.constants.items() if at in needed and at not in given}
        return Graph(inputs, outputs, constants, steps[::-1], self.types)

    def _slot(self, aval: Any, constant: Any = None) -> int:
        self.types.append(jax.ShapeDtypeStruct(aval.shape, aval.dtype))
        if constant is not None:
            is_key = not isinstance(aval.dtype, np.dtype)
            value = constant if is_key else np.asarray(constant, aval.dtype)
            self.constants[len(self.types) - 1] = value
        return len(self.types) - 1

    def _inline(self, jaxpr: Any, arguments: Iterable[int]) -> list[int]:
        slots = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            slots[variable] = self._slot(variable.aval, value)

        def read(atom: Any) -> int:
            return (
                self._slot(atom.aval, atom.val) if isinstance(atom, core.Literal) else slots[atom]
            )

        for equation in jaxpr.eqns:
            reads = tuple(map(read, equation.invars))
            if equation.primitive.name == "jit":
                writes = tuple(self._inline(equation.params["jaxpr"], reads))
            else:
                writes = tuple(self._slot(each.aval) for each in equation.outvars)
                self.steps.append(Step(equation.primitive, equation.params, reads, writes))
            slots.update(zip(equation.outvars, writes, strict=True))
        return list(map(read, jaxpr.outvars))


def _bind(step: Step, operands: list[Any]) -> Any:
    return step.primitive.bind(*operands, **step.primitive.get_bind_params(step.params))


def _can_be_hoisted(kind: jax.ShapeDtypeStruct) -> bool:
    return np.issubdtype(kind.dtype, np.floating) and 0 < kind.size <= _LARGEST_HOISTED


def _contents(parameter: Any) -> Iterator[bytes]:
    """Describe an operation's parameter. A printed jaxpr leaves out its constants."""
    if isinstance(parameter, tuple | list):
        yield b"(" + b",".join(b"".join(_contents(each)) for each in parameter) + b")"
    elif hasattr(parameter, "eqns"):
        yield str(parameter).encode()
        yield from (np.asarray(each).tobytes() for each in getattr(parameter, "consts", ()))
        for equation in parameter.eqns:
            literals = (each.val for each in equation.invars if isinstance(each, core.Literal))
            yield from (np.asarray(each).tobytes() for each in literals)
            yield from _contents(list(equation.params.values()))
    elif not hasattr(parameter, "call_wrapped"):
        # What is left out is a rule for derivatives, which the function itself determines.
        yield repr(parameter).encode()
