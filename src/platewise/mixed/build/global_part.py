"""The global part of a formula in NumPy: the log prior, and what the rows see of the vector."""

import functools

import numpy as np
lazy import jax

from platewise.mixed.build.parameters import Parameterisation
from platewise.mixed.build.priors import Prior, Term
from platewise.model.derived import Derive, Derived
lazy from platewise.integrate import programs
lazy from platewise.mixed.build.traced import global_density


def derive(parameters: Parameterisation, terms: list[Term]) -> Derive:
    """The flat theta is beta, then L by rows, then the extras' coefficients."""
    prior = None if parameters.ml else Prior.of(terms, parameters)
    if prior is None or not prior.needs_jax:
        return functools.partial(_derived, parameters, prior)
    with jax.enable_x64():
        return programs.compile_global(global_density(parameters, terms))


@np.errstate(all="ignore")
def _derived(parameters: Parameterisation, prior: Prior | None, positions: np.ndarray) -> Derived:
    vectors = np.asarray(positions, float)
    fixed, _, _, extras = parameters.split(vectors)
    loadings, through_loadings = parameters.loadings_with_pull_back(vectors)
    count, width, _ = loadings.shape
    start, stop = fixed.shape[1], fixed.shape[1] + width**2

    @np.errstate(all="ignore")
    def pull_back(score: np.ndarray) -> np.ndarray:
        middle = through_loadings(score[..., start:stop].reshape(*score.shape[:2], width, width))
        return np.concatenate([score[..., :start], middle, score[..., stop:]], axis=-1)

    return Derived(
        positions=positions,
        log_prior=np.zeros(count) if prior is None else prior.log_density(vectors),
        theta=np.concatenate([fixed, loadings.reshape(count, width**2), extras], axis=1),
        prior_gradient=lambda: (
            np.zeros(vectors.shape) if prior is None else prior.gradient(vectors)
        ),
        pull_back=pull_back,
    )
