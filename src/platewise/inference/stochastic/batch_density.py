"""What a local step needs of a model: the joint density of one batch's groups."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import lax
from jaxtyping import Array, Float

from platewise.montecarlo.hmc import HMCTarget, differentiated
from platewise.runtime.pytrees import PyTree

Points = Float[Array, "size particles slots"]


class Target(NamedTuple):
    """log p(z, y | theta) for every slot of a batch.

    Attributes:
        log_joint: Takes theta and points, and returns a value for each particle and slot.
        theta: The current theta.
        filled: Whether each slot holds a group.
        rough: Theta in a form that gives the gradient in z sooner, if less precisely, or None.
    """

    log_joint: Callable[[PyTree, Any], Any]
    theta: PyTree
    filled: Any
    rough: PyTree = None

    def density(self, of: Callable[[PyTree, Any], Any]) -> HMCTarget:
        """Return, for HMC, a log density that is a function of a fixed theta and the position."""
        forms = self.theta, self.theta if self.rough is None else self.rough
        return differentiated(*(functools.partial(of, each) for each in lax.stop_gradient(forms)))
