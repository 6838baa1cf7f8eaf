"""What the local estimators ask of a model, and what a marginal density asks of them.

A *lane* is one group at one theta, and is the last axis of every array. A `Hierarchy` answers by
automatic differentiation in JAX, and a formula from its linear predictor in NumPy.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
lazy from jaxtyping import Bool, Float, UInt32

from platewise.integrate.grouped.matrices import Matrices, Vectors
from platewise.integrate.marginal_density import BLOCK
from platewise.model.derived import Derive
from platewise.montecarlo import lattice, logistic
from platewise.runtime.backend import Array
from platewise.runtime.pytrees import PyTree


class Request(NamedTuple):
    """The settings of a sweep, as arrays, so that they are no part of a compiled program.

    `step` is that of the lattice, and `width` and `tail` shape the distribution of its points.
    """

    number: Array
    calibrated: Array
    gradient: Array
    keep: Array
    first_block: Array
    end_block: Array
    step: Array
    width: Array
    tail: Array

    @staticmethod
    def of(
        number: int,
        size: int,
        *,
        calibrated: bool = True,
        gradient: bool = False,
        blocks: range | None = None,
        keep: bool = False,
        tail: float = 0.0,
    ) -> Request:
        """Ask for `number` particles of a z of some `size`, or for some `blocks` of them."""
        blocks = range(-(-number // BLOCK)) if blocks is None else blocks
        return Request(
            number=np.uint32(number),
            calibrated=np.bool(calibrated),
            gradient=np.bool(gradient),
            keep=np.bool(keep),
            first_block=np.uint32(blocks.start),
            end_block=np.uint32(blocks.stop),
            step=lattice.lattice_step(number, size),
            width=np.float32(logistic.logistic_width(number, size)),
            tail=np.float32(tail),
        )


class Laplace(NamedTuple):
    """The proposal of every lane. A standardised point e becomes z = `mode` + `root`' e."""

    mode: Vectors
    root: Matrices
    converged: Bool[Array, " lanes"]


class StandardPoints(NamedTuple):
    """A block of points e, their log density q, and the sum of N(e; 0, I) / q(e)."""

    points: Float[Array, "size block lanes"]
    log_density: Float[Array, "block lanes"]
    normal_weight: Float[Array, " lanes"]

    @staticmethod
    def of(
        settings: Request, block: Array, shifts: UInt32[Array, "size lanes"], dtype: Any
    ) -> StandardPoints:
        xp, index = shifts.__array_namespace__(), block * BLOCK + np.arange(BLOCK, dtype=np.uint32)
        points, log_q = logistic.logistic_points(
            index, settings.step, shifts, settings.width, settings.tail
        )
        points = points.astype(dtype)
        log_q = xp.where((index < settings.number)[:, None], log_q.astype(dtype), np.inf)
        normal = xp.exp(logistic.log_standard_normal(points) - log_q).sum(axis=0)
        return StandardPoints(points=points, log_density=log_q, normal_weight=normal)


class Gradients(NamedTuple):
    """Derivatives in theta, m and R. Only the model reads `by_theta`, which is linear in them."""

    by_theta: PyTree
    by_mode: Vectors
    by_root: Matrices


@runtime_checkable
class LocalModel(Protocol):
    """log p(z, y | theta) in each lane.

    A long group may be spread over several lanes, which hold the same z. The first of them `leads`.
    Values are whole groups', and derivatives are a lane's share until they are `pooled`.
    """

    @property
    def leads(self) -> Bool[Array, " lanes"]: ...

    @property
    def is_quadratic(self) -> bool:
        """Whether it is known to be quadratic in z."""
        ...

    def pooled(self, shares: Float[Array, "n lanes"]) -> Float[Array, "n lanes"]: ...

    def expand(self, z: Vectors) -> tuple[Float[Array, " lanes"], Vectors, Matrices]:
        """Return whole groups' values in double precision, and their gradients and Hessians."""
        ...

    def standard_points(self, settings: Request, block: Array) -> StandardPoints: ...

    def uniforms(self, block: Array) -> Float[Array, "block lanes"]:
        """Return numbers for resampling, which are independent of the points."""
        ...

    def log_joint(
        self, proposal: Laplace, points: Float[Array, "size block lanes"]
    ) -> tuple[Float[Array, "block lanes"], Callable[[Array], Gradients]]:
        """Return the values at some particles, and what sums weights times their gradients."""
        ...

    def zero_by_theta(self) -> PyTree: ...

    def scaled(self, by_theta: PyTree, factor: Float[Array, " lanes"]) -> PyTree: ...

    def through_hessian(self, proposal: Laplace, weights: Matrices) -> tuple[PyTree, Vectors]:
        """Differentiate a weighted sum of the Hessian at the mode, in theta and in z."""
        ...

    def through_gradient(self, proposal: Laplace, weights: Vectors) -> PyTree:
        """Differentiate a weighted sum of the gradient at the mode, in theta."""
        ...

    def score(self, by_theta: PyTree) -> Float[Array, "theta lanes"]:
        """Return whole groups' derivatives in the flat theta."""
        ...


class Estimate(NamedTuple):
    """The result for each lane's group.

    Attributes:
        log_evidence: The estimate of log p(y | theta).
        score: Its gradient in the flat theta, or zeros if that was not asked for.
        effective_size: The effective number of particles, or 0 if no mode was found.
        mode: The mode, or whatever else the next search starts from.
        root: R.
        z: If they were to be kept, one block of particles, resampled from all the blocks.
        log_weights: The log weights that those stand for.
    """

    log_evidence: Float[Array, " lanes"]
    score: Float[Array, "theta lanes"]
    effective_size: Float[Array, " lanes"]
    mode: PyTree
    root: Matrices
    z: Float[Array, "size block lanes"]
    log_weights: Float[Array, "block lanes"]


class Contribution(NamedTuple):
    """A chunk's results, with the value of theta as the first axis.

    Attributes:
        total: The sum over its groups of the log evidence, and then of any score.
        by_lane: What was summed, and the rest. It stays on a device unless it is read.
    """

    total: Float[Array, "block terms"]
    by_lane: Estimate


class Part(Protocol):
    """A `chunk` of `groups`, with their `sizes` and first lanes, and its `number` in a layout."""

    @property
    def number(self) -> int: ...
    @property
    def chunk(self) -> Any: ...
    @property
    def groups(self) -> np.ndarray: ...
    @property
    def leaders(self) -> np.ndarray: ...
    @property
    def sizes(self) -> np.ndarray: ...
    @property
    def fetch(self) -> Callable[[], Any] | None: ...

    def loaded(self, rows: Any) -> Self: ...


class ChunkDensity(Protocol):
    """What one chunk adds to log p(y | theta), as a pure function of arrays."""

    @property
    def derive(self) -> Derive:
        """The global part of the model."""
        ...

    @property
    def fallback(self) -> Array:
        """The model's first z, to which a search backs off if its start overflows."""
        ...

    @property
    def block(self) -> int:
        """The most values of theta that a call takes."""
        ...

    @property
    def min_threaded_rows(self) -> int:
        """Fewer rows than this, over all values of theta, would not repay threads."""
        ...

    @property
    def is_quadratic(self) -> bool:
        """Whether every group's log density is, so that particles have no error."""
        ...

    def request(self, number: int, **options: Any) -> Request: ...

    def __call__(
        self, chunk: Any, thetas: np.ndarray, seeds: np.ndarray, modes: PyTree, request: Request
    ) -> Contribution: ...
