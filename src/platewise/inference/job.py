"""What a fit is asked to do."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from platewise.inference.budget import Budget
from platewise.inference.policy import Effort
from platewise.integrate.marginal_density import Positions
from platewise.runtime.executor import Executor
lazy from platewise.model.groups import Groups
lazy from platewise.model.hierarchy import Densities
lazy from platewise.model.shards import Shards

# The Laplace proposal's cost grows with the cube of this, and its weights degenerate.
_MAX_LAPLACE_SIZE = 32


class Roles(NamedTuple):
    """What a front end knows of theta.

    Attributes:
        num_coefficients: How many leading entries are nearly Gaussian given the others. If this
            is not known, probes of the density pick such entries out.
        reported: Maps draws to the parameters whose intervals the user will read.
        is_identified: If not, the fit cannot be `ok`, and minutes of chains are not spent on it.
    """

    num_coefficients: int | None = None
    reported: Callable[[Positions], np.ndarray] = np.asarray
    is_identified: bool = True


class Job(NamedTuple):
    """A model, its data and the options. `log_concave` promises that of every z's posterior.

    Only the default fit takes `Shards`, or keeps a journal.
    """

    model: "Densities"
    source: "Groups | Shards"
    batch_size: int | None = None
    executor: Executor = Executor()
    effort: Effort = Effort()
    log_concave: bool = False
    budget: Budget = Budget()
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
