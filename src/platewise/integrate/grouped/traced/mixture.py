"""Importance weighting for groups whose posterior has several modes.

Fixed Gaussian *anchors* split the integrand into pieces, p = sum_j r_j p, where r_j(z) is anchor
j's share of their total density. The split is exact wherever the anchors are. If they sit on
the modes, each piece has one mode, and gets a Laplace proposal of its own.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float, UInt32

from platewise.integrate.grouped.contract import Estimate, Request
from platewise.integrate.grouped.traced import model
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

    guess: Array | np.ndarray
    centre: Array | np.ndarray
    whitener: Array | np.ndarray
    log_height: Array | np.ndarray


def estimate(
    density: LocalDensity,
    chunk: Chunk,
    flat_theta: Float[Array, " theta"],
    seed: UInt32[Array, ""],
    anchors: Anchors,
    fallback: Float[Array, " size"],
    settings: Request,
) -> Estimate:
    """Add up the pieces' estimates. The result has the particles of them all."""
    packing, (count, lanes) = density.space.packing, anchors.log_height.shape
    split = dataclasses.replace(
        density,
        space=Space((None,) * len(packing.shapes), packing),
        prior=Partial(_piece_of_prior, density),
        likelihood=Partial(_likelihood, density),
        whole_groups=False,
    )

    def one_piece(index: Array) -> Estimate:
        piece = chunk._replace(covariates=(chunk.covariates, anchors, jnp.full(lanes, index)))
        reseeded, guess = seed + index * np.uint32(0x9E3779B9), anchors.guess[index]
        return model.estimate(split, piece, flat_theta, reseeded, guess, fallback, settings)

    pieces = lax.map(one_piece, np.arange(count, dtype=np.uint32))
    shares = jax.nn.softmax(pieces.log_evidence, axis=0).astype(pieces.score.dtype)
    # A piece that theta has left with no mass need not have a mode.
    counts = shares > 1e-6
    return Estimate(
        log_evidence=jax.nn.logsumexp(pieces.log_evidence, axis=0),
        score=jnp.sum(shares[:, None] * pieces.score, axis=0, where=counts[:, None]),
        effective_size=1 / jnp.sum(shares**2 / pieces.effective_size, axis=0, where=counts),
        mode=anchors._replace(guess=pieces.mode),
        root=pieces.root[0],
        z=jnp.concatenate(list(pieces.z), axis=1),
        log_weights=jnp.concatenate(list(pieces.log_weights)),
    )


def _piece_of_prior(density: LocalDensity, z: PyTree, theta: PyTree, extended: tuple) -> Array:
    covariates, anchors, index = extended
    distance = density.space.packing.ravel(z)[None] - anchors.centre
    standard = jnp.sum(anchors.whitener * distance[:, None], axis=2)
    log_shares = jax.nn.log_softmax(anchors.log_height - 0.5 * jnp.sum(standard**2, axis=1))
    log_share = jnp.sum(log_shares, where=jnp.arange(len(log_shares)) == index)
    return density.log_prior(covariates, theta, z) + log_share


def _likelihood(density: LocalDensity, row: PyTree, z: PyTree, theta: PyTree) -> Array:
    return density.log_likelihood(row, theta, z)
