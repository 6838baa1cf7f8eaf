"""Coordinates in which a posterior's coefficients are standard normal, given its scales.

With few groups, the coefficients b are a scale mixture: nearly Gaussian given the scales s, with
a spread that follows s through a funnel. No one Gaussian covers that. So they are written

    b = centre + axes (mean(s) + exp(A(s)) rotation' u)

and the samplers work on (u, s), where only the few scales are hard. A is symmetric: dense for
the few axes that correlated group effects turn, and diagonal for the rest. This is an exact
change of variables, so an error in the mean or in A costs efficiency and not accuracy.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
lazy from jaxtyping import Float, Int

from platewise.inference.posterior.proposal.skewed import Points, Values
from platewise.inference.posterior.proposal.smoothing import Smooth

type Along = Float[np.ndarray, "points coefficients"]
type Scales = Float[np.ndarray, "points scales"]
type Blocks = Float[np.ndarray, "points dense dense"]


class Gaussians(NamedTuple):
    """A Gaussian along the axes for each point: its mean, and the two parts of A."""

    mean: Along
    log_block: Blocks
    log_sd: Float[np.ndarray, "points diagonal"]

    def flat(self) -> Float[np.ndarray, "points moments"]:
        return np.hstack([self.mean, self.log_block.reshape(len(self.mean), -1), self.log_sd])

    def times_root(self, v: Along, power: int = 1) -> Along:
        """Multiply by exp(A), or by a power of it."""
        logs, vectors = np.linalg.eigh(self.log_block)
        dense, rest = np.split(v, [logs.shape[1]], axis=1)
        dense = np.matvec(vectors, np.exp(power * logs) * np.vecmat(dense, vectors))
        return np.hstack([dense, np.exp(power * self.log_sd) * rest])

    @property
    def log_volume(self) -> Values:
        return np.trace(self.log_block, axis1=1, axis2=2) + self.log_sd.sum(axis=1)

    def pull_back(self, v: Along, gradients: Along) -> Gaussians:
        """Differentiate f(mean + exp(A) v) + `log_volume`, given the gradients of f."""
        logs, vectors = np.linalg.eigh(self.log_block)
        size = logs.shape[1]
        # The derivative of a matrix exponential, by Daleckii and Krein's formula.
        half_gap = np.maximum(np.abs(logs[:, :, None] - logs[:, None]) / 2, 1e-9)
        slopes = np.exp((logs[:, :, None] + logs[:, None]) / 2) * np.sinh(half_gap) / half_gap
        left, right = (np.vecmat(each[:, :size], vectors) for each in (gradients, v))
        by_block = vectors @ (slopes * left[:, :, None] * right[:, None]) @ vectors.mT
        by_block = (by_block + by_block.mT) / 2 + np.eye(size)
        return Gaussians(gradients, by_block, (gradients * v)[:, size:] * np.exp(self.log_sd) + 1)


class Conditional(NamedTuple):
    """The map. A point holds u and then s, and `order` has their places in theta.

    The rotation keeps each u close to its own coefficient, whose skew a proposal can then learn.
    """

    order: Int[np.ndarray, " dimension"]
    centre: Float[np.ndarray, " coefficients"]
    axes: Float[np.ndarray, "coefficients coefficients"]
    rotation: Float[np.ndarray, "coefficients coefficients"]
    num_dense: int
    moments: Smooth

    def given(self, scales: Scales) -> Gaussians:
        size, dense = len(self.centre), self.num_dense
        mean, block, log_sd = np.split(self.moments(scales), [size, size + dense**2], axis=1)
        block = block.reshape(len(scales), dense, dense)
        return Gaussians(mean, (block + block.mT) / 2, log_sd)

    def forward(self, points: Points) -> tuple[Points, Values]:
        """Return theta, and the log determinant of the map."""
        u, scales = np.split(points, [len(self.centre)], axis=1)
        gaussians = self.given(scales)
        theta = self.theta(gaussians.mean + gaussians.times_root(u @ self.rotation), scales)
        return theta, gaussians.log_volume + np.linalg.slogdet(self.axes)[1]

    def inverse(self, theta: Points) -> Points:
        coefficients, scales = self.split(theta)
        along = np.linalg.solve(self.axes, (coefficients - self.centre).T).T
        gaussians = self.given(scales)
        u = gaussians.times_root(along - gaussians.mean, -1) @ self.rotation.T
        return np.hstack([u, scales])

    def pull_back(self, points: Points, gradients: Points) -> Points:
        """Turn a log density's gradients in theta into those of the density of the points."""
        u, scales = np.split(points, [len(self.centre)], axis=1)
        gaussians, (by_coefficient, by_scale) = self.given(scales), self.split(gradients)
        along = by_coefficient @ self.axes
        by_moment = gaussians.pull_back(u @ self.rotation, along).flat()
        by_scale = by_scale + self.moments.pull_back(scales, by_moment)
        return np.hstack([gaussians.times_root(along) @ self.rotation.T, by_scale])

    def theta(self, along: Along, scales: Scales) -> Points:
        """Return theta, given the coefficients' distances along the axes."""
        return np.hstack([self.centre + along @ self.axes.T, scales])[:, np.argsort(self.order)]

    def split(self, theta: Points) -> list[np.ndarray]:
        return np.split(theta[:, self.order], [len(self.centre)], axis=1)
