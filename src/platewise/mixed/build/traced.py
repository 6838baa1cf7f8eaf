"""The global part of a formula in JAX. Importing this makes its records pytrees."""

import jax
import numpy as np
from jax.tree_util import Partial

from platewise.mixed.build.named import Named
from platewise.mixed.build.parameters import Parameterisation
from platewise.mixed.build.priors import Prior, Term
from platewise.model.hierarchy import GlobalDensity
from platewise.model.space import unconstrain

jax.tree_util.register_dataclass(Parameterisation)
jax.tree_util.register_dataclass(Prior)
jax.tree_util.register_static(Named)


def log_prior(parameters: Parameterisation, terms: list[Term]) -> Partial | None:
    return None if parameters.ml else Partial(Prior.log_density, Prior.of(terms, parameters))


def for_groups(parameters: Parameterisation) -> Partial:
    """Return the `derive` of a `Hierarchy`."""
    return Partial(Parameterisation.for_groups, parameters)


def global_density(parameters: Parameterisation, terms: list[Term]) -> GlobalDensity:
    """Return the density whose `derive` gives a `Theta`."""
    space = unconstrain(np.zeros(parameters.size), None, "global")[0]
    derive = Partial(Parameterisation.for_factors, parameters)
    return GlobalDensity(space, log_prior(parameters, terms), derive)
