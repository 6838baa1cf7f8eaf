"""Mixed and hierarchical models: MCMC's answer, faster than the biased methods."""

import importlib
from typing import TYPE_CHECKING, Any

from platewise.api import fit, load
from platewise.deep.spec import DeepLatent
from platewise.errors import (
    ClusterError,
    DataError,
    FileError,
    FormulaError,
    ModelError,
    PlatewiseError,
)
from platewise.io.demo import demo_digits, demo_table
from platewise.io.mnist import mnist

if TYPE_CHECKING:
    from platewise.deep.result import DeepFit
    from platewise.fitting.cluster import Cluster
    from platewise.fitting.methods import ELBO, MCMCEM, GlobalAIS, GlobalIW, LocalAIS, LocalIW
    from platewise.interop.numpyro_model import NumPyroModel, from_numpyro
    from platewise.interop.result import HierarchyFit
    from platewise.mixed.comparison import compare
    from platewise.mixed.families import Extra, Family
    from platewise.mixed.result import MixedFit
    from platewise.model.groups import Groups
    from platewise.model.hierarchy import Hierarchy
    from platewise.report.summary import Summary

__all__ = [
    "ELBO",
    "MCMCEM",
    "Cluster",
    "ClusterError",
    "DataError",
    "DeepFit",
    "DeepLatent",
    "Extra",
    "Family",
    "FileError",
    "FormulaError",
    "GlobalAIS",
    "GlobalIW",
    "Groups",
    "Hierarchy",
    "HierarchyFit",
    "LocalAIS",
    "LocalIW",
    "MixedFit",
    "ModelError",
    "NumPyroModel",
    "PlatewiseError",
    "Summary",
    "compare",
    "demo_digits",
    "demo_table",
    "fit",
    "from_numpyro",
    "load",
    "mnist",
]

# These need JAX or pandas, which `platewise --help` should not wait for.
_LAZY = {
    **dict.fromkeys(["ELBO", "GlobalAIS", "GlobalIW", "LocalAIS", "LocalIW"], "fitting.methods"),
    "MCMCEM": "fitting.methods",
    "Cluster": "fitting.cluster",
    "DeepFit": "deep.result",
    "Groups": "model.groups",
    "Hierarchy": "model.hierarchy",
    "HierarchyFit": "interop.result",
    **dict.fromkeys(["NumPyroModel", "from_numpyro"], "interop.numpyro_model"),
    **dict.fromkeys(["Extra", "Family"], "mixed.families"),
    "MixedFit": "mixed.result",
    "compare": "mixed.comparison",
    "Summary": "report.summary",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'platewise' has no attribute {name!r}")
    return getattr(importlib.import_module(f"platewise.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
