"""What a fit is asked to do."""

from typing import NamedTuple

from platewise.fitting.budget import Budget
from platewise.fitting.marginal import Progress
from platewise.fitting.peak import Effort
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities

# The Laplace proposal's cost grows with the cube of this, and its weights degenerate.
_MOST_LAPLACE_SIZE = 32


class Job(NamedTuple):
    """A model, its data and the options. `log_concave` promises that of every z's posterior."""

    model: Densities
    data: Groups
    batch_size: int | None
    progress: Progress | None
    effort: Effort
    log_concave: bool
    budget: Budget = Budget()

    @property
    def ml(self) -> bool:
        return self.model.global_density.prior is None

    @property
    def suits_sweeps(self) -> bool:
        """Tell whether to integrate z out with the Laplace proposal. A maximum needs that."""
        return self.log_concave or self.ml or len(self.model.local_start) <= _MOST_LAPLACE_SIZE
