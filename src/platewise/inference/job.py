"""What a fit is asked to do."""

from typing import NamedTuple

from platewise.inference.budget import Budget
from platewise.inference.optimise.mode_search import Effort
from platewise.inference.posterior.sampling import Roles
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities
from platewise.model.shards import Shards
from platewise.runtime.journal import Journal
from platewise.runtime.progress import Progress

# The Laplace proposal's cost grows with the cube of this, and its weights degenerate.
_MAX_LAPLACE_SIZE = 32


class Job(NamedTuple):
    """A model, its data and the options. `log_concave` promises that of every z's posterior.

    Only the default fit takes `Shards`, or keeps a `journal`.
    """

    model: Densities
    source: Groups | Shards
    batch_size: int | None
    progress: Progress | None
    effort: Effort
    log_concave: bool
    budget: Budget = Budget()
    journal: Journal | None = None
    roles: Roles = Roles()

    @property
    def data(self) -> Groups:
        assert isinstance(self.source, Groups)
        return self.source

    @property
    def may_use_chains(self) -> bool:
        """Tell whether the fit can turn to joint chains, which need every group at once."""
        return isinstance(self.source, Groups) and not self.ml

    @property
    def ml(self) -> bool:
        return self.model.global_density.prior is None

    @property
    def suits_sweeps(self) -> bool:
        """Tell whether to integrate z out with the Laplace proposal. A maximum needs that."""
        is_small = len(self.model.local_start) <= _MAX_LAPLACE_SIZE
        return self.log_concave or is_small or not self.may_use_chains
