"""What the driver asks of an engine."""

from typing import Protocol

import numpy as np

from platewise.inference.optimise.mode_search import Mode
from platewise.inference.policy import Effort
from platewise.inference.result import FitStatus, Result


class Engine[Checks](Protocol):
    """One way to get log p(y | theta). A stage that cannot go on returns a status instead.

    `Checks` is what `refine` measures and `judge` reads.
    """

    @property
    def effort(self) -> Effort:
        """What the samplers of theta may spend."""
        ...

    def find_modes(self, rng: np.random.Generator) -> list[Mode] | FitStatus:
        """Maximise the marginal density from every start."""
        ...

    def refine(self, rng: np.random.Generator, mode: Mode) -> tuple[Mode, Checks] | FitStatus:
        """Make the integral accurate around a mode, and measure its error."""
        ...

    def judge(self, mode: Mode, checks: Checks, posterior: Result, /) -> Result | FitStatus:
        """Add the integral's own checks to the posterior's, and the way to the latents."""
        ...

    def sample_jointly(self, rng: np.random.Generator) -> Result:
        """Run NUTS on theta and the latents together, or refuse the model."""
        ...
