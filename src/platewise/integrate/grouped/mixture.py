"""Importance weighting for groups whose posterior has several modes.

Fixed Gaussian *anchors* split the integrand into pieces, p = sum_j r_j p, where r_j(z) is anchor
j's share of their total density. The split is exact wherever the anchors are. If they sit on
the modes, each piece has one mode, and gets a Laplace proposal of its own.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float

from platewise.integrate.grouped import importance
from platewise.integrate.grouped.importance import Estimate, Request
from platewise.model.hierarchy import LocalDensity
from platewise.model.layout import Chunk
from platewise.model.space import Space
from platewise.runtime.pytrees import PyTree


class Anchors(NamedTuple):
    """Each piece's anchor, with the piece as the first axis and the lane as the last.

    Attributes:
        guess: Where the search for the piece's mode starts.
        centre: The anchor's mean.
        whitener: The matrix that standardises a distance from it.
        log_height: Its log density there.
    """

    guess: Any
    centre: Any
    whitener: Any
    log_height: Any


def estimate(
    density: LocalDensity,
    chunk: Chunk,
    flat_theta: Float[Array, " theta"],
    anchors: Anchors,
    settings: Request,
) -> Estimate:
    """Add up the pieces' estimates. The result has the particles of them all."""
    packing, (count, lanes) = density.space.packing, anchors.log_height.shape
    free = Space((None,) * len(packing.shapes), packing)
    functions = Partial(_piece_of_prior, density), Partial(_likelihood, density)
    split = LocalDensity(free, *functions, density.theta_packing, whole_groups=False)

    def one_piece(index: Array) -> Estimate:
        own = chunk._replace(covariates=(chunk.covariates, anchors, jnp.full(lanes, index)))
        reseeded = settings._replace(seed=settings.seed + index * np.uint32(0x9E3779B9))
        return importance.estimate(split, own, flat_theta, anchors.guess[index], reseeded)

    pieces = lax.map(one_piece, np.arange(count, dtype=np.uint32))
    shares = jax.nn.softmax(pieces.log_evidence, axis=0).astype(pieces.score.dtype)
    # A piece that theta has left with no mass need not have a mode.
    counts = shares > 1e-6
    return Estimate(
        jax.nn.logsumexp(pieces.log_evidence, axis=0),
        jnp.sum(shares[:, None] * pieces.score, axis=0, where=counts[:, None]),
        1 / jnp.sum(shares**2 / pieces.effective_size, axis=0, where=counts),
        anchors._replace(guess=pieces.mode),
        pieces.root[0],
        jnp.concatenate(list(pieces.z), axis=1),
        jnp.concatenate(list(pieces.log_weights)),
    )


def _piece_of_prior(density: LocalDensity, z: PyTree, theta: PyTree, extended: tuple) -> Array:
    covariates, anchors, index = extended
    distance = density.space.packing.ravel(z)[None] - anchors.centre
    standard = jnp.sum(anchors.whitener * distance[:, None], axis=2)
    log_shares = jax.nn.log_softmax(anchors.log_height - 0.5 * jnp.sum(standard**2, axis=1))
    own = jnp.sum(log_shares, where=jnp.arange(len(log_shares)) == index)
    return density.log_prior(covariates, theta, z) + own


def _likelihood(density: LocalDensity, row: PyTree, z: PyTree, theta: PyTree) -> Array:
    return density.log_likelihood(row, theta, z)
