"""Check the annotated array shapes of the lowest layers whenever their functions run.

jaxtyping's own import hook fails on Python 3.15, so this one applies its decorator.
"""

import ast
import functools
import sys
from importlib.machinery import PathFinder, SourceFileLoader

from beartype import BeartypeConf, FrozenDict, beartype
from jaxtyping import jaxtyped

PACKAGES = tuple(
    f"platewise.{name}"
    for name in (
        *("montecarlo.", "model.", "inference.posterior.proposal.", "inference.posterior.chains"),
        *(f"integrate.grouped.{x}" for x in ("importance", "laplace", "matrices", "traced.m")),
        *(f"inference.stochastic.{x}" for x in ("proposals.", "bounds.local", "persist")),
    )
)


def typechecker(function):
    """beartype fails on a generic NamedTuple, so those are checked only as tuples."""
    generic = FrozenDict({each: tuple for each in tuple.__subclasses__() if each.__type_params__})
    return beartype(function, conf=BeartypeConf(hint_overrides=generic))


def checked(function):
    # An annotation may name a class that is defined later, so they are read at the first call.
    decorated = functools.cache(lambda: jaxtyped(function, typechecker=typechecker))
    return functools.wraps(function)(lambda *args, **options: decorated()(*args, **options))


class CheckingLoader(SourceFileLoader):
    def get_code(self, fullname):
        # The bytecode cache is left alone, because other processes run the plain source.
        tree = ast.parse(self.get_source(fullname), self.path)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                node.decorator_list.append(ast.copy_location(ast.Name("_checked"), node))
        return compile(tree, self.path, "exec", dont_inherit=True)

    def exec_module(self, module):
        module._checked = checked
        super().exec_module(module)


class CheckingFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        if not name.startswith(PACKAGES) or not (spec := PathFinder.find_spec(name, path)):
            return None
        spec.loader = CheckingLoader(name, spec.origin)
        return spec


def install():
    sys.meta_path.insert(0, CheckingFinder)
