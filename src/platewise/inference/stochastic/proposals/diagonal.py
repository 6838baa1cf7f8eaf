"""A Gaussian for each group, with independent coordinates."""

import functools

from platewise.inference.stochastic.proposals import per_group

initial = functools.partial(per_group.initial, dense=False, affine=False)
