"""The interpreter of jaxprs, in which a rule can stand in for any of JAX's primitives."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from jax.extend import core

from platewise.runtime.pytrees import PyTree

Rules = Mapping[str, Callable[..., Any]]
"""By a primitive's name, a function of its operands and parameters. It returns None to decline."""


def call(function: Callable[..., PyTree], rules: Rules, *arguments: PyTree) -> PyTree:
    """Return `function(*arguments)`, computed under the rules."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    outputs = _evaluate_jaxpr(jaxpr, jax.tree.leaves(arguments), rules)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def evaluate(
    equations: Iterable[core.JaxprEqn], given: Mapping, outputs: Iterable, rules: Rules
) -> list:
    """Return the values of some variables, given those of others. Jitted calls are inlined."""
    values = dict(given)

    def read(atom: core.Var | core.Literal) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in equations:
        primitive, params = equation.primitive, equation.params
        operands, result = list(map(read, equation.invars)), None
        if primitive.name == "jit":
            result = _evaluate_jaxpr(params["jaxpr"], operands, rules)
        elif primitive.name in rules:
            result = rules[primitive.name](*operands, **params)
        if result is None:
            result = primitive.bind(*operands, **primitive.get_bind_params(params))
        results = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, outputs))


def _evaluate_jaxpr(jaxpr: core.Jaxpr, arguments: list, rules: Rules) -> list:
    given = dict(zip(jaxpr.all_invars, [*jaxpr.consts, *arguments], strict=True))
    return evaluate(jaxpr.eqns, given, jaxpr.outvars, rules)
