"""Mixed and hierarchical models: MCMC's answer, faster than the biased methods."""

from platewise.api import fit, fit_many, load
from platewise.deep.spec import DeepLatent
from platewise.errors import (
    ClusterError,
    DataError,
    FileError,
    FormulaError,
    ModelError,
    PlatewiseError,
)
from platewise.io.datasets.demo import demo_digits, demo_table
from platewise.io.datasets.mnist import mnist
from platewise.io.tables.table_file import TableFile
lazy from platewise.deep.result import DeepFit
lazy from platewise.inference.methods import ELBO, MCMCEM, GlobalAIS, GlobalIW, LocalAIS, LocalIW
lazy from platewise.interop.numpyro.numpyro_model import NumPyroModel, from_numpyro
lazy from platewise.interop.result import HierarchyFit
lazy from platewise.mixed.families import Extra, Family
lazy from platewise.mixed.result import MixedFit, compare
lazy from platewise.model.groups import Groups
lazy from platewise.model.hierarchy import Hierarchy
lazy from platewise.report.summary import Summary
lazy from platewise.runtime.cluster import Cluster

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
    "TableFile",
    "compare",
    "demo_digits",
    "demo_table",
    "fit",
    "fit_many",
    "from_numpyro",
    "load",
    "mnist",
]
