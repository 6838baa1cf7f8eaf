"""A traced function as a flat list of equations, which can be pruned and cut in two.

JAX's own dead-code elimination keeps whatever a model prints, and its partial evaluation hoists
values of any size, so neither serves here.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable
from typing import Any, cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend import core

from platewise.model import interpreter
from platewise.model.interpreter import Rules

Name = tuple[str, str]
"""A kind of value, such as `theta` or `term`, and the site or argument that it belongs to."""

Values = dict[Name, Any]

_REARRANGEMENTS = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"}
# Every lane holds its own copy of a hoisted value, and of the gradient with respect to it.
_MAX_HOISTED = 400


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Graph:
    """A function from named arrays to named arrays.

    Graphs that compute the same thing are equal, so JAX reuses the programs that hold them.
    """

    inputs: dict[Name, core.Var]
    outputs: dict[Name, core.Var | core.Literal]
    constants: dict[core.Var, Any]
    equations: list[core.JaxprEqn]

    @staticmethod
    def of(function: Callable[[Values], Values], inputs: Values, rules: Rules) -> Graph:
        """Trace a function on arrays, or their types, under some rules."""
        # A new function object, as JAX would otherwise answer from its cache of traces.
        inlined = functools.partial(interpreter.call, lambda x: function(x), rules)
        jaxpr, outputs = jax.make_jaxpr(inlined, return_shape=True)(inputs)
        return Graph(
            inputs=dict(zip(sorted(inputs), jaxpr.invars, strict=True)),
            outputs=dict(zip(sorted(outputs), jaxpr.outvars, strict=True)),
            constants=dict(zip(jaxpr.constvars, jaxpr.consts, strict=True)),
            equations=jaxpr.eqns,
        )

    def __call__(self, values: Values, rules: Rules | None = None) -> Values:
        given = self.constants | {variable: values[name] for name, variable in self.inputs.items()}
        found = interpreter.evaluate(self.equations, given, self.outputs.values(), rules or {})
        return dict(zip(self.outputs, found, strict=True))

    def only(self, names: Iterable[Name]) -> Graph:
        """Keep some outputs, and what they need."""
        return self._between(self.inputs, {name: self.outputs[name] for name in names})

    def kinds_behind(self, name: Name) -> set[str]:
        """Return the kinds of input that an output is computed from."""
        return {kind for kind, _ in self.only([name]).inputs}

    def uses(self, dtype: type) -> bool:
        atoms = (x for each in self.equations for x in (*each.invars, *each.outvars))
        return any(type_of(atom).dtype == dtype for atom in atoms)

    def lifted(self) -> tuple[Graph, Values]:
        """Turn constant arrays into inputs, so that they are not baked into a program."""
        names = _numbered("constant", self.constants)
        values = {name: self.constants[variable] for name, variable in names.items()}
        return self._between(self.inputs | names, self.outputs), values

    def hoisted(self, kind: str) -> tuple[Graph, Graph]:
        """Cut into the work on inputs of one kind alone, and the rest.

        The first graph's outputs, of the kind `derived`, are inputs of the second.
        """
        rest = {name: x for name, x in self.inputs.items() if name[0] != kind}
        offered = [x for name, x in self.inputs.items() if name[0] == kind]
        known, unknown = set(offered), set(rest.values())
        for equation in self.equations:
            if unknown & _variables(equation.invars):
                unknown.update(equation.outvars)
            elif known & _variables(equation.invars):
                known.update(equation.outvars)
                if equation.primitive.name not in _REARRANGEMENTS:
                    offered += filter(_can_be_hoisted, equation.outvars)
        used = self._between(_numbered("derived", offered), self.outputs).inputs.values()
        derived: dict = _numbered("derived", used)
        return self._between(self.inputs, derived), self._between(rest | derived, self.outputs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    @functools.cached_property
    def _digest(self) -> bytes:
        parts = [self.equations, self.inputs, self.outputs, self.constants]
        return hashlib.sha256(repr(_canonical(parts, {})).encode()).digest()

    def _between(self, inputs: dict[Name, core.Var], outputs: dict[Name, Any]) -> Graph:
        given, needed, kept = set(inputs.values()), _variables(outputs.values()), []
        for equation in reversed(self.equations):
            if needed.intersection(equation.outvars) - given:
                kept.append(equation)
                needed.update(_variables(equation.invars))
        constants = {x: c for x, c in self.constants.items() if x in needed and x not in given}
        inputs = {name: x for name, x in inputs.items() if x in needed}
        return Graph(inputs=inputs, outputs=outputs, constants=constants, equations=kept[::-1])


def type_of(atom: core.Var | core.Literal) -> ShapedArray:
    return cast(ShapedArray, atom.aval)


def _variables(atoms: Iterable[core.Var | core.Literal]) -> set[core.Var]:
    return {atom for atom in atoms if isinstance(atom, core.Var)}


def _numbered(kind: str, variables: Iterable[core.Var]) -> dict[Name, core.Var]:
    return {(kind, str(number)): variable for number, variable in enumerate(variables)}


def _can_be_hoisted(variable: core.Var) -> bool:
    aval = type_of(variable)
    return np.issubdtype(aval.dtype, np.floating) and 0 < aval.size <= _MAX_HOISTED


def _canonical(part: Any, numbers: dict[core.Var, int]) -> Any:
    """Describe a part of a graph, numbering the variables as they appear.

    A printed jaxpr would leave out its constants.
    """
    match part:
        case core.Var():
            return numbers.setdefault(part, len(numbers)), part.aval.str_short()
        case core.Literal():
            return _canonical(np.asarray(part.val, type_of(part).dtype), numbers)
        case core.JaxprEqn():
            return _canonical([part.primitive, part.invars, part.outvars, part.params], numbers)
        case core.Jaxpr():
            return _canonical([part.all_invars, part.consts, part.eqns, part.outvars], {})
        case dict():
            return _canonical(list(part.items()), numbers)
        case list() | tuple():
            return [_canonical(each, numbers) for each in part]
        case np.ndarray() | jax.Array():
            return part.dtype.name, hashlib.sha256(np.asarray(part).tobytes()).digest()
    # What is left out is a rule for derivatives, which the function itself determines.
    return None if hasattr(part, "call_wrapped") else part
