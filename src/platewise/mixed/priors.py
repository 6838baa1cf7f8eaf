"""The default priors, as one density of the unconstrained vector.

The three densities are written out because importing NumPyro's would add a tenth to the
time of a small fit.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from platewise.mixed.basis import Basis
from platewise.mixed.parameters import Parameters, log_cosh, pairs

_WIDTH = 2.5
_LKJ = 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prior:
    """Independent normals on `combinations` of the coefficients, half Student-t's and LKJ.

    Attributes:
        location: The normals' means.
        scale: Their standard deviations.
        half_t_scale: The scale for each group standard deviation, then for sigma.
        concentration: Each partial correlation is a symmetric beta variable with this shape.
        constant: The log of all normalising constants and of the linear maps' determinants.
    """

    parameters: Parameters
    combinations: np.ndarray
    location: np.ndarray
    scale: np.ndarray
    half_t_scale: np.ndarray
    concentration: np.ndarray
    constant: float

    def log_density(self, vector: Array) -> Array:
        fixed, diagonal, below, log_sigma = self.parameters.split(vector)
        # Subtracting first keeps the digits when the response is far from zero.
        centre = self.combinations @ self.parameters.origin - self.location
        normal = (centre + self.combinations @ self.parameters.to_coefficients @ fixed) / self.scale
        log_ratio = jnp.concatenate([diagonal, log_sigma])
        log_ratio += jnp.log(self.parameters.unit / self.half_t_scale)
        half_t = log_ratio - 2 * jnp.logaddexp(0, 2 * log_ratio - math.log(3))
        lkj = -2 * self.concentration * log_cosh(below)
        return self.constant - 0.5 * normal @ normal + jnp.sum(half_t) + jnp.sum(lkj)


def default_prior(
    parameters: Parameters,
    fixed: Basis,
    group_sd: np.ndarray,
    *,
    centre: float,
    spread: float,
    has_sigma: bool,
) -> Prior:
    """Scale the priors to the data.

    Args:
        parameters: The map from the unconstrained vector.
        fixed: The basis of the fixed effects.
        group_sd: The standard deviation of each group column, or 1 for an intercept.
        centre: The link of the mean response, less the mean offset.
        spread: The response's standard deviation if it is Gaussian, and otherwise 1.
        has_sigma: Whether the family has a `sigma`.
    """
    size = len(fixed.mean)
    combinations, location = np.eye(size), np.zeros(size)
    if fixed.constant is None:
        # With nothing to carry the mean, the slopes have to be able to reach it.
        scale = _WIDTH * math.hypot(spread, centre) / np.hypot(fixed.sd, fixed.mean)
    else:
        # Columns that add up to 1 get the prior they would have with an intercept for the first.
        first = intercept_column(fixed)
        combinations[:, first] -= fixed.constant / fixed.constant[first]
        combinations[first], location[first] = fixed.mean, centre
        scale = _WIDTH * spread / np.where(np.arange(size) == first, 1, fixed.sd)
    half_t_scale = _WIDTH * spread / np.concatenate([group_sd, [1.0] * has_sigma])

    ends = np.repeat(np.cumsum(parameters.blocks), parameters.blocks)
    columns = pairs(parameters.blocks)[1]
    concentration = _LKJ + (ends[columns] - columns - 2) / 2
    constant = np.linalg.slogdet(combinations @ parameters.to_coefficients)[1]
    constant -= np.sum(np.log(scale)) + size / 2 * math.log(2 * math.pi)
    constant += len(half_t_scale) * math.log(4 / (math.pi * math.sqrt(3)))
    constant += sum(math.lgamma(b + 0.5) - math.lgamma(b) - math.lgamma(0.5) for b in concentration)
    return Prior(parameters, combinations, location, scale, half_t_scale, concentration, constant)


def intercept_column(fixed: Basis) -> int:
    """Return the first of the columns that add up to 1."""
    assert fixed.constant is not None
    return int(np.argmax(np.abs(fixed.constant) * np.hypot(fixed.sd, fixed.mean) > 1e-6))


def describe(prior: Prior, fixed: Basis, names: list[str]) -> dict[str, str]:
    """Write each prior out. `names` are those of all the parameters, in the vector's order."""
    size, num_effects = len(fixed.mean), sum(prior.parameters.blocks)
    labels = names[:size]
    if fixed.constant is not None:
        first = intercept_column(fixed)
        for j, weight in enumerate(-prior.combinations[:, first]):
            if j != first and abs(weight) * math.hypot(fixed.sd[j], fixed.mean[j]) > 1e-6:
                factor = "" if math.isclose(weight, 1) else f"{weight:.4g} * "
                labels[j] = f"{names[j]} - {factor}{names[first]}"
        labels[first] = "Intercept (at the columns' means)"
    normals = zip(labels, prior.location, prior.scale, strict=True)
    text = {label: f"Normal({location:.6g}, {scale:.4g})" for label, location, scale in normals}
    scales = [f"half Student-t(3, 0, {scale:.4g})" for scale in prior.half_t_scale]
    rest = scales[:num_effects] + [f"LKJ({_LKJ})"] * len(prior.concentration) + scales[num_effects:]
    return text | dict(zip(names[size:], rest, strict=True))
