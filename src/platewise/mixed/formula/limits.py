"""How large a formula and its design may be. Each is checked before the work that it bounds."""

import contextlib
import os
lazy import resource

from platewise.runtime import cgroups

MAX_CHARACTERS = 100_000
MAX_BRACKETS = 50
MAX_OPERATIONS = 250
MAX_TERMS = 5_000
MAX_COLUMNS = 5_000
# The time to code a product of factors without its margins grows fourfold with each.
MAX_FACTORS_WITHOUT_MARGINS = 8
MAX_EFFECTS = 64
MAX_EFFECTS_IN_ALL = 128
MAX_PRIOR_CHARACTERS = 1_000
LARGEST_VALUE = 1e150
# The squares and reciprocal squares of a prior's numbers must be finite.
LARGEST_IN_A_PRIOR = 1e100


def memory() -> float:
    """Return the most bytes that this process could ever have, or infinity if that is unknown."""
    found = [cgroups.memory_limit()]
    with contextlib.suppress(ImportError, ValueError, OSError):
        found += [resource.getrlimit(cap)[0] for cap in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
        found.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(each for each in found if each > 0)
